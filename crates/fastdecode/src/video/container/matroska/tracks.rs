//! The `Tracks` element: codec, size, colour and orientation.

use super::ebml::Children;
use crate::error::Result;
use crate::geometry::Orientation;
use crate::video::container::{Codec, Coding, Tags, no_video_track, ratio, unsupported_codec};
use crate::video::unsupported;

const TRACK_ENTRY: u64 = 0xae;
const TRACK_NUMBER: u64 = 0xd7;
const TRACK_TYPE: u64 = 0x83;
const CODEC_ID: u64 = 0x86;
const CODEC_PRIVATE: u64 = 0x63a2;
const DEFAULT_DURATION: u64 = 0x23_e383;
const CONTENT_ENCODINGS: u64 = 0x6d80;
const VIDEO: u64 = 0xe0;
const PIXEL_WIDTH: u64 = 0xb0;
const PIXEL_HEIGHT: u64 = 0xba;
const CROPS_ACROSS: [u64; 2] = [0x54cc, 0x54dd];
const CROPS_DOWN: [u64; 2] = [0x54aa, 0x54bb];
const DISPLAY_WIDTH: u64 = 0x54b0;
const DISPLAY_HEIGHT: u64 = 0x54ba;
const DISPLAY_UNIT: u64 = 0x54b2;
const UNKNOWN_UNIT: u64 = 4;
const COLOUR: u64 = 0x55b0;
const MATRIX_COEFFICIENTS: u64 = 0x55b1;
const RANGE: u64 = 0x55b9;
const TRANSFER: u64 = 0x55ba;
const PRIMARIES: u64 = 0x55bb;
const PROJECTION: u64 = 0x7670;
const POSE_YAW: u64 = 0x7673;
const POSE_ROLL: u64 = 0x7675;

pub struct VideoTrack {
    pub number: u64,
    pub coding: Coding,
    pub orientation: Orientation,
    pub tags: Tags,
    pub frame_nanoseconds: u64,
}

pub fn first_video(tracks: &[u8]) -> Result<VideoTrack> {
    for entry in Children::of(tracks)?.all(TRACK_ENTRY) {
        let entry = Children::of(entry)?;
        if entry.uint(TRACK_TYPE) == Some(1) {
            return read_entry(&entry);
        }
    }
    Err(no_video_track())
}

fn read_entry(entry: &Children) -> Result<VideoTrack> {
    let name = entry.bytes(CODEC_ID).unwrap_or_default();
    let codec = match name.split(|&byte| byte == 0).next().unwrap_or_default() {
        b"V_MPEG4/ISO/AVC" => Codec::H264,
        b"V_MPEGH/ISO/HEVC" => Codec::Hevc,
        b"V_AV1" => Codec::Av1,
        b"V_VP9" => Codec::Vp9,
        b"V_MPEG4/ISO/ASP" | b"V_MPEG4/ISO/SP" => Codec::Mpeg4,
        other => return Err(unsupported_codec(other)),
    };
    if entry.bytes(CONTENT_ENCODINGS).is_some() {
        return Err(unsupported("a compressed or encrypted Matroska track"));
    }
    let video = entry.enter(VIDEO)?;
    let side = |id| video.uint(id).unwrap_or(0);
    let mut coding = Coding::new(codec, side(PIXEL_WIDTH), side(PIXEL_HEIGHT))?;
    coding.extradata = entry.bytes(CODEC_PRIVATE).unwrap_or_default().to_vec();
    let colour = video.enter(COLOUR)?;
    let tag = |id| colour.uint(id).and_then(|number| number.try_into().ok());
    coding.matrix = tag(MATRIX_COEFFICIENTS);
    coding.full_range = colour.uint(RANGE).filter(|range| matches!(range, 1 | 2)).map(|range| range == 2);
    Ok(VideoTrack {
        number: entry.uint(TRACK_NUMBER).unwrap_or(0),
        coding,
        orientation: orientation(&video.enter(PROJECTION)?),
        tags: Tags { pixel_aspect: pixel_aspect(&video), primaries: tag(PRIMARIES), transfer: tag(TRANSFER) },
        frame_nanoseconds: entry.uint(DEFAULT_DURATION).unwrap_or(0),
    })
}

/// The displayed size is that of the picture after its crop.
fn pixel_aspect(video: &Children) -> Option<f64> {
    let stated = video.uint(DISPLAY_WIDTH).or(video.uint(DISPLAY_HEIGHT));
    stated.filter(|_| video.uint(DISPLAY_UNIT) != Some(UNKNOWN_UNIT))?;
    let number = |id| video.uint(id).unwrap_or(0) as f64;
    let stretch = |shown, stored, [first, second]: [u64; 2]| {
        let kept = number(stored) - number(first) - number(second);
        ratio(video.uint(shown).map_or(kept, |side| side as f64), kept)
    };
    ratio(
        stretch(DISPLAY_WIDTH, PIXEL_WIDTH, CROPS_ACROSS)?,
        stretch(DISPLAY_HEIGHT, PIXEL_HEIGHT, CROPS_DOWN)?,
    )
}

/// A yaw of 180 degrees mirrors the picture; the roll then turns it counter-clockwise.
fn orientation(projection: &Children) -> Orientation {
    let quarters = |id| ((projection.float(id).unwrap_or(0.0) / 90.0).round() as i64).rem_euclid(4);
    let roll = quarters(POSE_ROLL);
    Orientation {
        mirror_x: matches!(roll, 1 | 2) != (quarters(POSE_YAW) == 2),
        mirror_y: matches!(roll, 2 | 3),
        transpose: matches!(roll, 1 | 3),
    }
}
