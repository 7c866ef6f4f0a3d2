//! Blosc's filters, which regroup a block so that similar bytes lie together.
//!
//! The byte shuffle makes one plane of the first bytes of all items, one of the second bytes, and so on. The bit
//! shuffle also splits each plane into 8 rows, one for each bit. Bytes after the last whole item stay as they are.

use super::transpose::{interleave, interleave_bits, separate, separate_bits};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shuffle {
    None,
    Byte,
    Bit,
}

/// The bit shuffle's two steps work on about this many bytes at a time, which stay in the first-level cache.
const TILE_BYTES: usize = 16 << 10;

impl Shuffle {
    /// The filter that a block of this length really gets.
    pub fn for_block(self, length: usize, typesize: usize) -> Self {
        let items = length / typesize;
        match self {
            Self::Byte if items > 0 && typesize > 1 => self,
            Self::Bit if items > 0 && items.is_multiple_of(8) => self,
            _ => Self::None,
        }
    }
}

/// Filters a block. `shuffle` comes from `for_block`.
pub fn apply(shuffle: Shuffle, typesize: usize, block: &[u8], out: &mut [u8], scratch: &mut Vec<u8>) {
    let items = block.len() / typesize;
    let (body, tail) = block.split_at(items * typesize);
    let (out, out_tail) = out.split_at_mut(body.len());
    out_tail.copy_from_slice(tail);
    match shuffle {
        Shuffle::None => out.copy_from_slice(body),
        Shuffle::Byte => separate(body, typesize, out),
        Shuffle::Bit => {
            scratch.resize(body.len(), 0);
            separate(body, typesize, scratch);
            for (plane, rows) in scratch.chunks_exact(items).zip(out.chunks_exact_mut(items)) {
                separate_bits(plane, rows);
            }
        }
    }
}

/// Restores the whole items of a block from its planes, which need not lie together.
pub fn undo(shuffle: Shuffle, planes: &[&[u8]], out: &mut [u8], scratch: &mut Vec<u8>) {
    if shuffle != Shuffle::Bit {
        return interleave(planes, out);
    }
    let typesize = planes.len();
    let row_length = planes[0].len() / 8;
    let tile_items = (TILE_BYTES / typesize).next_multiple_of(256);
    for (number, tile) in out.chunks_mut(tile_items * typesize).enumerate() {
        let items = tile.len() / typesize;
        let rows = |plane: usize| -> [&[u8]; 8] {
            std::array::from_fn(|bit| {
                &planes[plane][bit * row_length + number * tile_items / 8..][..items / 8]
            })
        };
        if typesize == 1 {
            interleave_bits(rows(0), tile);
            continue;
        }
        scratch.resize(tile.len(), 0);
        for (plane, bytes) in scratch.chunks_exact_mut(items).enumerate() {
            interleave_bits(rows(plane), bytes);
        }
        interleave(&scratch.chunks_exact(items).collect::<Vec<_>>(), tile);
    }
}
