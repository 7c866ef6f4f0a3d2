//! MP4 and QuickTime (ISO/IEC 14496-12), whole or fragmented.

mod boxes;
mod description;
mod fragments;
mod tables;

use std::ops::Range;

use self::boxes::{Children, time_width};
use self::fragments::Fragments;
use super::bytes::Bytes;
use super::{Coding, Edit, MAX_TICKS, Track, no_video_track, ratio, read_header};
use crate::error::Result;
use crate::geometry::Orientation;
use crate::video::source::Source;
use crate::video::{corrupt, cut_off, over_limit, unsupported};

const MAX_EDITS: u64 = 1 << 16;

/// Where the boxes that describe samples lie.
#[derive(Default)]
struct TopLevelBoxes {
    movie: Option<Range<u64>>,
    /// The start of each `moof` box, and its body.
    fragments: Vec<(u64, Range<u64>)>,
    /// Whether the file goes on after its last whole box.
    has_partial_box: bool,
}

pub fn read_track(source: &Source) -> Result<Track> {
    let top = scan(source)?;
    let read = |body: &Range<u64>| read_header(source, body.start, body.end - body.start);
    let movie = top.movie.ok_or_else(|| {
        cut_off("its index (the 'moov' box) is missing, as when a recording or a copy is interrupted")
    })?;
    let movie = read(&movie)?;
    let movie = Children::of(Bytes(&movie))?;
    let (trak, media) = video_track(&movie)?;
    let table = media.enter(b"minf")?.enter(b"stbl")?;
    let (coding, mut tags) = description::read(table.get(b"stsd")?)?;
    let timescale = read_timescale(media.get(b"mdhd")?)?;
    let (id, orientation, stretch) = read_track_header(trak.get(b"tkhd")?, &coding)?;
    tags.pixel_aspect = tags.pixel_aspect.or(stretch);
    let mut timeline = tables::read(&table, source)?;

    let mut edits = Vec::new();
    if let Some(extends) = movie.find(b"mvex") {
        let fragments = Fragments::new(extends, id)?;
        for (start, body) in &top.fragments {
            fragments.read(Bytes(&read(body)?), *start, source, &mut timeline)?;
        }
        if top.has_partial_box {
            return Err(cut_off("it ends in the middle of a fragment"));
        }
    }
    // As in FFmpeg, an edit list hides nothing of a fragmented file: it was written before them.
    if top.fragments.is_empty()
        && let Some(list) = Children::of(trak.find(b"edts").unwrap_or_default())?.find(b"elst")
    {
        edits = read_edits(list, timescale, read_timescale(movie.get(b"mvhd")?)?)?;
    }
    Ok(Track {
        coding,
        orientation,
        tags,
        ticks_per_second: timescale.into(),
        samples: timeline.samples,
        last_duration: timeline.last_duration.into(),
        edits,
    })
}

fn scan(source: &Source) -> Result<TopLevelBoxes> {
    let (mut top, mut start, mut buffer) = (TopLevelBoxes::default(), 0, Vec::new());
    while start < source.size() {
        let available = source.size() - start;
        source.read(start, available.min(16) as usize, &mut buffer)?;
        let mut rest = Bytes(&buffer);
        let Ok((kind, size)) = boxes::header(&mut rest, available) else {
            break;
        };
        let body = start + (buffer.len() - rest.0.len()) as u64;
        let body = body..body.saturating_add(size);
        match &kind {
            b"moov" if top.movie.is_none() => top.movie = Some(body.clone()),
            b"moof" => top.fragments.push((start, body.clone())),
            // Zeros, where a download had reserved the space.
            [0, 0, 0, 0] => break,
            // The seek table at the very end of a fragmented file is not needed.
            b"mfra" => return Ok(top),
            _ => {}
        }
        start = body.end;
    }
    top.has_partial_box = start != source.size();
    Ok(top)
}

/// The `trak` and `mdia` boxes of the first video track.
fn video_track<'a>(movie: &Children<'a>) -> Result<(Children<'a>, Children<'a>)> {
    for trak in movie.all(b"trak") {
        let trak = Children::of(trak)?;
        let media = trak.enter(b"mdia")?;
        if media.get(b"hdlr")?.skip(8)?.take(4)? == b"vide" {
            return Ok((trak, media));
        }
    }
    Err(no_video_track())
}

/// From `mvhd` or `mdhd`, which begin alike.
fn read_timescale(mut body: Bytes) -> Result<u32> {
    let width = time_width(&mut body)?;
    match body.skip(2 * width)?.u32()? {
        0 => Err(corrupt("its timescale is 0")),
        timescale => Ok(timescale),
    }
}

/// The track's id, its orientation, and the pixel aspect that its matrix and displayed size imply, if any.
fn read_track_header(mut body: Bytes, coding: &Coding) -> Result<(u32, Orientation, Option<f64>)> {
    let width = time_width(&mut body)?;
    let id = body.skip(2 * width)?.u32()?;
    body.skip(4 + width + 16)?;
    // The matrix shows the stored point (x, y) at (a x + c y, b x + d y).
    let mut next = || body.u32().map(|value| i64::from(value as i32));
    let (a, b, _, c, d) = (next()?, next()?, next()?, next()?, next()?);
    let transpose = b.abs() > a.abs();
    let (x, y) = if transpose { (b, c) } else { (a, d) };
    let (width, height) = (f64::from(body.skip(16)?.u32()? >> 16), f64::from(body.u32()? >> 16));
    let stored = (coding.width as f64, coding.height as f64);
    // Some recorders give the size after the rotation.
    let by_size = ratio(width * stored.1, height * stored.0).filter(|_| (height, width) != stored);
    let by_matrix = ratio((a as f64).hypot(b as f64), (c as f64).hypot(d as f64));
    let stretch = Some(by_size.unwrap_or(1.0) * by_matrix.unwrap_or(1.0)).filter(|&stretch| stretch != 1.0);
    Ok((id, Orientation { mirror_x: x < 0, mirror_y: y < 0, transpose }, stretch))
}

fn read_edits(mut body: Bytes, timescale: u32, movie_timescale: u32) -> Result<Vec<Edit>> {
    let width = time_width(&mut body)?;
    let count = body.uint(4)?;
    over_limit("edits", count, MAX_EDITS)?;
    let (mut edits, mut at) = (Vec::new(), 0);
    for _ in 0..count {
        let (duration, from, rate) = (body.uint(width)?, body.uint(width)?, body.u32()?);
        let from = if width == 4 { i64::from(from as i32) } else { from as i64 };
        let (scale, movie_scale) = (u128::from(timescale), u128::from(movie_timescale));
        let duration = (u128::from(duration) * scale + movie_scale / 2) / movie_scale;
        let mut duration = duration.min(MAX_TICKS as u128) as i64;
        // A negative start marks a pause, in which nothing is shown.
        if from >= 0 {
            if rate != 1 << 16 && rate != 0 {
                return Err(unsupported("an edit list that changes the speed"));
            }
            if duration == 0 && edits.is_empty() {
                duration = MAX_TICKS;
            }
            edits.push(Edit { from: from.min(MAX_TICKS), duration, at });
        }
        at = (at + duration).min(MAX_TICKS);
    }
    Ok(edits)
}
