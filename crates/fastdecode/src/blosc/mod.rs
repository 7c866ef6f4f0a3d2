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

use std::fmt::Display;
use std::num::NonZeroUsize;

pub use codec::Codec;
pub use compress::{FrameWriter, Settings, compress};
pub use decompress::BlockTable;
pub use header::HEADER_BYTES;
pub use shuffle::Shuffle;

use crate::error::Error;

/// A frame's own size must fit in a signed 32-bit number.
const MAX_BYTES: usize = i32::MAX as usize - HEADER_BYTES;

/// Less data than this is done before a second thread has started.
fn threads_for(data_bytes: usize, threads: Option<NonZeroUsize>) -> Option<NonZeroUsize> {
    if data_bytes < 1 << 20 { Some(NonZeroUsize::MIN) } else { threads }
}

fn damaged(how: impl Display) -> Error {
    Error::Decode(format!("the blosc frame is {how}. Copy or download it again"))
}

fn unsupported(cause: impl Display) -> Error {
    Error::Decode(format!("{cause}. Write it with Blosc 1 and blosclz, lz4, lz4hc, zlib or zstd"))
}
