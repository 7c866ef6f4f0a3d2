//! How a decoded picture is meant to be shown, by its own tags and by its container's.

use super::tone::Light;
use crate::ffmpeg::{Format, Picture};
use crate::geometry::{Orientation, Rect};
use crate::video::index::{Index, is_nearly_one};

/// H.273's number for a tag that nobody set.
pub const UNSPECIFIED: i32 = 2;

#[derive(Clone, Copy)]
pub struct Look {
    pub format: Format,
    pub light: Option<Light>,
    /// The part of the video's canvas that the picture fills. The rest is black.
    pub place: Rect,
}

impl Look {
    /// The container's tags stand in for those that the picture lacks: the decoders of HEVC and VP9 drop them.
    pub fn new(picture: Picture, index: &Index) -> Self {
        let (mut format, coding, tags) = (picture.format(), &index.track.coding, index.track.tags);
        if format.matrix == UNSPECIFIED {
            format.matrix = coding.matrix.map_or(UNSPECIFIED, i32::from);
            format.full_range |= coding.full_range == Some(true);
        }
        let either = |own, stated: Option<u8>| stated.filter(|_| own == UNSPECIFIED).map_or(own, i32::from);
        let (primaries, transfer) = picture.primaries_and_transfer();
        let light = Light::new(either(primaries, tags.primaries), either(transfer, tags.transfer));

        let pixel_aspect = match (format.height, format.width) == (coding.height, coding.width) {
            true => tags.pixel_aspect.or(picture.pixel_aspect()),
            false => picture.pixel_aspect().or(tags.pixel_aspect),
        };
        let aspect = format.width as f64 * pixel_aspect.unwrap_or(1.0) / format.height as f64;
        Self { format, light, place: fitted(aspect, index.canvas) }
    }

    /// Whether a reader that takes the picture as it comes out of the decoder shows the same.
    pub fn is_plain(self, picture: Picture, index: &Index) -> bool {
        let (track, size) = (&index.track, (self.format.height, self.format.width));
        self.format == picture.format()
            && self.light.is_none()
            && track.orientation == Orientation::default()
            && [
                index.canvas,
                (self.place.height, self.place.width),
                (track.coding.height, track.coding.width),
            ] == [size; 3]
    }
}

/// The largest centred part of a canvas that is `aspect` times as wide as high.
fn fitted(aspect: f64, (height, width): (usize, usize)) -> Rect {
    let wider = aspect * height as f64 / width as f64;
    let part = |side: usize, share: f64| match is_nearly_one(share) {
        true => side,
        false => ((side as f64 * share).round() as usize).clamp(1, side),
    };
    let (high, wide) = (part(height, wider.recip()), part(width, wider));
    Rect { top: (height - high) / 2, left: (width - wide) / 2, height: high, width: wide }
}
