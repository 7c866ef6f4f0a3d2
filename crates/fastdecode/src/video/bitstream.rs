//! What the unit headers of a sample say about its part in decoding.

use std::{iter, mem};

use super::container::{Codec, Coding};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Role {
    /// No other frame is predicted from it, so it need not be decoded unless it is wanted.
    pub disposable: bool,
    /// An IDR picture: nothing after it in the file refers to anything before it.
    pub closes_gop: bool,
    /// It carries parameter sets, which stay in the decoder even after a flush.
    pub reconfigures: bool,
}

/// The role of a sample, or `None` if it plainly holds no picture, which a decoder may pass over
/// in silence. What cannot be told gives `false`, which is always the safe answer.
pub fn role(coding: &Coding, sample: &[u8]) -> Option<Role> {
    let Some(units) = units(coding, sample) else {
        let reconfigures = matches!(coding.codec, Codec::H264 | Codec::Hevc);
        return Some(Role { reconfigures, ..Role::default() });
    };
    let mut role = Role { disposable: true, ..Role::default() };
    let mut has_slice = false;
    for (unit, _) in units {
        match unit {
            Unit::Slice { disposable, idr } => {
                has_slice = true;
                role.disposable &= disposable;
                role.closes_gop |= idr;
            }
            Unit::ParameterSet => (role.reconfigures, role.disposable) = (true, false),
            Unit::Note => {}
            Unit::Other => role.disposable = false,
        }
    }
    has_slice.then_some(role)
}

/// The sample without its SEI messages and other notes, if it has any.
pub fn without_notes(coding: &Coding, sample: &[u8]) -> Option<Vec<u8>> {
    let kept = units(coding, sample)?.filter(|(unit, _)| !matches!(unit, Unit::Note));
    let kept = kept.map(|(_, bytes)| bytes).collect::<Vec<_>>().concat();
    (1..sample.len()).contains(&kept.len()).then_some(kept)
}

/// The parameter sets that a sample carries, one after another. Where its units cannot be told, all of it.
pub fn parameter_sets(coding: &Coding, sample: &[u8]) -> Vec<u8> {
    let Some(units) = units(coding, sample) else { return sample.to_vec() };
    units
        .filter(|(unit, _)| matches!(unit, Unit::ParameterSet))
        .flat_map(|(_, bytes)| bytes)
        .copied()
        .collect()
}

enum Unit {
    Slice {
        disposable: bool,
        idr: bool,
    },
    ParameterSet,
    /// Has no effect on any pixel.
    Note,
    Other,
}

/// The length-prefixed NAL units of ISO/IEC 14496-15, each with its bytes, if the track has such.
/// Whatever does not parse comes last, as one `Other`.
fn units<'a>(coding: &Coding, mut sample: &'a [u8]) -> Option<impl Iterator<Item = (Unit, &'a [u8])>> {
    let (lengths, hevc_layers) = match (coding.codec, coding.extradata.as_slice()) {
        (Codec::H264, &[1, _, _, _, lengths, ..]) => (lengths, None),
        (Codec::Hevc, setup @ [1, ..]) if setup.len() > 21 => (setup[21], Some(setup[21] >> 3 & 7)),
        _ => return None,
    };
    let prefix = usize::from(lengths & 3) + 1;
    Some(iter::from_fn(move || {
        let length = sample.iter().take(prefix).fold(0, |length, &byte| length << 8 | usize::from(byte));
        let Some(bytes) = sample.split_off(..prefix + length) else {
            return (!sample.is_empty()).then(|| (Unit::Other, mem::take(&mut sample)));
        };
        let unit = match (bytes[prefix..].first_chunk(), hevc_layers) {
            (Some(&header), None) => h264_unit(header),
            (Some(&header), Some(layers)) => hevc_unit(header, layers),
            (None, _) => Unit::Other,
        };
        Some((unit, bytes))
    }))
}

/// ITU-T H.264, table 7-1.
fn h264_unit([header, _]: [u8; 2]) -> Unit {
    match header & 0x1f {
        1 => Unit::Slice { disposable: header >> 5 == 0, idr: false },
        5 => Unit::Slice { disposable: false, idr: true },
        7 | 8 => Unit::ParameterSet,
        6 | 9 | 12 => Unit::Note,
        _ => Unit::Other,
    }
}

/// ITU-T H.265, table 7-1. A "non-reference" picture may still serve a higher temporal layer.
fn hevc_unit([first, second]: [u8; 2], layers: u8) -> Unit {
    match first >> 1 {
        kind @ ..=31 => Unit::Slice {
            disposable: kind <= 14 && kind % 2 == 0 && layers > 0 && second & 7 == layers,
            idr: matches!(kind, 19 | 20),
        },
        32..=34 => Unit::ParameterSet,
        35 | 38..=40 => Unit::Note,
        _ => Unit::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role_of(codec: Codec, layers: u8, units: &[[u8; 2]]) -> Option<Role> {
        let mut extradata = vec![0; 23];
        (extradata[0], extradata[4], extradata[21]) = (1, 3, layers << 3 | 3);
        let sample: Vec<u8> = units.iter().flat_map(|&[a, b]| [0, 0, 0, 3, a, b, 0x80]).collect();
        role(&Coding { codec, extradata, width: 16, height: 16, matrix: None, full_range: None }, &sample)
    }

    #[test]
    fn an_h264_frame_is_disposable_only_if_every_unit_is() {
        let (sei, unreferenced, referenced, pps) = ([0x06, 0], [0x01, 0], [0x41, 0], [0x68, 0]);
        let disposable = |units: &[_]| role_of(Codec::H264, 0, units).map(|role| role.disposable);
        assert_eq!(disposable(&[sei, unreferenced, unreferenced]), Some(true));
        assert_eq!(disposable(&[unreferenced, referenced]), Some(false));
        assert_eq!(disposable(&[pps, unreferenced]), Some(false));
        assert_eq!(disposable(&[sei]), None);
    }

    #[test]
    fn an_hevc_frame_is_disposable_only_in_the_top_layer() {
        let disposable = |layers, unit| role_of(Codec::Hevc, layers, &[unit]).unwrap().disposable;
        assert!(disposable(1, [0, 1]) && disposable(2, [0, 2]));
        assert!(!disposable(2, [0, 1]) && !disposable(0, [0, 1]) && !disposable(1, [2, 1]));
    }
}
