//! Many images into one array.

use std::num::NonZeroUsize;

use super::fit::{Fit, Fitter, room};
use super::{Fault, Layout, MAX_PIXELS, MAX_SIDE, jpeg, png, within_limits};
use crate::error::{Error, Result};
use crate::geometry::Rect;
use crate::parallel;

/// Fewer pixels than this take less time to decode than a thread takes to start.
const PIXELS_WORTH_THREADS: usize = 1 << 16;

/// Images whose headers are sound and agree.
pub struct Batch<'a> {
    /// Each with the part of it that is wanted.
    images: Vec<(Image<'a>, Rect)>,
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
    /// The samples themselves.
    Raw,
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
    /// With a crop or a size the images may differ in size; with `rgb`, in channels and depth.
    pub fn open(files: &[&'a [u8]], fit: Fit) -> Result<Self> {
        let open = |(index, &file)| Image::open(file).map_err(|fault| fault.in_image(index));
        let images = files.iter().enumerate().map(open).collect::<Result<Vec<_>>>()?;
        let nothing = Layout { height: 0, width: 0, channels: 3, sample_bytes: 1 };
        let first = images.first().map_or(nothing, |image| image.layout);
        Self::new(images, first, fit)
    }

    /// Pictures of one `layout` that need no decoding. They follow each other in `samples`.
    pub fn raw(samples: &'a [u8], layout: Layout, fit: Fit) -> Result<Self> {
        let Layout { height, width, .. } = layout;
        if !samples.is_empty() && !within_limits(height, width) {
            return Err(Error::Argument(format!(
                "the images are {height} high and {width} wide; the limits are {MAX_SIDE} a side and \
                 {MAX_PIXELS} pixels"
            )));
        }
        let image = |file| Image { file, format: Format::Raw, layout };
        Self::new(samples.chunks_exact(layout.bytes().max(1)).map(image).collect(), layout, fit)
    }

    fn new(images: Vec<Image<'a>>, first: Layout, fit: Fit) -> Result<Self> {
        let layout = fit.result(first)?;
        let check = |(index, image): (usize, Image<'a>)| {
            let crop = Rect::within(image.layout.height, image.layout.width, fit.crop)
                .map_err(|error| error.at(format_args!("image {index}")))?;
            match fit.result(image.layout)? {
                other if other != layout => Err(mismatch(index, other, layout)),
                _ => Ok((image, crop)),
            }
        };
        Ok(Self { images: images.into_iter().enumerate().map(check).collect::<Result<_>>()?, layout })
    }

    /// `out` holds `layout.bytes()` for each image, aligned for its samples.
    pub fn decode(&self, out: &mut [u8], threads: Option<NonZeroUsize>) -> Result<()> {
        let pixels: usize =
            self.images.iter().map(|(image, _)| image.layout.height * image.layout.width).sum();
        let threads = if pixels < PIXELS_WORTH_THREADS { Some(NonZeroUsize::MIN) } else { threads };
        let jobs = self.images.iter().zip(out.chunks_exact_mut(self.layout.bytes().max(1))).enumerate();
        parallel::try_map_with(
            jobs.collect(),
            threads,
            |worker: &mut Worker, (index, ((image, crop), out))| {
                worker.decode(image, *crop, self.layout, out).map_err(|fault| fault.in_image(index))
            },
        )?;
        Ok(())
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

/// What one thread keeps from image to image.
#[derive(Default)]
struct Worker {
    jpeg: jpeg::Decoder,
    decoded: Vec<u16>,
    fitter: Fitter,
}

impl Worker {
    fn decode(&mut self, image: &Image, crop: Rect, target: Layout, out: &mut [u8]) -> super::Result<()> {
        let Image { file, layout, .. } = *image;
        let is_as_wanted = layout == target && (crop.height, crop.width) == (layout.height, layout.width);
        let pixels = match image.format {
            Format::Jpeg if is_as_wanted => return self.jpeg.decode(file, out),
            Format::Png if is_as_wanted => return png::decode(file, out),
            Format::Jpeg => {
                let pixels = room(&mut self.decoded, layout);
                self.jpeg.decode(file, pixels).map(|()| &*pixels)?
            }
            Format::Png => {
                let pixels = room(&mut self.decoded, layout);
                png::decode(file, pixels).map(|()| &*pixels)?
            }
            Format::Raw => file,
        };
        self.fitter.fit(pixels, layout, crop, out, target);
        Ok(())
    }
}
