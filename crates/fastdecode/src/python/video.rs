//! `VideoReader` and `decode_clips`.

use std::any::Any;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::slice;
use std::sync::Arc;

use numpy::{PyArray1, PyArray4, PyArrayMethods, PyUntypedArrayMethods};
use pyo3::exceptions::{PyIndexError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyMemoryView, PyString, PyTuple};

use super::av_wheel::load_ffmpeg;
use super::buffers::{extract_crop, extract_each, extract_threads, unsigned};
use super::file_object::FileObject;
use super::{DecodeError, detached};
use crate::parallel;
use crate::video::{Clip, Origin, Video};

type Frames<'py> = Bound<'py, PyArray4<u8>>;

/// Frame-exact random access to a video, given as a path, as bytes or as a seekable binary file object.
///
/// Indexes and decoders are cached by the process, so a reader is cheap to make again. It holds no
/// open file, may be shared by threads, pickles, and survives a fork. Of a file object only the index
/// and the wanted frames are read, and the reader pickles and forks only as well as the object does.
#[pyclass(frozen, module = "fastdecode")]
pub struct VideoReader(Video);

#[pymethods]
impl VideoReader {
    #[new]
    fn new(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let input = VideoSource::new(source)?;
        detached(source.py(), || input.open()).map(Self)
    }

    fn __len__(&self) -> usize {
        self.0.index.len()
    }

    /// Width as displayed, that is, in square pixels and after any rotation.
    #[getter]
    fn width(&self) -> usize {
        self.0.size().1
    }

    /// Height as displayed, that is, in square pixels and after any rotation.
    #[getter]
    fn height(&self) -> usize {
        self.0.size().0
    }

    /// (height, width) after any rotation, but before the pixels are made square.
    #[getter]
    fn stored_size(&self) -> (usize, usize) {
        let track = &self.0.index.track;
        track.orientation.turn((track.coding.height, track.coding.width))
    }

    /// Frames per second; the mean, if the rate varies.
    #[getter]
    fn fps(&self) -> f64 {
        self.0.index.fps()
    }

    /// When each frame is shown: (N,) float64, in seconds from the first.
    #[getter]
    fn timestamps<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<f64>> {
        let index = &self.0.index;
        PyArray1::from_iter(py, (0..index.len()).map(|frame| index.seconds(frame)))
    }

