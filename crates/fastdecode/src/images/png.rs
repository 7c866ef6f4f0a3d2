//! PNG, through the `png` crate with all its checksums on.

use std::io::Cursor;

use png::{DecodeOptions, DecodingError, Reader, Transformations};

use super::{ImageError, Layout, Result};

pub const SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";

/// Deflate cannot shrink data more than this.
const MAX_RATIO: usize = 1032;

pub fn layout(file: &[u8]) -> Result<Layout> {
    Ok(open(file)?.1)
}

/// `out` has the size that `layout` gives. Sixteen-bit samples are left in the machine's byte order.
pub fn decode(file: &[u8], out: &mut [u8]) -> Result<()> {
    let (mut reader, layout) = open(file)?;
    reader.next_frame(out)?;
    reader.finish()?;
    if layout.sample_bytes == 2 {
        for sample in out.as_chunks_mut().0 {
            *sample = u16::from_be_bytes(*sample).to_ne_bytes();
        }
    }
    Ok(())
}

fn open(file: &[u8]) -> Result<(Reader<Cursor<&[u8]>>, Layout)> {
    let mut options = DecodeOptions::default();
    options.set_ignore_adler32(false);
    // A damaged tRNS chunk, if skipped, would lose the alpha channel in silence.
    options.set_skip_ancillary_crc_failures(false);
    options.set_ignore_text_chunk(true);
    options.set_ignore_iccp_chunk(true);
    let mut decoder = png::Decoder::new_with_options(Cursor::new(file), options);
    decoder.set_transformations(Transformations::EXPAND);

    let header = decoder.read_header_info()?;
    let (height, width) = (header.height as usize, header.width as usize);
    let sample_bytes = (header.bit_depth as usize).div_ceil(8);
    let mut layout = Layout { height, width, channels: header.color_type.samples(), sample_bytes };
    let stored_bytes = height.saturating_mul(width).saturating_mul(header.bits_per_pixel()) / 8;
    layout.check(stored_bytes / MAX_RATIO, file.len())?;

    let reader = decoder.read_info()?;
    // An animation may start with a frame that covers only part of the canvas.
    if reader.info().frame_control.is_some_and(|first| (first.width, first.height) != reader.info().size()) {
        return Err(ImageError::corrupt("its first frame does not fill the picture"));
    }
    layout.channels = reader.output_color_type().0.samples();
    Ok((reader, layout))
}

impl From<DecodingError> for ImageError {
    fn from(error: DecodingError) -> Self {
        match error {
            DecodingError::IoError(_) => Self::CutOff,
            _ => Self::Corrupt(error.to_string().trim_end_matches('.').to_owned()),
        }
    }
}
