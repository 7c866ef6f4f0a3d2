//! `decode_images`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use super::buffers::{extract_bytes, extract_threads, filled_array};
use super::detached;
use crate::images::{Batch, Layout};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(decode_images, module)?)
}

/// Decodes the bytes of JPEG and PNG files into one (N, H, W, C) array, on `threads` threads
/// (default: one per core).
///
/// C is 1 (grey), 2 (grey, alpha), 3 (RGB) or 4 (RGBA), as in the files. The array is uint16 for
/// 16-bit PNG and otherwise uint8. `size` resizes each image to (height, width), with antialiasing;
/// `rgb` converts each to uint8 RGB. The images must agree in whatever these two leave as it is.
#[pyfunction]
#[pyo3(signature = (buffers, size=None, *, rgb=false, threads=None))]
fn decode_images<'py>(
    buffers: &Bound<'py, PyAny>,
    size: Option<[i64; 2]>,
    rgb: bool,
    threads: Option<i64>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = buffers.py();
    let (size, threads) = (size.map(Into::into), extract_threads(threads)?);
    if buffers.cast::<PyBytes>().is_ok()
        || buffers.cast::<PyByteArray>().is_ok()
        || buffers.cast::<PyMemoryView>().is_ok()
        || buffers.cast::<PyString>().is_ok()
    {
        return Err(PyTypeError::new_err(
            "buffers must hold the bytes of each image; for one image write [data]",
        ));
    }
    let extract =
        |(index, buffer): (usize, PyResult<_>)| extract_bytes(&buffer?, format_args!("image {index}"));
    let buffers = buffers.try_iter()?.enumerate().map(extract).collect::<PyResult<Vec<_>>>()?;
    let files: Vec<&[u8]> = buffers.iter().map(AsRef::as_ref).collect();
    let batch = detached(py, || Batch::open(&files, size, rgb))?;

    let Layout { height, width, channels, sample_bytes } = batch.layout;
    let shape = [files.len(), height, width, channels];
    let decode = |out: &mut [u8]| batch.decode(out, threads);
    match sample_bytes {
        1 => filled_array::<u8>(py, &shape, decode),
        _ => filled_array::<u16>(py, &shape, decode),
    }
}
