//! Progressive scans, each of which adds some bits of some coefficients to every block (T.81, annex G).

use super::bits::{Bits, extend};
use super::huffman::{Class, Table, Tables};
use super::idct::Block;
use super::markers::Input;
use super::plane::{Plane, ZIGZAG};
use super::scan::{Scan, Units};
use crate::cpu::vectorized;
use crate::images::Result;

/// Decodes a scan into the planes' coefficients.
pub fn decode(
    scan: &Scan,
    tables: &Tables,
    planes: &mut [Plane],
    input: &mut Input,
    buffer: &mut Vec<u8>,
) -> Result<()> {
    if scan.band.start == 0 {
        let first_pass = scan.members.iter().filter(|_| scan.previous_bit == 0);
        let tables =
            first_pass.map(|member| tables.get(Class::Dc, member.dc_slot)).collect::<Result<Vec<_>>>()?;
        return scan
            .for_each_interval(input, buffer, |bits, units| decode_dc(scan, &tables, planes, bits, units));
    }
    let table = tables.get(Class::Ac, scan.members[0].ac_slot)?;
    let plane = &mut planes[scan.members[0].index];
    scan.for_each_interval(input, buffer, |bits, units| {
        vectorized(
            #[inline(always)]
            || decode_ac(scan, table, plane, bits, units),
        )
    })
}

/// A refining scan has no `tables`, only one plain bit for each block.
fn decode_dc<'a>(
    scan: &Scan,
    tables: &[&Table],
    planes: &mut [Plane],
    mut bits: Bits<'a>,
    units: Units,
) -> Option<Bits<'a>> {
    let mut predictions = [0i16; 4];
    for (x, y) in units {
        for (number, (member, prediction)) in scan.members.iter().zip(&mut predictions).enumerate() {
            let plane = &mut planes[member.index];
            for row in y * member.v..(y + 1) * member.v {
                for block in &mut plane.blocks[row * plane.blocks_across + x * member.h..][..member.h] {
                    if let Some(table) = tables.get(number) {
                        *prediction = prediction.wrapping_add(table.dc_difference(&mut bits)?);
                        block[0] = *prediction << scan.bit;
                    } else {
                        block[0] |= i16::from(bits.take_one()) << scan.bit;
                    }
                }
            }
        }
    }
    Some(bits)
}

#[inline(always)]
fn decode_ac<'a>(
    scan: &Scan,
    table: &Table,
    plane: &mut Plane,
    bits: Bits<'a>,
    units: Units,
) -> Option<Bits<'a>> {
    let mut pass = AcPass { scan, table, bits, ended_blocks: 0 };
    for (x, y) in units {
        let index = y * plane.blocks_across + x;
        let (block, nonzero) = (&mut plane.blocks[index], &mut plane.nonzero[index]);
        if scan.previous_bit == 0 {
            pass.start(block, nonzero)?;
        } else {
            pass.refine(block, nonzero)?;
        }
    }
    Some(pass.bits)
}

struct AcPass<'a, 'b> {
    scan: &'b Scan,
    table: &'b Table,
    bits: Bits<'a>,
    /// How many more blocks get no new coefficient in this scan.
    ended_blocks: u32,
}

impl AcPass<'_, '_> {
    #[inline(always)]
    fn start(&mut self, block: &mut Block, nonzero: &mut u64) -> Option<()> {
        let mut next = self.scan.band.start;
        while self.ended_blocks == 0 && next < self.scan.band.end {
            match self.table.symbol(&mut self.bits)? {
                (15, 0) => next += 16,
                (run, 0) => self.end_blocks(run),
                (run, _) if next + run >= self.scan.band.end => return None,
                (run, size) => {
                    next += run;
                    block[usize::from(ZIGZAG[next] & 63)] =
                        extend(self.bits.take(size), size) << self.scan.bit;
                    *nonzero |= 1 << next;
                    next += 1;
                }
            }
        }
        self.ended_blocks = self.ended_blocks.saturating_sub(1);
        Some(())
    }

    /// Runs count only the coefficients that are still zero; each other one that is passed takes a bit.
    #[inline(always)]
    fn refine(&mut self, block: &mut Block, nonzero: &mut u64) -> Option<()> {
        let mut ahead = u64::MAX << self.scan.band.start & u64::MAX >> (64 - self.scan.band.end);
        while self.ended_blocks == 0 && ahead != 0 {
            let (run, value) = match self.table.symbol(&mut self.bits)? {
                (15, 0) => (15, 0),
                (run, 0) => {
                    self.end_blocks(run);
                    break;
                }
                (run, 1) => (run, extend(self.bits.take(1), 1) << self.scan.bit),
                _ => return None,
            };
            let mut zeros = ahead & !*nonzero;
            for _ in 0..run {
                zeros &= zeros.wrapping_sub(1);
            }
            let through_target = zeros ^ zeros.wrapping_sub(1);
            self.correct(block, ahead & *nonzero & through_target);
            ahead &= !through_target;
            if value != 0 {
                block[usize::from(ZIGZAG.get(zeros.trailing_zeros() as usize)? & 63)] = value;
                *nonzero |= zeros & through_target;
            }
        }
        self.correct(block, ahead & *nonzero);
        self.ended_blocks = self.ended_blocks.saturating_sub(1);
        Some(())
    }

    #[inline(always)]
    fn end_blocks(&mut self, magnitude: usize) {
        self.ended_blocks = (1 << magnitude) + self.bits.take(magnitude as u32);
    }

    #[inline(always)]
    fn correct(&mut self, block: &mut Block, mut positions: u64) {
        while positions != 0 {
            let coefficient = &mut block[usize::from(ZIGZAG[positions.trailing_zeros() as usize] & 63)];
            let change = i16::from(self.bits.take_one()) << self.scan.bit;
            *coefficient = coefficient.wrapping_add(change * (*coefficient >> 15 | 1));
            positions &= positions - 1;
        }
    }
}
