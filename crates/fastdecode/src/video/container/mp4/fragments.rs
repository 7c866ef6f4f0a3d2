//! The samples of `moof` boxes.

use super::boxes::{Children, time_width};
use super::tables::Timeline;
use crate::error::Result;
use crate::video::container::bytes::Bytes;
use crate::video::container::{MAX_FRAMES, Sample};
use crate::video::over_limit;
use crate::video::source::Source;

/// Either says that a sample is no keyframe: "is not a sync sample" and "depends on others".
const NOT_KEY: u32 = 0x0101_0000;

/// What a sample has where its run says nothing.
#[derive(Clone, Copy, Default)]
struct Defaults {
    duration: u32,
    size: u32,
    flags: u32,
}

pub struct Fragments {
    video_track: u32,
    defaults: Vec<(u32, Defaults)>,
}

/// A 32-bit field that is there only if `bit` is set in `flags`.
fn optional(body: &mut Bytes, flags: u32, bit: u32) -> Result<Option<u32>> {
    (flags & bit != 0).then(|| body.u32()).transpose()
}

impl Fragments {
    pub fn new(mvex: Bytes, video_track: u32) -> Result<Self> {
        let mut defaults = Vec::new();
        for mut trex in Children::of(mvex)?.all(b"trex") {
            let track = trex.skip(4)?.u32()?;
            let (duration, size, flags) = (trex.skip(4)?.u32()?, trex.u32()?, trex.u32()?);
            defaults.push((track, Defaults { duration, size, flags }));
        }
        defaults.sort_by_key(|&(track, _)| track);
        Ok(Self { video_track, defaults })
    }

    /// Adds the video samples of the fragment whose box begins at byte `start`.
    pub fn read(&self, moof: Bytes, start: u64, source: &Source, timeline: &mut Timeline) -> Result<()> {
        // Other tracks are walked too, because a track's data may begin where theirs ends.
        let mut offset = start;
        for traf in Children::of(moof)?.all(b"traf") {
            let traf = Children::of(traf)?;
            let mut header = traf.get(b"tfhd")?;
            let (flags, track) = (header.u32()?, header.u32()?);
            if flags & 0x1 != 0 {
                offset = header.uint(8)?;
            } else if flags & 0x2_0000 != 0 {
                offset = start;
            }
            let found = self.defaults.binary_search_by_key(&track, |&(track, _)| track);
            let inherited = found.map_or(Defaults::default(), |place| self.defaults[place].1);
            optional(&mut header, flags, 0x2)?;
            let defaults = Defaults {
                duration: optional(&mut header, flags, 0x8)?.unwrap_or(inherited.duration),
                size: optional(&mut header, flags, 0x10)?.unwrap_or(inherited.size),
                flags: optional(&mut header, flags, 0x20)?.unwrap_or(inherited.flags),
            };
            let is_video = track == self.video_track;
            if is_video && let Some(mut tfdt) = traf.find(b"tfdt") {
                let width = time_width(&mut tfdt)?;
                timeline.clock = tfdt.uint(width)? as i64;
            }
            let base = offset;
            for run in traf.all(b"trun") {
                let timeline = is_video.then_some(&mut *timeline);
                offset = read_run(run, base, offset, defaults, source, timeline)?;
            }
        }
        Ok(())
    }
}

/// Reads one `trun` box, into `timeline` if there is one, and gives the end of its data.
fn read_run(
    mut run: Bytes,
    base: u64,
    previous_end: u64,
    defaults: Defaults,
    source: &Source,
    mut timeline: Option<&mut Timeline>,
) -> Result<u64> {
    let (flags, count) = (run.u32()?, run.uint(4)?);
    let mut offset = optional(&mut run, flags, 0x1)?
        .map_or(previous_end, |shift| base.saturating_add_signed((shift as i32).into()));
    let mut first_flags = optional(&mut run, flags, 0x4)?;
    match &timeline {
        Some(timeline) => {
            let total = timeline.samples.len() as u64 + count;
            over_limit("frames", total, MAX_FRAMES)?;
            source.require("its frames", 0, total)?;
        }
        None if flags & 0x200 == 0 => return Ok(offset.saturating_add(count * u64::from(defaults.size))),
        None => {}
    }
    for _ in 0..count {
        let duration = optional(&mut run, flags, 0x100)?.unwrap_or(defaults.duration);
        let size = optional(&mut run, flags, 0x200)?.unwrap_or(defaults.size);
        let sample_flags = optional(&mut run, flags, 0x400)?.or(first_flags.take());
        let shift = optional(&mut run, flags, 0x800)?.unwrap_or(0);
        if let Some(timeline) = &mut timeline {
            let is_key = sample_flags.unwrap_or(defaults.flags) & NOT_KEY == 0;
            let time = timeline.advance(duration).saturating_add((shift as i32).into());
            timeline.samples.push(Sample { offset, time, size, is_key });
        }
        offset = offset.saturating_add(size.into());
    }
    Ok(offset)
}
