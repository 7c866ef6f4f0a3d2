//! Reads a frame.

use std::num::NonZeroUsize;

use super::codec;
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
    filtered: Vec<u8>,
    scratch: Vec<u8>,
}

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
        parallel::try_map_with(jobs, threads, |worker, (index, out)| {
            Ok(self.decompress_block(index, out, worker).ok_or(Fault::Block(index))?)
        })?;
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
                    codec::decompress(codec, stream, part)?;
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
                codec::decompress(codec, part, room)?;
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
