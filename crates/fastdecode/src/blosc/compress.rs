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
struct Worker {
    compressor: Compressor,
    filtered: Vec<u8>,
    scratch: Vec<u8>,
    streams: Vec<u8>,
}

/// A frame in pieces, so that it is copied only once, to where it will stay.
pub struct Compressed<'a> {
    /// The header and the offsets of the blocks.
    head: Vec<u8>,
    body: Vec<Cow<'a, [u8]>>,
}

impl Compressed<'_> {
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        iter::once(&*self.head).chain(self.body.iter().map(AsRef::as_ref))
    }
}

/// Writes a frame a piece at a time, for data that is too large to copy whole.
pub struct FrameWriter {
    header: Header,
    level: u8,
    table: Vec<u8>,
    worker: Worker,
}

impl FrameWriter {
    pub fn new(data_bytes: usize, settings: Settings) -> Result<Self> {
        let mut header = header_for(data_bytes, settings)?;
        header.stored = settings.level == 0 || data_bytes == 0;
        header.frame_bytes = header.head_bytes();
        Ok(Self { header, level: settings.level, table: Vec::new(), worker: Worker::default() })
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
            let mut bytes = block;
            if !self.header.stored {
                self.table.extend_from_slice(&(self.header.frame_bytes as u32).to_le_bytes());
                bytes = compress_block(&self.header, self.level, block, &mut self.worker);
            }
            self.header.frame_bytes += bytes.len();
            out.extend_from_slice(bytes);
        }
    }

    /// The header and the table of blocks.
    pub fn finish(self) -> Result<Vec<u8>> {
        require_fit(self.header.frame_bytes - HEADER_BYTES)?;
        Ok([&self.header.to_bytes()[..], &self.table].concat())
    }
}

/// The frame is the same for any number of threads, and at most 16 bytes longer than `data`.
pub fn compress(data: &[u8], settings: Settings, threads: Option<NonZeroUsize>) -> Result<Compressed<'_>> {
    let (mut header, level) = (header_for(data.len(), settings)?, settings.level);
    if level > 0 {
        let jobs = data.chunks(header.block_bytes).collect();
        let blocks = parallel::try_map_with(jobs, threads_for(data.len(), threads), |worker, block| {
            Ok(compress_block(&header, level, block, worker).to_vec())
        })?;
        header.frame_bytes = HEADER_BYTES + blocks.iter().map(|block| 4 + block.len()).sum::<usize>();
        if header.frame_bytes < HEADER_BYTES + data.len() {
            return Ok(assemble(&header, blocks));
        }
    }
    (header.stored, header.frame_bytes) = (true, HEADER_BYTES + data.len());
    Ok(Compressed { head: header.to_bytes().into(), body: vec![data.into()] })
}

fn require_fit(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(Error::Argument(format!(
            "a blosc frame holds at most {MAX_BYTES} bytes, not {bytes}. Compress the data in parts"
        )));
    }
    Ok(())
}

fn header_for(data_bytes: usize, settings: Settings) -> Result<Header> {
    require_fit(data_bytes)?;
    let Settings { codec, shuffle, .. } = settings;
    let typesize = usize::from(settings.typesize.get());
    // The bit shuffle skips a block unless its items come in eights.
    let whole_groups = data_bytes.min(BLOCK_BYTES) / (8 * typesize) * (8 * typesize);
    Ok(Header {
        codec,
        shuffle,
        stored: false,
        split: codec != Codec::Zstd && shuffle != Shuffle::None,
        typesize,
        data_bytes,
        block_bytes: if whole_groups > 0 { whole_groups } else { data_bytes.max(1) },
        frame_bytes: 0,
    })
}

fn compress_block<'w>(header: &Header, level: u8, block: &[u8], worker: &'w mut Worker) -> &'w [u8] {
    let filtered = match header.shuffle.for_block(block.len(), header.typesize) {
        Shuffle::None => block,
        shuffle => {
            worker.filtered.resize(block.len(), 0);
            shuffle::apply(shuffle, header.typesize, block, &mut worker.filtered, &mut worker.scratch);
            &worker.filtered
        }
    };
    let out = &mut worker.streams;
    out.clear();
    for part in filtered.chunks(block.len() / header.streams_in_block(block.len())) {
        let start = out.len();
        out.extend_from_slice(&[0; 4]);
        worker.compressor.compress(header.codec, level, part, out);
        let length = (out.len() - start - 4) as u32;
        out[start..][..4].copy_from_slice(&length.to_le_bytes());
    }
    out
}

fn assemble(header: &Header, blocks: Vec<Vec<u8>>) -> Compressed<'static> {
    let mut head = header.to_bytes().to_vec();
    let mut offset = HEADER_BYTES + 4 * blocks.len();
    for block in &blocks {
        head.extend_from_slice(&(offset as u32).to_le_bytes());
        offset += block.len();
    }
    Compressed { head, body: blocks.into_iter().map(Cow::Owned).collect() }
}
