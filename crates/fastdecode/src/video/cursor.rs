//! A decoder and its position: decodes what the wanted frames depend on, and nothing else.
//!
//! Each packet is labelled with its sample's number, and a picture is known by the label that comes
//! out with it. A frame that the decoder drops is therefore an error, never its neighbour.

use std::ffi::CStr;

use super::container::{Codec, Coding, MAX_PIXELS, Sample};
use super::index::{Index, MAX_REORDER};
use super::source::Source;
use super::{bitstream, corrupt};
use crate::error::{Error, Result};
use crate::ffmpeg::{Decoder, Picture, Rejected};

/// `AV_EF_EXPLODE`: report damage instead of painting over it.
const STRICT: i64 = 1 << 3;
/// `AVDISCARD_ALL`.
const EVERY_FRAME: i64 = 48;

impl From<Rejected> for Error {
    fn from(_: Rejected) -> Self {
        corrupt("the decoder rejects the data of this frame or of one that it depends on")
    }
}

fn no_picture() -> Error {
    corrupt("the decoder gives no picture for this frame or for one that it depends on")
}

/// An unbroken stretch of decoding from one keyframe.
#[derive(Default)]
struct Run {
    video: u64,
    start: usize,
    /// Whether frames after `start` may refer to ones before it, which the decoder has not seen.
    starts_open: bool,
    /// The next sample to send.
    next: usize,
    /// Samples that were sent and have not come out.
    pending: Vec<usize>,
    /// The sample whose picture the decoder holds.
    current: Option<usize>,
    /// The earliest sample that has come out.
    first_out: Option<usize>,
    /// Whether the decoder was told that nothing follows.
    ended: bool,
    /// Whether pictures are counted instead of known by their label; see `identify`.
    counting: bool,
}

pub struct Cursor {
    decoder: Decoder,
    coding: Coding,
    reorder_depth: usize,
    /// Whether the filter that smooths the edges of blocks is left out, where the decoder can.
    pub rough: bool,
    run: Option<Run>,
    /// The video whose in-band parameter sets the decoder has taken up.
    bound_to: Option<u64>,
    packet: Vec<u8>,
}

impl Cursor {
    pub fn new(index: &Index, rough: bool) -> Result<Self> {
        let coding = index.track.coding.clone();
        let mut options: Vec<(&CStr, i64)> = vec![
            (c"threads", 1),
            (c"max_pixels", MAX_PIXELS as i64),
            (c"err_detect", STRICT),
            // Left to find this out, the H.264 decoder can drop a frame while it does.
            (c"has_b_frames", index.reorder_depth as i64),
        ];
        options.extend(rough.then_some((c"skip_loop_filter", EVERY_FRAME)));
        options.extend(coding.matrix.map(|matrix| (c"colorspace", matrix.into())));
        options.extend(coding.full_range.map(|full| (c"color_range", 1 + i64::from(full))));
        let name = match coding.codec {
            Codec::H264 => c"h264",
            Codec::Hevc => c"hevc",
            Codec::Vp9 => c"vp9",
            Codec::Mpeg4 => c"mpeg4",
            Codec::H263 => c"h263",
            Codec::Av1 => {
                options.push((c"max_frame_delay", 1));
                c"libdav1d"
            }
        };
        let decoder = Decoder::open(name, &coding.extradata, &options)
            .map_err(|_| corrupt("the decoder rejects its codec parameters"))?;
        Ok(Self {
            decoder,
            coding,
            reorder_depth: index.reorder_depth,
            rough,
            run: None,
            bound_to: None,
            packet: Vec::new(),
        })
    }

    pub fn pixels(&self) -> usize {
        self.coding.width * self.coding.height
    }

    /// Whether this decoder can serve the video as well as a new one.
    pub fn suits(&self, index: &Index) -> bool {
        self.coding == index.track.coding
            && self.reorder_depth == index.reorder_depth
            && self.bound_to.is_none_or(|video| video == index.id)
    }

    /// How many samples must be sent to reach `sample` from here, if that beats a seek.
    pub fn distance(&self, index: &Index, sample: usize) -> Option<usize> {
        let run = self.run.as_ref().filter(|run| run.video == index.id)?;
        if run.current == Some(sample) || run.pending.contains(&sample) {
            return Some(0);
        }
        let ahead = sample.checked_sub(run.next).filter(|_| !run.ended)?;
        (run.start..=run.next).contains(&index.entry(sample)).then_some(ahead + 1)
    }