    /// The `timestamps` of the frames at `indices` alone.
    fn seconds<'py>(&self, indices: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let frames = self.0.frames(&extract_indices(indices)?)?;
        Ok(PyArray1::from_iter(indices.py(), frames.into_iter().map(|frame| self.0.index.seconds(frame))))
    }

    /// The frames at `indices` as (N, H, W, 3) uint8, RGB. Any order, repeats and negatives.
    ///
    /// `crop` is (top, left, height, width) and is applied before the resize to `size`, which is
    /// (height, width). With `out`, the frames are written to that array, which is returned.
    /// `rough` leaves out the deblocking of H.264 and HEVC, which is quicker, and does for thumbnails.
    #[pyo3(signature = (indices, size=None, *, crop=None, out=None, rough=false))]
    fn frames<'py>(
        &self,
        indices: &Bound<'py, PyAny>,
        size: Option<[i64; 2]>,
        crop: Option<[i64; 4]>,
        out: Option<Bound<'py, PyAny>>,
        rough: bool,
    ) -> PyResult<Frames<'py>> {
        let frames = self.0.frames(&extract_indices(indices)?)?;
        let clip = self.0.clip(frames, extract_size(size)?, extract_crop(crop)?)?;
        decode_one(indices.py(), clip.rough(rough), out)
    }

    /// The frames on display at the times `seconds`. The other arguments and the result are those of `frames`.
    #[pyo3(signature = (seconds, size=None, *, crop=None, out=None))]
    fn frames_at<'py>(
        &self,
        seconds: &Bound<'py, PyAny>,
        size: Option<[i64; 2]>,
        crop: Option<[i64; 4]>,
        out: Option<Bound<'py, PyAny>>,
    ) -> PyResult<Frames<'py>> {
        let times: Vec<f64> = extract_each("seconds", seconds, |_, time| time.extract())?;
        let frames = self.0.frames_at(&times)?;
        decode_one(seconds.py(), self.0.clip(frames, extract_size(size)?, extract_crop(crop)?)?, out)
    }

    /// 32 hexadecimal digits that change whenever the frames at `indices` may have, in any copy of the file.
    ///
    /// It hashes the coded bytes that those frames are decoded from, and decodes nothing.
    fn digest(&self, indices: &Bound<'_, PyAny>) -> PyResult<String> {
        let frames = self.0.frames(&extract_indices(indices)?)?;
        Ok(format!("{:032x}", detached(indices.py(), || self.0.digest(&frames))?))
    }

    /// A 64-bit hash of `count` frames from `first` on, which reads at most 64 KiB and survives a remux.
    ///
    /// It covers the coded size of each frame and only some of the bytes, so it tells recordings apart, but
    /// may miss damage.
    fn sketch(&self, py: Python<'_>, first: i64, count: i64) -> PyResult<u64> {
        let (stop, length) = (first.saturating_add(count), self.0.index.len());
        if first < 0 || count < 0 || stop > length as i64 {
            let message =
                format!("{}: there are no frames {first} to {stop}; the video has {length}", self.0);
            return Err(PyIndexError::new_err(message));
        }
        detached(py, || self.0.sketch(first as usize..stop as usize))
    }

    /// Whether the frames at `indices` are shown just as they are coded, so that any reader shows a copy alike.
    ///
    /// They are not where they are turned, stretched, tone-mapped or of another size than the video's.
    fn is_plain(&self, indices: &Bound<'_, PyAny>) -> PyResult<bool> {
        let frames = self.0.frames(&extract_indices(indices)?)?;
        detached(indices.py(), || self.0.is_plain(&frames))
    }

    /// For each of `indices`, whether no other frame depends on it, so that leaving it out saves its decoding.
    fn disposable(&self, indices: &Bound<'_, PyAny>) -> PyResult<Vec<bool>> {
        let frames = self.0.frames(&extract_indices(indices)?)?;
        detached(indices.py(), || self.0.disposable(&frames))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let source = match &self.0.origin {
            Origin::File(path, _) => path.as_os_str().into_pyobject(py)?.into_any(),
            Origin::Memory(bytes) => PyBytes::new(py, (**bytes).as_ref()).into_any(),
            Origin::Stream(stream) => match (&**stream as &dyn Any).downcast_ref::<FileObject>() {
                Some(object) => object.file.bind(py).clone(),
                None => return Err(PyTypeError::new_err("this reader cannot be pickled")),
            },
        };
        (py.get_type::<Self>(), (source,), detached(py, || self.0.mark())?).into_pyobject(py)
    }

    fn __setstate__(&self, py: Python<'_>, mark: u64) -> PyResult<()> {
        if detached(py, || self.0.mark())? == mark {
            return Ok(());
        }
        Err(DecodeError::new_err(format!(
            "{}: the file has changed since it was opened. Open it again",
            self.0
        )))
    }

    fn __repr__(&self) -> String {
        let (video, (height, width)) = (&self.0, self.0.size());
        format!(
            "<VideoReader {video}: {} frames of {width}x{height} at {:.6} fps>",
            video.index.len(),
            video.index.fps()
        )
    }
}

/// Decodes `indices[i]` of `sources[i]` for every i, on `threads` threads (default: one per core).
///
/// Gives one (N, H, W, 3) uint8 RGB array per source. `size` and each of `crops` are as in
/// `VideoReader.frames`.
#[pyfunction]
#[pyo3(signature = (sources, indices, size=None, *, crops=None, threads=None))]
pub fn decode_clips<'py>(
    py: Python<'py>,
    sources: &Bound<'py, PyAny>,
    indices: &Bound<'py, PyAny>,
    size: Option<[i64; 2]>,
    crops: Option<Bound<'py, PyAny>>,
    threads: Option<i64>,
) -> PyResult<Vec<Frames<'py>>> {
    if sources.cast::<PyString>().is_ok() {
        return Err(PyTypeError::new_err(
            "sources must hold one entry for each clip; for one clip write [path]",
        ));
    }
    let sources = extract_each("sources", sources, |_, source| Ok(source))?;
    let indices = extract_each("indices", indices, |_, frames| Ok(frames))?;
    let crops: Vec<Option<[i64; 4]>> = match crops {
        Some(crops) => extract_each("crops", &crops, |_, crop| crop.extract())?,
        None => vec![None; sources.len()],
    };
    for (name, count) in [("indices", indices.len()), ("crops", crops.len())] {
        if count != sources.len() {
            let message =
                format!("{name} has {count} entries for {} sources; give one for each", sources.len());
            return Err(PyValueError::new_err(message));
        }
    }
    let (threads, size) = (extract_threads(threads)?, extract_size(size)?);
    let requests = (sources.iter().zip(&indices).zip(crops))
        .map(|((source, indices), crop)| {
            Ok((VideoSource::new(source)?, extract_indices(indices)?, extract_crop(crop)?))
        })
        .collect::<PyResult<_>>()?;
    let clips = detached(py, || {
        parallel::try_map(requests, threads, |(input, indices, crop): (VideoSource, Vec<i64>, _)| {
            let video = input.open()?;
            video.clip(video.frames(&indices)?, size, crop)
        })
    })?;
    let arrays = clips.iter().map(|clip| allocate(py, clip)).collect::<PyResult<Vec<_>>>()?;
    decode(py, &clips, &arrays, threads)?;
    Ok(arrays)
}

