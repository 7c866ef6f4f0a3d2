//! Crop, resize and colour conversion in one pass over the planes, a row at a time.
//!
//! Each plane is filtered down its columns, then along the row; only the output pixels are
//! converted to RGB.

use super::colour::Colour;
use super::filter::{Filter, WEIGHT_BITS};
use super::view::View;

/// Bits after the binary point, on the scale of 8 bits, between the two passes.
const ROW_BITS: u32 = WEIGHT_BITS - 8;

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
    blended: Vec<u16>,
    rows: [Vec<i32>; 3],
}

impl Resizer {
    pub fn new(task: Task) -> Self {
        let View { crop, height, width } = task.view;
        let filters = [(0, 0), task.subsampling].map(|(x, y)| {
            (Filter::new(crop.left, crop.width, width, x), Filter::new(crop.top, crop.height, height, y))
        });
        let blended = vec![0; crop.width + filters[0].0.taps];
        Self { task, filters, blended, rows: [(); 3].map(|()| vec![0; width]) }
    }

    pub fn run(&mut self, planes: &[Plane], rgb: &mut [u8]) {
        let Colour { bit_depth, matrix, .. } = self.task.colour;
        let unit = 0.5f32.powi((ROW_BITS + WEIGHT_BITS) as i32);
        let matrix = matrix.map(|[a, b, c, offset]| [a * unit, b * unit, c * unit, offset + 0.5]);
        for (y, rgb) in rgb.chunks_exact_mut(3 * self.task.view.width).enumerate() {
            for (number, (plane, row)) in planes.iter().zip(&mut self.rows).enumerate() {
                let (across, down) = &self.filters[number.min(1)];
                let (top, weights) = down.run(y);
                let bytes =
                    &plane.bytes[top * plane.stride + across.origin * bit_depth.div_ceil(8) as usize..];
                blend_rows(bytes, plane.stride, bit_depth, weights, &mut self.blended[..across.extent]);
                filter_row(&self.blended, across, row);
            }
            to_rgb(&self.rows, &matrix, rgb);
        }
    }
}

fn blend_rows(bytes: &[u8], stride: usize, bit_depth: u32, weights: &[i16], blended: &mut [u16]) {
    blended.fill(weights.len() as u16 / 2);
    for (row, &weight) in bytes.chunks(stride).zip(weights) {
        let add =
            |sum: &mut u16, value: u16| *sum += ((u32::from(value) * u32::from(weight as u16)) >> 16) as u16;
        if bit_depth == 8 {
            blended.iter_mut().zip(row).for_each(|(sum, &value)| add(sum, u16::from(value) << 8));
        } else {
            let values = row.as_chunks().0.iter().map(|&value| u16::from_le_bytes(value) << (16 - bit_depth));
            blended.iter_mut().zip(values).for_each(|(sum, value)| add(sum, value));
        }
    }
}

fn filter_row(blended: &[u16], filter: &Filter, row: &mut [i32]) {
    for ((sum, &start), weights) in
        row.iter_mut().zip(&filter.starts).zip(filter.weights.chunks_exact(filter.taps))
    {
        let values = blended[start as usize..].iter().zip(weights);
        *sum = values.map(|(&value, &weight)| i32::from(value as i16) * i32::from(weight)).sum();
    }
}

fn to_rgb([first, second, third]: &[Vec<i32>; 3], matrix: &[[f32; 4]; 3], rgb: &mut [u8]) {
    for (((pixel, &a), &b), &c) in rgb.as_chunks_mut().0.iter_mut().zip(first).zip(second).zip(third) {
        *pixel = matrix.map(|m| (a as f32 * m[0] + m[3] + b as f32 * m[1] + c as f32 * m[2]) as u8);
    }
}
