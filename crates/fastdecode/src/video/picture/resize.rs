//! Crop, resize and colour conversion in one pass over the planes, 16 output rows at a time.
//!
//! Each plane is filtered down its columns, transposed, filtered along its rows and transposed
//! back, so both filters are weighted sums of whole vectors. Only the output pixels are converted
//! to RGB. Samples are 8.8 fixed point throughout, and every processor gives the same bytes.
//!
//! Everything is inlined into one function per instruction set, and one is chosen at run time.

use std::array;

use super::colour::Colour;
use super::filter::Filter;
use super::lanes::{Instructions, LANES, Lanes, Portable, Tile};
use super::view::View;

/// The vertical filter works on this many tiles at once, with its sums in registers.
const GROUP: usize = 4;

#[derive(Clone, Copy)]
pub struct Plane<'a> {
    pub bytes: &'a [u8],
    pub stride: usize,
}

/// All that a `Resizer` is prepared for.
#[derive(Clone, Copy, PartialEq)]
pub struct Task {
    pub view: View,
    pub colour: Colour,
    /// Of the second and third plane, across and down, as powers of two.
    pub subsampling: (u32, u32),
}

pub struct Resizer {
    pub task: Task,
    /// Across and down; for the first plane, and for the other two.
    filters: [(Filter, Filter); 2],
    /// A band after the vertical filter, transposed: one entry per input column.
    columns: Vec<Tile>,
    /// Each plane's band after both filters, in tiles from left to right.
    bands: [Vec<Tile>; 3],
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    fn run_avx2(avx2: Avx2, resizer: &mut Resizer, planes: &[Plane<'_>], rgb: &mut [u8]) {
        resizer.run_with(avx2, planes, rgb);
    }
);

impl Resizer {
    pub fn new(task: Task) -> Self {
        let View { crop, height, width } = task.view;
        let filters = [(0, 0), task.subsampling].map(|(x, y)| {
            (Filter::new(crop.left, crop.width, width, x), Filter::new(crop.top, crop.height, height, y))
        });
        let tiles = |count| vec![Tile::default(); count];
        let columns = tiles(crop.width.div_ceil(LANES).next_multiple_of(GROUP));
        Self { task, filters, columns, bands: array::from_fn(|_| tiles(width.div_ceil(LANES))) }
    }

    pub fn run(&mut self, planes: &[Plane], rgb: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = fearless_simd::Level::new().as_avx2() {
            return run_avx2(avx2, self, planes, rgb);
        }
        self.run_with(Portable, planes, rgb);
    }

    #[inline(always)]
    fn run_with(&mut self, cpu: impl Instructions, planes: &[Plane], rgb: &mut [u8]) {
        let (Colour { bit_depth, matrix, .. }, width) = (self.task.colour, self.task.view.width);
        let mut rows = [0, 1, 1].map(|kind| self.filters[kind].1.runs());
        let mut tiles = [Tile::default(); GROUP];
        for rgb in rgb.chunks_mut(LANES * 3 * width) {
            for (number, &Plane { bytes, stride }) in planes.iter().enumerate() {
                let (across, down) = &self.filters[number.min(1)];
                let runs: [_; LANES] = array::from_fn(|_| rows[number].next().unwrap_or_default());
                let groups = self.columns.as_chunks_mut::<GROUP>().0.iter_mut();
                for (left, columns) in (0..across.extent).step_by(GROUP * LANES).zip(groups) {
                    let corner =
                        down.origin * stride + (across.origin + left) * bit_depth.div_ceil(8) as usize;
                    for (y, &(top, weights)) in runs.iter().enumerate() {
                        let plane = Plane { bytes: &bytes[corner + top * stride..], stride };
                        for (tile, sums) in tiles.iter_mut().zip(filter_down(cpu, plane, bit_depth, weights))
                        {
                            tile[y] = sums;
                        }
                    }
                    for (tile, columns) in tiles.iter().zip(columns) {
                        cpu.transpose(tile, columns);
                    }
                }
                filter_across(
                    cpu,
                    self.columns.as_flattened(),
                    across,
                    &mut tiles[0],
                    &mut self.bands[number],
                );
            }
            write_rgb(cpu, &self.bands, &matrix, width, rgb);
        }
    }
}

/// Sums start here because each product is rounded down, by half a unit on average.
#[inline(always)]
fn bias(weights: &[u16]) -> Lanes {
    [(weights.len() / 2) as u16 + 1; LANES]
}

/// The first `N` bytes. Those past the end of the plane are zero; no filter uses them.
#[inline(always)]
fn fetch<'a, const N: usize>(bytes: &'a [u8], spare: &'a mut Option<[u8; N]>) -> &'a [u8; N] {
    #[cold]
    fn pad<const N: usize>(bytes: &[u8]) -> [u8; N] {
        array::from_fn(|x| bytes.get(x).copied().unwrap_or(0))
    }
    bytes.first_chunk().unwrap_or_else(|| spare.insert(pad(bytes)))
}

/// The weighted sum of the first rows of `plane`, for its first columns.
#[inline(always)]
fn filter_down(cpu: impl Instructions, plane: Plane, bit_depth: u32, weights: &[u16]) -> [Lanes; GROUP] {
    let mut sums = [bias(weights); GROUP];
    if bit_depth == 8 {
        for (y, &weight) in weights.iter().enumerate() {
            let spare = &mut None;
            let row = fetch::<{ GROUP * LANES }>(&plane.bytes[y * plane.stride..], spare);
            for (sums, bytes) in sums.iter_mut().zip(row.as_chunks().0) {
                *sums = cpu.add_products(*sums, cpu.widen(bytes), weight);
            }
        }
    } else {
        for (y, &weight) in weights.iter().enumerate() {
            let spare = &mut None;
            let row = fetch::<{ 2 * GROUP * LANES }>(&plane.bytes[y * plane.stride..], spare);
            for (sums, words) in sums.iter_mut().zip(row.as_chunks().0.as_chunks::<LANES>().0) {
                let values = array::from_fn(|x| u16::from_le_bytes(words[x]) << (16 - bit_depth));
                *sums = cpu.add_products(*sums, values, weight);
            }
        }
    }
    sums
}

#[inline(always)]
fn filter_across(
    cpu: impl Instructions,
    columns: &[Lanes],
    filter: &Filter,
    spare: &mut Tile,
    band: &mut [Tile],
) {
    let mut runs = filter.runs();
    for tile in band {
        for (output, (left, weights)) in spare.iter_mut().zip(&mut runs) {
            let mut sums = bias(weights);
            for (column, &weight) in columns[left..][..weights.len()].iter().zip(weights) {
                sums = cpu.add_products(sums, *column, weight);
            }
            *output = sums;
        }
        cpu.transpose(spare, tile);
    }
}

#[inline(always)]
fn write_rgb(
    cpu: impl Instructions,
    [first, second, third]: &[Vec<Tile>; 3],
    matrix: &[[i16; 4]; 3],
    width: usize,
    rgb: &mut [u8],
) {
    for (y, row) in (0..LANES).zip(rgb.chunks_exact_mut(3 * width)) {
        let (whole, rest) = row.as_chunks_mut();
        for (((pixels, a), b), c) in whole.iter_mut().zip(first).zip(second).zip(third) {
            *pixels = cpu.to_rgb([&a[y], &b[y], &c[y]], matrix);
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
    use super::super::view::Rect;
    use super::*;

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
            resizer.run(&planes, &mut chosen);
            resizer.run_with(Portable, &planes, &mut portable);
            assert_eq!(chosen, portable);
        }
    }
}
