//! Antialiased bilinear resize of interleaved samples, each channel by itself.
//!
//! The filter is the one that video uses. Its arithmetic here is `f32`, as 16-bit samples need.

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use super::Layout;
use crate::cpu::vectorized;

/// A pixel of any number of channels is summed as one short vector.
const LANES: usize = 4;

/// Keeps its weights for as long as the sizes stay the same.
#[derive(Default)]
pub struct Resizer {
    down: Axis,
    across: Axis,
}

/// For each output pixel, the first of `taps` inputs and their weights.
#[derive(Default)]
struct Axis {
    inputs: usize,
    taps: usize,
    starts: Vec<usize>,
    weights: Vec<f32>,
}

impl Axis {
    fn prepare(&mut self, inputs: usize, outputs: usize) {
        if (self.inputs, self.starts.len()) == (inputs, outputs) {
            return;
        }
        let step = inputs as f64 / outputs as f64;
        let reach = step.max(1.0);
        let taps = inputs.min((2.0 * reach).ceil() as usize);
        *self = Self { inputs, taps, ..Self::default() };
        for output in 0..outputs {
            let position = (output as f64 + 0.5) * step - 0.5;
            let start = ((position - reach + 1.0) as usize).min(inputs - taps);
            let nearness =
                (start..start + taps).map(|input| (reach - (input as f64 - position).abs()).max(0.0));
            let total: f64 = nearness.clone().sum();
            self.starts.push(start);
            self.weights.extend(nearness.map(|weight| (weight / total) as f32));
        }
    }
}

impl Resizer {
    /// The layouts differ only in height and width.
    pub fn resize(&mut self, pixels: &[u8], from: Layout, out: &mut [u8], to: Layout) {
        self.down.prepare(from.height, to.height);
        self.across.prepare(from.width, to.width);
        match from.sample_bytes {
            1 => self.run(pixels, from.channels, out, |bits| bits as u8),
            _ => self.run(cast_slice(pixels), from.channels, cast_slice_mut(out), |bits| bits as u16),
        }
    }

    fn run<T: Pod + Into<f32>>(
        &self,
        samples: &[T],
        channels: usize,
        out: &mut [T],
        narrow: impl Fn(u32) -> T,
    ) {
        // Adding this rounds a float to a whole number and leaves that in its low bits. Unlike `as`, it vectorizes.
        const ROUND: f32 = (3 << 22) as f32;
        let (stride, out_stride) = (self.across.inputs * channels, self.across.starts.len() * channels);
        let (mut tall, mut wide) = (vec![0.0; stride + LANES], vec![0.0; out_stride + LANES]);
        vectorized(
            #[inline(always)]
            || {
                let windows = self.down.starts.iter().zip(self.down.weights.chunks_exact(self.down.taps));
                for ((&top, weights), out) in windows.zip(out.chunks_exact_mut(out_stride)) {
                    sum_rows(&samples[top * stride..], weights, &mut tall[..stride]);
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
        let windows = self.across.starts.iter().zip(self.across.weights.chunks_exact(taps));
        for (x, (&left, weights)) in windows.enumerate() {
            let window = &row[left * channels..][..(taps - 1) * channels + LANES];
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
fn sum_rows<T: Pod + Into<f32>>(rows: &[T], weights: &[f32], sums: &mut [f32]) {
    let used = weights.iter().rposition(|&weight| weight != 0.0).map_or(1, |last| last + 1);
    match used {
        1 => sum_first_rows::<T, 1>(rows, weights, sums),
        2 => sum_first_rows::<T, 2>(rows, weights, sums),
        3 => sum_first_rows::<T, 3>(rows, weights, sums),
        4 => sum_first_rows::<T, 4>(rows, weights, sums),
        _ => sum_first_rows::<T, 5>(rows, weights, sums),
    }
    for (row, &weight) in rows.chunks_exact(sums.len()).zip(&weights[..used]).skip(5) {
        for (sum, &sample) in sums.iter_mut().zip(row) {
            *sum += weight * sample.into();
        }
    }
}

#[inline(always)]
fn sum_first_rows<T: Pod + Into<f32>, const N: usize>(samples: &[T], weights: &[f32], sums: &mut [f32]) {
    let stride = sums.len();
    let mut rows = [(&samples[..stride], weights[0]); N];
    for (y, row) in rows.iter_mut().enumerate() {
        *row = (&samples[y * stride..][..stride], weights[y]);
    }
    for x in 0..stride {
        // The compiler drops an addition to the negative zero, and must keep one to the positive.
        let mut sum = -0.0;
        for (row, weight) in rows {
            sum += weight * row[x].into();
        }
        sums[x] = sum;
    }
}
