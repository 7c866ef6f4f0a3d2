//! Finds the video track of a file and lists its samples, without reading them.

mod bytes;
mod matroska;
mod mp4;

use super::source::Source;
use super::{corrupt, cut_off, over_limit, unsupported};
use crate::error::{Error, Result};
use crate::geometry::Orientation;

pub const MAX_SIDE: u64 = 16_384;
pub const MAX_PIXELS: u64 = 1 << 26;
pub const MAX_FRAMES: u64 = 1 << 24;
/// The limit for one sample, and for one piece of a header that is read whole.
const MAX_BYTES: u64 = 1 << 28;
/// Times are kept within this many ticks of zero, so that sums of a few cannot overflow.
const MAX_TICKS: i64 = 1 << 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    H264,
    Hevc,
    Av1,
    Vp9,
    Mpeg4,
    H263,
}

/// All that a decoder is opened with: tracks that agree in this can share one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coding {
    pub codec: Codec,
    pub extradata: Vec<u8>,
    pub width: usize,
    pub height: usize,
    /// What the container says of colour (the matrix as in H.273). The bitstream overrules it.
    pub matrix: Option<u8>,
    pub full_range: Option<bool>,
}

impl Coding {
    fn new(codec: Codec, width: u64, height: u64) -> Result<Self> {
        if width == 0 || height == 0 {
            return Err(corrupt(format_args!("its header gives a size of {width}x{height}")));
        }
        over_limit("pixels on a side", width.max(height), MAX_SIDE)?;
        over_limit("pixels in a frame", width * height, MAX_PIXELS)?;
        let (width, height) = (width as usize, height as usize);
        Ok(Self { codec, extradata: Vec::new(), width, height, matrix: None, full_range: None })
    }
}

/// What else the container says of how pictures are shown. Colour is numbered as in H.273.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tags {
    /// How many times as wide as high a pixel is.
    pub pixel_aspect: Option<f64>,
    pub primaries: Option<u8>,
    pub transfer: Option<u8>,
}

/// `wide / high`, unless either is 0, which stands for unknown.
fn ratio(wide: f64, high: f64) -> Option<f64> {
    (wide > 0.0 && high > 0.0).then(|| wide / high)
}

/// One coded frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sample {
    pub offset: u64,
    /// Presentation time in ticks.
    pub time: i64,
    pub size: u32,
    pub is_key: bool,
}

/// A stretch of the track that is played, in ticks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edit {
    pub from: i64,
    pub duration: i64,
    /// Where the stretch begins in the presentation.
    pub at: i64,
}

#[derive(Debug, PartialEq)]
pub struct Track {
    pub coding: Coding,
    pub orientation: Orientation,
    pub tags: Tags,
    pub ticks_per_second: f64,
    /// In decoding order.
    pub samples: Vec<Sample>,
    /// How long the last frame is shown, in ticks; 0 if the container does not say.
    pub last_duration: f64,
    /// Empty if the whole track is played.
    pub edits: Vec<Edit>,
}

/// Reads the first video track, whichever container holds it.
pub fn read_track(source: &Source) -> Result<Track> {
    if source.size() < 8 {
        return Err(cut_off(format_args!("it has only {} bytes", source.size())));
    }
    let mut start = Vec::new();
    source.read(0, 8, &mut start)?;
    let mut track = match start.split_at(4) {
        (b"\x1a\x45\xdf\xa3", _) => matroska::read_track(source),
        (_, b"ftyp" | b"styp" | b"moov" | b"mdat" | b"free" | b"skip" | b"wide") => mp4::read_track(source),
        (b"vers", b"ion ") => {
            Err(Error::Decode("this is a Git LFS pointer, not the video itself. Run `git lfs pull`".into()))
        }
        _ => Err(other_container(&start)),
    }?;
    check_samples(&mut track.samples, source)?;
    Ok(track)
}

fn other_container(start: &[u8]) -> Error {
    let kind = match start {
        [b'G', b'I', b'F', b'8', ..] => "a GIF",
        [b'R', b'I', b'F', b'F', ..] => "a RIFF file, such as AVI or WebP",
        [b'F', b'L', b'V', ..] => "Flash video",
        [b'O', b'g', b'g', b'S', ..] => "an Ogg file",
        [0x30, 0x26, 0xb2, 0x75, ..] => "Windows Media",
        [0, 0, 1, 0xba, ..] => "an MPEG program stream",
        // The first packet starts a table; in the files of camcorders, after a timecode.
        [0x47, 0x40, ..] | [_, _, _, _, 0x47, 0x40, ..] => "an MPEG transport stream",
        _ => {
            return Error::Decode(
                "this is not an MP4, MOV, Matroska or WebM file. If it is a video of another kind, \
                 convert it, as with `ffmpeg -i IN OUT.mp4`"
                    .into(),
            );
        }
    };
    Error::Decode(format!(
        "this is {kind}, not an MP4, MOV, Matroska or WebM file. Convert it, as with `ffmpeg -i IN OUT.mp4`"
    ))
}

fn no_video_track() -> Error {
    Error::Decode("the file has no video track. Check that it is the right file".into())
}

/// Checks the samples against the file and the limits, and drops empty ones, which hold no frame.
fn check_samples(samples: &mut Vec<Sample>, source: &Source) -> Result<()> {
    let file_size = source.size();
    let is_usual = |&Sample { offset, size, time, .. }: &Sample| {
        (1..=MAX_BYTES).contains(&size.into())
            && offset.saturating_add(size.into()) <= file_size
            && (-MAX_TICKS..MAX_TICKS).contains(&time)
    };
    if samples.iter().all(is_usual) {
        return Ok(());
    }
    samples.retain(|sample| sample.size > 0);
    let Some(number) = samples.iter().position(|sample| !is_usual(sample)) else {
        return Ok(());
    };
    let Sample { offset, size, .. } = samples[number];
    source.require(&format!("frame {number}"), offset, size.into())?;
    over_limit("bytes in a frame", size.into(), MAX_BYTES)?;
    Err(corrupt(format_args!("the timestamp of frame {number} is absurd")))
}

/// Reads a piece of a header whole.
fn read_header(source: &Source, offset: u64, size: u64) -> Result<Vec<u8>> {
    source.require("its index", offset, size)?;
    over_limit("bytes of header", size, MAX_BYTES)?;
    let mut bytes = Vec::new();
    source.read(offset, size as usize, &mut bytes)?;
    Ok(bytes)
}

fn unsupported_codec(name: &[u8]) -> Error {
    unsupported(format_args!("the codec \"{}\"", name[..name.len().min(32)].escape_ascii()))
}
