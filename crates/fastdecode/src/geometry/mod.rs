//! Cropping and resizing, as far as video and images share them.

mod filter;

pub use filter::{Filter, Weight};

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    pub top: usize,
    pub left: usize,
    pub height: usize,
    pub width: usize,
}

impl Rect {
    /// `crop`, which must lie in a picture of this size, or else the whole picture.
    pub fn within(picture_height: usize, picture_width: usize, crop: Option<Self>) -> Result<Self> {
        let Some(crop @ Self { top, left, height, width }) = crop else {
            return Ok(Self { top: 0, left: 0, height: picture_height, width: picture_width });
        };
        let fits = |start: usize, length: usize, whole| length > 0 && start.saturating_add(length) <= whole;
        if !fits(top, height, picture_height) || !fits(left, width, picture_width) {
            return Err(Error::Argument(format!(
                "crop ({top}, {left}, {height}, {width}) must be (top, left, height, width) of a \
                 rectangle inside the frame, which is {picture_height} high and {picture_width} wide"
            )));
        }
        Ok(crop)
    }
}
