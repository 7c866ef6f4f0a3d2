//! From a decoded picture to the RGB pixels that were asked for.
//!
//! At the stored size the bytes of plain video are libswscale's, and so those of every other FFmpeg-based reader.
//! Resizing is ours, and happens before the conversion.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod colour;
mod lanes;
mod look;
mod passes;
mod resize;
mod tone;
mod view;
#[cfg(target_arch = "x86_64")]
mod yuv420;

use self::colour::Colour;
pub use self::look::{Look, UNSPECIFIED};
use self::resize::{Resizer, Task};
pub use self::tone::Light;
use self::tone::Tone;
pub use self::view::View;
use super::index::Index;
use crate::error::Result;
use crate::ffmpeg::{Picture, RGB_SLACK, Rejected, RgbConverter};
use crate::geometry::Orientation;

#[derive(Clone, Copy)]
struct Plane<'a> {
    bytes: &'a [u8],
    stride: usize,
}

/// Keeps its tables and buffers from one picture to the next.
#[derive(Default)]
pub struct Renderer {
    painter: Painter,
    /// The output before it is turned.
    scratch: Vec<u8>,
}

impl Renderer {
    pub fn render(&mut self, picture: Picture, index: &Index, view: View, rgb: &mut [u8]) -> Result<()> {
        let (look, orientation, (height, width)) =
            (Look::new(picture, index), index.track.orientation, index.canvas);
        let view = view.stored(orientation, height, width);
        let is_upright = orientation == Orientation::default();
        if !is_upright {
            self.scratch.resize(rgb.len(), 0);
        }
        let stored = if is_upright { &mut *rgb } else { &mut self.scratch };
        if (look.place.height, look.place.width) == index.canvas {
            self.painter.paint(picture, look, view, stored)?;
        } else {
            stored.fill(0);
            if let Some((part, (top, left))) = view.within(look.place) {
                let mut pixels = vec![0; 3 * part.height * part.width];
                self.painter.paint(picture, look, part, &mut pixels)?;
                let rows = stored[3 * (top * view.width + left)..].chunks_mut(3 * view.width);
                for (to, from) in rows.zip(pixels.chunks_exact(3 * part.width)) {
                    to[..from.len()].copy_from_slice(from);
                }
            }
        }
        if !is_upright {
            orientation.copy::<3>(&self.scratch, view.height, view.width, rgb);
        }
        Ok(())
    }
}

/// Crops, resizes and converts the colours.
#[derive(Default)]
struct Painter {
    converter: Option<RgbConverter>,
    resizer: Option<Resizer>,
    tone: Option<Tone>,
    /// What libswscale writes, with the padding that it needs.
    whole: Vec<u8>,
}

impl Painter {
    /// `view` counts the pixels of the picture's place.
    fn paint(&mut self, picture: Picture, look: Look, view: View, rgb: &mut [u8]) -> Result<()> {
        let Look { format, light, place } = look;
        let colour = Colour::new(picture.pixel_format(), format.matrix, format.full_range)?;
        let view = view.rescaled((place.height, place.width), (format.height, format.width));
        let plane = |number| picture.plane(number).map(|(bytes, stride)| Plane { bytes, stride });
        let planes: Vec<_> = (0..colour.planes).map(plane).collect::<Option<_>>().ok_or(Rejected)?;
        if view.resizes() || light.is_some() {
            let task = Task { view, colour, subsampling: picture.subsampling(1) };
            let resizer = self.resizer.take().filter(|resizer| resizer.task == task);
            let tone = light.map(|light| {
                let tone = self.tone.take().filter(|tone| tone.light == light);
                &*self.tone.insert(tone.unwrap_or_else(|| Tone::new(light)))
            });
            self.resizer.insert(resizer.unwrap_or_else(|| Resizer::new(task))).run(&planes, tone, rgb);
        } else if !convert_directly(picture, format, &planes, colour, view.crop, rgb) {
            let converter = self.converter.take().map_or_else(RgbConverter::new, Ok)?;
            let stride = 3 * format.width.next_multiple_of(16);
            self.whole.resize(format.height * stride + RGB_SLACK, 0);
            self.converter.insert(converter).convert(picture, format, &mut self.whole, stride)?;
            let rows = self.whole[view.crop.top * stride + 3 * view.crop.left..].chunks(stride);
            for (to, from) in rgb.chunks_exact_mut(3 * view.width).zip(rows) {
                to.copy_from_slice(&from[..to.len()]);
            }
        }
        Ok(())
    }
}

#[cfg(target_arch = "x86_64")]
use self::yuv420::convert as convert_directly;

#[cfg(not(target_arch = "x86_64"))]
fn convert_directly(
    _: Picture,
    _: crate::ffmpeg::Format,
    _: &[Plane],
    _: Colour,
    _: crate::geometry::Rect,
    _: &mut [u8],
) -> bool {
    false
}
