//! JPEG, PNG and raw pictures to arrays.
//!
//! `batch` reads all headers and settles the shape of the result; then, for each image, `jpeg` or `png`
//! decodes, `exif` says how to turn it upright, and `resize` crops and scales.

mod batch;
mod exif;
mod jpeg;
mod png;
mod resize;

pub use batch::{Batch, Fit};

use crate::error::Error;

const MAX_SIDE: usize = 65_535;
const MAX_PIXELS: usize = 1 << 27;

/// The shape of one image, whose samples lie row by row and pixel by pixel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
    pub sample_bytes: usize,
}

impl Layout {
    pub fn bytes(self) -> usize {
        self.height * self.width * self.channels * self.sample_bytes
    }

    /// Refuses a header before anything is allocated for it. Its format needs `least_bytes` for such a picture.
    fn check(self, least_bytes: usize, file_bytes: usize) -> Result<()> {
        let Self { height, width, .. } = self;
        if !within_limits(height, width) {
            return Err(ImageError::OverLimit { height, width });
        }
        if file_bytes < least_bytes {
            let cause = format!("{file_bytes} bytes cannot hold a picture {height} high and {width} wide");
            return Err(ImageError::Corrupt(cause));
        }
        Ok(())
    }
}

fn within_limits(height: usize, width: usize) -> bool {
    [height, width].iter().all(|side| (1..=MAX_SIDE).contains(side)) && height * width <= MAX_PIXELS
}

type Result<T> = std::result::Result<T, ImageError>;

/// Why one image cannot be decoded.
enum ImageError {
    Empty,
    NotAnImage { start: Vec<u8> },
    CutOff,
    Corrupt(String),
    Unsupported(&'static str),
    OverLimit { height: usize, width: usize },
}

impl ImageError {
    fn corrupt(cause: &str) -> Self {
        Self::Corrupt(cause.to_owned())
    }

    fn in_image(self, index: usize) -> Error {
        const COPY_AGAIN: &str = "Copy or download it again, or leave it out";
        let message = match self {
            Self::Empty => format!("is empty. {COPY_AGAIN}"),
            Self::NotAnImage { start } => format!(
                "is neither JPEG nor PNG: it starts with \"{}\". Pass the bytes of a file in one of these formats",
                start.escape_ascii()
            ),
            Self::CutOff => format!("is cut off. {COPY_AGAIN}"),
            Self::Corrupt(cause) => format!("is corrupt: {cause}. {COPY_AGAIN}"),
            Self::Unsupported(kind) => format!("is {kind}, which is not supported. Convert it to PNG"),
            Self::OverLimit { height, width } => format!(
                "claims to be {height} high and {width} wide; the limits are 1 to {MAX_SIDE} a side and \
                 {MAX_PIXELS} pixels. If it is not corrupt, scale it down"
            ),
        };
        Error::Decode(format!("image {index} {message}"))
    }
}
