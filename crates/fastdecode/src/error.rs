//! What can go wrong, sorted by whose mistake it is.

use std::{fmt, io, path::PathBuf};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub enum Error {
    /// The input is cut off, corrupt, over a limit or of a kind that is not supported.
    Decode(String),
    /// An index or a time lies outside the input.
    OutOfRange(String),
    /// An argument makes no sense.
    Argument(String),
    /// The operating system refused to open or read a file.
    Io(PathBuf, io::Error),
}

impl Error {
    /// Puts `place`, such as a file's name, before the message.
    pub fn at(self, place: impl fmt::Display) -> Self {
        match self {
            Self::Decode(message) => Self::Decode(format!("{place}: {message}")),
            Self::OutOfRange(message) => Self::OutOfRange(format!("{place}: {message}")),
            Self::Argument(message) => Self::Argument(format!("{place}: {message}")),
            Self::Io(..) => self,
        }
    }
}
