//! The sample tables of the `moov` box. Counts and durations stated elsewhere are not believed.

use std::iter;

use super::boxes::{Children, table};
use crate::error::Result;
use crate::video::container::bytes::big_endian;
use crate::video::container::{MAX_FRAMES, Sample};
use crate::video::source::Source;
use crate::video::{corrupt, over_limit};

#[derive(Default)]
pub struct Timeline {
    pub samples: Vec<Sample>,
    /// The decoding time of the next sample.
    pub clock: i64,
    pub last_duration: u32,
}

impl Timeline {
    /// Moves past a sample and gives its decoding time.
    ///
    /// Durations and composition offsets are read as signed whatever the box's version says,
    /// because muxers write them so.
    #[inline]
    pub fn advance(&mut self, duration: u32) -> i64 {
        let time = self.clock;
        self.last_duration = if (duration as i32) < 0 { 1 } else { duration };
        self.clock = time.wrapping_add(self.last_duration.into());
        time
    }
}

/// Applies a run-length table of (count, value) to the samples. Its last value goes on for ever.
fn for_each_run(rows: &[[u8; 8]], mut samples: &mut [Sample], mut apply: impl FnMut(&mut Sample, u32)) {
    for (left, row) in (0..rows.len()).rev().zip(rows) {
        let row = u64::from_be_bytes(*row);
        let count = if left == 0 { samples.len() } else { samples.len().min((row >> 32) as usize) };
        let run;
        (run, samples) = samples.split_at_mut(count);
        run.iter_mut().for_each(|sample| apply(sample, row as u32));
    }
}

/// One table at a time: each loop is then short enough to index an hour in a millisecond.
pub fn read(stbl: &Children, source: &Source) -> Result<Timeline> {
    let keys = stbl.find(b"stss").map(table::<4>).transpose()?;
    let mut samples = place_samples(stbl, keys.is_none(), source)?;
    for key in keys.unwrap_or_default() {
        if let Some(sample) = samples.get_mut((u32::from_be_bytes(*key) as usize).wrapping_sub(1)) {
            sample.is_key = true;
        }
    }
    let mut timeline = Timeline::default();
    for_each_run(table(stbl.get(b"stts")?)?, &mut samples, |sample, duration| {
        sample.time = timeline.advance(duration);
    });
    if let Some(ctts) = stbl.find(b"ctts") {
        for_each_run(table(ctts)?, &mut samples, |sample, shift| sample.time += i64::from(shift as i32));
    }
    Ok(Timeline { samples, ..timeline })
}

/// The samples with their sizes and offsets.
fn place_samples(stbl: &Children, is_key: bool, source: &Source) -> Result<Vec<Sample>> {
    let mut stsz = stbl.get(b"stsz")?;
    let (fixed_size, count) = (stsz.skip(4)?.u32()?, stsz.uint(4)?);
    over_limit("frames", count, MAX_FRAMES)?;
    source.require("its frames", 0, count * u64::from(fixed_size))?;
    let mut sizes = stsz.take(if fixed_size == 0 { 4 * count } else { 0 })?.as_chunks::<4>().0;
    let chunks = match stbl.find(b"co64") {
        Some(body) => table::<8>(body)?.as_flattened().chunks_exact(8),
        None => table::<4>(stbl.get(b"stco")?)?.as_flattened().chunks_exact(4),
    };
    let mut chunk_runs = table::<12>(stbl.get(b"stsc")?)?.iter().peekable();

    let (count, mut per_chunk) = (count as usize, 0);
    let mut samples = Vec::with_capacity(count);
    for (chunk, offset) in (1..).zip(chunks) {
        while let Some(run) = chunk_runs.next_if(|run| big_endian(&run[..4]) <= chunk) {
            per_chunk = big_endian(&run[4..8]) as usize;
        }
        // No file is as long as this bound, and sums from it cannot overflow.
        let mut end = big_endian(offset).min(1 << 62);
        let place = move |size: u32| {
            end += u64::from(size);
            Sample { offset: end - u64::from(size), time: 0, size, is_key }
        };
        let here = per_chunk.min(count - samples.len());
        match sizes.split_off(..here) {
            Some(sizes) => samples.extend(sizes.iter().map(|size| u32::from_be_bytes(*size)).map(place)),
            None => samples.extend(iter::repeat_n(fixed_size, here).map(place)),
        }
    }
    if samples.len() < count {
        return Err(corrupt(format_args!(
            "its index lists {count} frames but places only {}",
            samples.len()
        )));
    }
    Ok(samples)
}