    /// Decodes `wanted[0]`. The rest of `wanted`, which is in display order, will be asked for next.
    /// After an error the cursor must not be used again.
    pub fn decode(&mut self, index: &Index, source: &Source, wanted: &[usize]) -> Result<Picture<'_>> {
        let mut outcome = Err(Rejected.into());
        let can_continue = self.distance(index, wanted[0]).is_some();
        let mut run = self.run.take().unwrap_or_default();
        if can_continue {
            outcome = self.advance(&mut run, index, source, wanted);
        }
        // A container may call a sample a keyframe from which decoding cannot start, or only
        // recovers gradually. So while a start yields nothing up to the target, look further back.
        let (mut start, mut step) = (index.entry(wanted[0]), 1);
        while let Err(Error::Decode(_)) = outcome {
            self.flush();
            run = Run { video: index.id, start, next: start, ..Run::default() };
            outcome = self.advance(&mut run, index, source, wanted);
            let target = index.display_key(wanted[0]);
            if start == 0 || run.first_out.is_some_and(|first| index.display_key(first) <= target) {
                break;
            }
            (start, step) = (index.entry(start.saturating_sub(step)), 2 * step);
        }
        self.run = Some(run);
        outcome.map(|()| self.decoder.picture())
    }

    fn flush(&mut self) {
        self.decoder.flush();
        // The HEVC decoder keeps pictures that were ready for output through a flush.
        for _ in 0..2 * MAX_REORDER {
            if matches!(self.decoder.receive(), Ok(false)) {
                break;
            }
        }
    }

    /// Decodes until the decoder holds the picture of `wanted[0]`.
    fn advance(&mut self, run: &mut Run, index: &Index, source: &Source, wanted: &[usize]) -> Result<()> {
        let target = wanted[0];
        while run.current != Some(target) {
            run.current = None;
            if self.decoder.receive()? {
                let sample = identify(run, index, self.decoder.picture())?;
                run.current = Some(sample);
                run.first_out.get_or_insert(sample);
                if index.display_key(sample) > index.display_key(target) {
                    return Err(no_picture());
                }
            } else if run.ended {
                return Err(no_picture());
            } else if run.next > target && ends_stretch(index, run.next) {
                // Sending the next keyframe only to push the target out would cost far more.
                run.ended = true;
                self.decoder.send(&[], 0)?;
            } else {
                self.send_next(run, index, source, wanted)?;
            }
        }
        Ok(())
    }

    fn send_next(&mut self, run: &mut Run, index: &Index, source: &Source, wanted: &[usize]) -> Result<()> {
        let sample = run.next;
        run.next += 1;
        let Sample { offset, size, .. } = index.track.samples[sample];
        source.read(offset, size as usize, &mut self.packet)?;
        let role = bitstream::role(&self.coding, &self.packet).ok_or_else(|| {
            corrupt("the data of this frame, or of one that it depends on, holds no picture")
        })?;
        if role.reconfigures {
            self.bound_to = Some(index.id);
        }
        if sample == run.start {
            run.starts_open = !role.closes_gop;
        }
        let key = index.display_key(sample);
        let undecodable = run.starts_open && key < index.display_key(run.start);
        // Frames beyond the last wanted one are kept: the next call may well ask for them.
        let passed_over = wanted
            .binary_search_by_key(&key, |&wanted| index.display_key(wanted))
            .is_err_and(|place| place < wanted.len());
        if undecodable || (role.disposable && passed_over && index.reorder_depth > 0) {
            return Ok(());
        }
        if self.coding.codec == Codec::H264 && sample - run.start <= MAX_REORDER {
            // Just after an open start, a frame may release references that were never decoded.
            // That is harmless; real damage in these frames is still flagged on their pictures.
            let lenient = run.starts_open && sample - run.start < MAX_REORDER;
            self.decoder.set(c"err_detect", if lenient { 0 } else { STRICT })?;
        }
        run.pending.push(sample);
        if self.decoder.send(&self.packet, sample as i64).is_err() {
            // A strict decoder also rejects a malformed SEI message, which harms no picture.
            let bare = bitstream::without_notes(&self.coding, &self.packet).ok_or(Rejected)?;
            self.decoder.send(&bare, sample as i64)?;
        }

        // Counting is exact only from a point before which nothing is shown late.
        let open_nal_start =
            sample == run.start && run.starts_open && matches!(self.coding.codec, Codec::H264 | Codec::Hevc);
        if open_nal_start && sample > 0 && index.reorder_depth == 0 && self.decoder.get(c"has_b_frames")? > 0
        {
            return Err(Rejected.into());
        }
        Ok(())
    }
}

/// Whether decoding can stop before `sample` with nothing lost: the end, or a closed GOP's start.
fn ends_stretch(index: &Index, sample: usize) -> bool {
    match &index.track.samples[sample..] {
        [] => true,
        [key, rest @ ..] => key.is_key && rest.first().is_none_or(|next| next.time >= key.time),
    }
}

/// The sample that a picture stands for.
///
/// A raw stream with B-frames that was copied into a container has timestamps in decoding order.
/// There the decoder knows better, and the n-th picture out is the n-th frame.
fn identify(run: &mut Run, index: &Index, picture: Picture) -> Result<usize> {
    if picture.is_damaged() {
        return Err(Rejected.into());
    }
    run.counting |= index.reorder_depth == 0 && picture.is_b_frame();
    let sample = run.pending.iter().find(|&&sample| run.counting || sample as i64 == picture.label());
    let sample = *sample.ok_or_else(|| corrupt("its timestamps disagree with the order of its pictures"))?;
    // Given a false keyframe, some decoders predict from grey. H.264's waits until it has recovered.
    let is_first = run.first_out.is_none() && run.starts_open;
    if is_first && !picture.is_intra() && index.track.coding.codec != Codec::H264 {
        return Err(Rejected.into());
    }
    let before = run.pending.len();
    run.pending.retain(|&other| index.display_key(other) > index.display_key(sample));
    if run.first_out.is_some() && run.pending.len() + 1 < before {
        return Err(no_picture());
    }
    Ok(sample)
}
