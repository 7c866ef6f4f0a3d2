//! `blosc_decompress`, `BloscReader`, `blosc_compress` and `blosc_write`.

use std::io::Write;
use std::num::{NonZeroU8, NonZeroUsize};
use std::ops::Range;

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyMemoryView, PySlice};

use super::buffers::{extract_bytes, extract_threads, filled_array};
use super::detached;
use crate::blosc::{self, BlockTable, Codec, FrameWriter, HEADER_BYTES, Settings, Shuffle};
use crate::error::Result;

const CACHE_LINE: usize = 64;
/// `blosc_write` takes the GIL back once for this many blocks.
const BLOCKS_PER_PIECE: usize = 16;

/// The data in one Blosc 1 frame, as a writable `memoryview` of bytes.
///
/// A frame of 1 MiB or more is decompressed on `threads` threads (default: one per core).
#[pyfunction]
#[pyo3(signature = (buffer, *, threads=None))]
pub fn blosc_decompress<'py>(
    buffer: &Bound<'py, PyAny>,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyMemoryView>> {
    let (bytes, threads) = (extract_bytes(buffer, "buffer")?, extract_threads(threads)?);
    let table = BlockTable::of_frame(&bytes)?;
    let length = table.data_bytes();
    filled_view(buffer.py(), length, 0..length, |out| table.decompress(&bytes, 0, 0, out, threads))
}

/// A view of the `shown` part of `length` bytes that `fill` writes.
fn filled_view<'py>(
    py: Python<'py>,
    length: usize,
    shown: Range<usize>,
    fill: impl FnOnce(&mut [u8]) -> Result<()> + Send,
) -> PyResult<Bound<'py, PyMemoryView>> {
    // Starting on a cache line, no vector is written across two.
    let mut start = 0;
    let array = filled_array::<u8>(py, &[length + CACHE_LINE], |room| {
        start = room.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        fill(&mut room[start..][..length])
    })?;
    let slice = PySlice::new(py, (start + shown.start) as isize, (start + shown.end) as isize, 1);
    PyMemoryView::from(&array.get_item(slice)?)
}

/// Random access to the data in a Blosc 1 frame. A read decompresses only the blocks that it touches.
///
/// `source` is the frame as a buffer, or a function `read(start, count)` that gives the bytes of a file which
/// starts with the frame and is `file_bytes` long.
#[pyclass(frozen, module = "fastdecode")]
pub struct BloscReader {
    source: FrameSource,
    table: BlockTable,
}

enum FrameSource {
    Memory(PyBackedBytes),
    Function(Py<PyAny>),
}

#[pymethods]
impl BloscReader {
    #[new]
    #[pyo3(signature = (source, file_bytes=None))]
    fn new(source: &Bound<'_, PyAny>, file_bytes: Option<usize>) -> PyResult<Self> {
        let Some(found) = file_bytes else {
            let bytes = extract_bytes(source, "source")?;
            let table = BlockTable::of_frame(&bytes)?;
            return Ok(Self { source: FrameSource::Memory(bytes), table });
        };
        let head_bytes = BlockTable::head_bytes(&fetch(source, 0..found.min(HEADER_BYTES))?, found)?;
        let table = BlockTable::parse(&fetch(source, 0..head_bytes)?, found)?;
        Ok(Self { source: FrameSource::Function(source.clone().unbind()), table })
    }

    /// The length of the data, in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.table.data_bytes()
    }

    /// `count` bytes of the data from `start` on, as a writable `memoryview`.
    fn read<'py>(&self, py: Python<'py>, start: usize, count: usize) -> PyResult<Bound<'py, PyMemoryView>> {
        let (stop, size) = (start.saturating_add(count), self.size());
        if stop > size {
            return Err(PyIndexError::new_err(format!("the blosc frame holds {size} bytes, not {stop}")));
        }
        let (blocks, stored) = self.table.locate(start..stop);
        let fetched;
        let (bytes, bytes_start): (&[u8], _) = match &self.source {
            FrameSource::Memory(bytes) => (&**bytes, 0),
            FrameSource::Function(read) => {
                fetched = fetch(read.bind(py), stored.clone())?;
                (&*fetched, stored.start)
            }
        };
        filled_view(py, blocks.len(), start - blocks.start..stop - blocks.start, |out| {
            self.table.decompress(bytes, bytes_start, blocks.start, out, Some(NonZeroUsize::MIN))
        })
    }
}

