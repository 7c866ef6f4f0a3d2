//! The 16 bytes that start a frame.

use super::codec::Codec;
use super::shuffle::Shuffle;
use super::{MAX_BYTES, damaged, unsupported};
use crate::error::Result;

pub const HEADER_BYTES: usize = 16;

/// What every release of Blosc 1 writes in the first byte; Blosc 2 writes more.
const FORMAT_VERSION: u8 = 2;
const CODEC_VERSION: u8 = 1;
const SNAPPY: u8 = 2;

const BYTE_SHUFFLE: u8 = 0x01;
const STORED: u8 = 0x02;
const BIT_SHUFFLE: u8 = 0x04;
const RESERVED: u8 = 0x08;
const UNSPLIT: u8 = 0x10;

pub(super) struct Header {
    pub codec: Codec,
    pub shuffle: Shuffle,
    /// The data follows the header as it is, whatever the other fields say.
    pub stored: bool,
    /// Blocks may be split into one stream for each byte of an item.
    pub split: bool,
    pub typesize: usize,
    pub data_bytes: usize,
    pub block_bytes: usize,
    pub frame_bytes: usize,
}

impl Header {
    /// Reads the first of the `found` bytes, of which the frame may take fewer than all.
    pub fn parse(start: &[u8], found: usize) -> Result<Self> {
        let Some(bytes) = start.first_chunk::<HEADER_BYTES>() else {
            return Err(damaged(format!("cut off: its {found} bytes are less than a header")));
        };
        let [version, codec_version, flags, typesize, ..] = *bytes;
        let size = |field: usize| u32::from_le_bytes(bytes.as_chunks().0[field]) as usize;
        if version != FORMAT_VERSION || flags & RESERVED != 0 || typesize == 0 {
            return Err(unsupported(format!(
                "the buffer starts with \"{}\", so it is not a Blosc 1 frame: it may be Blosc 2, or not compressed",
                bytes[..4].escape_ascii()
            )));
        }
        let stored = flags & STORED != 0;
        let codec = match Codec::ALL.into_iter().find(|codec| codec.format() == flags >> 5) {
            _ if stored => Codec::BloscLz,
            Some(codec) if codec_version == CODEC_VERSION => codec,
            _ => {
                let name = if flags >> 5 == SNAPPY { "snappy" } else { "an unknown codec" };
                return Err(unsupported(format!("the blosc frame uses {name}, which is not supported")));
            }
        };
        let shuffle = match flags {
            _ if flags & BYTE_SHUFFLE != 0 && typesize > 1 => Shuffle::Byte,
            _ if flags & BIT_SHUFFLE != 0 => Shuffle::Bit,
            _ => Shuffle::None,
        };
        let (data_bytes, block_bytes, frame_bytes) = (size(1), size(2), size(3));
        if frame_bytes > found {
            return Err(damaged(format!("cut off: it has {found} of its {frame_bytes} bytes")));
        }
        if data_bytes > MAX_BYTES.min(frame_bytes.saturating_mul(codec.max_ratio())) {
            let how = format!("corrupt: its {frame_bytes} bytes cannot hold the {data_bytes} that it claims");
            return Err(damaged(how));
        }
        let (split, typesize) = (flags & UNSPLIT == 0, usize::from(typesize));
        Ok(Self { codec, shuffle, stored, split, typesize, data_bytes, block_bytes, frame_bytes })
    }

    pub fn to_bytes(&self) -> [u8; HEADER_BYTES] {
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = self.codec.format() << 5
            | flag(self.shuffle == Shuffle::Byte, BYTE_SHUFFLE)
            | flag(self.shuffle == Shuffle::Bit, BIT_SHUFFLE)
            | flag(self.stored, STORED)
            | flag(!self.split, UNSPLIT);
        let [data, block, frame] =
            [self.data_bytes, self.block_bytes, self.frame_bytes].map(|size| (size as u32).to_le_bytes());
        bytemuck::cast([[FORMAT_VERSION, CODEC_VERSION, flags, self.typesize as u8], data, block, frame])
    }

    /// The length of the header and the table of blocks together.
    pub fn head_bytes(&self) -> usize {
        let blocks = if self.stored { 0 } else { self.data_bytes.div_ceil(self.block_bytes.max(1)) };
        HEADER_BYTES + 4 * blocks
    }

    /// How many streams make up a block of this length. The frame does not say; the rule is part of the format.
    pub fn streams_in_block(&self, length: usize) -> usize {
        let is_split =
            self.split && length == self.block_bytes && self.typesize <= 16 && length / self.typesize >= 128;
        if is_split { self.typesize } else { 1 }
    }
}