fn decode_one<'py>(py: Python<'py>, clip: Clip, out: Option<Bound<'py, PyAny>>) -> PyResult<Frames<'py>> {
    let array = out.map_or_else(|| allocate(py, &clip), |out| check_out(&out, &clip))?;
    decode(py, &[clip], slice::from_ref(&array), Some(NonZeroUsize::MIN))?;
    Ok(array)
}

/// numpy allocates, so that too large an array is a `MemoryError`.
fn allocate<'py>(py: Python<'py>, clip: &Clip) -> PyResult<Frames<'py>> {
    Ok(py.import("numpy")?.call_method1("empty", (clip.shape(), numpy::dtype::<u8>(py)))?.cast_into()?)
}

fn check_out<'py>(out: &Bound<'py, PyAny>, clip: &Clip) -> PyResult<Frames<'py>> {
    let shape = clip.shape();
    let fits = |array: &&Frames| array.shape() == shape && array.is_c_contiguous();
    out.cast().ok().filter(fits).cloned().ok_or_else(|| {
        PyValueError::new_err(format!("out must be a C-contiguous numpy array of uint8 with shape {shape:?}"))
    })
}

fn decode(py: Python<'_>, clips: &[Clip], arrays: &[Frames], threads: Option<NonZeroUsize>) -> PyResult<()> {
    let borrows = arrays.iter().map(|array| array.try_readwrite()).collect::<Result<Vec<_>, _>>();
    let mut borrows =
        borrows.map_err(|_| PyValueError::new_err("out must be writable, and in use by no other call"))?;
    let jobs = (clips.iter().zip(&mut borrows))
        .map(|(clip, array)| Ok((clip, array.as_slice_mut()?)))
        .collect::<PyResult<_>>()?;
    detached(py, || parallel::try_map(jobs, threads, |(clip, rgb): (&Clip, &mut [u8])| clip.decode(rgb)))?;
    Ok(())
}

/// A source that no longer needs the GIL.
enum VideoSource {
    Path(PathBuf),
    Bytes(PyBackedBytes),
    File(Arc<FileObject>),
    Open(Video),
}

impl VideoSource {
    fn new(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        load_ffmpeg(source.py())?;
        if let Ok(reader) = source.cast::<VideoReader>() {
            Ok(Self::Open(reader.get().0.clone()))
        } else if let Ok(bytes) = source.cast::<PyBytes>() {
            Ok(Self::Bytes(bytes.clone().into()))
        } else if let Ok(path) = source.extract() {
            Ok(Self::Path(path))
        } else if let Ok(view) = PyMemoryView::from(source) {
            Ok(Self::Bytes(view.call_method0("tobytes")?.extract()?))
        } else if source.hasattr("read")? && source.hasattr("seek")? {
            Ok(Self::File(FileObject::new(source)?))
        } else {
            let kind = source.get_type().name()?;
            Err(PyTypeError::new_err(format!(
                "a video is given as a path or as bytes, or as a binary file object, not as {kind}"
            )))
        }
    }

    fn open(self) -> crate::error::Result<Video> {
        match self {
            Self::Path(path) => Video::open(&path),
            Self::Bytes(bytes) => Video::from_bytes(bytes),
            Self::File(file) => Video::from_stream(file),
            Self::Open(video) => Ok(video),
        }
    }
}

fn extract_indices(indices: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    indices.try_iter().map_err(|_| {
        PyTypeError::new_err(format!(
            "indices must be a sequence of integers; for one frame write [{indices}]"
        ))
    })?;
    let extract = |_, item: Bound<'_, PyAny>| {
        item.extract().map_err(|error: PyErr| match error.is_instance_of::<PyOverflowError>(item.py()) {
            true => PyIndexError::new_err(format!("there is no frame {item}")),
            false => error,
        })
    };
    extract_each("indices", indices, extract)
}

fn extract_size(size: Option<[i64; 2]>) -> PyResult<Option<(usize, usize)>> {
    size.map(|size| unsigned("size", size).map(Into::into)).transpose()
}
