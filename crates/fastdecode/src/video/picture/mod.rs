//! From a decoded picture to the RGB pixels that were asked for.
//!
//! At the stored size the bytes are libswscale's, and so those of every other FFmpeg-based reader.
//! Resizing is ours, and happens before the conversion.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod colour;
mod lanes;
mod passes;
mod resize;
mod view;
#[cfg(target_arch = "x86_64")]
mod yuv420;

use self::colour::Colour;
use self::resize::{Resizer, Task};
pub use self::view::View;
use self::view::copy_oriented;
use super::container::{Orientation, Track};
use crate::error::Result;
use crate::ffmpeg::{Picture, RGB_SLACK, Rejected, RgbConverter};

#[derive(Clone, Copy)]
struct Plane<'a> {
    bytes: &'a [u8],
    stride: usize,
}

/// Keeps its tables and buffers from one picture to the next.
#[derive(Default)]
pub struct Renderer {
    converter: Option<RgbConverter>,
    resizer: Option<Resizer>,
    /// The output before it is turned.
    scratch: Vec<u8>,
    /// What libswscale writes, with the padding that it needs.
    whole: Vec<u8>,
}

impl Renderer {
    pub fn render(&mut self, picture: Picture, track: &Track, view: View, rgb: &mut [u8]) -> Result<()> {
        let (format, orientation) = (picture.format(), track.orientation);
        let colour = Colour::new(picture.pixel_format(), format.matrix, format.full_range)?;
        let declared = (track.coding.height, track.coding.width);
        let view = view
            .stored(orientation, declared.0, declared.1)
            .rescaled(declared, (format.height, format.width));
        let plane = |number| picture.plane(number).map(|(bytes, stride)| Plane { bytes, stride });
        let planes: Vec<_> = (0..colour.planes).map(plane).collect::<Option<_>>().ok_or(Rejected)?;

        let is_upright = orientation == Orientation::default();
        if !is_upright {
            self.scratch.resize(rgb.len(), 0);
        }
        let stored = if is_upright { &mut *rgb } else { &mut self.scratch };
        if view.resizes() {
            let task = Task { view, colour, subsampling: picture.subsampling(1) };
            let resizer = self.resizer.take().filter(|resizer| resizer.task == task);
            self.resizer.insert(resizer.unwrap_or_else(|| Resizer::new(task))).run(&planes, stored);
        } else if !convert_directly(picture, &planes, colour, view.crop, stored) {
            let converter = self.converter.take().map_or_else(RgbConverter::new, Ok)?;
            let stride = 3 * format.width.next_multiple_of(16);
            self.whole.resize(format.height * stride + RGB_SLACK, 0);
            self.converter.insert(converter).convert(picture, &mut self.whole, stride)?;
            let rows = self.whole[view.crop.top * stride + 3 * view.crop.left..].chunks(stride);
            for (to, from) in stored.chunks_exact_mut(3 * view.width).zip(rows) {
                to.copy_from_slice(&from[..to.len()]);
            }
        }
        if !is_upright {
            copy_oriented(&self.scratch, view.height, view.width, orientation, rgb);
        }
        Ok(())
    }
}

#[cfg(target_arch = "x86_64")]
use self::yuv420::convert as convert_directly;

#[cfg(not(target_arch = "x86_64"))]
fn convert_directly(_: Picture, _: &[Plane], _: Colour, _: crate::geometry::Rect, _: &mut [u8]) -> bool {
    false
}
