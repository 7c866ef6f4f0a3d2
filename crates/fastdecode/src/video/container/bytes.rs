//! Bounds-checked reading of big-endian fields.

use crate::error::Result;
use crate::video::corrupt;

/// The part of a header that has not been read yet.
#[derive(Clone, Copy, Default)]
pub struct Bytes<'a>(pub &'a [u8]);

impl<'a> Bytes<'a> {
    pub fn take(&mut self, count: u64) -> Result<&'a [u8]> {
        usize::try_from(count)
            .ok()
            .and_then(|count| self.0.split_off(..count))
            .ok_or_else(|| corrupt("a part of its header is shorter than it claims"))
    }

    pub fn skip(&mut self, count: u64) -> Result<&mut Self> {
        self.take(count)?;
        Ok(self)
    }

    /// An unsigned integer of up to 8 bytes.
    pub fn uint(&mut self, width: u64) -> Result<u64> {
        Ok(big_endian(self.take(width)?))
    }

    pub fn u32(&mut self) -> Result<u32> {
        Ok(self.uint(4)? as u32)
    }
}

#[inline]
pub fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
