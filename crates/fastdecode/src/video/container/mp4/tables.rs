//! The sample tables of the `moov` box. Counts and durations stated elsewhere are not believed.

use super::boxes::{Children, table};
use crate::error::Result;
use crate::video::container::bytes::{Bytes, big_endian};
use crate::video::container::{MAX_FRAMES, Sample, push_sample};
use crate::video::source::Source;
use crate::video::{corrupt, over_limit};

#[derive(Default)]
pub struct Timeline {
    pub samples: Vec<Sample>,
    /// The decoding time of the next sample.
    pub clock: i64,
    pub last_duration: u32,
    /// Samples met so far, empty ones included.
    pub listed: u64,
}

impl Timeline {
    /// Moves past a sample and gives its presentation time.
    #[inline]
    pub fn advance(&mut self, duration: u32, shift: u32) -> i64 {
        // Both are read as signed whatever the box's version says, because muxers write them so.
        let time = self.clock.saturating_add((shift as i32).into());
        self.last_duration = if (duration as i32) < 0 { 1 } else { duration };
        self.clock = self.clock.saturating_add(self.last_duration.into());
        time
    }
}

/// A run-length table of (count, value). Its last value goes on for ever.
struct Runs<'a> {
    rows: &'a [[u8; 8]],
    left: u32,
    value: u32,
}

impl<'a> Runs<'a> {
    fn new(body: Option<Bytes<'a>>) -> Result<Self> {
        Ok(Self { rows: body.map_or(Ok(&[][..]), table)?, left: 0, value: 0 })
    }

    #[inline]
    fn next(&mut self) -> u32 {
        while self.left == 0 {
            let Some(row) = self.rows.split_off_first() else {
                return self.value;
            };
            let row = u64::from_be_bytes(*row);
            (self.left, self.value) = ((row >> 32) as u32, row as u32);
        }
        self.left -= 1;
        self.value
    }
}

pub fn read(stbl: &Children, source: &Source) -> Result<Timeline> {
    let mut stsz = stbl.get(b"stsz")?;
    let (fixed_size, count) = (stsz.skip(4)?.u32()?, stsz.uint(4)?);
    over_limit("frames", count, MAX_FRAMES)?;
    source.require("its frames", 0, count * u64::from(fixed_size))?;
    let sizes = stsz.take(if fixed_size == 0 { 4 * count } else { 0 })?.as_chunks::<4>().0;
    let chunks = match stbl.find(b"co64") {
        Some(body) => table::<8>(body)?.as_flattened().chunks_exact(8),
        None => table::<4>(stbl.get(b"stco")?)?.as_flattened().chunks_exact(4),
    };
    let mut chunk_runs = table::<12>(stbl.get(b"stsc")?)?.iter().peekable();
    let mut durations = Runs::new(Some(stbl.get(b"stts")?))?;
    let mut shifts = Runs::new(stbl.find(b"ctts"))?;
    let keys = stbl.find(b"stss").map(table::<4>).transpose()?;

    let mut timeline = Timeline::default();
    timeline.samples.reserve_exact(count as usize);
    let (all_keys, mut keys) = (keys.is_none(), keys.unwrap_or_default());
    let (mut number, mut per_chunk) = (0, 0);
    for (chunk, offset) in (1..).zip(chunks) {
        while let Some(run) = chunk_runs.next_if(|run| big_endian(&run[..4]) <= chunk) {
            per_chunk = big_endian(&run[4..8]);
        }
        let mut offset = big_endian(offset);
        for _ in 0..per_chunk.min(count - number) {
            let size = sizes.get(number as usize).map_or(fixed_size, |size| u32::from_be_bytes(*size));
            number += 1;
            let mut is_key = all_keys;
            while let [key, rest @ ..] = keys
                && u64::from(u32::from_be_bytes(*key)) <= number
            {
                (is_key, keys) = (u64::from(u32::from_be_bytes(*key)) == number, rest);
            }
            let time = timeline.advance(durations.next(), shifts.next());
            push_sample(&mut timeline.samples, Sample { offset, time, size, is_key }, source)?;
            offset += u64::from(size);
        }
    }
    if number < count {
        return Err(corrupt(format_args!("its index lists {count} frames but places only {number}")));
    }
    timeline.listed = count;
    Ok(timeline)
}
