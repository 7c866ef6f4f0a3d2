//! Blosc 1 frames, as python-blosc, numcodecs and the HDF5 filter write them.
//!
//! After the `header` comes the offset of each block. A block is filtered by `shuffle` and then stored as one or
//! more streams, each a 32-bit length and the output of a `codec`; a stream that did not shrink is kept as it is.

mod blosclz;
mod codec;
mod compress;
mod decompress;
mod header;
mod shuffle;
mod transpose;

use std::num::NonZeroUsize;

pub use codec::Codec;
pub use compress::{Compressed, FrameWriter, Settings, compress};
pub use decompress::{BlockTable, Frame};
pub use header::HEADER_BYTES;
pub use shuffle::Shuffle;

use crate::error::Error;

/// A frame's own size must fit in a signed 32-bit number.
const MAX_BYTES: usize = i32::MAX as usize - HEADER_BYTES;

/// Less data than this is done before a second thread has started.
fn threads_for(data_bytes: usize, threads: Option<NonZeroUsize>) -> Option<NonZeroUsize> {
    if data_bytes < 1 << 20 { Some(NonZeroUsize::MIN) } else { threads }
}

/// Why a frame cannot be read.
enum Fault {
    NoHeader { found: usize },
    NotVersionOne { start: [u8; 4] },
    Codec(&'static str),
    Length { stated: usize, found: usize },
    Absurd { claimed: usize, found: usize },
    BlockTable,
    Block(usize),
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        const COPY_AGAIN: &str = "Copy or download it again";
        const WRITE_AGAIN: &str = "Write it with Blosc 1 and blosclz, lz4, lz4hc, zlib or zstd";
        Self::Decode(match fault {
            Fault::NoHeader { found } => {
                format!("the blosc frame is cut off: its {found} bytes are less than a header. {COPY_AGAIN}")
            }
            Fault::NotVersionOne { start } => format!(
                "the buffer starts with \"{}\", so it is not a Blosc 1 frame: it may be Blosc 2, or not compressed. {WRITE_AGAIN}",
                start.escape_ascii()
            ),
            Fault::Codec(name) => {
                format!("the blosc frame uses {name}, which is not supported. {WRITE_AGAIN}")
            }
            Fault::Length { stated, found } if found < stated => {
                format!("the blosc frame is cut off: it has {found} of its {stated} bytes. {COPY_AGAIN}")
            }
            Fault::Length { stated, found } => {
                format!(
                    "the blosc frame ends after {stated} of the buffer's {found} bytes. Pass one frame and nothing else"
                )
            }
            Fault::Absurd { claimed, found } => {
                format!(
                    "the blosc frame is corrupt: its {found} bytes cannot hold the {claimed} that it claims. {COPY_AGAIN}"
                )
            }
            Fault::BlockTable => {
                format!("the blosc frame is corrupt: its blocks do not match its size. {COPY_AGAIN}")
            }
            Fault::Block(index) => format!("the blosc frame is corrupt in block {index}. {COPY_AGAIN}"),
        })
    }
}
