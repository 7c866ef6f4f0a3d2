//! From a decoded picture to the RGB pixels that were asked for.
//!
//! At the stored size libswscale converts, so that the bytes are those of every other FFmpeg-based
//! reader. Resizing is ours, and happens before the conversion.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod colour;
mod filter;
mod lanes;
mod resize;
mod view;

use self::colour::Colour;
use self::resize::{Plane, Resizer, Task};
use self::view::copy_oriented;
pub use self::view::{Rect, View};
use super::container::{Orientation, Track};
use crate::error::Result;
use crate::ffmpeg::{Picture, RGB_SLACK, Rejected, RgbConverter};

/// Keeps its tables and buffers from one picture to the next.
#[derive(Default)]
pub struct Renderer {
    converter: Option<RgbConverter>,
    resizer: Option<Resizer>,
    scratch: Vec<u8>,
}

impl Renderer {
    pub fn render(&mut self, picture: Picture, track: &Track, view: View, rgb: &mut [u8]) -> Result<()> {
        let (format, orientation) = (picture.format(), track.orientation);
        let colour = Colour::new(picture.pixel_format(), format.matrix, format.full_range)?;
        let declared = (track.coding.height, track.coding.width);
        let view = view
            .stored(orientation, declared.0, declared.1)
            .rescaled(declared, (format.height, format.width));
        let (start, stride) = if view.resizes() {
            let task = Task { view, colour, subsampling: picture.subsampling(1) };
            let resizer = self.resizer.take().filter(|resizer| resizer.task == task);
            let resizer = self.resizer.insert(resizer.unwrap_or_else(|| Resizer::new(task)));
            let plane = |number| picture.plane(number).map(|(bytes, stride)| Plane { bytes, stride });
            let planes: Vec<_> = (0..colour.planes).map(plane).collect::<Option<_>>().ok_or(Rejected)?;
            if orientation == Orientation::default() {
                resizer.run(&planes, rgb);
                return Ok(());
            }
            self.scratch.resize(rgb.len(), 0);
            resizer.run(&planes, &mut self.scratch);
            (0, 3 * view.width)
        } else {
            let converter = self.converter.take().map_or_else(RgbConverter::new, Ok)?;
            let converter = self.converter.insert(converter);
            if orientation == Orientation::default()
                && view.crop.width == format.width
                && RgbConverter::fills_exactly(picture, rgb)
            {
                return Ok(converter.convert(picture, rgb, 3 * format.width)?);
            }
            let stride = 3 * format.width.next_multiple_of(16);
            self.scratch.resize(format.height * stride + RGB_SLACK, 0);
            converter.convert(picture, &mut self.scratch, stride)?;
            (view.crop.top * stride + 3 * view.crop.left, stride)
        };
        copy_oriented(&self.scratch[start..], stride, view.height, view.width, orientation, rgb);
        Ok(())
    }
}
