//! The frame header: the picture's size, its components and what their values mean.

use super::markers::{self, Input};
use crate::images::{ImageError, Layout, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum ColorSpace {
    Grey,
    YCbCr,
    Rgb,
    Cmyk,
    Ycck,
}

pub struct Component {
    pub id: u8,
    pub quantizer_slot: usize,
    /// Blocks across and down in one minimum coded unit (MCU).
    pub h: usize,
    pub v: usize,
    /// Size in samples, after subsampling.
    pub width: usize,
    pub height: usize,
    /// Size in blocks, padded to whole MCUs and to the pairs in which blocks are transformed.
    pub blocks_across: usize,
    pub blocks_down: usize,
}

pub struct Frame {
    pub width: usize,
    pub height: usize,
    pub progressive: bool,
    pub color_space: ColorSpace,
    pub components: Vec<Component>,
    pub max_h: usize,
    pub max_v: usize,
}

impl Frame {
    /// Reads the segments that come before the first scan.
    pub fn read(file: &[u8]) -> Result<Self> {
        let mut input = Input::new(file);
        let (mut header, mut jfif, mut adobe_transform) = (None, false, None);
        loop {
            match input.segment()? {
                (markers::SOF_BASELINE..=markers::SOF_PROGRESSIVE, _) if header.is_some() => {
                    return Err(ImageError::corrupt("it has two frame headers"));
                }
                segment @ (markers::SOF_BASELINE..=markers::SOF_PROGRESSIVE, _) => header = Some(segment),
                (markers::APP_JFIF, content) => jfif |= content.starts_with(b"JFIF\0"),
                (markers::APP_ADOBE, content) if content.starts_with(b"Adobe") => {
                    adobe_transform = content.get(11).copied();
                }
                (markers::SOS | markers::EOI, _) => break,
                _ => {}
            }
        }
        let (marker, content) = header.ok_or_else(|| ImageError::corrupt("it has no frame header"))?;
        let frame = Self::parse(content, marker == markers::SOF_PROGRESSIVE, jfif, adobe_transform)?;
        // Every block takes one bit at the least.
        let blocks: usize = frame.components.iter().map(|c| c.width.div_ceil(8) * c.height.div_ceil(8)).sum();
        frame.layout().check(blocks / 8, file.len())?;
        Ok(frame)
    }

    fn parse(content: &[u8], progressive: bool, jfif: bool, adobe_transform: Option<u8>) -> Result<Self> {
        let malformed = || ImageError::corrupt("its frame header is malformed");
        let (&[precision, h1, h0, w1, w0, count], rest) =
            content.split_first_chunk().ok_or_else(malformed)?;
        let height = usize::from(u16::from_be_bytes([h1, h0]));
        let width = usize::from(u16::from_be_bytes([w1, w0]));
        if precision != 8 {
            return Err(ImageError::Unsupported("JPEG with other than 8 bits per sample"));
        }
        if rest.len() != 3 * usize::from(count) {
            return Err(malformed());
        }
        let (specs, _) = rest.as_chunks::<3>();
        let color_space = match (specs, adobe_transform) {
            ([_], _) => ColorSpace::Grey,
            ([_, _, _], _) if jfif => ColorSpace::YCbCr,
            ([_, _, _], Some(0)) | ([[b'R', ..], [b'G', ..], [b'B', ..]], None) => ColorSpace::Rgb,
            ([_, _, _], _) => ColorSpace::YCbCr,
            ([_, _, _, _], None | Some(0)) => ColorSpace::Cmyk,
            ([_, _, _, _], _) => ColorSpace::Ycck,
            _ => return Err(ImageError::Unsupported("JPEG with other than 1, 3 or 4 components")),
        };

        let mut sampling = Vec::with_capacity(specs.len());
        for &[_, factors, slot] in specs {
            let (h, v) = (usize::from(factors >> 4), usize::from(factors & 15));
            if !(1..=4).contains(&h) || !(1..=4).contains(&v) || slot > 3 {
                return Err(malformed());
            }
            // Factors are relative, so those of a lone component say nothing.
            sampling.push(if count == 1 { (1, 1) } else { (h, v) });
        }
        let (max_h, max_v) = sampling.iter().fold((1, 1), |max, &(h, v)| (h.max(max.0), v.max(max.1)));
        let components = specs.iter().zip(sampling).map(|(&[id, _, slot], (h, v))| Component {
            id,
            quantizer_slot: slot.into(),
            h,
            v,
            width: (width * h).div_ceil(max_h),
            height: (height * v).div_ceil(max_v),
            blocks_across: (width.div_ceil(8 * max_h) * h).next_multiple_of(2),
            blocks_down: height.div_ceil(8 * max_v) * v,
        });
        Ok(Self { width, height, progressive, color_space, components: components.collect(), max_h, max_v })
    }

    pub fn layout(&self) -> Layout {
        let channels = if self.color_space == ColorSpace::Grey { 1 } else { 3 };
        Layout { height: self.height, width: self.width, channels, sample_bytes: 1 }
    }
}
