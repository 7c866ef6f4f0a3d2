//! The tree of boxes.

use crate::error::Result;
use crate::video::container::bytes::Bytes;
use crate::video::corrupt;

pub type Kind = [u8; 4];

/// Reads a box's header and gives its kind and the size of its body. `available` counts from the
/// start of the header to the end of whatever holds the box.
pub fn header(bytes: &mut Bytes, available: u64) -> Result<(Kind, u64)> {
    let (size, kind) = (bytes.u32()?, bytes.u32()?.to_be_bytes());
    let body = match size {
        0 => available.checked_sub(8),
        1 => bytes.uint(8)?.checked_sub(16),
        _ => u64::from(size).checked_sub(8),
    };
    Ok((kind, body.ok_or_else(|| corrupt("a box is smaller than its own header"))?))
}

/// The boxes directly inside another.
pub struct Children<'a>(Vec<(Kind, Bytes<'a>)>);

impl<'a> Children<'a> {
    pub fn of(mut parent: Bytes<'a>) -> Result<Self> {
        let mut children = Vec::new();
        // QuickTime may end a list with four zero bytes.
        while parent.0.len() >= 8 {
            let available = parent.0.len() as u64;
            let (kind, size) = header(&mut parent, available)?;
            children.push((kind, Bytes(parent.take(size)?)));
        }
        Ok(Self(children))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Kind, Bytes<'a>)> {
        self.0.iter().copied()
    }

    pub fn all(&self, kind: &Kind) -> impl Iterator<Item = Bytes<'a>> {
        self.iter().filter(move |(found, _)| found == kind).map(|(_, body)| body)
    }

    pub fn find(&self, kind: &Kind) -> Option<Bytes<'a>> {
        self.all(kind).next()
    }

    pub fn get(&self, kind: &Kind) -> Result<Bytes<'a>> {
        self.find(kind).ok_or_else(|| corrupt(format_args!("its '{}' box is missing", kind.escape_ascii())))
    }

    pub fn enter(&self, kind: &Kind) -> Result<Self> {
        Self::of(self.get(kind)?)
    }
}

/// Reads a full box's version and flags, and gives the width in bytes of its times.
pub fn time_width(body: &mut Bytes) -> Result<u64> {
    Ok(if body.u32()? >> 24 == 1 { 8 } else { 4 })
}

/// The rows of a full box that holds a count and then that many rows of `N` bytes.
pub fn table<const N: usize>(mut body: Bytes<'_>) -> Result<&[[u8; N]]> {
    let count = body.skip(4)?.uint(4)?;
    Ok(body.take(count * N as u64)?.as_chunks().0)
}
