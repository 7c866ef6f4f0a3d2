//! Many images into one array.

use std::num::NonZeroUsize;

use bytemuck::{cast_slice, cast_slice_mut};

use super::resize::Resizer;
use super::{Fault, Layout, MAX_PIXELS, MAX_SIDE, jpeg, png, within_limits};
use crate::error::{Error, Result};
use crate::parallel;

/// Fewer pixels than this take less time to decode than a thread takes to start.
const PIXELS_WORTH_THREADS: usize = 1 << 16;

/// Images whose headers are sound and agree.
pub struct Batch<'a> {
    images: Vec<Image<'a>>,
    /// Of each image in the result.
    pub layout: Layout,
}

struct Image<'a> {
    file: &'a [u8],
    format: Format,
    layout: Layout,
}

enum Format {
    Jpeg,
    Png,
}

impl<'a> Image<'a> {
    fn open(file: &'a [u8]) -> super::Result<Self> {
        let starts_like = |signature: &[u8]| file.iter().zip(signature).all(|(a, b)| a == b);
        let (format, layout) = match file {
            [] => return Err(Fault::Empty),
            _ if starts_like(jpeg::SIGNATURE) => (Format::Jpeg, jpeg::layout(file)?),
            _ if starts_like(png::SIGNATURE) => (Format::Png, png::layout(file)?),
            _ => return Err(Fault::NotAnImage(file.iter().take(12).copied().collect())),
        };
        Ok(Self { file, format, layout })
    }
}

impl<'a> Batch<'a> {
    /// With `size`, as (height, width), the images may differ in size; with `rgb`, in channels and depth.
    pub fn open(files: &[&'a [u8]], size: Option<(i64, i64)>, rgb: bool) -> Result<Self> {
        let size = size.map(checked_size).transpose()?;
        let open = |(index, &file)| Image::open(file).map_err(|fault| fault.in_image(index));
        let images = files.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;

        let converted = |layout: Layout| {
            let (height, width) = size.unwrap_or((layout.height, layout.width));
            let (channels, sample_bytes) = if rgb { (3, 1) } else { (layout.channels, layout.sample_bytes) };
            Layout { height, width, channels, sample_bytes }
        };
        let nothing = Layout { height: 0, width: 0, channels: 3, sample_bytes: 1 };
        let layout = converted(images.first().map_or(nothing, |image| image.layout));
        match images.iter().position(|image| converted(image.layout) != layout) {
            Some(index) => Err(mismatch(index, converted(images[index].layout), layout)),
            None => Ok(Self { images, layout }),
        }
    }

    /// `out` holds `layout.bytes()` for each image, aligned for its samples.
    pub fn decode(&self, out: &mut [u8], threads: Option<NonZeroUsize>) -> Result<()> {
        let pixels: usize = self.images.iter().map(|image| image.layout.height * image.layout.width).sum();
        let threads = if pixels < PIXELS_WORTH_THREADS { Some(NonZeroUsize::MIN) } else { threads };
        let jobs = self.images.iter().zip(out.chunks_exact_mut(self.layout.bytes().max(1))).enumerate();
        parallel::try_map_with(jobs.collect(), threads, |worker: &mut Worker, (index, (image, out))| {
            worker.decode(image, self.layout, out).map_err(|fault| fault.in_image(index))
        })?;
        Ok(())
    }
}

fn checked_size(size: (i64, i64)) -> Result<(usize, usize)> {
    match (usize::try_from(size.0), usize::try_from(size.1)) {
        (Ok(height), Ok(width)) if within_limits(height, width) => Ok((height, width)),
        _ => Err(Error::Argument(format!(
            "size {size:?} must be 1 to {MAX_SIDE} a side, and at most {MAX_PIXELS} pixels"
        ))),
    }
}

fn mismatch(index: usize, other: Layout, first: Layout) -> Error {
    let size = |layout: Layout| format!("{} high and {} wide", layout.height, layout.width);
    let kind = |layout: Layout| {
        let channels = ["grey", "grey with alpha", "RGB", "RGBA"][layout.channels - 1];
        format!("{}-bit {channels}", 8 * layout.sample_bytes)
    };
    let (other, first, remedy) = if size(other) != size(first) {
        (size(other), size(first), "size=(height, width)")
    } else {
        (kind(other), kind(first), "rgb=True")
    };
    Error::Decode(format!(
        "image {index} is {other}, but image 0 is {first}. Pass {remedy}, or decode them in separate calls"
    ))
}

/// What one thread keeps from image to image. Its buffers are `u16` for the alignment.
#[derive(Default)]
struct Worker {
    jpeg: jpeg::Decoder,
    resizer: Resizer,
    decoded: Vec<u16>,
    resized: Vec<u16>,
}

impl Worker {
    fn decode(&mut self, image: &Image, target: Layout, out: &mut [u8]) -> super::Result<()> {
        let mut decode_into = |pixels: &mut [u8]| match image.format {
            Format::Jpeg => self.jpeg.decode(image.file, pixels),
            Format::Png => png::decode(image.file, pixels),
        };
        if image.layout == target {
            return decode_into(out);
        }
        let mut pixels = room(&mut self.decoded, image.layout);
        decode_into(pixels)?;

        let scaled = Layout { height: target.height, width: target.width, ..image.layout };
        if scaled == target {
            self.resizer.resize(pixels, image.layout, out, scaled);
            return Ok(());
        }
        if scaled != image.layout {
            let resized = room(&mut self.resized, scaled);
            self.resizer.resize(pixels, image.layout, resized, scaled);
            pixels = resized;
        }
        match scaled.sample_bytes {
            1 => to_rgb(pixels, scaled.channels, out, |sample| sample),
            _ => to_rgb(cast_slice(pixels), scaled.channels, out, |sample: u16| (sample >> 8) as u8),
        }
        Ok(())
    }
}

fn room(buffer: &mut Vec<u16>, layout: Layout) -> &mut [u8] {
    buffer.resize(layout.bytes().div_ceil(2), 0);
    &mut cast_slice_mut(buffer)[..layout.bytes()]
}

/// Repeats grey and drops alpha.
fn to_rgb<T: Copy>(samples: &[T], channels: usize, out: &mut [u8], narrow: impl Fn(T) -> u8) {
    let picks = if channels < 3 { [0, 0, 0] } else { [0, 1, 2] };
    for (rgb, pixel) in out.as_chunks_mut().0.iter_mut().zip(samples.chunks_exact(channels)) {
        *rgb = picks.map(|channel| narrow(pixel[channel]));
    }
}
