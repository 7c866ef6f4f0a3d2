//! Sequential scans, which give each block whole (T.81, annex F).

use super::bits::{Bits, extend};
use super::huffman::{Class, LOOKUP_BITS, Step, Table, Tables};
use super::idct::Block;
use super::markers::Input;
use super::plane::{Plane, ZIGZAG};
use super::scan::{Scan, Units};
use crate::cpu::vectorized;
use crate::images::Result;

/// Decodes a scan into the planes' samples, a row of units at a time so that coefficients stay in cache.
pub fn decode(
    scan: &Scan,
    tables: &Tables,
    planes: &mut [Plane],
    input: &mut Input,
    buffer: &mut Vec<u8>,
) -> Result<()> {
    let tables = scan
        .members
        .iter()
        .map(|m| Ok((tables.get(Class::Dc, m.dc_slot)?, tables.get(Class::Ac, m.ac_slot)?)));
    let tables = tables.collect::<Result<Vec<_>>>()?;
    // A zeroed disk sector often decodes, into blocks that repeat one coefficient to their very end.
    // No picture has those; a flat one does give zeros, but through tables in which they end a block.
    let zeros_are_possible = tables.iter().all(|(_, ac)| ac.zeros_end_block());
    scan.for_each_interval(input, buffer, |bits, units| {
        vectorized(
            #[inline(always)]
            || decode_interval(scan, &tables, planes, bits, units),
        )
        .filter(|bits| zeros_are_possible || !bits.passed_zeros())
    })
}

#[inline(always)]
fn decode_interval<'a>(
    scan: &Scan,
    tables: &[(&Table, &Table)],
    planes: &mut [Plane],
    mut bits: Bits<'a>,
    units: Units,
) -> Option<Bits<'a>> {
    let mut predictions = [0i16; 4];
    for (x, y) in units {
        for ((member, (dc, ac)), prediction) in scan.members.iter().zip(tables).zip(&mut predictions) {
            let plane = &mut planes[member.index];
            for row in 0..member.v {
                for block in &mut plane.blocks[row * plane.blocks_across + x * member.h..][..member.h] {
                    *prediction = prediction.wrapping_add(dc.dc_difference(&mut bits)?);
                    block[0] = *prediction;
                    decode_ac(ac, &mut bits, block)?;
                }
            }
        }
        if x + 1 == scan.units_across {
            for member in &scan.members {
                planes[member.index].transform(y * member.v, member.v);
            }
        }
    }
    Some(bits)
}

#[inline(always)]
fn decode_ac(table: &Table, bits: &mut Bits, block: &mut Block) -> Option<()> {
    let mut last = 0;
    loop {
        let step = 'common: loop {
            bits.refill();
            for _ in 0..56 / LOOKUP_BITS {
                let step = table.step(bits);
                last += usize::from(step.advance);
                if last >= 63 {
                    break 'common step;
                }
                block[usize::from(ZIGZAG[last] & 63)] = step.value;
            }
        };
        let value = match step.advance {
            Step::END_OF_BLOCK => return Some(()),
            Step::TOO_LONG => {
                let (run, size) = table.symbol(bits)?;
                if size == 0 && run < 15 {
                    return Some(());
                }
                last = last - usize::from(Step::TOO_LONG) + run + 1;
                extend(bits.take(size), size)
            }
            _ => step.value,
        };
        block[usize::from(ZIGZAG.get(last)? & 63)] = value;
        if last == 63 {
            return Some(());
        }
    }
}
