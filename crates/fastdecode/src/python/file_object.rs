//! A Python file object as the source of a video.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;
use std::{io, process, thread};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;

use crate::error::{Error, Result};
use crate::video::source::Stream;

pub struct FileObject {
    pub file: Py<PyAny>,
    name: String,
    size: u64,
}

impl FileObject {
    pub fn new(file: &Bound<'_, PyAny>) -> PyResult<Arc<Self>> {
        let name = match file.getattr_opt("name")?.and_then(|name| name.extract::<String>().ok()) {
            Some(name) => name,
            None => file.repr()?.to_string(),
        };
        let _lock = FileLock::take(file)?;
        file.call_method1("seek", (0, 2))?;
        let size = file.call_method0("tell")?.extract()?;
        read(file, 0)?; // A file in text mode is refused before it tries to decode anything.
        Ok(Arc::new(Self { file: file.clone().unbind(), name, size }))
    }

    fn fill(&self, py: Python<'_>, offset: u64, buffer: &mut [u8]) -> PyResult<usize> {
        let (file, mut done) = (self.file.bind(py), 0);
        let _lock = FileLock::take(file)?;
        file.call_method1("seek", (offset,))?;
        while done < buffer.len() {
            let bytes = read(file, buffer.len() - done)?;
            if bytes.is_empty() {
                break;
            }
            buffer[done..][..bytes.len()].copy_from_slice(&bytes);
            done += bytes.len();
        }
        Ok(done)
    }
}

impl Stream for FileObject {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    /// An exception travels inside the error, and is raised again as it was.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        Python::attach(|py| self.fill(py, offset, buffer))
            .map_err(|error| Error::Io(self.name.as_str().into(), io::Error::other(error)))
    }
}

fn read(file: &Bound<'_, PyAny>, count: usize) -> PyResult<PyBackedBytes> {
    let given = file.call_method1("read", (count,))?;
    match given.extract::<PyBackedBytes>() {
        Ok(bytes) if bytes.len() <= count => Ok(bytes),
        Ok(bytes) => Err(PyValueError::new_err(format!("read({count}) gave {} bytes", bytes.len()))),
        Err(_) => Err(PyTypeError::new_err(format!(
            "read() gave {}, not bytes; open the video in binary mode",
            given.get_type().name()?
        ))),
    }
}

/// The sole use of a file object, whose position all of its readers share.
struct FileLock((u32, usize));

/// Process and address of each object in use. It is locked only under the GIL, so never during a fork.
static IN_USE: Mutex<Vec<(u32, usize)>> = Mutex::new(Vec::new());

impl FileLock {
    fn take(file: &Bound<'_, PyAny>) -> PyResult<Self> {
        let key = (process::id(), file.as_ptr() as usize);
        loop {
            let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
            if !in_use.contains(&key) {
                in_use.push(key);
                return Ok(Self(key));
            }
            drop(in_use);
            file.py().detach(|| thread::sleep(Duration::from_micros(200)));
            file.py().check_signals()?;
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        IN_USE.lock().unwrap_or_else(PoisonError::into_inner).retain(|key| *key != self.0);
    }
}
