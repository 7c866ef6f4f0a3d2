//! Reads the entropy-coded data of one restart interval, most significant bit first.

use crate::images::{ImageError, Result};

const PADDING: usize = size_of::<u64>();

/// Past the end of the data it yields zeros, which `finish` then reports, so that reads need no check.
#[derive(Clone, Copy)]
pub struct Bits<'a> {
    padded: &'a [u8],
    position: usize,
    window: u64,
    available: u32,
}

impl<'a> Bits<'a> {
    pub fn new(data: &'a mut Vec<u8>) -> Self {
        data.extend_from_slice(&[0; PADDING]);
        Self { padded: data, position: 0, window: 0, available: 0 }
    }

    /// Makes at least 56 bits available.
    #[inline(always)]
    pub fn refill(&mut self) {
        if let Some(word) = self.padded.get(self.position..).and_then(<[u8]>::first_chunk) {
            self.window |= u64::from_be_bytes(*word) >> self.available;
        }
        self.position += ((63 - self.available) / 8) as usize;
        self.available |= 56;
    }

    /// The next 1 to 32 bits.
    #[inline(always)]
    pub fn peek(&self, count: u32) -> u32 {
        (self.window >> (64 - count)) as u32
    }

    #[inline(always)]
    pub fn skip(&mut self, count: u32) {
        self.window <<= count;
        self.available -= count;
    }

    /// Takes 0 to 32 bits.
    #[inline(always)]
    pub fn take(&mut self, count: u32) -> u32 {
        let value = (self.window >> 1 >> (63 - count)) as u32;
        self.skip(count);
        value
    }

    /// Takes one bit, whether or not `refill` was called.
    #[inline(always)]
    pub fn take_one(&mut self) -> bool {
        if self.available == 0 {
            self.refill();
        }
        self.take(1) == 1
    }

    /// Whether the data taken so far has a long stretch of zero bytes. Any of 255 or more is found.
    pub fn passed_zeros(&self) -> bool {
        let (stretches, _) = self.padded[..self.position.min(self.padded.len())].as_chunks::<128>();
        stretches.iter().any(|stretch| stretch.iter().all(|&byte| byte == 0))
    }

    /// Checks that the blocks used up the data exactly. JPEG has no checksum: this is how damage shows.
    pub fn finish(self) -> Result<()> {
        let data = &self.padded[..self.padded.len() - PADDING];
        let used = self.position - (self.available / 8) as usize;
        match data.get(used..) {
            None => Err(ImageError::corrupt("a scan ends before its last block")),
            Some(unused) if unused.iter().all(|byte| matches!(byte, 0 | 0xFF)) => Ok(()),
            Some(_) => Err(ImageError::corrupt("a scan goes on after its last block")),
        }
    }
}

/// The signed number that `size` bits stand for (T.81, F.2.2.1).
#[inline(always)]
pub fn extend(bits: u32, size: u32) -> i16 {
    let range = 1 << size;
    (if 2 * bits < range { bits.wrapping_sub(range - 1) } else { bits }) as i16
}
