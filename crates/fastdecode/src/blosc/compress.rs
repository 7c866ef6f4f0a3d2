//! Writes a frame.

use std::borrow::Cow;
use std::iter;
use std::num::{NonZeroU8, NonZeroUsize};

use super::codec::{Codec, Compressor};
use super::header::{HEADER_BYTES, Header};
use super::shuffle::{self, Shuffle};
use super::{MAX_BYTES, threads_for};
use crate::error::{Error, Result};
use crate::parallel;

/// Long enough for the codecs' windows, and short enough for a block to stay in cache between the two steps.
const BLOCK_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub typesize: NonZeroU8,
    pub codec: Codec,
    /// 0 stores the data as it is; 1 to 9 compress ever harder.
    pub level: u8,
    pub shuffle: Shuffle,
}

#[derive(Default)]
struct BlockEncoder {
    compressor: Compressor,
    filtered: Vec<u8>,
    scratch: Vec<u8>,
    streams: Vec<u8>,
}

/// Writes a frame a piece at a time, for data that is too large to copy whole.
pub struct FrameWriter {
    header: Header,
    level: u8,
    table: Vec<u8>,
    encoder: BlockEncoder,
}

impl FrameWriter {
    pub fn new(data_bytes: usize, settings: Settings) -> Result<Self> {
        require_fit(data_bytes)?;
        let Settings { codec, shuffle, level, .. } = settings;
        let typesize = usize::from(settings.typesize.get());
        // The bit shuffle skips a block unless its items come in eights.
        let whole_groups = data_bytes.min(BLOCK_BYTES) / (8 * typesize) * (8 * typesize);
        let mut header = Header {
            codec,
            shuffle,
            stored: level == 0 || data_bytes == 0,
            split: codec != Codec::Zstd && shuffle != Shuffle::None,
            typesize,
            data_bytes,
            block_bytes: if whole_groups > 0 { whole_groups } else { data_bytes.max(1) },
            frame_bytes: 0,
        };
        header.frame_bytes = header.head_bytes();
        Ok(Self { header, level, table: Vec::new(), encoder: BlockEncoder::default() })
    }

    /// The room to leave for `finish`'s result, before the first piece.
    pub fn head_bytes(&self) -> usize {
        self.header.head_bytes()
    }

    /// Every piece but the last must be a multiple of this long.
    pub fn block_bytes(&self) -> usize {
        self.header.block_bytes
    }

    /// Appends the blocks of the next piece of the data to `out`.
    pub fn compress(&mut self, piece: &[u8], out: &mut Vec<u8>) {
        for block in piece.chunks(self.header.block_bytes) {
            let start = out.len();
            if self.header.stored {
                out.extend_from_slice(block);
            } else {
                out.extend_from_slice(compress_block(&self.header, self.level, block, &mut self.encoder));
            }
            self.count_block(out.len() - start);
        }
    }

    fn count_block(&mut self, length: usize) {
        if !self.header.stored {
            self.table.extend_from_slice(&(self.header.frame_bytes as u32).to_le_bytes());
        }
        self.header.frame_bytes += length;
    }

    /// The header and the table of blocks.
    pub fn finish(self) -> Result<Vec<u8>> {
        require_fit(self.header.frame_bytes - HEADER_BYTES)?;
        Ok([&self.header.to_bytes()[..], &self.table].concat())
    }
}

/// A frame in pieces, so that it is copied only once, to where it will stay. It is the same for any number of
/// threads, and at most 16 bytes longer than `data`.
pub fn compress(
    data: &[u8],
    settings: Settings,
    threads: Option<NonZeroUsize>,
) -> Result<Vec<Cow<'_, [u8]>>> {
    let mut writer = FrameWriter::new(data.len(), settings)?;
    let stored_bytes = HEADER_BYTES + data.len();
    if !writer.header.stored {
        let jobs = data.chunks(writer.block_bytes()).collect();
        let blocks = parallel::try_map_with(jobs, threads_for(data.len(), threads), |encoder, block| {
            Ok(compress_block(&writer.header, writer.level, block, encoder).to_vec())
        })?;
        blocks.iter().for_each(|block| writer.count_block(block.len()));
        if writer.header.frame_bytes < stored_bytes {
            return Ok(iter::once(writer.finish()?).chain(blocks).map(Cow::Owned).collect());
        }
    }
    let header = Header { stored: true, frame_bytes: stored_bytes, ..writer.header };
    Ok(vec![header.to_bytes().to_vec().into(), data.into()])
}

fn require_fit(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(Error::Argument(format!(
            "a blosc frame holds at most {MAX_BYTES} bytes, not {bytes}. Compress the data in parts"
        )));
    }
    Ok(())
}

fn compress_block<'w>(header: &Header, level: u8, block: &[u8], encoder: &'w mut BlockEncoder) -> &'w [u8] {
    let filtered = match header.shuffle.for_block(block.len(), header.typesize) {
        Shuffle::None => block,
        shuffle => {
            encoder.filtered.resize(block.len(), 0);
            shuffle::apply(shuffle, header.typesize, block, &mut encoder.filtered, &mut encoder.scratch);
            &encoder.filtered
        }
    };
    let out = &mut encoder.streams;
    out.clear();
    for part in filtered.chunks(block.len() / header.streams_in_block(block.len())) {
        let start = out.len();
        out.extend_from_slice(&[0; 4]);
        encoder.compressor.compress(header.codec, level, part, out);
        let length = (out.len() - start - 4) as u32;
        out[start..][..4].copy_from_slice(&length.to_le_bytes());
    }
    out
}
