//! Reading at an offset, from memory, a file or a stream.

use std::any::Any;
use std::fs::{File, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use super::cut_off;
use crate::error::{Error, Result};

/// Bytes that someone else fetches, such as an object in a bucket.
pub trait Stream: Any + Send + Sync {
    /// What messages call it.
    fn name(&self) -> &str;

    fn size(&self) -> u64;

    /// Fills `buffer` unless the stream ends first, and tells how many bytes that took.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize>;
}

/// A file has no shared position here, so threads and forked processes cannot disturb each other.
pub enum Source<'a> {
    Memory(&'a [u8]),
    File { file: File, path: &'a Path, fingerprint: Fingerprint },
    Stream(&'a dyn Stream),
}

impl<'a> Source<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let failed = |error| Error::Io(path.into(), error);
        let file = File::open(path).map_err(failed)?;
        let fingerprint = Fingerprint::from(file.metadata().map_err(failed)?);
        Ok(Self::File { file, path, fingerprint })
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File { fingerprint, .. } => fingerprint.size,
            Self::Stream(stream) => stream.size(),
        }
    }

    /// Checks that the `count` bytes at `offset`, which hold `what`, are all there.
    pub fn require(&self, what: &str, offset: u64, count: u64) -> Result<()> {
        let (end, size) = (offset.saturating_add(count), self.size());
        if end > size {
            return Err(cut_off(format_args!("{what} should end at byte {end}, but there are only {size}")));
        }
        Ok(())
    }

    /// Replaces the contents of `buffer` by the `count` bytes at `offset`.
    pub fn read(&self, offset: u64, count: usize, buffer: &mut Vec<u8>) -> Result<()> {
        self.require("its data", offset, count as u64)?;
        buffer.resize(count, 0);
        match self {
            Self::Memory(bytes) => {
                buffer.copy_from_slice(&bytes[offset as usize..][..count]);
                Ok(())
            }
            Self::File { file, path, .. } => {
                file.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
                    ErrorKind::UnexpectedEof => shrank(),
                    _ => Error::Io(path.into(), error),
                })
            }
            Self::Stream(stream) => {
                (stream.read_at(offset, buffer)? == count).then_some(()).ok_or_else(shrank)
            }
        }
    }
}

fn shrank() -> Error {
    cut_off("it shrank while it was being read")
}

/// Tells one version of a file from the next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fingerprint {
    size: u64,
    modified: (i64, i64),
    inode: u64,
    status_changed: (i64, i64),
}

impl From<Metadata> for Fingerprint {
    fn from(metadata: Metadata) -> Self {
        Self {
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
            inode: metadata.ino(),
            status_changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }
}
