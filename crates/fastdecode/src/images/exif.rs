//! Which way up a picture is meant to be: the orientation tag of EXIF, or else its copy in XMP.

use std::iter;

use memchr::memmem;

use crate::geometry::Orientation;

const ORIENTATION: u32 = 0x0112;

/// `blocks` are a file's segments or chunks of metadata. What cannot be understood counts as upright.
pub fn orientation<'a>(blocks: impl Iterator<Item = &'a [u8]>) -> Orientation {
    let (mut exif, mut xmp) = (None, None);
    for block in blocks {
        exif = exif.or_else(|| in_tiff(block.strip_prefix(b"Exif\0\0").unwrap_or(block)));
        xmp = xmp.or_else(|| in_xmp(block));
    }
    let number = exif.or(xmp).unwrap_or(1);
    Orientation {
        mirror_x: matches!(number, 2 | 3 | 7 | 8),
        mirror_y: matches!(number, 3 | 4 | 6 | 7),
        transpose: matches!(number, 5..=8),
    }
}

/// The chunks of a PNG that may hold an orientation. They may also follow the pixels.
pub fn png_blocks(file: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = file.get(8..).unwrap_or_default();
    let chunks = iter::from_fn(move || {
        let length = u32::from_be_bytes(*rest.first_chunk()?) as usize;
        let chunk = rest.split_off(..length + 12)?;
        (&chunk[4..8] != b"IEND").then(|| (&chunk[4..8], &chunk[8..][..length]))
    });
    chunks.filter(|(kind, _)| matches!(*kind, b"eXIf" | b"iTXt")).map(|(_, content)| content)
}

fn in_tiff(tiff: &[u8]) -> Option<u32> {
    let is_little = match tiff.first_chunk()? {
        b"II*\0" => true,
        b"MM\0*" => false,
        _ => return None,
    };
    let number = |at: usize, width: usize| {
        let (bytes, append) = (tiff.get(at..at + width)?.iter(), |sum, &byte| sum << 8 | u32::from(byte));
        Some(if is_little { bytes.rev().fold(0, append) } else { bytes.fold(0, append) })
    };
    let directory = number(4, 4)? as usize;
    let mut entries = (0..number(directory, 2)? as usize).map(|entry| directory + 2 + 12 * entry);
    let entry = entries.find(|&entry| number(entry, 2) == Some(ORIENTATION))?;
    // The standard asks for a short, type 3; some writers give a long.
    number(entry + 8, if number(entry + 2, 2)? == 3 { 2 } else { 4 })
}

fn in_xmp(text: &[u8]) -> Option<u32> {
    const NAME: &[u8] = b"tiff:Orientation";
    match &text[memmem::find(text, NAME)? + NAME.len()..] {
        [b'=', _, digit, ..] | [b'>', digit, ..] => char::from(*digit).to_digit(10),
        _ => None,
    }
}
