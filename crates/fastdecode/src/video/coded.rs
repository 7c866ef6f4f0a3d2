//! What can be learnt about a video from its coded bytes, with little or no decoding.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering;

use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::container::{Codec, Sample, Track};
use super::picture::{Light, Look, UNSPECIFIED};
use super::{Video, bitstream, cache, headers};
use crate::error::Result;

/// A sketch reads its samples whole up to this many bytes in all, and otherwise the two ends of three.
const SKETCHED_WHOLE: u64 = 64 << 10;
const SKETCHED_END: u32 = 4 << 10;

impl Video {
    /// A hash of all that these frames are decoded from. It reads their coded bytes and decodes nothing.
    pub fn digest(&self, frames: &[usize]) -> Result<u128> {
        let (index, track) = (&*self.index, &self.index.track);
        let wanted: Vec<_> = frames.iter().map(|&frame| index.sample(frame)).collect();
        let mut needed = BTreeSet::new();
        for &sample in &wanted {
            needed.extend(index.entry(sample)..=sample);
        }
        let needed = Vec::from_iter(needed);

        let (mut hash, mut bytes, source) = (Xxh3::new(), Vec::new(), self.source()?);
        hash.update(format!("{:?}{:?}", track.coding, track.orientation).as_bytes());
        let tag = |stated: Option<u8>| stated.map_or(UNSPECIFIED, i32::from);
        let light = Light::new(tag(track.tags.primaries), tag(track.tags.transfer));
        if light.is_some() || index.canvas != (track.coding.height, track.coding.width) {
            hash.update(format!("{:?}", track.tags).as_bytes());
        }
        for &sample in &needed {
            let Sample { offset, size, .. } = track.samples[sample];
            source.read(offset, size as usize, &mut bytes).map_err(|error| error.at(self))?;
            hash.update(&size.to_le_bytes());
            hash.update(&bytes);
        }
        for sample in wanted {
            hash.update(&(needed.partition_point(|&other| other < sample) as u64).to_le_bytes());
        }
        Ok(hash.digest128())
    }

    /// A hash of the coded sizes of these frames and of some of their bytes. Runs store it, so it must never change.
    pub fn sketch(&self, frames: Range<usize>) -> Result<u64> {
        let index = &*self.index;
        let samples: Vec<_> = frames.map(|frame| index.track.samples[index.sample(frame)]).collect();
        let (mut hash, mut bytes, source) = (Xxh3::new(), Vec::new(), self.source()?);
        samples.iter().for_each(|sample| hash.update(&sample.size.to_le_bytes()));
        let ends = |Sample { offset, size, .. }: Sample| {
            let count = size.min(SKETCHED_END);
            [(offset, count), (offset + u64::from(size - count), count)]
        };
        let parts = match samples.iter().map(|sample| u64::from(sample.size)).sum() {
            ..=SKETCHED_WHOLE => samples.iter().map(|sample| (sample.offset, sample.size)).collect(),
            _ => [0, samples.len() / 2, samples.len() - 1].map(|place| ends(samples[place])).concat(),
        };
        for (offset, count) in parts {
            source.read(offset, count as usize, &mut bytes).map_err(|error| error.at(self))?;
            hash.update(&bytes);
        }
        Ok(hash.digest())
    }

    /// For each of these frames, whether decoding passes over it unless it is wanted.
    pub fn disposable(&self, frames: &[usize]) -> Result<Vec<bool>> {
        let (index, track) = (&*self.index, &self.index.track);
        if index.reorder_depth == 0 {
            return Ok(vec![false; frames.len()]);
        }
        let (mut bytes, source) = (Vec::new(), self.source()?);
        let is_disposable = |&frame: &usize| {
            let Sample { offset, size, .. } = track.samples[index.sample(frame)];
            source.read(offset, size as usize, &mut bytes).map_err(|error| error.at(self))?;
            Ok(bitstream::role(&track.coding, &bytes).is_some_and(|role| role.disposable))
        };
        frames.iter().map(is_disposable).collect()
    }

    /// A hash that tells this video from one that takes its place.
    pub fn mark(&self) -> Result<u64> {
        let Track { coding, orientation, tags, .. } = &self.index.track;
        let (sketch, duration) = (self.sketch(0..self.index.len())?, self.index.duration());
        Ok(xxh3_64(format!("{sketch} {duration} {coding:?}{orientation:?}{tags:?}").as_bytes()))
    }

    /// Whether these frames are shown just as they come out of the decoder.
    ///
    /// Only headers can change that, so a picture is decoded only where they differ from the last that passed.
    pub fn is_plain(&self, frames: &[usize]) -> Result<bool> {
        let (index, coding) = (&*self.index, &self.index.track.coding);
        let wanted = || frames.iter().map(|&frame| index.sample(frame));
        let Some((first, last)) = wanted().min().zip(wanted().max()) else { return Ok(true) };
        let (mut bytes, source, start) = (Vec::new(), self.source()?, index.entry(first));
        for (number, sample) in (start..).zip(&index.track.samples[start..=last]) {
            let count = match coding.codec {
                _ if sample.is_key => sample.size,
                Codec::Vp9 => sample.size.min(16),
                _ => continue,
            };
            source.read(sample.offset, count as usize, &mut bytes).map_err(|error| error.at(self))?;
            let setup = headers::setup(coding, &bytes);
            let hash = xxh3_64(&setup);
            if (setup.is_empty() && number > start) || index.plain_setup.load(Ordering::Relaxed) == hash {
                continue;
            }
            let mut decoder = cache::take_decoder(index, number, false).map_err(|error| error.at(self))?;
            let picture = decoder.cursor.decode(index, &source, &[number]).map_err(|error| error.at(self))?;
            let is_plain = Look::new(picture, index).is_plain(picture, index);
            cache::keep_decoder(decoder);
            if !is_plain {
                return Ok(false);
            }
            index.plain_setup.store(hash, Ordering::Relaxed);
        }
        Ok(true)
    }
}
