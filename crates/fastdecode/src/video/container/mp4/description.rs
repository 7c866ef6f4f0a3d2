//! The sample description: codec, size and colour.

use super::boxes::Children;
use crate::error::Result;
use crate::video::container::bytes::Bytes;
use crate::video::container::{Codec, Coding, Tags, ratio, unsupported_codec};
use crate::video::{corrupt, unsupported};

pub fn read(mut stsd: Bytes) -> Result<(Coding, Tags)> {
    let entries = Children::of(*stsd.skip(8)?)?;
    let mut codings = entries.iter().map(|(kind, body)| read_entry(&kind, body));
    let first = codings.next().ok_or_else(|| corrupt("it names no codec"))??;
    for other in codings {
        if other?.0 != first.0 {
            return Err(unsupported("a track that changes its sample description"));
        }
    }
    Ok(first)
}

fn read_entry(kind: &[u8; 4], mut body: Bytes) -> Result<(Coding, Tags)> {
    let codec = match kind {
        b"avc1" | b"avc3" => Codec::H264,
        b"hvc1" | b"hev1" | b"dvh1" | b"dvhe" => Codec::Hevc,
        b"av01" => Codec::Av1,
        b"vp09" => Codec::Vp9,
        b"mp4v" => Codec::Mpeg4,
        b"s263" | b"h263" => Codec::H263,
        _ => return Err(unsupported_codec(kind)),
    };
    let (width, height) = (body.skip(24)?.uint(2)?, body.uint(2)?);
    let (mut coding, mut tags) = (Coding::new(codec, width, height)?, Tags::default());
    for (kind, mut body) in Children::of(*body.skip(50)?)?.iter() {
        match &kind {
            b"avcC" | b"hvcC" | b"av1C" => coding.extradata = body.0.to_vec(),
            b"esds" => coding.extradata = read_mpeg4_setup(body)?.to_vec(),
            b"pasp" => tags.pixel_aspect = ratio(body.u32()?.into(), body.u32()?.into()),
            // VP9's own headers have no place for these two.
            b"vpcC" => {
                if let [1, _, _, _, _, _, _, primaries, transfer, ..] = *body.0 {
                    (tags.primaries, tags.transfer) = (Some(primaries), Some(transfer));
                }
            }
            b"colr" => {
                let flavour = body.take(4)?;
                if matches!(flavour, b"nclx" | b"nclc") {
                    let mut tag = || body.uint(2).map(|number| u8::try_from(number).ok());
                    (tags.primaries, tags.transfer, coding.matrix) = (tag()?, tag()?, tag()?);
                }
                if flavour == b"nclx" {
                    coding.full_range = body.0.first().map(|flags| flags & 0x80 != 0);
                }
            }
            _ => {}
        }
    }
    Ok((coding, tags))
}

/// The decoder's set-up from the nested descriptors of ISO/IEC 14496-1.
fn read_mpeg4_setup(mut esds: Bytes<'_>) -> Result<&[u8]> {
    const MPEG4_VISUAL: u64 = 0x20;
    let mut stream = descriptor(esds.skip(4)?)?;
    let flags = stream.skip(2)?.uint(1)?;
    // Two optional 16-bit fields.
    stream.skip(2 * u64::from((flags & 0xa0).count_ones()))?;
    let mut config = descriptor(&mut stream)?;
    match config.uint(1)? {
        MPEG4_VISUAL if config.skip(12)?.0.is_empty() => Ok(&[]),
        MPEG4_VISUAL => Ok(descriptor(&mut config)?.0),
        other => Err(unsupported_codec(format!("mp4v.{other:02x}").as_bytes())),
    }
}

fn descriptor<'a>(bytes: &mut Bytes<'a>) -> Result<Bytes<'a>> {
    bytes.skip(1)?;
    let mut size = 0;
    for _ in 0..4 {
        let byte = bytes.uint(1)?;
        size = size << 7 | byte & 0x7f;
        if byte < 0x80 {
            break;
        }
    }
    bytes.take(size).map(Bytes)
}
