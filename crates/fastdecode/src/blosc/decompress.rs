//! Reads a frame, or the blocks that hold a part of its data.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::codec::Decompressor;
use super::header::{HEADER_BYTES, Header};
use super::shuffle::{self, Shuffle};
use super::{damaged, threads_for};
use crate::error::{Error, Result};
use crate::parallel;

/// The header of a frame, and where each of its blocks starts.
pub struct BlockTable {
    header: Header,
    offsets: Vec<usize>,
}

#[derive(Default)]
struct BlockDecoder {
    decompressor: Decompressor,
    filtered: Vec<u8>,
    scratch: Vec<u8>,
}

thread_local! {
    /// New buffers and codec state can cost a third of a call, so the calling thread keeps those of all its
    /// decoders. Unlike a global pool, this has no lock that a fork could leave held.
    static SPARE_DECODERS: Cell<Vec<BlockDecoder>> = const { Cell::new(Vec::new()) };
}
const MAX_SPARE_DECODERS: usize = 8;
/// The longest block that the C library chooses by itself.
const MAX_SPARE_BYTES: usize = 1 << 20;

fn bad_table() -> Error {
    damaged("corrupt: its blocks do not match its size")
}

impl BlockTable {
    /// The table of a buffer that holds one whole frame and nothing else.
    pub fn of_frame(frame: &[u8]) -> Result<Self> {
        let found = frame.len();
        let stated = Header::parse(frame, found)?.frame_bytes;
        if stated < found {
            return Err(Error::Decode(format!(
                "the blosc frame ends after {stated} of the buffer's {found} bytes. Pass one frame and nothing else"
            )));
        }
        Self::parse(frame, found)
    }

    /// How many bytes `parse` needs, judged by the first 16 of the `found` that there are.
    pub fn head_bytes(start: &[u8], found: usize) -> Result<usize> {
        let header = Header::parse(start, found)?;
        let is_sound = match header {
            Header { stored: true, data_bytes, frame_bytes, .. } => HEADER_BYTES + data_bytes == frame_bytes,
            Header { data_bytes: 1.., block_bytes: 0, .. } => false,
            _ => header.head_bytes() <= header.frame_bytes,
        };
        is_sound.then(|| header.head_bytes()).ok_or_else(bad_table)
    }

    pub fn parse(head: &[u8], found: usize) -> Result<Self> {
        let table = head.get(HEADER_BYTES..Self::head_bytes(head, found)?).ok_or_else(bad_table)?;
        let offsets = table.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes) as usize).collect();
        Ok(Self { header: Header::parse(head, found)?, offsets })
    }

    pub fn data_bytes(&self) -> usize {
        self.header.data_bytes
    }

    /// For a range within the data: that range widened to whole blocks, and the bytes of the frame that hold it.
    pub fn locate(&self, wanted: Range<usize>) -> (Range<usize>, Range<usize>) {
        let Header { block_bytes, data_bytes, frame_bytes, .. } = self.header;
        if wanted.is_empty() {
            return (wanted, 0..0);
        }
        if self.offsets.is_empty() {
            return (wanted.clone(), HEADER_BYTES + wanted.start..HEADER_BYTES + wanted.end);
        }
        let (first, stop) = (wanted.start / block_bytes, wanted.end.div_ceil(block_bytes));
        // Threads write their blocks in any order.
        let starts = self.offsets[first..stop].iter();
        let (low, last) = starts.fold((frame_bytes, 0), |(low, last), &at| (low.min(at), last.max(at)));
        let high = self.offsets.iter().copied().filter(|&at| at > last).fold(frame_bytes, usize::min);
        (first * block_bytes..data_bytes.min(stop * block_bytes), low..high)
    }

    /// Fills `out` with the whole blocks from `data_start` on. `bytes` are those of the frame from `bytes_start` on.
    pub fn decompress(
        &self,
        bytes: &[u8],
        bytes_start: usize,
        data_start: usize,
        out: &mut [u8],
        threads: Option<NonZeroUsize>,
    ) -> Result<()> {
        let from = |offset: usize| bytes.get(offset.checked_sub(bytes_start)?..);
        if out.is_empty() {
            return Ok(());
        }
        if self.offsets.is_empty() {
            let stored = from(HEADER_BYTES + data_start).and_then(|rest| rest.get(..out.len()));
            out.copy_from_slice(stored.ok_or_else(bad_table)?);
            return Ok(());
        }
        let (threads, block_bytes) = (threads_for(out.len(), threads), self.header.block_bytes);
        let jobs = (data_start / block_bytes..).zip(out.chunks_mut(block_bytes)).collect();
        let decoders = Mutex::new(SPARE_DECODERS.take());
        let idle = || decoders.lock().unwrap_or_else(PoisonError::into_inner);
        parallel::try_map(jobs, threads, |(index, out): (usize, &mut [u8])| {
            let mut decoder = idle().pop().unwrap_or_default();
            let offset = self.offsets[index];
            let block = from(offset).filter(|_| offset >= self.header.head_bytes());
            block
                .and_then(|block| self.decompress_block(block, out, &mut decoder))
                .ok_or_else(|| damaged(format!("corrupt in block {index}")))?;
            idle().push(decoder);
            Ok(())
        })?;
        let mut spare = std::mem::take(&mut *idle());
        spare.retain(|decoder| decoder.filtered.len() <= MAX_SPARE_BYTES);
        spare.truncate(MAX_SPARE_DECODERS);
        SPARE_DECODERS.set(spare);
        Ok(())
    }

    fn decompress_block(&self, block: &[u8], out: &mut [u8], decoder: &mut BlockDecoder) -> Option<()> {
        let Header { codec, typesize, .. } = self.header;
        let streams = self.streams(block, out.len())?;
        let share = out.len() / streams.len();

        let shuffle = self.header.shuffle.for_block(out.len(), typesize);
        if shuffle == Shuffle::None {
            for (stream, part) in streams.into_iter().zip(out.chunks_exact_mut(share)) {
                if stream.len() == share {
                    part.copy_from_slice(stream);
                } else {
                    decoder.decompressor.decompress(codec, stream, part)?;
                }
            }
            return Some(());
        }

        // Streams that were kept as they are, such as the noisy low bytes of floats, are read in place.
        let mut parts = streams;
        if decoder.filtered.len() < out.len() {
            decoder.filtered = vec![0; out.len()];
        }
        for (part, room) in parts.iter_mut().zip(decoder.filtered.chunks_exact_mut(share)) {
            if part.len() != share {
                decoder.decompressor.decompress(codec, part, room)?;
                *part = room;
            }
        }
        let items = out.len() / typesize;
        let (out, tail) = out.split_at_mut(items * typesize);
        if let [whole] = parts[..] {
            tail.copy_from_slice(&whole[out.len()..]);
            parts = whole[..out.len()].chunks_exact(items).collect();
        }
        shuffle::undo(shuffle, &parts, out, &mut decoder.scratch);
        Some(())
    }

    /// The streams of the block that `rest` starts with.
    fn streams<'a>(&self, mut rest: &'a [u8], length: usize) -> Option<Vec<&'a [u8]>> {
        let count = self.header.streams_in_block(length);
        if !length.is_multiple_of(count) {
            return None;
        }
        let next = |_| {
            let (&length, after) = rest.split_first_chunk()?;
            let stream;
            (stream, rest) = after.split_at_checked(u32::from_le_bytes(length) as usize)?;
            Some(stream)
        };
        (0..count).map(next).collect()
    }
}
