//! Reads a frame.

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use super::codec::Decompressor;
use super::header::{HEADER_BYTES, Header};
use super::shuffle::{self, Shuffle};
use super::{Fault, threads_for};
use crate::error::Result;
use crate::parallel;

/// A frame whose header is sound.
pub struct Frame<'a> {
    bytes: &'a [u8],
    header: Header,
    block_offsets: &'a [[u8; 4]],
}

#[derive(Default)]
struct Worker {
    decompressor: Decompressor,
    filtered: Vec<u8>,
    scratch: Vec<u8>,
}

thread_local! {
    /// New buffers and codec state can cost a third of a call, so the calling thread keeps those of all its
    /// workers. Unlike a global pool, this has no lock that a fork could leave held.
    static SPARE_WORKERS: Cell<Vec<Worker>> = const { Cell::new(Vec::new()) };
}
const MAX_SPARE_WORKERS: usize = 8;
/// The longest block that the C library chooses by itself.
const MAX_SPARE_BYTES: usize = 1 << 20;

impl<'a> Frame<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let header = Header::parse(bytes)?;
        let body = &bytes[HEADER_BYTES..];
        let blocks = match header {
            Header { stored: true, data_bytes, .. } => (data_bytes == body.len()).then_some(0),
            Header { data_bytes: 0, .. } => Some(0),
            Header { block_bytes: 0, .. } => None,
            Header { data_bytes, block_bytes, .. } => Some(data_bytes.div_ceil(block_bytes)),
        };
        let block_offsets =
            blocks.and_then(|count| body.as_chunks().0.get(..count)).ok_or(Fault::BlockTable)?;
        Ok(Self { bytes, header, block_offsets })
    }

    pub fn data_bytes(&self) -> usize {
        self.header.data_bytes
    }

    /// `out` holds `data_bytes()`.
    pub fn decompress(&self, out: &mut [u8], threads: Option<NonZeroUsize>) -> Result<()> {
        if self.block_offsets.is_empty() {
            out.copy_from_slice(&self.bytes[HEADER_BYTES..][..out.len()]);
            return Ok(());
        }
        let threads = threads_for(out.len(), threads);
        let jobs = out.chunks_mut(self.header.block_bytes).enumerate().collect();
        let workers = Mutex::new(SPARE_WORKERS.take());
        let idle = || workers.lock().unwrap_or_else(PoisonError::into_inner);
        parallel::try_map(jobs, threads, |(index, out)| {
            let mut worker = idle().pop().unwrap_or_default();
            self.decompress_block(index, out, &mut worker).ok_or(Fault::Block(index))?;
            idle().push(worker);
            Ok(())
        })?;
        let mut spare = std::mem::take(&mut *idle());
        spare.retain(|worker| worker.filtered.len() <= MAX_SPARE_BYTES);
        spare.truncate(MAX_SPARE_WORKERS);
        SPARE_WORKERS.set(spare);
        Ok(())
    }

    fn decompress_block(&self, index: usize, out: &mut [u8], worker: &mut Worker) -> Option<()> {
        let Header { codec, typesize, .. } = self.header;
        let streams = self.streams(index, out.len())?;
        let share = out.len() / streams.len();

        let shuffle = self.header.shuffle.for_block(out.len(), typesize);
        if shuffle == Shuffle::None {
            for (stream, part) in streams.into_iter().zip(out.chunks_exact_mut(share)) {
                if stream.len() == share {
                    part.copy_from_slice(stream);
                } else {
                    worker.decompressor.decompress(codec, stream, part)?;
                }
            }
            return Some(());
        }

        // Streams that were kept as they are, such as the noisy low bytes of floats, are read in place.
        let mut parts = streams;
        if worker.filtered.len() < out.len() {
            worker.filtered = vec![0; out.len()];
        }
        for (part, room) in parts.iter_mut().zip(worker.filtered.chunks_exact_mut(share)) {
            if part.len() != share {
                worker.decompressor.decompress(codec, part, room)?;
                *part = room;
            }
        }
        let items = out.len() / typesize;
        let (out, tail) = out.split_at_mut(items * typesize);
        if let [whole] = parts[..] {
            tail.copy_from_slice(&whole[out.len()..]);
            parts = whole[..out.len()].chunks_exact(items).collect();
        }
        shuffle::undo(shuffle, &parts, out, &mut worker.scratch);
        Some(())
    }

    fn streams(&self, block: usize, length: usize) -> Option<Vec<&'a [u8]>> {
        let count = self.header.streams_in_block(length);
        let offset = u32::from_le_bytes(self.block_offsets[block]) as usize;
        if !length.is_multiple_of(count) || offset < HEADER_BYTES + 4 * self.block_offsets.len() {
            return None;
        }
        let mut rest = self.bytes.get(offset..)?;
        let next = |_| {
            let (&length, after) = rest.split_first_chunk()?;
            let stream;
            (stream, rest) = after.split_at_checked(u32::from_le_bytes(length) as usize)?;
            Some(stream)
        };
        (0..count).map(next).collect()
    }
}
