//! Brings a subsampled component to the picture's size, with libjpeg's filter and rounding.
//!
//! A component at half resolution is interpolated: 3/4 of the nearer sample and 1/4 of the farther one.
//! At any other ratio samples are repeated.

use super::frame::{Component, Frame};
use super::plane::Plane;

#[derive(Default)]
pub struct Upsampler {
    /// A row after the vertical step, times 4, with its end samples repeated on either side.
    blended: Vec<u16>,
    row: Vec<u8>,
}

impl Upsampler {
    /// Row `y` of the component at full size.
    #[inline(always)]
    pub fn row<'a>(
        &'a mut self,
        frame: &Frame,
        component: &Component,
        plane: &'a Plane,
        y: usize,
    ) -> &'a [u8] {
        let (full_width, half_width) = (component.h == frame.max_h, 2 * component.h == frame.max_h);
        let (full_height, half_height) = (component.v == frame.max_v, 2 * component.v == frame.max_v);
        if full_width && full_height {
            return &plane.row(y)[..frame.width];
        }
        let interpolate_across = half_width && component.width > 2;
        if interpolate_across && full_height {
            self.widen(plane.row(y), plane.row(y), component.width, [4, 8]);
        } else if half_height && (interpolate_across || full_width) {
            let far = if y.is_multiple_of(2) {
                (y / 2).saturating_sub(1)
            } else {
                (y / 2 + 1).min(component.height - 1)
            };
            let (near, far) = (plane.row(y / 2), plane.row(far));
            if interpolate_across {
                self.widen(near, far, component.width, [8, 7]);
            } else {
                let bias = 1 + (y % 2) as u16;
                self.row.clear();
                self.row
                    .extend(near.iter().zip(far).map(|(&near, &far)| ((blend(near, far) + bias) >> 2) as u8));
            }
        } else {
            let source = plane.row(y * component.v / frame.max_v);
            self.row.resize(frame.width.next_multiple_of(frame.max_h), 0);
            for offset in 0..frame.max_h {
                let samples = source[offset * component.h / frame.max_h..].iter().step_by(component.h);
                for (out, &sample) in self.row[offset..].iter_mut().step_by(frame.max_h).zip(samples) {
                    *out = sample;
                }
            }
        }
        &self.row[..frame.width]
    }

    /// The rounding differs between even and odd pixels so that it has no bias.
    #[inline(always)]
    fn widen(&mut self, near: &[u8], far: &[u8], width: usize, [even_bias, odd_bias]: [u16; 2]) {
        self.blended.resize(near.len() + 2, 0);
        self.row.resize(2 * near.len(), 0);
        for ((out, &near), &far) in self.blended[1..].iter_mut().zip(near).zip(far) {
            *out = blend(near, far);
        }
        self.blended[0] = self.blended[1];
        self.blended[width + 1] = self.blended[width];
        let neighbours = self.blended.iter().zip(&self.blended[1..]).zip(&self.blended[2..]);
        for (out, ((left, centre), right)) in self.row.as_chunks_mut().0.iter_mut().zip(neighbours) {
            let (even, odd) = ((3 * centre + left + even_bias) >> 4, (3 * centre + right + odd_bias) >> 4);
            *out = (even | odd << 8).to_le_bytes();
        }
    }
}

#[inline(always)]
fn blend(near: u8, far: u8) -> u16 {
    3 * u16::from(near) + u16::from(far)
}
