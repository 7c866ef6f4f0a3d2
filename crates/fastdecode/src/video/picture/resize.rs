//! Crop, resize and colour conversion in one pass over the planes, 16 output rows at a time.
//!
//! Each plane is filtered down its columns, transposed, filtered along its rows and transposed
//! back, so both filters are weighted sums of whole vectors. Only the output pixels are converted
//! to RGB. Samples are 8.8 fixed point throughout, and every processor gives the same bytes.
//!
//! Everything is inlined into one function per instruction set, and one is chosen at run time.

use std::array;
use std::hint::black_box;

use super::Plane;
use super::colour::Colour;
use super::lanes::{Filter, Instructions, LANES, Lanes, Matrix, Portable, Tile};
use super::passes::{STEP, filter_across, filter_down};
use super::tone::Tone;
use super::view::View;

/// All that a `Resizer` is prepared for.
#[derive(Clone, Copy, PartialEq)]
pub struct Task {
    pub view: View,
    pub colour: Colour,
    /// The subsampling of the second and third plane, across and down, as powers of two.
    pub subsampling: (u32, u32),
}

pub struct Resizer {
    pub task: Task,
    /// The filters across and down: one pair for the first plane, and one for the other two.
    filters: [(Filter, Filter); 2],
    /// A band after the vertical filter: the even and the odd columns of each step.
    steps: Vec<[Tile; 2]>,
    /// The band of `steps`, transposed: one entry per input column.
    columns: Vec<Lanes>,
    /// Each plane's band after both filters, in tiles from left to right.
    bands: [Vec<Tile>; 3],
}

impl Resizer {
    pub fn new(task: Task) -> Self {
        let View { crop, height, width } = task.view;
        let filters = [(0, 0), task.subsampling].map(|(x, y)| {
            (Filter::new(crop.left, crop.width, width, x), Filter::new(crop.top, crop.height, height, y))
        });
        let steps = vec![Default::default(); crop.width.div_ceil(STEP)];
        let columns = vec![Lanes::default(); steps.len() * STEP + filters[0].0.taps];
        let bands = array::from_fn(|_| vec![Tile::default(); width.div_ceil(LANES)]);
        Self { task, filters, steps, columns, bands }
    }

    pub fn run(&mut self, planes: &[Plane], tone: Option<&Tone>, rgb: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if crate::cpu::with_avx2(
            #[inline(always)]
            |cpu| self.run_with(cpu, planes, tone, rgb),
        )
        .is_some()
        {
            return;
        }
        self.run_with(Portable, planes, tone, rgb);
    }

    #[inline(always)]
    fn run_with(&mut self, cpu: impl Instructions, planes: &[Plane], tone: Option<&Tone>, rgb: &mut [u8]) {
        let (Colour { bit_depth, matrix, .. }, width) = (self.task.colour, self.task.view.width);
        let matrix = matrix.map(|row| row.map(|entry| [entry; LANES]));
        let spare = &mut Tile::default();
        for (band, rgb) in rgb.chunks_mut(LANES * 3 * width).enumerate() {
            for (number, &Plane { bytes, stride }) in planes.iter().enumerate() {
                let (across, down) = &self.filters[number.min(1)];
                let steps = &mut self.steps[..across.extent.div_ceil(STEP)];
                for y in 0..LANES {
                    if let Some((top, weights)) = down.run(band * LANES + y) {
                        let corner = top * stride + across.origin * bit_depth.div_ceil(8) as usize;
                        filter_down(
                            cpu,
                            Plane { bytes: &bytes[corner..], stride },
                            bit_depth,
                            weights,
                            steps,
                            y,
                        );
                    }
                }
                for (tiles, columns) in steps.iter().zip(self.columns.as_chunks_mut::<STEP>().0) {
                    for (parity, tile) in tiles.iter().enumerate() {
                        cpu.transpose(tile, |x, column| columns[2 * x + parity] = column);
                    }
                }
                let (columns, band) = (&self.columns, &mut self.bands[number]);
                // With the usual lengths as constants, the innermost loop is unrolled.
                match across.taps {
                    2 => filter_across(cpu, columns, across, 2, spare, band),
                    3 => filter_across(cpu, columns, across, 3, spare, band),
                    4 => filter_across(cpu, columns, across, 4, spare, band),
                    6 => filter_across(cpu, columns, across, 6, spare, band),
                    taps => filter_across(cpu, columns, across, taps, spare, band),
                }
            }
            match tone {
                None => write_rgb(cpu, &self.bands, &matrix, width, rgb),
                Some(tone) => tone.write_rgb(&self.bands, &self.task.colour.matrix, width, rgb),
            }
        }
    }
}

#[inline(always)]
fn write_rgb(
    cpu: impl Instructions,
    [first, second, third]: &[Vec<Tile>; 3],
    matrix: &Matrix,
    width: usize,
    rgb: &mut [u8],
) {
    for (y, row) in (0..LANES).zip(rgb.chunks_exact_mut(3 * width)) {
        let (whole, rest) = row.as_chunks_mut();
        for (((pixels, a), b), c) in whole.iter_mut().zip(first).zip(second).zip(third) {
            // Opaque for the reason given in `add_rows`.
            *pixels = cpu.to_rgb([&a[y], &b[y], &c[y]], black_box(matrix));
        }
        if !rest.is_empty() {
            let last = whole.len();
            let pixels = cpu.to_rgb([&first[last][y], &second[last][y], &third[last][y]], matrix);
            rest.copy_from_slice(&pixels[..rest.len()]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::Rect;

    #[test]
    fn the_portable_code_gives_the_bytes_of_the_vector_code() {
        let noise: Vec<u8> =
            (0..400 * 90u32).map(|n| (n.wrapping_mul(n).wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        let planes = [0, 7, 13].map(|start| Plane { bytes: &noise[start..], stride: 400 });
        let crop = Rect { top: 3, left: 5, height: 81, width: 150 };
        for (format, height, width) in [("yuv420p", 33, 47), ("yuv420p", 200, 1), ("yuv420p16le", 16, 320)] {
            let colour = Colour::new(format, 1, false).unwrap();
            let mut resizer =
                Resizer::new(Task { view: View { crop, height, width }, colour, subsampling: (1, 1) });
            let (mut chosen, mut portable) = (vec![0; height * width * 3], vec![1; height * width * 3]);
            resizer.run(&planes, None, &mut chosen);
            resizer.run_with(Portable, &planes, None, &mut portable);
            assert_eq!(chosen, portable);
        }
    }
}