fn fetch(read: &Bound<'_, PyAny>, range: Range<usize>) -> PyResult<PyBackedBytes> {
    extract_bytes(&read.call1((range.start, range.len()))?, "what source returns")
}

/// Compresses a buffer of items that are `typesize` bytes long into one Blosc 1 frame.
///
/// `codec` is "blosclz", "lz4", "lz4hc", "zlib" or "zstd", `level` is 0 (store) to 9, and `shuffle`
/// is "byte", "bit" or "none". The defaults are python-blosc's.
#[pyfunction]
#[pyo3(signature = (buffer, typesize=8, *, codec="blosclz", level=9, shuffle="byte", threads=None))]
pub fn blosc_compress<'py>(
    buffer: &Bound<'py, PyAny>,
    typesize: i64,
    codec: &str,
    level: i64,
    shuffle: &str,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyBytes>> {
    let settings = extract_settings(typesize, codec, level, shuffle)?;
    let (data, threads) = (extract_bytes(buffer, "buffer")?, extract_threads(threads)?);
    let pieces = detached(buffer.py(), || blosc::compress(&data, settings, threads))?;
    PyBytes::new_with(buffer.py(), pieces.iter().map(|piece| piece.len()).sum(), |mut room| {
        Ok(pieces.iter().try_for_each(|piece| room.write_all(piece))?)
    })
}

/// Writes the `parts`, one after the other, as one Blosc 1 frame into an empty, buffered binary `file`.
///
/// It holds only a few megabytes at a time. The parts are flat buffers of bytes, and the other
/// arguments are those of `blosc_compress`.
#[pyfunction]
#[pyo3(signature = (file, parts, typesize=8, *, codec="blosclz", level=9, shuffle="byte"))]
pub fn blosc_write(
    file: &Bound<'_, PyAny>,
    parts: Vec<Bound<'_, PyAny>>,
    typesize: i64,
    codec: &str,
    level: i64,
    shuffle: &str,
) -> PyResult<()> {
    let py = file.py();
    let settings = extract_settings(typesize, codec, level, shuffle)?;
    let parts = parts.iter().map(PyMemoryView::from).collect::<PyResult<Vec<_>>>()?;
    let data_bytes = parts.iter().map(|part| part.len()).sum::<PyResult<_>>()?;
    let mut writer = FrameWriter::new(data_bytes, settings)?;
    file.call_method1("seek", (writer.head_bytes(),))?;

    let mut piece = vec![0; BLOCKS_PER_PIECE * writer.block_bytes()];
    let (mut filled, mut blocks) = (0, Vec::new());
    let mut flush = |piece: &[u8]| {
        blocks.clear();
        detached(py, || {
            writer.compress(piece, &mut blocks);
            Ok(())
        })?;
        file.call_method1("write", (PyBytes::new(py, &blocks),))
    };
    for part in &parts {
        let (mut start, length) = (0, part.len()?);
        while start < length {
            let count = (length - start).min(piece.len() - filled);
            let taken = part.get_item(PySlice::new(py, start as isize, (start + count) as isize, 1))?;
            PyBuffer::<u8>::get(&taken)?.copy_to_slice(py, &mut piece[filled..][..count])?;
            (start, filled) = (start + count, filled + count);
            if filled == piece.len() {
                flush(&piece)?;
                filled = 0;
            }
        }
    }
    flush(&piece[..filled])?;
    file.call_method1("seek", (0,))?;
    file.call_method1("write", (PyBytes::new(py, &writer.finish()?),))?;
    Ok(())
}

fn extract_settings(typesize: i64, codec: &str, level: i64, shuffle: &str) -> PyResult<Settings> {
    let outside = |name, range, value| PyValueError::new_err(format!("{name} must be {range}, not {value}"));
    Ok(Settings {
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
    })
}

fn choose<T: Copy>(argument: &str, given: &str, options: &[(&str, T)]) -> PyResult<T> {
    options.iter().find(|(name, _)| *name == given).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = options.iter().map(|(name, _)| name).collect();
        PyValueError::new_err(format!("{argument} must be one of {names:?}, not {given:?}"))
    })
}
