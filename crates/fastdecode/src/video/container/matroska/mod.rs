//! Matroska and WebM (RFC 9559).
//!
//! The format's own index lists only some keyframes, so the header of every block is read.

mod ebml;
mod tracks;

use self::ebml::Children;
use super::bytes::{Bytes, big_endian};
use super::{MAX_FRAMES, Sample, Track, read_header};
use crate::error::Result;
use crate::video::source::Source;
use crate::video::{corrupt, cut_off, over_limit, unsupported};

const SEGMENT: u64 = 0x1853_8067;
const INFO: u64 = 0x1549_a966;
const TIMESTAMP_SCALE: u64 = 0x2a_d7b1;
const TRACKS: u64 = 0x1654_ae6b;
const CLUSTER: u64 = 0x1f43_b675;
const CLUSTER_TIMESTAMP: u64 = 0xe7;
const SIMPLE_BLOCK: u64 = 0xa3;
const BLOCK_GROUP: u64 = 0xa0;
const BLOCK: u64 = 0xa1;
const REFERENCE_BLOCK: u64 = 0xfb;

const KEYFRAME: u64 = 0x80;
const LACING: u64 = 0x06;
/// Enough for an element's header and, after it, a block's.
const PEEK_BYTES: u64 = 32;
const WINDOW_BYTES: u64 = 2048;

/// Reads ahead, so that small blocks do not cost a system call each.
struct Window<'a> {
    source: &'a Source<'a>,
    start: u64,
    bytes: Vec<u8>,
}

impl Window<'_> {
    fn peek(&mut self, offset: u64) -> Result<&[u8]> {
        let available = self.source.size() - offset;
        let count = available.min(PEEK_BYTES);
        if offset + count > self.start + self.bytes.len() as u64 {
            self.source.read(offset, available.min(WINDOW_BYTES) as usize, &mut self.bytes)?;
            self.start = offset;
        }
        Ok(&self.bytes[(offset - self.start) as usize..][..count as usize])
    }
}

pub fn read_track(source: &Source) -> Result<Track> {
    let mut window = Window { source, start: 0, bytes: Vec::new() };
    let (mut video, mut samples) = (None, Vec::<Sample>::new());
    let (mut tick_nanoseconds, mut cluster_time) = (1_000_000, 0);
    // A block in a group is a keyframe unless the group, before or after it, names a reference.
    let (mut group_start, mut group_is_key) = (0, true);
    let (mut offset, mut end) = (0, source.size());

    // Ids are unique across levels, so the tree is walked as a flat list: the elements that hold
    // blocks are stepped into, and all others are stepped over.
    while offset < end {
        let peeked = window.peek(offset)?;
        let mut rest = Bytes(peeked);
        let (id, size) = ebml::header(&mut rest).map_err(|error| match peeked.len() {
            ..12 => cut_off("it ends in the middle of an element"),
            _ => error,
        })?;
        offset += (peeked.len() - rest.0.len()) as u64;
        source.require("its data", offset, size.unwrap_or(0))?;
        let size = match (id, size) {
            (SEGMENT, Some(size)) => {
                end = offset + size;
                continue;
            }
            (SEGMENT | CLUSTER, _) => continue,
            (BLOCK_GROUP, _) => {
                (group_start, group_is_key) = (samples.len(), true);
                continue;
            }
            (_, Some(size)) => size,
            (_, None) => return Err(corrupt("an element has no size")),
        };
        let mut body = Bytes(&rest.0[..size.min(rest.0.len() as u64) as usize]);
        match id {
            INFO => {
                let info = read_header(source, offset, size)?;
                let scale = Children::of(&info)?.uint(TIMESTAMP_SCALE);
                tick_nanoseconds = scale.filter(|&scale| scale > 0).unwrap_or(tick_nanoseconds);
            }
            TRACKS if video.is_none() => {
                video = Some(tracks::first_video(&read_header(source, offset, size)?)?)
            }
            CLUSTER_TIMESTAMP => cluster_time = big_endian(body.0) as i64,
            REFERENCE_BLOCK => {
                group_is_key = false;
                if let Some(sample) = samples.get_mut(group_start) {
                    sample.is_key = false;
                }
            }
            SIMPLE_BLOCK | BLOCK => {
                let video = video.as_ref().ok_or_else(|| corrupt("frames come before the list of tracks"))?;
                let before = body.0.len();
                if ebml::number(&mut body)? == video.number {
                    let (shift, flags) = (body.uint(2)? as i16, body.uint(1)?);
                    if flags & LACING != 0 {
                        return Err(unsupported("a block of several laced frames"));
                    }
                    let header = (before - body.0.len()) as u64;
                    let sample = Sample {
                        offset: offset + header,
                        time: cluster_time.saturating_add(shift.into()),
                        size: u32::try_from(size - header).unwrap_or(u32::MAX),
                        is_key: if id == BLOCK { group_is_key } else { flags & KEYFRAME != 0 },
                    };
                    samples.push(sample);
                    over_limit("frames", samples.len() as u64, MAX_FRAMES)?;
                }
            }
            _ => {}
        }
        offset += size;
    }
    let video = video.ok_or_else(|| cut_off("it ends before its list of tracks"))?;
    Ok(Track {
        coding: video.coding,
        orientation: video.orientation,
        tags: video.tags,
        ticks_per_second: 1e9 / tick_nanoseconds as f64,
        samples,
        last_duration: video.frame_nanoseconds as f64 / tick_nanoseconds as f64,
        edits: Vec::new(),
    })
}
