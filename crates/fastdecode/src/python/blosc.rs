//! `blosc_decompress` and `blosc_compress`.

use std::io::Write;
use std::num::NonZeroU8;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PySlice};

use super::buffers::{extract_bytes, extract_threads, filled_array};
use super::detached;
use crate::blosc::{self, Codec, Frame, Settings, Shuffle};

const CACHE_LINE: usize = 64;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(blosc_decompress, module)?)?;
    module.add_function(wrap_pyfunction!(blosc_compress, module)?)
}

/// The data in one Blosc 1 frame, as a writable `memoryview` of bytes.
///
/// A frame of 1 MiB or more is decompressed on `threads` threads (default: one per core).
#[pyfunction]
#[pyo3(signature = (buffer, *, threads=None))]
fn blosc_decompress<'py>(
    buffer: &Bound<'py, PyAny>,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyMemoryView>> {
    let (bytes, threads) = (extract_bytes(buffer, "buffer")?, extract_threads(threads)?);
    let frame = Frame::open(&bytes)?;
    let (py, length) = (buffer.py(), frame.data_bytes());
    // Starting on a cache line, no vector is written across two.
    let mut start = 0;
    let array = filled_array::<u8>(py, &[length + CACHE_LINE], |room| {
        start = room.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        frame.decompress(&mut room[start..][..length], threads)
    })?;
    PyMemoryView::from(&array.get_item(PySlice::new(py, start as isize, (start + length) as isize, 1))?)
}

/// Compresses a buffer of items that are `typesize` bytes long into one Blosc 1 frame.
///
/// `codec` is "blosclz", "lz4", "lz4hc", "zlib" or "zstd", `level` is 0 (store) to 9, and `shuffle`
/// is "byte", "bit" or "none". The defaults are python-blosc's.
#[pyfunction]
#[pyo3(signature = (buffer, typesize=8, *, codec="blosclz", level=9, shuffle="byte", threads=None))]
fn blosc_compress<'py>(
    buffer: &Bound<'py, PyAny>,
    typesize: i64,
    codec: &str,
    level: i64,
    shuffle: &str,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyBytes>> {
    let outside = |name, range, value| PyValueError::new_err(format!("{name} must be {range}, not {value}"));
    let settings = Settings {
        typesize: (u8::try_from(typesize).ok().and_then(NonZeroU8::new))
            .ok_or_else(|| outside("typesize", "1 to 255", typesize))?,
        level: (u8::try_from(level).ok().filter(|&level| level <= 9))
            .ok_or_else(|| outside("level", "0 to 9", level))?,
        codec: choose("codec", codec, &Codec::ALL.map(|codec| (codec.name(), codec)))?,
        shuffle: choose(
            "shuffle",
            shuffle,
            &[("byte", Shuffle::Byte), ("bit", Shuffle::Bit), ("none", Shuffle::None)],
        )?,
    };
    let (data, threads) = (extract_bytes(buffer, "buffer")?, extract_threads(threads)?);
    let frame = detached(buffer.py(), || blosc::compress(&data, settings, threads))?;
    PyBytes::new_with(buffer.py(), frame.pieces().map(<[u8]>::len).sum(), |mut room| {
        Ok(frame.pieces().try_for_each(|piece| room.write_all(piece))?)
    })
}

fn choose<T: Copy>(argument: &str, given: &str, options: &[(&str, T)]) -> PyResult<T> {
    options.iter().find(|(name, _)| *name == given).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = options.iter().map(|(name, _)| name).collect();
        PyValueError::new_err(format!("{argument} must be one of {names:?}, not {given:?}"))
    })
}
