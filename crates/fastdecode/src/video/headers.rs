//! What a codec's own headers say about the shape of its pictures.

use super::bitstream;
use super::container::{Codec, Coding};

/// ITU-T H.264, table E-1.
const ASPECTS: [(u32, u32); 16] = [
    (1, 1),
    (12, 11),
    (10, 11),
    (16, 11),
    (40, 33),
    (24, 11),
    (20, 11),
    (32, 11),
    (80, 33),
    (18, 11),
    (15, 11),
    (64, 33),
    (160, 99),
    (4, 3),
    (3, 2),
    (2, 1),
];

/// How many times as wide as high a pixel is, where the set-up of H.264 or the standard of H.263 says.
pub fn pixel_aspect(coding: &Coding) -> Option<f64> {
    let (wide, high) = match (coding.codec, coding.extradata.as_slice()) {
        (Codec::H263, _) => (12, 11),
        (Codec::H264, [1, _, _, _, _, _, _, _, _, rest @ ..]) => {
            let is_escape = |at: usize| rest[..=at].ends_with(&[0, 0, 3]);
            let bytes: Vec<_> = (0..rest.len()).filter(|&at| !is_escape(at)).map(|at| rest[at]).collect();
            h264_aspect(&mut Bits { bytes: &bytes, position: 0 })?
        }
        _ => return None,
    };
    (wide > 0 && high > 0).then(|| f64::from(wide) / f64::from(high))
}

/// ITU-T H.264, 7.3.2.1.1, up to the start of the usability information.
fn h264_aspect(sps: &mut Bits) -> Option<(u32, u32)> {
    let profile = sps.take(24)? >> 16;
    sps.skip_codes(1)?;
    if !matches!(profile, 66 | 77 | 88) {
        let is_444 = sps.code()? == 3;
        sps.take(is_444.into())?;
        sps.skip_codes(2)?;
        for list in 0..(sps.take(2)? & 1) * if is_444 { 12 } else { 8 } {
            let mut scale = 8 * sps.take(1)?;
            for _ in 0..if list < 6 { 16 } else { 64 } {
                if scale != 0 {
                    let code = sps.code()? % 512;
                    scale = (scale + if code % 2 == 1 { code.div_ceil(2) } else { 256 - code / 2 }) % 256;
                }
            }
        }
    }
    sps.skip_codes(1)?;
    let order_codes = match sps.code()? {
        0 => 1,
        1 => sps.take(1).and(sps.skip_codes(2)).and(sps.code())?,
        _ => 0,
    };
    sps.skip_codes(order_codes.saturating_add(1))?;
    sps.take(1)?;
    sps.skip_codes(2)?;
    let frames_only = sps.take(1)?;
    let is_cropped = sps.take(3 - frames_only)? & 1;
    sps.skip_codes(4 * is_cropped)?;
    if sps.take(2)? != 0b11 {
        return None;
    }
    match sps.take(8)? {
        255 => Some((sps.take(16)?, sps.take(16)?)),
        number => ASPECTS.get(number.checked_sub(1)? as usize).copied(),
    }
}

/// The bytes of a sample that may set the size or the tags of its own picture and of those that follow.
/// Samples that agree in them agree in those. Except in VP9, only keyframes have any.
pub fn setup(coding: &Coding, sample: &[u8]) -> Vec<u8> {
    match coding.codec {
        Codec::H264 | Codec::Hevc => bitstream::parameter_sets(coding, sample),
        Codec::Vp9 => vp9_setup(&mut Bits { bytes: sample, position: 0 }).unwrap_or_default(),
        Codec::Av1 => av1_sequence_header(sample).unwrap_or_default().to_vec(),
        // All that comes before the header of the group or of the picture.
        Codec::Mpeg4 => {
            let end = sample.windows(4).position(|code| matches!(code, [0, 0, 1, 0xb3 | 0xb6]));
            sample[..end.unwrap_or(0)].to_vec()
        }
        // The source format.
        Codec::H263 => sample.iter().skip(4).take(1).map(|byte| byte & 0x1c).collect(),
    }
}

/// The VP9 specification, 6.2. A predicted frame states a size only where none of its references has it.
fn vp9_setup(frame: &mut Bits) -> Option<Vec<u8>> {
    let is_profile_3 = frame.take(4)? & 3 == 3;
    if frame.take(1 + u32::from(is_profile_3))? & 1 == 1 {
        return None;
    }
    let (is_predicted, is_shown, is_resilient) = (frame.take(1)?, frame.take(1)?, frame.take(1)?);
    if is_predicted == 0 || frame.take(1 - is_shown)? == 1 {
        return Some(frame.bytes.iter().take(9).copied().collect());
    }
    frame.take(2 * (1 - is_resilient) + 20)?;
    if frame.take(3)? != 0 {
        return None;
    }
    Some(frame.take(32)?.to_be_bytes().into())
}

/// The AV1 specification, 5.3. The sequence header comes first, after at most a temporal delimiter.
fn av1_sequence_header(sample: &[u8]) -> Option<&[u8]> {
    match sample.strip_prefix(&[0x12, 0]).unwrap_or(sample) {
        [0x0a, size, rest @ ..] => rest.get(..usize::from(*size)),
        _ => None,
    }
}

struct Bits<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl Bits<'_> {
    fn take(&mut self, count: u32) -> Option<u32> {
        (0..count).try_fold(0, |value, _| {
            let bit = self.bytes.get(self.position / 8)? >> (7 - self.position % 8) & 1;
            self.position += 1;
            Some(value << 1 | u32::from(bit))
        })
    }

    /// An exponential Golomb code.
    fn code(&mut self) -> Option<u32> {
        let zeros = (0..32).find(|_| self.take(1) == Some(1))?;
        Some((1 << zeros) - 1 + self.take(zeros)?)
    }

    fn skip_codes(&mut self, count: u32) -> Option<()> {
        (0..count).try_for_each(|_| self.code().map(drop))
    }
}
