//! Finds the FFmpeg libraries that the `av` wheel installs, without importing `av`.

use std::fs;
use std::path::{Path, PathBuf};

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

use crate::ffmpeg;

/// Loads FFmpeg on first use. The GIL is held meanwhile, so no other thread forks half-way.
pub fn load_ffmpeg(py: Python<'_>) -> PyResult<()> {
    if ffmpeg::is_loaded() {
        return Ok(());
    }
    let spec = py.import("importlib.util")?.call_method1("find_spec", ("av",))?;
    let loaded = match spec.is_none() {
        true => Err("the package is not installed".into()),
        false => load_beside(&spec.getattr("origin")?.extract::<PathBuf>()?),
    };
    loaded.map_err(|cause| {
        PyImportError::new_err(format!(
            "fastdecode cannot load FFmpeg from the `av` wheel: {cause}. Install the wheel with \
             `pip install --force-reinstall --only-binary av 'av>=18,<20'`"
        ))
    })
}

/// `init` is the package's `__init__.py`. Linux wheels have `av.libs`, macOS wheels `av/.dylibs`.
fn load_beside(init: &Path) -> Result<(), String> {
    let package = init.parent().unwrap_or(init);
    let files: Vec<_> = [package.with_file_name("av.libs"), package.join(".dylibs")]
        .iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten()
        .collect();
    let find = |name: &str| {
        let file = files.iter().find(|file| file.file_name().to_string_lossy().starts_with(name));
        file.map(fs::DirEntry::path).ok_or(format!("{} comes without {name}", package.display()))
    };
    ffmpeg::load(&find("libavcodec")?, &find("libswscale")?)
}
