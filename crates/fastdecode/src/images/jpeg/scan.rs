//! A scan's header, and the walk over its restart intervals.

use std::ops::Range;

use super::bits::Bits;
use super::frame::Frame;
use super::markers::{self, Input};
use crate::images::{ImageError, Result};

/// One component's share in a scan.
pub struct Member {
    /// Index into the frame's components.
    pub index: usize,
    pub dc_slot: usize,
    pub ac_slot: usize,
    /// Blocks across and down in each of the scan's units.
    pub h: usize,
    pub v: usize,
}

pub struct Scan {
    pub members: Vec<Member>,
    /// The coefficients in the scan, in zigzag order.
    pub band: Range<usize>,
    /// The lowest bit that earlier scans gave of them, or 0 if this is the first.
    pub previous_bit: u8,
    /// The lowest bit that this scan gives.
    pub bit: u8,
    pub units_across: usize,
    units: usize,
    restart_interval: usize,
}

impl Scan {
    pub fn parse(content: &[u8], frame: &Frame, restart_interval: usize) -> Result<Self> {
        let malformed = || ImageError::corrupt("a scan header is malformed");
        let &[count @ 1..=4, ref specs @ .., first, last, bits] = content else { return Err(malformed()) };
        if specs.len() != 2 * usize::from(count) {
            return Err(malformed());
        }
        let mut members: Vec<Member> = Vec::with_capacity(count.into());
        for &[id, slots] in specs.as_chunks().0 {
            // Some encoders give all components one id; they are then meant in order.
            let unused = |index| members.iter().all(|member| member.index != index);
            let found = frame.components.iter().enumerate().find(|&(index, c)| c.id == id && unused(index));
            let (index, component) = found.ok_or_else(malformed)?;
            let (h, v) = if count == 1 { (1, 1) } else { (component.h, component.v) };
            members.push(Member { index, dc_slot: (slots >> 4).into(), ac_slot: (slots & 15).into(), h, v });
        }

        // A sequential scan holds everything, whatever these fields say; some cameras write zeros.
        let (first, last, bits) = if frame.progressive { (first, last, bits) } else { (0, 63, 0) };
        let (previous_bit, bit) = (bits >> 4, bits & 15);
        let band_is_valid = if first == 0 { last == 0 } else { count == 1 && (first..64).contains(&last) };
        if frame.progressive
            && !(band_is_valid && bit <= 13 && (previous_bit == 0 || previous_bit == bit + 1))
        {
            return Err(malformed());
        }

        let (units_across, units_down) = if count == 1 {
            let component = &frame.components[members[0].index];
            (component.width.div_ceil(8), component.height.div_ceil(8))
        } else {
            (frame.width.div_ceil(8 * frame.max_h), frame.height.div_ceil(8 * frame.max_v))
        };
        let units = units_across * units_down;
        Ok(Self {
            members,
            band: first.into()..usize::from(last) + 1,
            previous_bit,
            bit,
            units_across,
            units,
            restart_interval: if restart_interval == 0 { units } else { restart_interval },
        })
    }

    /// Calls `decode` with the data and the units of each restart interval. It returns the reader as it left
    /// it, or `None` for data that makes no sense.
    pub fn for_each_interval(
        &self,
        input: &mut Input,
        buffer: &mut Vec<u8>,
        mut decode: impl FnMut(Bits, Units) -> Option<Bits>,
    ) -> Result<()> {
        for (number, start) in (0..self.units).step_by(self.restart_interval).enumerate() {
            if number > 0 && input.marker()? != markers::RST0 + ((number - 1) % 8) as u8 {
                return Err(ImageError::corrupt("a restart marker is missing"));
            }
            input.unstuff(buffer)?;
            let units = Units {
                x: start % self.units_across,
                y: start / self.units_across,
                across: self.units_across,
                left: self.restart_interval.min(self.units - start),
            };
            let bits = decode(Bits::new(buffer), units);
            bits.ok_or_else(|| ImageError::corrupt("a scan holds an impossible code"))?.finish()?;
        }
        Ok(())
    }
}

/// The (column, row) of consecutive units, without a division for each.
pub struct Units {
    x: usize,
    y: usize,
    across: usize,
    left: usize,
}

impl Iterator for Units {
    type Item = (usize, usize);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        if self.x == self.across {
            (self.x, self.y) = (0, self.y + 1);
        }
        self.x += 1;
        Some((self.x - 1, self.y))
    }
}
