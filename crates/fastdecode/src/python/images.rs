//! `decode_images` and `resize_images`.

use std::num::NonZeroUsize;

use bytemuck::{Pod, cast_slice};
use numpy::{Element, PyArray4, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use super::buffers::{extract_bytes, extract_crop, extract_each, extract_threads, filled_array};
use super::detached;
use crate::images::{Batch, Fit, Layout};

/// Decodes the bytes of JPEG and PNG files into one (N, H, W, C) array, on `threads` threads
/// (default: one per core).
///
/// C is 1 (grey), 2 (grey, alpha), 3 (RGB) or 4 (RGBA), as in the files. The array is uint16 for
/// 16-bit PNG and otherwise uint8. Each image is turned as its EXIF says, cut to `crop`, which is (top, left, height, width),
/// resized to `size`, which is (height, width), with antialiasing, and with `rgb` converted to uint8
/// RGB. The images must agree in whatever these three leave as it is.
#[pyfunction]
#[pyo3(signature = (buffers, size=None, *, crop=None, rgb=false, threads=None))]
pub fn decode_images<'py>(
    buffers: &Bound<'py, PyAny>,
    size: Option<[i64; 2]>,
    crop: Option<[i64; 4]>,
    rgb: bool,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = buffers.py();
    let fit = Fit { crop: extract_crop(crop)?, size: size.map(Into::into), rgb };
    let threads = extract_threads(threads)?;
    if buffers.cast::<PyBytes>().is_ok()
        || buffers.cast::<PyByteArray>().is_ok()
        || buffers.cast::<PyMemoryView>().is_ok()
        || buffers.cast::<PyString>().is_ok()
    {
        return Err(PyTypeError::new_err(
            "buffers must hold the bytes of each image; for one image write [data]",
        ));
    }
    let buffers = extract_each("buffers", buffers, |index, buffer| {
        extract_bytes(&buffer, format_args!("image {index}"))
    })?;
    let files: Vec<&[u8]> = buffers.iter().map(AsRef::as_ref).collect();
    let batch = detached(py, || Batch::open(&files, fit))?;
    decode(py, &batch, files.len(), threads)
}

/// Crops and resizes an (N, H, W, C) array of uint8 or uint16, with C from 1 to 4, into a new one.
///
/// The arguments and the pixels are those of `decode_images`.
#[pyfunction]
#[pyo3(signature = (images, size=None, *, crop=None, threads=None))]
pub fn resize_images<'py>(
    images: &Bound<'py, PyAny>,
    size: Option<[i64; 2]>,
    crop: Option<[i64; 4]>,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = images.py();
    let fit = Fit { crop: extract_crop(crop)?, size: size.map(Into::into), rgb: false };
    let threads = extract_threads(threads)?;
    let images = py.import("numpy")?.call_method1("require", (images, py.None(), "CA"))?;
    if let Ok(array) = images.cast::<PyArray4<u8>>() {
        resize(array, fit, threads)
    } else if let Ok(array) = images.cast::<PyArray4<u16>>() {
        resize(array, fit, threads)
    } else {
        let (shape, dtype) = (images.getattr("shape")?, images.getattr("dtype")?);
        Err(PyTypeError::new_err(format!(
            "images must be an (N, H, W, C) array of uint8 or uint16, not {shape} of {dtype}"
        )))
    }
}

/// Like numpy's own functions, this reads the array in place without the GIL.
fn resize<'py, T: Element + Pod>(
    array: &Bound<'py, PyArray4<T>>,
    fit: Fit,
    threads: Option<NonZeroUsize>,
) -> PyResult<Bound<'py, PyAny>> {
    let (count, height, width, channels) = match *array.shape() {
        [count, height, width, channels @ 1..=4] if count == 0 || height * width > 0 => {
            (count, height, width, channels)
        }
        ref shape => {
            return Err(PyValueError::new_err(format!(
                "images of shape {shape:?} must be (N, H, W, C), with at least one pixel and 1 to 4 channels"
            )));
        }
    };
    let layout = Layout { height, width, channels, sample_bytes: size_of::<T>() };
    let samples = array.try_readonly()?;
    decode(array.py(), &Batch::raw(cast_slice(samples.as_slice()?), layout, fit)?, count, threads)
}

fn decode<'py>(
    py: Python<'py>,
    batch: &Batch,
    count: usize,
    threads: Option<NonZeroUsize>,
) -> PyResult<Bound<'py, PyAny>> {
    let Layout { height, width, channels, sample_bytes } = batch.layout;
    let shape = [count, height, width, channels];
    let decode = |out: &mut [u8]| batch.decode(out, threads);
    match sample_bytes {
        1 => filled_array::<u8>(py, &shape, decode),
        _ => filled_array::<u16>(py, &shape, decode),
    }
}
