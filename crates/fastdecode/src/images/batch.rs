//! Many images into one array, each decoded, turned, cropped, resized and converted.

use std::num::NonZeroUsize;

use bytemuck::{cast_slice, cast_slice_mut};

use super::resize::Resizer;
use super::{ImageError, Layout, MAX_PIXELS, MAX_SIDE, exif, jpeg, png, within_limits};
use crate::error::{Error, Result};
use crate::geometry::{Orientation, Rect};
use crate::parallel;

/// Fewer pixels than this take less time to decode than a thread takes to start.
const PIXELS_WORTH_THREADS: usize = 1 << 16;

/// What is done to each picture, in this order.
#[derive(Clone, Copy, Default)]
pub struct Fit {
    pub crop: Option<Rect>,
    /// Height and width.
    pub size: Option<(i64, i64)>,
    pub rgb: bool,
}

impl Fit {
    /// The layout of the result for a picture that holds the crop.
    fn layout_for(self, picture: Layout) -> Result<Layout> {
        let (height, width) = match (self.size, self.crop) {
            (Some(size), _) => checked_size(size)?,
            (None, Some(crop)) => (crop.height, crop.width),
            (None, None) => (picture.height, picture.width),
        };
        let (channels, sample_bytes) =
            if self.rgb { (3, 1) } else { (picture.channels, picture.sample_bytes) };
        Ok(Layout { height, width, channels, sample_bytes })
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

/// Images whose headers are sound and agree.
pub struct Batch<'a> {
    /// Each image, and the part of it that is wanted.
    images: Vec<(Image<'a>, Rect)>,
    /// The layout of each image in the result.
    pub layout: Layout,
}

struct Image<'a> {
    file: &'a [u8],
    encoding: Encoding,
    orientation: Orientation,
    /// As displayed.
    layout: Layout,
}

enum Encoding {
    Jpeg,
    Png,
    /// The samples themselves.
    Raw,
}

impl<'a> Image<'a> {
    fn open(file: &'a [u8]) -> super::Result<Self> {
        let starts_like = |signature: &[u8]| file.iter().zip(signature).all(|(a, b)| a == b);
        let (encoding, layout) = match file {
            [] => return Err(ImageError::Empty),
            _ if starts_like(jpeg::SIGNATURE) => (Encoding::Jpeg, jpeg::layout(file)?),
            _ if starts_like(png::SIGNATURE) => (Encoding::Png, png::layout(file)?),
            _ => return Err(ImageError::NotAnImage { start: file[..file.len().min(12)].into() }),
        };
        let orientation = match encoding {
            Encoding::Jpeg => exif::orientation(jpeg::metadata(file)),
            _ => exif::orientation(exif::png_blocks(file)),
        };
        let (height, width) = orientation.turn((layout.height, layout.width));
        Ok(Self { file, encoding, orientation, layout: Layout { height, width, ..layout } })
    }

    /// The decoded pixels as displayed.
    fn upright<'b>(&self, stored: &'b [u8], buffer: &'b mut Vec<u16>) -> &'b [u8] {
        let Self { orientation, layout, .. } = *self;
        if orientation == Orientation::default() {
            return stored;
        }
        let copy = match layout.channels * layout.sample_bytes {
            1 => Orientation::copy::<1>,
            2 => Orientation::copy::<2>,
            3 => Orientation::copy::<3>,
            4 => Orientation::copy::<4>,
            6 => Orientation::copy::<6>,
            _ => Orientation::copy::<8>,
        };
        let ((height, width), shown) =
            (orientation.turn((layout.height, layout.width)), room(buffer, layout));
        copy(orientation, stored, height, width, shown);
        shown
    }
}

impl<'a> Batch<'a> {
    /// With a crop or a size the images may differ in size; with `rgb`, in channels and depth.
    pub fn open(files: &[&'a [u8]], fit: Fit) -> Result<Self> {
        let open = |(index, &file)| Image::open(file).map_err(|error| error.in_image(index));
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
        let image =
            |file| Image { file, encoding: Encoding::Raw, orientation: Orientation::default(), layout };
        Self::new(samples.chunks_exact(layout.bytes().max(1)).map(image).collect(), layout, fit)
    }

    fn new(images: Vec<Image<'a>>, first: Layout, fit: Fit) -> Result<Self> {
        let layout = fit.layout_for(first)?;
        let check = |(index, image): (usize, Image<'a>)| {
            let crop = Rect::within(image.layout.height, image.layout.width, fit.crop)
                .map_err(|error| error.at(format_args!("image {index}")))?;
            match fit.layout_for(image.layout)? {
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
            |decoder: &mut ImageDecoder, (index, ((image, crop), out))| {
                decoder.decode(image, *crop, self.layout, out).map_err(|error| error.in_image(index))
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
struct ImageDecoder {
    jpeg: jpeg::Decoder,
    decoded: Vec<u16>,
    turned: Vec<u16>,
    resizer: Resizer,
    scaled: Vec<u16>,
}

impl ImageDecoder {
    fn decode(&mut self, image: &Image, crop: Rect, target: Layout, out: &mut [u8]) -> super::Result<()> {
        let Image { file, layout, .. } = *image;
        let is_whole = (crop.height, crop.width) == (layout.height, layout.width);
        let is_as_wanted = is_whole && layout == target && image.orientation == Orientation::default();
        let stored = match image.encoding {
            Encoding::Jpeg if is_as_wanted => return self.jpeg.decode(file, out),
            Encoding::Png if is_as_wanted => return png::decode(file, out),
            Encoding::Jpeg => {
                let pixels = room(&mut self.decoded, layout);
                self.jpeg.decode(file, pixels).map(|()| &*pixels)?
            }
            Encoding::Png => {
                let pixels = room(&mut self.decoded, layout);
                png::decode(file, pixels).map(|()| &*pixels)?
            }
            Encoding::Raw => file,
        };
        let mut pixels = image.upright(stored, &mut self.turned);
        let scaled = Layout { height: target.height, width: target.width, ..layout };
        if scaled == target {
            self.resizer.resize(pixels, layout, crop, out, target);
            return Ok(());
        }
        if scaled != layout || !is_whole {
            let room = room(&mut self.scaled, scaled);
            self.resizer.resize(pixels, layout, crop, room, scaled);
            pixels = room;
        }
        match scaled.sample_bytes {
            1 => to_rgb(pixels, scaled.channels, out, |sample| sample),
            _ => to_rgb(cast_slice(pixels), scaled.channels, out, |sample: u16| (sample >> 8) as u8),
        }
        Ok(())
    }
}

/// The bytes for one picture, in a buffer that is of `u16` so that they are aligned for 16-bit samples.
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
