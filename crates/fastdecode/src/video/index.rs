//! Which sample is which frame, and when it is shown.
//!
//! A *sample* is numbered in decoding order and has a *rank* in order of presentation time.
//! *Frames* are the ranks that are shown, numbered from 0.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use super::container::{self, Edit, MAX_FRAMES, MAX_PIXELS, MAX_SIDE, Sample, Track};
use super::source::Source;
use super::{bitstream, cut_off, headers, over_limit};
use crate::error::{Error, Result};

/// No codec holds back more frames than this to reorder them.
pub const MAX_REORDER: usize = 16;

/// Anamorphic lenses squeeze by 2, and no format of broadcast by more than 3.
const MAX_PIXEL_ASPECT: f64 = 8.0;

/// Whether a change of shape is too small to see. Scaling to even sides leaves such ratios in many files.
pub fn is_nearly_one(ratio: f64) -> bool {
    (ratio - 1.0).abs() < 0.01
}

/// Consecutive ranks that are consecutive frames.
struct Span {
    first_frame: usize,
    ranks: Range<usize>,
    /// From a sample's time to the frame's, in ticks.
    shift: i64,
}

pub struct Index {
    /// Unique in the process: ties a decoder's position to the video that it is in.
    pub id: u64,
    pub track: Track,
    /// The height and width of all frames, with square pixels and before they are turned.
    pub canvas: (usize, usize),
    /// The hash of the codec's set-up that was last seen to give plain pictures.
    pub plain_setup: AtomicU64,
    /// The most samples that are decoded before a frame but shown after it.
    pub reorder_depth: usize,
    /// The sample at each rank; empty if the two orders are the same.
    order: Vec<u32>,
    spans: Vec<Span>,
}

impl Index {
    pub fn read(source: &Source) -> Result<Self> {
        let mut track = container::read_track(source)?;
        // Whatever comes before the first keyframe cannot be decoded.
        let first_key = track.samples.iter().position(|sample| sample.is_key);
        track.samples.drain(..first_key.unwrap_or(0));
        track.samples.shrink_to_fit();
        let (order, reorder_depth) = presentation_order(&track.samples);
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let (canvas, plain_setup) = (canvas(&track)?, AtomicU64::new(0));
        let mut index = Self { id, track, canvas, plain_setup, reorder_depth, order, spans: Vec::new() };
        index.spans = index.shown_spans(index.first_decodable_rank(source)?)?;
        if index.is_empty() {
            return Err(cut_off("it holds no frames"));
        }
        Ok(index)
    }

    /// Frames shown before the first keyframe of a stream that was cut at an open GOP are lost.
    fn first_decodable_rank(&self, source: &Source) -> Result<usize> {
        let leading = self.order.iter().position(|&sample| sample == 0).unwrap_or(0);
        if leading == 0 {
            return Ok(0);
        }
        let (Sample { offset, size, .. }, mut key) = (self.track.samples[0], Vec::new());
        source.read(offset, size as usize, &mut key)?;
        let is_closed = bitstream::role(&self.track.coding, &key).is_some_and(|role| role.closes_gop);
        Ok(if is_closed { 0 } else { leading })
    }

    fn shown_spans(&self, first_rank: usize) -> Result<Vec<Span>> {
        let ranks = first_rank..self.track.samples.len();
        let rank_at = |time| partition_point(ranks.clone(), |rank| self.time_of_rank(rank) < time);
        let mut shown: Vec<_> = (self.track.edits.iter())
            .map(|&Edit { from, duration, at }| (rank_at(from)..rank_at(from + duration), at - from))
            .collect();
        if shown.is_empty() {
            shown.push((ranks.clone(), 0));
        }
        shown.retain(|(ranks, _)| !ranks.is_empty());
        let origin = shown.first().map_or(0, |(ranks, shift)| self.time_of_rank(ranks.start) + shift);
        let (mut spans, mut frames) = (Vec::new(), 0);
        for (ranks, shift) in shown {
            let first_frame = frames;
            frames += ranks.len();
            over_limit("frames", frames as u64, MAX_FRAMES)?;
            spans.push(Span { first_frame, ranks, shift: shift - origin });
        }
        Ok(spans)
    }

