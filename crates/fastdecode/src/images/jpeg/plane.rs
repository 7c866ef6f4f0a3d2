//! What is known so far of one component: its coefficients, then its samples.

use super::frame::Component;
use super::idct::{self, Block};
use super::scan::Scan;
use crate::images::{ImageError, Result};

/// Where in a block, row by row, each coefficient of the file's zigzag order belongs (T.81, annex A).
pub const ZIGZAG: [u8; 64] = [
    0, 1, 8, 16, 9, 2, 3, 10, 17, 24, 32, 25, 18, 11, 4, 5, 12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6, 7,
    14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39,
    46, 53, 60, 61, 54, 47, 55, 62, 63,
];

/// The coefficients and samples of one component, in buffers that are reused from picture to picture.
#[derive(Default)]
pub struct Plane {
    pub blocks_across: usize,
    /// All blocks of a progressive picture, or one row of MCUs of a sequential one.
    pub blocks: Vec<Block>,
    /// For each block of a progressive picture, a bit for each coefficient that is not zero, in zigzag order.
    pub nonzero: Vec<u64>,
    samples: Vec<u8>,
    quantizer: Option<Block>,
    /// For each coefficient, the lowest bit that scans have given; empty before the first scan.
    known_to_bit: Vec<Option<u8>>,
}

impl Plane {
    pub fn start_picture(&mut self, component: &Component, progressive: bool) {
        let all_blocks = component.blocks_across * component.blocks_down;
        self.blocks_across = component.blocks_across;
        self.blocks.clear();
        self.blocks
            .resize(if progressive { all_blocks } else { component.blocks_across * component.v }, [0; 64]);
        self.nonzero.clear();
        self.nonzero.resize(if progressive { all_blocks } else { 0 }, 0);
        self.samples.resize(64 * all_blocks, 0);
        self.quantizer = None;
        self.known_to_bit = vec![None; 64];
    }

    /// Checks that the scan carries on where the earlier ones stopped, which also bounds their number.
    pub fn start_scan(&mut self, scan: &Scan, quantizer: Option<&Block>) -> Result<()> {
        self.quantizer = self.quantizer.or(quantizer.copied());
        if self.quantizer.is_none() {
            return Err(ImageError::corrupt("a quantization table is missing"));
        }
        let expected = (scan.previous_bit != 0).then_some(scan.previous_bit);
        let band = &mut self.known_to_bit[scan.band.clone()];
        if band.iter().any(|&bit| bit != expected) {
            return Err(ImageError::corrupt("a scan is missing or repeated"));
        }
        band.fill(Some(scan.bit));
        Ok(())
    }

    pub fn is_complete(&self) -> bool {
        self.known_to_bit.iter().all(|&bit| bit == Some(0))
    }

    /// Turns the first `count` rows of `blocks` into samples, from block row `first_row` on, and clears them.
    pub fn transform(&mut self, first_row: usize, count: usize) {
        let Some(quantizer) = &self.quantizer else { return };
        let outputs = self.samples.chunks_exact_mut(64 * self.blocks_across).skip(first_row);
        for (blocks, samples) in self.blocks.chunks_exact_mut(self.blocks_across).take(count).zip(outputs) {
            idct::transform_row(blocks, quantizer, samples);
            blocks.fill([0; 64]);
        }
    }

    /// A row of samples, padded to a multiple of 16.
    #[inline(always)]
    pub fn row(&self, y: usize) -> &[u8] {
        let stride = 8 * self.blocks_across;
        &self.samples[y * stride..][..stride]
    }
}
