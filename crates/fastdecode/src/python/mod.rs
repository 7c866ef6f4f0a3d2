//! The `fastdecode._native` module: one file of bindings per subject, and what they share.

mod av_wheel;
mod blosc;
mod buffers;
mod file_object;
mod images;
mod video;

use std::io::ErrorKind;
use std::panic::{self, AssertUnwindSafe};

use numpy::PyArray1;
use pyo3::exceptions::{PyIndexError, PyOSError, PyValueError};
use pyo3::prelude::*;

use crate::error::{Error, Result};

pyo3::create_exception!(
    fastdecode,
    DecodeError,
    PyValueError,
    "The input is cut off, corrupt, over a limit or of a kind that is not supported."
);

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        match error {
            Error::Decode(message) => DecodeError::new_err(message),
            Error::OutOfRange(message) => PyIndexError::new_err(message),
            Error::Argument(message) => PyValueError::new_err(message),
            Error::Io(path, error) => {
                let error = match error.downcast::<PyErr>() {
                    Ok(raised) => return raised,
                    Err(error) => error,
                };
                // Given an errno, `OSError` becomes the matching subclass.
                const EISDIR: i32 = 21;
                let errno =
                    error.raw_os_error().or((error.kind() == ErrorKind::IsADirectory).then_some(EISDIR));
                let text = error.to_string();
                let text = text.split(" (os error").next().unwrap_or_default().to_owned();
                PyOSError::new_err((errno, text, path.into_os_string()))
            }
        }
    }
}

/// Runs `work` without the GIL. A panic becomes a `DecodeError`.
fn detached<T: Send>(py: Python<'_>, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let outcome = py.detach(|| panic::catch_unwind(AssertUnwindSafe(work)));
    let outcome = outcome.unwrap_or_else(|cause| {
        let text = cause.downcast_ref::<String>().map(String::as_str);
        let text = text.or(cause.downcast_ref::<&str>().copied()).unwrap_or("a panic");
        Err(Error::Decode(format!("fastdecode failed on this input ({text}). Please report it as a bug")))
    });
    Ok(outcome?)
}

/// Makes now what pyo3 and numpy would make on first use. They hold a lock meanwhile and let other threads run,
/// so a child that one of those forks would wait for that lock for good.
fn warm_up(py: Python<'_>) -> PyResult<()> {
    py.import("importlib.util")?;
    buffers::filled_array::<u8>(py, &[0], |_| Ok(()))?.try_iter()?.size_hint();
    PyArray1::from_vec(py, vec![0.0]).get_type().name()?;
    py.None().extract::<usize>(py).ok();
    Ok(())
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::warm_up(module.py())
    }

    #[pymodule_export]
    use super::{
        DecodeError,
        blosc::{BloscReader, blosc_compress, blosc_decompress, blosc_write},
        images::{decode_images, resize_images},
        video::{VideoReader, decode_clips},
    };
}