    pub fn len(&self) -> usize {
        self.spans.last().map_or(0, |span| span.first_frame + span.ranks.len())
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&*self.track.samples)
            + size_of_val(&*self.track.edits)
            + self.track.coding.extradata.len()
            + size_of_val(&*self.order)
            + size_of_val(&*self.spans)
    }

    fn sample_of_rank(&self, rank: usize) -> usize {
        self.order.get(rank).map_or(rank, |&sample| sample as usize)
    }

    fn time_of_rank(&self, rank: usize) -> i64 {
        self.track.samples[self.sample_of_rank(rank)].time
    }

    /// The sample that holds a frame, and the frame's time in ticks.
    fn locate(&self, frame: usize) -> (usize, i64) {
        let span = &self.spans[self.spans.partition_point(|span| span.first_frame <= frame) - 1];
        let sample = self.sample_of_rank(span.ranks.start + frame - span.first_frame);
        (sample, self.track.samples[sample].time + span.shift)
    }

    pub fn sample(&self, frame: usize) -> usize {
        self.locate(frame).0
    }

    /// Sorts samples into the order of presentation.
    pub fn display_key(&self, sample: usize) -> (i64, usize) {
        (self.track.samples[sample].time, sample)
    }

    /// The last keyframe that precedes `sample` both in the file and on screen.
    pub fn entry(&self, sample: usize) -> usize {
        let samples = &self.track.samples[..=sample];
        let precedes = |key: &Sample| key.is_key && key.time <= samples[sample].time;
        samples.iter().rposition(precedes).unwrap_or(0)
    }

    pub fn seconds(&self, frame: usize) -> f64 {
        self.locate(frame).1 as f64 / self.track.ticks_per_second
    }

    /// How far a stored time may be from the true one, in seconds.
    fn rounding(&self) -> f64 {
        (0.5 / self.track.ticks_per_second).min(5e-4) + 1e-9
    }

    /// The mean rate, or the round rate that explains it up to the rounding of timestamps.
    pub fn fps(&self) -> f64 {
        let stated = self.track.ticks_per_second / self.track.last_duration;
        let (steps, span) = match self.len() - 1 {
            last if self.seconds(last) > 0.0 => (last as f64, self.seconds(last)),
            _ if stated.is_finite() => (1.0, stated.recip()),
            _ => return 0.0,
        };
        let mean = steps / span;
        let rates = [stated, mean].map(|rate| {
            let round = [(rate * 100.0).round() / 100.0, (rate * 1.001).round() * 1000.0 / 1001.0];
            round.into_iter().find(|round| (round / rate - 1.0).abs() < 2e-7)
        });
        let fits = |rate: &f64| (steps / rate - span).abs() <= 2.0 * self.rounding();
        rates.into_iter().flatten().chain([mean.round()]).find(fits).unwrap_or(mean)
    }

    /// When the last frame leaves the screen, in seconds.
    pub fn duration(&self) -> f64 {
        let usual = Some(self.fps()).filter(|&fps| fps > 0.0).map_or(0.0, f64::recip);
        let stated = self.track.last_duration / self.track.ticks_per_second;
        self.seconds(self.len() - 1) + if stated > 0.0 { stated } else { usual }
    }

    /// The frame on display at a time. A time that falls short of a frame's only by the rounding
    /// of the container or of a `float32` counts as that frame's.
    pub fn frame_at(&self, seconds: f64) -> Option<usize> {
        let time = seconds + self.rounding().max(seconds * f64::from(f32::EPSILON));
        let frame = partition_point(0..self.len(), |frame| self.seconds(frame) <= time).checked_sub(1)?;
        (frame + 1 < self.len() || time < self.duration() || seconds <= self.seconds(frame)).then_some(frame)
    }
}

/// One side grows until the pixels are square, so that no detail is lost.
fn canvas(track: &Track) -> Result<(usize, usize)> {
    let aspect = track.tags.pixel_aspect.or_else(|| headers::pixel_aspect(&track.coding));
    let aspect = aspect.filter(|&aspect| !is_nearly_one(aspect)).unwrap_or(1.0);
    if aspect.max(aspect.recip()) > MAX_PIXEL_ASPECT {
        return Err(Error::Decode(format!(
            "the video claims pixels {aspect:.3} times as wide as high, beyond the limit of {MAX_PIXEL_ASPECT} \
             either way. Correct that, as with `ffmpeg -i IN -vf setsar=1 OUT.mp4`"
        )));
    }
    let grown = |side: usize, by: f64| (side as f64 * by.max(1.0)).round() as u64;
    let (height, width) = (grown(track.coding.height, aspect.recip()), grown(track.coding.width, aspect));
    over_limit("pixels on a side", height.max(width), MAX_SIDE)?;
    over_limit("pixels in a frame", height * width, MAX_PIXELS)?;
    Ok((height as usize, width as usize))
}

/// The first number of `range` for which `before` is false.
fn partition_point(mut range: Range<usize>, before: impl Fn(usize) -> bool) -> usize {
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        range = if before(middle) { middle + 1..range.end } else { range.start..middle };
    }
    range.start
}

/// The samples sorted by time, and the reorder depth. An insertion sort finds both in one pass.
fn presentation_order(samples: &[Sample]) -> (Vec<u32>, usize) {
    if samples.is_sorted_by_key(|sample| sample.time) {
        return (Vec::new(), 0);
    }
    let time = |sample: u32| samples[sample as usize].time;
    let mut order: Vec<u32> = (0..samples.len() as u32).collect();
    let mut depth = 0;
    for sample in 1..order.len() {
        let mut place = sample;
        while place > 0 && time(order[place - 1]) > time(order[place]) {
            order.swap(place - 1, place);
            place -= 1;
        }
        depth = depth.max(sample - place);
        if depth > MAX_REORDER {
            order.sort_by_key(|&sample| time(sample));
            return (order, MAX_REORDER);
        }
    }
    (order, depth)
}
