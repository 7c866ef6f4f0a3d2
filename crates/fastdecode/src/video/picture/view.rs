//! Geometry: which part of a picture is wanted, at what size and which way up.

use crate::error::{Error, Result};
use crate::geometry::Rect;
use crate::video::container::{MAX_SIDE, Orientation};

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

/// Copies `height` rows of `width` RGB pixels, turning them as they go.
pub fn copy_oriented(stored: &[u8], height: usize, width: usize, orientation: Orientation, shown: &mut [u8]) {
    let shown = shown.as_chunks_mut::<3>().0;
    for (y, row) in stored.as_chunks::<3>().0.chunks_exact(width).enumerate() {
        let y = if orientation.mirror_y { height - 1 - y } else { y };
        let (first, step) = if orientation.transpose { (y, height) } else { (y * width, 1) };
        let line = shown[first..].iter_mut().step_by(step);
        if orientation.mirror_x {
            line.zip(row.iter().rev()).for_each(|(to, from)| *to = *from);
        } else {
            line.zip(row).for_each(|(to, from)| *to = *from);
        }
    }
}
