//! Arguments from Python and arrays for it, all usable without the GIL.

use std::fmt::Display;
use std::num::NonZeroUsize;

use bytemuck::Pod;
use numpy::{Element, PyArrayDyn, PyArrayMethods};
use pyo3::exceptions::{PyIndexError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyMemoryView};

use super::detached;
use crate::error::Result;
use crate::geometry::Rect;
use crate::video::container::MAX_FRAMES;

/// Converts each item of an iterable. One that is too long, or endless, is refused before it fills the memory.
pub fn extract_each<'py, T>(
    name: &str,
    items: &Bound<'py, PyAny>,
    mut convert: impl FnMut(usize, Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let too_many = || {
        PyIndexError::new_err(format!(
            "{name} has over {MAX_FRAMES} entries, the limit; ask for fewer at a time"
        ))
    };
    let count = items.len().unwrap_or(0);
    if count > MAX_FRAMES as usize {
        return Err(too_many());
    }
    let mut converted = Vec::with_capacity(count);
    for item in items.try_iter()? {
        if converted.len() == MAX_FRAMES as usize {
            return Err(too_many());
        }
        converted.push(convert(converted.len(), item?)?);
    }
    Ok(converted)
}

/// Borrows `bytes`, and copies any other buffer, since another thread could change that one.
pub fn extract_bytes(buffer: &Bound<'_, PyAny>, name: impl Display) -> PyResult<PyBackedBytes> {
    if let Ok(bytes) = buffer.cast::<PyBytes>() {
        return Ok(bytes.clone().into());
    }
    let Ok(view) = PyMemoryView::from(buffer) else {
        let kind = buffer.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "{name} must be bytes or another buffer, not {kind}; for a file, pass what read_bytes() returns"
        )));
    };
    Ok(view.call_method0("tobytes")?.cast_into::<PyBytes>()?.into())
}

/// An array whose bytes `fill` writes. As numpy allocates it, a large one gets huge pages, and too large
/// a one is a `MemoryError`.
pub fn filled_array<'py, T: Element + Pod>(
    py: Python<'py>,
    shape: &[usize],
    fill: impl FnOnce(&mut [u8]) -> Result<()> + Send,
) -> PyResult<Bound<'py, PyAny>> {
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let array = EMPTY.import(py, "numpy", "empty")?.call1((shape, numpy::dtype::<T>(py)))?;
    let mut samples = array.cast::<PyArrayDyn<T>>()?.readwrite();
    let bytes = bytemuck::cast_slice_mut(samples.as_slice_mut()?);
    detached(py, || fill(bytes))?;
    drop(samples);
    Ok(array)
}

pub fn extract_threads(threads: Option<i64>) -> PyResult<Option<NonZeroUsize>> {
    let positive = |count: i64| {
        let threads = usize::try_from(count).ok().and_then(NonZeroUsize::new);
        threads.ok_or_else(|| PyValueError::new_err(format!("threads must be at least 1, not {count}")))
    };
    threads.map(positive).transpose()
}

pub fn unsigned<const N: usize>(name: &str, values: [i64; N]) -> PyResult<[usize; N]> {
    if values.iter().any(|&value| value < 0) {
        return Err(PyValueError::new_err(format!("{name} {values:?} must not be negative")));
    }
    Ok(values.map(|value| value as usize))
}

pub fn extract_crop(crop: Option<[i64; 4]>) -> PyResult<Option<Rect>> {
    let crop = crop.map(|crop| unsigned("crop", crop)).transpose()?;
    Ok(crop.map(|[top, left, height, width]| Rect { top, left, height, width }))
}
