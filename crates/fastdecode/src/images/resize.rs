//! Crop and antialiased bilinear resize of interleaved samples, each channel by itself.
//!
//! The filter is the one that video uses. Its arithmetic here is `f32`, as 16-bit samples need.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::Layout;
use crate::cpu::vectorized;
use crate::geometry::{Filter, Rect};

/// A pixel of any number of channels is summed as one short vector.
const LANES: usize = 4;

/// Keeps its weights for as long as the sizes stay the same.
#[derive(Default)]
pub struct Resizer {
    /// The crop, and the height and width that it is scaled to.
    task: Option<(Rect, usize, usize)>,
    down: Filter<f32>,
    across: Filter<f32>,
}

impl Resizer {
    /// The layouts differ only in height and width.
    pub fn resize(&mut self, pixels: &[u8], from: Layout, crop: Rect, out: &mut [u8], to: Layout) {
        if (crop.height, crop.width) == (to.height, to.width) {
            let pixel = from.channels * from.sample_bytes;
            let rows = pixels[(crop.top * from.width + crop.left) * pixel..].chunks(from.width * pixel);
            for (out, row) in out.chunks_exact_mut(to.width * pixel).zip(rows) {
                out.copy_from_slice(&row[..out.len()]);
            }
            return;
        }
        let task = Some((crop, to.height, to.width));
        if self.task != task {
            let down = Filter::new(crop.top, crop.height, to.height, 0);
            *self = Self { task, down, across: Filter::new(crop.left, crop.width, to.width, 0) };
        }
        match from.sample_bytes {
            1 => self.run(pixels, from, out, |bits| bits as u8),
            _ => self.run(cast_slice(pixels), from, cast_slice_mut(out), |bits| bits as u16),
        }
    }

    fn run<T: Pod + Into<f32>>(&self, samples: &[T], from: Layout, out: &mut [T], narrow: impl Fn(u32) -> T) {
        // Adding this rounds a float to a whole number and leaves that in its low bits. Unlike `as`, it vectorizes.
        const ROUND: f32 = (3 << 22) as f32;
        let (Self { down, across, .. }, Layout { channels, .. }) = (self, from);
        let (stride, out_stride) = (from.width * channels, across.runs.len() * channels);
        let mut tall = vec![0.0; (across.extent + across.taps) * channels + LANES];
        let mut wide = vec![0.0; out_stride + LANES];
        vectorized(
            #[inline(always)]
            || {
                for (y, out) in out.chunks_exact_mut(out_stride).enumerate() {
                    let Some((top, weights)) = down.run(y) else { return };
                    let rows = &samples[top * stride + across.origin * channels..];
                    sum_rows(rows, stride, weights, &mut tall[..across.extent * channels]);
                    self.sum_pixels(&tall, channels, &mut wide);
                    for (sample, sum) in out.iter_mut().zip(&wide) {
                        *sample = narrow((sum + ROUND).to_bits());
                    }
                }
            },
        );
    }

    /// With constants for the usual sizes, the inner loop unrolls and loses its bounds checks.
    #[inline(always)]
    fn sum_pixels(&self, row: &[f32], channels: usize, sums: &mut [f32]) {
        match (channels, self.across.taps) {
            (3, 2) => self.sum_pixels_of(3, 2, row, sums),
            (3, 3) => self.sum_pixels_of(3, 3, row, sums),
            (3, 4) => self.sum_pixels_of(3, 4, row, sums),
            (3, 5) => self.sum_pixels_of(3, 5, row, sums),
            (3, 6) => self.sum_pixels_of(3, 6, row, sums),
            (3, taps) => self.sum_pixels_of(3, taps, row, sums),
            (_, taps) => self.sum_pixels_of(channels, taps, row, sums),
        }
    }

    /// The lanes beyond `channels` spill into the next pixel, which then overwrites them.
    #[inline(always)]
    fn sum_pixels_of(&self, channels: usize, taps: usize, row: &[f32], sums: &mut [f32]) {
        let windows = self.across.runs.iter().zip(self.across.weights.chunks_exact(taps));
        for (x, (&(left, _), weights)) in windows.enumerate() {
            let window = &row[left as usize * channels..][..(taps - 1) * channels + LANES];
            let mut sum = [0.0; LANES];
            for (tap, weight) in weights.iter().enumerate() {
                for (sum, value) in sum.iter_mut().zip(&window[tap * channels..][..LANES]) {
                    *sum += weight * value;
                }
            }
            sums[x * channels..][..LANES].copy_from_slice(&sum);
        }
    }
}

/// Up to five rows are summed in registers, which is all that a picture shrunk by 2.5 needs.
#[inline(always)]
fn sum_rows<T: Pod + Into<f32>>(rows: &[T], stride: usize, weights: &[f32], sums: &mut [f32]) {
    let used = weights.iter().rposition(|&weight| weight != 0.0).map_or(1, |last| last + 1);
    match used {
        1 => sum_first_rows::<T, 1>(rows, stride, weights, sums),
        2 => sum_first_rows::<T, 2>(rows, stride, weights, sums),
        3 => sum_first_rows::<T, 3>(rows, stride, weights, sums),
        4 => sum_first_rows::<T, 4>(rows, stride, weights, sums),
        _ => sum_first_rows::<T, 5>(rows, stride, weights, sums),
    }
    for (row, &weight) in rows.chunks(stride).zip(&weights[..used]).skip(5) {
        for (sum, &sample) in sums.iter_mut().zip(row) {
            *sum += weight * sample.into();
        }
    }
}

#[inline(always)]
fn sum_first_rows<T: Pod + Into<f32>, const N: usize>(
    samples: &[T],
    stride: usize,
    weights: &[f32],
    sums: &mut [f32],
) {
    let length = sums.len();
    let mut rows = [(&samples[..length], weights[0]); N];
    for (y, row) in rows.iter_mut().enumerate() {
        *row = (&samples[y * stride..][..length], weights[y]);
    }
    for x in 0..length {
        // The compiler drops an addition to the negative zero, and must keep one to the positive.
        let mut sum = -0.0;
        for (row, weight) in rows {
            sum += weight * row[x].into();
        }
        sums[x] = sum;
    }
}
