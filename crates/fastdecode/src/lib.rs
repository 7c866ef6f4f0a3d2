//! Bytes to arrays. The logic knows nothing of Python; `python` holds the bindings.

pub mod blosc;
mod cpu;
pub mod error;
#[allow(unsafe_code)]
pub mod ffmpeg;
pub mod geometry;
pub mod images;
pub mod parallel;
pub mod video;

// Left out of test builds, which then link without an interpreter.
#[cfg(all(feature = "python", not(test)))]
mod python;
