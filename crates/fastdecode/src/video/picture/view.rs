//! Geometry: which part of a picture is wanted, at what size and which way up.

use crate::error::{Error, Result};
use crate::geometry::{Orientation, Rect};
use crate::video::container::MAX_SIDE;

/// A part of a picture, scaled to `height` by `width`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub crop: Rect,
    pub height: usize,
    pub width: usize,
}

impl View {
    pub fn new(picture: (usize, usize), crop: Option<Rect>, size: Option<(usize, usize)>) -> Result<Self> {
        let crop = Rect::within(picture.0, picture.1, crop)?;
        let (height, width) = size.unwrap_or((crop.height, crop.width));
        if ![height, width].iter().all(|side| (1..=MAX_SIDE as usize).contains(side)) {
            return Err(Error::Argument(format!(
                "size ({height}, {width}) must be (height, width), each from 1 to {MAX_SIDE}"
            )));
        }
        Ok(Self { crop, height, width })
    }

    pub fn resizes(&self) -> bool {
        (self.height, self.width) != (self.crop.height, self.crop.width)
    }

    /// This view of the displayed picture, as a view of the stored one of the given size.
    pub fn stored(mut self, orientation: Orientation, height: usize, width: usize) -> Self {
        let crop = &mut self.crop;
        if orientation.transpose {
            *crop = Rect { top: crop.left, left: crop.top, height: crop.width, width: crop.height };
            (self.height, self.width) = (self.width, self.height);
        }
        if orientation.mirror_x {
            crop.left = width - crop.left - crop.width;
        }
        if orientation.mirror_y {
            crop.top = height - crop.top - crop.height;
        }
        self
    }

    /// What this view shows of a picture that fills only `place`, and the top and left of that in the output.
    pub fn within(self, place: Rect) -> Option<(Self, (usize, usize))> {
        let overlap = |(start, length): (usize, usize), (from, extent): (usize, usize), outputs: usize| {
            let (first, stop) = (start.max(from), (start + length).min(from + extent));
            let output = |pixel: usize| (pixel.saturating_sub(start) * outputs + length / 2) / length;
            (output(first) < output(stop))
                .then(|| (first - from, stop - first, output(first), output(stop) - output(first)))
        };
        let (top, high, y, height) =
            overlap((self.crop.top, self.crop.height), (place.top, place.height), self.height)?;
        let (left, wide, x, width) =
            overlap((self.crop.left, self.crop.width), (place.left, place.width), self.width)?;
        Some((Self { crop: Rect { top, left, height: high, width: wide }, height, width }, (y, x)))
    }

    /// The same part of a picture whose size (height, width) is `actual` instead of `declared`.
    pub fn rescaled(mut self, declared: (usize, usize), actual: (usize, usize)) -> Self {
        let scale = |start: usize, length: usize, from: usize, to: usize| {
            let first = start * to / from;
            (first, ((start + length) * to).div_ceil(from) - first)
        };
        let crop = &mut self.crop;
        (crop.top, crop.height) = scale(crop.top, crop.height, declared.0, actual.0);
        (crop.left, crop.width) = scale(crop.left, crop.width, declared.1, actual.1);
        self
    }
}
