//! Huffman-coded JPEG with 8-bit samples, sequential or progressive.
//!
//! It gives the same pixels as libjpeg-turbo, and so as Pillow, OpenCV and torchvision, but refuses the damage
//! that those paint grey. libjpeg-turbo itself needs nasm to be fast, and zune-jpeg returns a progressive
//! picture that was cut short as if it were whole.

mod bits;
mod color;
mod frame;
mod huffman;
mod idct;
mod markers;
mod plane;
mod progressive;
mod scan;
mod sequential;
mod standard_tables;
mod upsample;

use std::iter;

use self::frame::Frame;
use self::idct::Block;
use self::markers::Input;
use self::plane::{Plane, ZIGZAG};
use self::scan::Scan;
use self::upsample::Upsampler;
use super::{ImageError, Layout, Result};
use crate::cpu::vectorized;

pub const SIGNATURE: &[u8] = &[0xFF, markers::SOI];

pub fn layout(file: &[u8]) -> Result<Layout> {
    Ok(Frame::read(file)?.layout())
}

/// The segments before the first scan that may hold EXIF or XMP.
pub fn metadata(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut input = Input::new(file);
    let segments = iter::from_fn(move || input.segment().ok());
    (segments.take_while(|&(marker, _)| marker != markers::SOS))
        .filter_map(|(marker, content)| (marker == markers::APP_METADATA).then_some(content))
}

/// Keeps its tables and buffers from one picture to the next.
#[derive(Default)]
pub struct Decoder {
    tables: huffman::Tables,
    planes: [Plane; 4],
    upsamplers: [Upsampler; 4],
    unstuffed: Vec<u8>,
}

impl Decoder {
    /// `out` has the size that `layout` gives.
    pub fn decode(&mut self, file: &[u8], out: &mut [u8]) -> Result<()> {
        let frame = Frame::read(file)?;
        self.tables.start_picture();
        for (plane, component) in self.planes.iter_mut().zip(&frame.components) {
            plane.start_picture(component, frame.progressive);
        }
        self.decode_scans(file, &frame)?;
        for (plane, component) in self.planes.iter_mut().zip(&frame.components) {
            if !plane.is_complete() {
                return Err(ImageError::corrupt("it ends before its last scan"));
            }
            if frame.progressive {
                plane.transform(0, component.blocks_down);
            }
        }
        vectorized(
            #[inline(always)]
            || self.write_pixels(&frame, out),
        );
        Ok(())
    }

    /// Insists on the end marker: without it, the zero padding after a cut would pass for data.
    fn decode_scans(&mut self, file: &[u8], frame: &Frame) -> Result<()> {
        let mut input = Input::new(file);
        let mut quantizers = [None; 4];
        let mut restart_interval = 0;
        loop {
            match input.segment()? {
                (markers::DQT, content) => read_quantizers(content, &mut quantizers)?,
                (markers::DHT, content) => self.tables.read(content)?,
                (markers::DRI, &[high, low]) => restart_interval = u16::from_be_bytes([high, low]).into(),
                (markers::SOS, content) => {
                    let scan = Scan::parse(content, frame, restart_interval)?;
                    for member in &scan.members {
                        let quantizer = &quantizers[frame.components[member.index].quantizer_slot];
                        self.planes[member.index].start_scan(&scan, quantizer.as_ref())?;
                    }
                    self.tables.fill_in_standard()?;
                    let decode = if frame.progressive { progressive::decode } else { sequential::decode };
                    decode(&scan, &self.tables, &mut self.planes, &mut input, &mut self.unstuffed)?;
                }
                (markers::EOI, _) => return Ok(()),
                _ => {}
            }
        }
    }

    #[inline(always)]
    fn write_pixels(&mut self, frame: &Frame, out: &mut [u8]) {
        for (y, pixels) in out.chunks_exact_mut(frame.width * frame.layout().channels).enumerate() {
            let mut rows: [&[u8]; 4] = Default::default();
            let sources = frame.components.iter().zip(&self.planes).zip(&mut self.upsamplers);
            for (row, ((component, plane), upsampler)) in rows.iter_mut().zip(sources) {
                *row = upsampler.row(frame, component, plane, y);
            }
            color::convert(frame.color_space, rows, pixels);
        }
    }
}

fn read_quantizers(mut content: &[u8], quantizers: &mut [Option<Block>; 4]) -> Result<()> {
    let malformed = || ImageError::corrupt("a quantization table is malformed");
    while let Some((&id, rest)) = content.split_first() {
        let entry_bytes = match id {
            0x00..=0x03 => 1,
            0x10..=0x13 => 2,
            _ => return Err(malformed()),
        };
        let entries;
        (entries, content) = rest.split_at_checked(64 * entry_bytes).ok_or_else(malformed)?;
        let quantizer = quantizers[usize::from(id & 3)].insert([0; 64]);
        for (entry, position) in entries.chunks_exact(entry_bytes).zip(ZIGZAG) {
            quantizer[usize::from(position)] =
                entry.iter().fold(0, |value, &byte| value << 8 | i16::from(byte));
        }
    }
    Ok(())
}
