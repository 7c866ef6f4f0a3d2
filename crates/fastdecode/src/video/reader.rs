//! An open video, and the clips that can be decoded from it.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use super::cache;
use super::index::Index;
use super::picture::View;
use super::source::{Fingerprint, Source, Stream};
use crate::error::{Error, Result};
use crate::geometry::Rect;

#[derive(Clone)]
pub enum Origin {
    File(PathBuf, Fingerprint),
    Memory(Arc<dyn AsRef<[u8]> + Send + Sync>),
    Stream(Arc<dyn Stream>),
}

/// Holds no file descriptor and no decoder, so it is cheap to keep, to clone and to fork.
#[derive(Clone)]
pub struct Video {
    /// What the video was made from. A file's path is absolute.
    pub origin: Origin,
    pub index: Arc<Index>,
}

impl fmt::Display for Video {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.origin {
            Origin::File(path, _) => path.display().fmt(f),
            Origin::Memory(bytes) => f.write_str(&name_in_memory((**bytes).as_ref())),
            Origin::Stream(stream) => f.write_str(stream.name()),
        }
    }
}

fn name_in_memory(bytes: &[u8]) -> String {
    format!("<{} bytes in memory>", bytes.len())
}

impl Video {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |error| Error::Io(path.into(), error);
        let metadata = fs::metadata(path).map_err(failed)?;
        if metadata.is_dir() {
            return Err(failed(io::ErrorKind::IsADirectory.into()));
        }
        if !metadata.is_file() {
            let message = "a pipe or a device allows no random access. Read it and pass the bytes";
            return Err(Error::Argument(message.into()).at(path.display()));
        }
        let (path, fingerprint) = (path::absolute(path).map_err(failed)?, Fingerprint::from(metadata));
        let index = match cache::find_index(&path, fingerprint) {
            Some(index) => index,
            None => {
                let index = Index::read(&Source::open(&path)?).map_err(|error| error.at(path.display()))?;
                let index = Arc::new(index);
                cache::keep_index(&path, fingerprint, index.clone());
                index
            }
        };
        Ok(Self { origin: Origin::File(path, fingerprint), index })
    }

    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let index = Index::read(&Source::Memory(bytes.as_ref()));
        let index = index.map_err(|error| error.at(name_in_memory(bytes.as_ref())))?;
        Ok(Self { origin: Origin::Memory(Arc::new(bytes)), index: Arc::new(index) })
    }

    pub fn from_stream(stream: Arc<dyn Stream>) -> Result<Self> {
        let index = Index::read(&Source::Stream(&*stream)).map_err(|error| error.at(stream.name()))?;
        Ok(Self { origin: Origin::Stream(stream), index: Arc::new(index) })
    }

    /// Height and width as displayed.
    pub fn size(&self) -> (usize, usize) {
        self.index.track.orientation.turn(self.index.canvas)
    }

    /// Checks indices, of which negative ones count from the end.
    pub fn frames(&self, indices: &[i64]) -> Result<Vec<usize>> {
        let count = self.index.len() as i64;
        let check = |&index: &i64| match (-count..count).contains(&index) {
            true => Ok(index.rem_euclid(count) as usize),
            false => Err(Error::OutOfRange(format!(
                "{self}: there is no frame {index}; the video has {count} frames"
            ))),
        };
        indices.iter().map(check).collect()
    }

    pub fn frames_at(&self, seconds: &[f64]) -> Result<Vec<usize>> {
        let find = |&time: &f64| {
            self.index.frame_at(time).ok_or_else(|| {
                let end = self.index.duration();
                Error::OutOfRange(format!(
                    "{self}: no frame is shown at {time} s; the video runs from 0 to {end:.6} s"
                ))
            })
        };
        seconds.iter().map(find).collect()
    }

    /// `size` is height and width. Without it, the clip has the size of the crop.
    pub fn clip(&self, frames: Vec<usize>, size: Option<(usize, usize)>, crop: Option<Rect>) -> Result<Clip> {
        let view = View::new(self.size(), crop, size).map_err(|error| error.at(self))?;
        Ok(Clip { video: self.clone(), frames, view, rough: false })
    }

    pub(super) fn source(&self) -> Result<Source<'_>> {
        let (path, opened) = match &self.origin {
            Origin::Memory(bytes) => return Ok(Source::Memory((**bytes).as_ref())),
            Origin::Stream(stream) => return Ok(Source::Stream(&**stream)),
            Origin::File(path, fingerprint) => (path, fingerprint),
        };
        let source = Source::open(path)?;
        // A fingerprint also changes with a new link or owner, which leaves the index true.
        if matches!(&source, Source::File { fingerprint, .. } if fingerprint != opened)
            && Self::open(path)?.index.track != self.index.track
        {
            let message = "the file has changed since it was opened. Open it again";
            return Err(Error::Decode(message.into()).at(self));
        }
        Ok(source)
    }
}

/// A checked request for frames.
pub struct Clip {
    video: Video,
    frames: Vec<usize>,
    view: View,
    rough: bool,
}

impl Clip {
    /// A rough clip is decoded without deblocking, which is quicker, and does for thumbnails.
    pub fn rough(self, rough: bool) -> Self {
        Self { rough, ..self }
    }

    pub fn shape(&self) -> [usize; 4] {
        [self.frames.len(), self.view.height, self.view.width, 3]
    }

    /// Fills `rgb`, which has this clip's `shape`. Each distinct frame is decoded once.
    pub fn decode(&self, rgb: &mut [u8]) -> Result<()> {
        let (video, index) = (&self.video, &*self.video.index);
        let frame_bytes = self.view.height * self.view.width * 3;
        assert_eq!(rgb.len(), self.frames.len() * frame_bytes);
        let mut slots: Vec<_> = self.frames.iter().map(|&frame| index.sample(frame)).zip(0..).collect();
        slots.sort_unstable_by_key(|&(sample, slot): &(usize, usize)| (index.display_key(sample), slot));
        let groups = || slots.chunk_by(|a, b| a.0 == b.0);
        let wanted: Vec<_> = groups().map(|group| group[0].0).collect();
        let Some(&first) = wanted.first() else {
            return Ok(());
        };

        let source = video.source()?;
        let mut decoder = cache::take_decoder(index, first, self.rough).map_err(|error| error.at(video))?;
        for (done, group) in groups().enumerate() {
            let slot = group[0].1;
            let start = slot * frame_bytes;
            (decoder.cursor.decode(index, &source, &wanted[done..]))
                .and_then(|picture| {
                    decoder.renderer.render(picture, index, self.view, &mut rgb[start..][..frame_bytes])
                })
                .map_err(|error| error.at(format_args!("{video}, frame {}", self.frames[slot])))?;
            for &(_, repeat) in &group[1..] {
                rgb.copy_within(start..start + frame_bytes, repeat * frame_bytes);
            }
        }
        cache::keep_decoder(decoder);
        Ok(())
    }
}
