//! The tree of elements (RFC 8794).

use crate::error::Result;
use crate::video::container::bytes::{Bytes, big_endian};
use crate::video::corrupt;

/// A variable-length integer with its length marker still set, and that marker.
fn marked(bytes: &mut Bytes) -> Result<(u64, u64)> {
    let width = bytes.0.first().map_or(1, |first| first.leading_zeros() + 1);
    if width > 8 {
        return Err(corrupt("an element begins with a zero byte"));
    }
    Ok((bytes.uint(width.into())?, 1 << (7 * width)))
}

pub fn number(bytes: &mut Bytes) -> Result<u64> {
    marked(bytes).map(|(value, marker)| value - marker)
}

/// An element's id and the size of its body, which a live recording leaves unknown.
pub fn header(bytes: &mut Bytes) -> Result<(u64, Option<u64>)> {
    let ((id, _), (size, marker)) = (marked(bytes)?, marked(bytes)?);
    Ok((id, Some(size - marker).filter(|&size| size != marker - 1)))
}

/// The elements directly inside another.
pub struct Children<'a>(Vec<(u64, &'a [u8])>);

impl<'a> Children<'a> {
    pub fn of(parent: &'a [u8]) -> Result<Self> {
        let (mut rest, mut children) = (Bytes(parent), Vec::new());
        while !rest.0.is_empty() {
            let (id, size) = header(&mut rest)?;
            children.push((id, rest.take(size.unwrap_or(u64::MAX))?));
        }
        Ok(Self(children))
    }

    pub fn all(&self, id: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter(move |child| child.0 == id).map(|child| child.1)
    }

    pub fn bytes(&self, id: u64) -> Option<&'a [u8]> {
        self.all(id).next()
    }

    pub fn uint(&self, id: u64) -> Option<u64> {
        self.bytes(id).map(big_endian)
    }

    pub fn float(&self, id: u64) -> Option<f64> {
        self.bytes(id).map(|bytes| match bytes.len() {
            4 => f32::from_bits(big_endian(bytes) as u32).into(),
            _ => f64::from_bits(big_endian(bytes)),
        })
    }

    /// The children of a child; none if it is absent.
    pub fn enter(&self, id: u64) -> Result<Self> {
        Self::of(self.bytes(id).unwrap_or_default())
    }
}
