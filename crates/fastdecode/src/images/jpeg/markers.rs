//! The outer layer of a JPEG file: marker segments (ITU-T T.81, annex B).

use crate::images::{ImageError, Result};

pub const SOF_BASELINE: u8 = 0xC0;
pub const SOF_PROGRESSIVE: u8 = 0xC2;
pub const DHT: u8 = 0xC4;
pub const RST0: u8 = 0xD0;
pub const RST7: u8 = 0xD7;
pub const SOI: u8 = 0xD8;
pub const EOI: u8 = 0xD9;
pub const SOS: u8 = 0xDA;
pub const DQT: u8 = 0xDB;
pub const DRI: u8 = 0xDD;
pub const APP_JFIF: u8 = 0xE0;
pub const APP_METADATA: u8 = 0xE1;
pub const APP_ADOBE: u8 = 0xEE;

/// The part of a file that is not read yet.
pub struct Input<'a> {
    rest: &'a [u8],
}

impl<'a> Input<'a> {
    pub fn new(file: &'a [u8]) -> Self {
        Self { rest: file.strip_prefix(&[0xFF, SOI]).unwrap_or(file) }
    }

    /// The next marker. Stray bytes before it hold no pixels, and cameras do write them.
    pub fn marker(&mut self) -> Result<u8> {
        let at = self.rest.windows(2).position(|pair| pair[0] == 0xFF && !matches!(pair[1], 0 | 0xFF));
        let at = at.ok_or(ImageError::CutOff)?;
        let marker = self.rest[at + 1];
        self.rest = &self.rest[at + 2..];
        Ok(marker)
    }

    /// The next marker and its content. Errors on markers that this decoder must not step over.
    pub fn segment(&mut self) -> Result<(u8, &'a [u8])> {
        let marker = self.marker()?;
        match marker {
            EOI | RST0..=RST7 => return Ok((marker, &[])),
            0xC3 | 0xF7 => return Err(ImageError::Unsupported("lossless JPEG")),
            0xC5..=0xC7 | 0xDE => return Err(ImageError::Unsupported("hierarchical JPEG")),
            0xC9..=0xCF => return Err(ImageError::Unsupported("arithmetic-coded JPEG")),
            SOI | ..SOF_BASELINE => return Err(ImageError::corrupt("a marker is out of place")),
            _ => {}
        }
        let length = usize::from(u16::from_be_bytes(*self.rest.first_chunk().ok_or(ImageError::CutOff)?));
        let (segment, rest) = self.rest.split_at_checked(length).ok_or(ImageError::CutOff)?;
        self.rest = rest;
        let content = segment.get(2..).ok_or_else(|| ImageError::corrupt("a segment has no length"))?;
        Ok((marker, content))
    }

    /// Replaces `out` with the entropy-coded bytes up to the next marker, without their stuffing.
    pub fn unstuff(&mut self, out: &mut Vec<u8>) -> Result<()> {
        out.clear();
        loop {
            let at = memchr::memchr(0xFF, self.rest).ok_or(ImageError::CutOff)?;
            let fill = self.rest[at..].iter().position(|&byte| byte != 0xFF).ok_or(ImageError::CutOff)?;
            if self.rest[at + fill] != 0 {
                out.extend_from_slice(&self.rest[..at]);
                self.rest = &self.rest[at..];
                return Ok(());
            }
            out.extend_from_slice(&self.rest[..=at]);
            self.rest = &self.rest[at + fill + 1..];
        }
    }
}
