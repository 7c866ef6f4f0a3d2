//! From whole pictures to the pixels that were asked for.

use bytemuck::{cast_slice, cast_slice_mut};

use super::resize::Resizer;
use super::{Layout, MAX_PIXELS, MAX_SIDE, within_limits};
use crate::error::{Error, Result};
use crate::geometry::Rect;

/// What is done to each picture, in this order.
#[derive(Clone, Copy, Default)]
pub struct Fit {
    pub crop: Option<Rect>,
    /// Height and width.
    pub size: Option<(i64, i64)>,
    pub rgb: bool,
}

impl Fit {
    /// The layout of the result for a picture that holds the crop.
    pub(super) fn result(self, picture: Layout) -> Result<Layout> {
        let (height, width) = match (self.size, self.crop) {
            (Some(size), _) => checked_size(size)?,
            (None, Some(crop)) => (crop.height, crop.width),
            (None, None) => (picture.height, picture.width),
        };
        let (channels, sample_bytes) =
            if self.rgb { (3, 1) } else { (picture.channels, picture.sample_bytes) };
        Ok(Layout { height, width, channels, sample_bytes })
    }
}

fn checked_size(size: (i64, i64)) -> Result<(usize, usize)> {
    match (usize::try_from(size.0), usize::try_from(size.1)) {
        (Ok(height), Ok(width)) if within_limits(height, width) => Ok((height, width)),
        _ => Err(Error::Argument(format!(
            "size {size:?} must be 1 to {MAX_SIDE} a side, and at most {MAX_PIXELS} pixels"
        ))),
    }
}

/// Keeps its weights and its buffer from picture to picture.
#[derive(Default)]
pub struct Fitter {
    resizer: Resizer,
    scaled: Vec<u16>,
}

impl Fitter {
    pub fn fit(&mut self, pixels: &[u8], from: Layout, crop: Rect, out: &mut [u8], to: Layout) {
        let scaled = Layout { height: to.height, width: to.width, ..from };
        if scaled == to {
            return self.resizer.resize(pixels, from, crop, out, to);
        }
        let mut pixels = pixels;
        if scaled != from || (crop.height, crop.width) != (from.height, from.width) {
            let room = room(&mut self.scaled, scaled);
            self.resizer.resize(pixels, from, crop, room, scaled);
            pixels = room;
        }
        match scaled.sample_bytes {
            1 => to_rgb(pixels, scaled.channels, out, |sample| sample),
            _ => to_rgb(cast_slice(pixels), scaled.channels, out, |sample: u16| (sample >> 8) as u8),
        }
    }
}

/// The buffer is of `u16` for the alignment.
pub fn room(buffer: &mut Vec<u16>, layout: Layout) -> &mut [u8] {
    buffer.resize(layout.bytes().div_ceil(2), 0);
    &mut cast_slice_mut(buffer)[..layout.bytes()]
}

/// Repeats grey and drops alpha.
fn to_rgb<T: Copy>(samples: &[T], channels: usize, out: &mut [u8], narrow: impl Fn(T) -> u8) {
    let picks = if channels < 3 { [0, 0, 0] } else { [0, 1, 2] };
    for (rgb, pixel) in out.as_chunks_mut().0.iter_mut().zip(samples.chunks_exact(channels)) {
        *rgb = picks.map(|channel| narrow(pixel[channel]));
    }
}
