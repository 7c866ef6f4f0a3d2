//! Frame-exact random access to video.
//!
//! `container` lists the samples of a file, `index` puts them in display order, `cursor` drives a
//! decoder to the frames that are wanted, and `picture` turns those into RGB. `cache` keeps
//! indexes and cursors between calls, and `reader` ties it all together. `coded` hashes and inspects
//! samples, with `headers` and `bitstream`.

pub mod bitstream;
mod cache;
mod coded;
pub mod container;
mod cursor;
pub mod headers;
pub mod index;
mod picture;
mod reader;
pub mod source;

use std::fmt::Display;

pub use picture::View;
pub use reader::{Clip, Origin, Video};

use crate::error::Error;

const COPY_AGAIN: &str = "Copy or download the file again, or leave it out";

fn corrupt(cause: impl Display) -> Error {
    Error::Decode(format!("the video is corrupt: {cause}. {COPY_AGAIN}"))
}

fn cut_off(cause: impl Display) -> Error {
    Error::Decode(format!("the video is cut off: {cause}. {COPY_AGAIN}"))
}

fn unsupported(what: impl Display) -> Error {
    Error::Decode(format!(
        "{what} is not supported. Re-encode the video, as with `ffmpeg -i IN -c:v libx264 OUT.mp4`"
    ))
}

fn over_limit(what: &str, claimed: u64, limit: u64) -> Result<(), Error> {
    if claimed <= limit {
        return Ok(());
    }
    Err(Error::Decode(format!(
        "the video claims {claimed} {what}, over the limit of {limit}. \
         If it is not corrupt, split it or scale it down"
    )))
}
