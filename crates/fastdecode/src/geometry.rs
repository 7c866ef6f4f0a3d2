//! Cropping, turning and resizing, as far as video and images share them.

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rect {
    pub top: usize,
    pub left: usize,
    pub height: usize,
    pub width: usize,
}

impl Rect {
    /// `crop`, which must lie in a picture of this size, or else the whole picture.
    pub fn within(picture_height: usize, picture_width: usize, crop: Option<Self>) -> Result<Self> {
        let Some(crop @ Self { top, left, height, width }) = crop else {
            return Ok(Self { top: 0, left: 0, height: picture_height, width: picture_width });
        };
        let fits = |start: usize, length: usize, whole| length > 0 && start.saturating_add(length) <= whole;
        if !fits(top, height, picture_height) || !fits(left, width, picture_width) {
            return Err(Error::Argument(format!(
                "crop ({top}, {left}, {height}, {width}) must be (top, left, height, width) of a \
                 rectangle inside the frame, which is {picture_height} high and {picture_width} wide"
            )));
        }
        Ok(crop)
    }
}

/// From the stored picture to the displayed one: first the mirrorings, then the transposition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Orientation {
    pub mirror_x: bool,
    pub mirror_y: bool,
    pub transpose: bool,
}

impl Orientation {
    /// Copies `height` rows of `width` pixels of `N` bytes, turning them as they go.
    pub fn copy<const N: usize>(self, stored: &[u8], height: usize, width: usize, shown: &mut [u8]) {
        let shown = shown.as_chunks_mut::<N>().0;
        for (y, row) in stored.as_chunks::<N>().0.chunks_exact(width).enumerate() {
            let y = if self.mirror_y { height - 1 - y } else { y };
            let (first, step) = if self.transpose { (y, height) } else { (y * width, 1) };
            let line = shown[first..].iter_mut().step_by(step);
            if self.mirror_x {
                line.zip(row.iter().rev()).for_each(|(to, from)| *to = *from);
            } else {
                line.zip(row).for_each(|(to, from)| *to = *from);
            }
        }
    }

    /// The height and width of a stored picture as displayed, or the reverse.
    pub fn turn(self, (height, width): (usize, usize)) -> (usize, usize) {
        if self.transpose { (width, height) } else { (height, width) }
    }
}

/// The number type of a resize's arithmetic.
pub trait Weight: Copy + Default {
    /// What the weights of a run add up to.
    const TOTAL: f64;

    /// Takes on the share by which the running sum of a run has grown.
    fn grow(&mut self, before: f64, after: f64);
}

impl Weight for f32 {
    const TOTAL: f64 = 1.0;

    fn grow(&mut self, before: f64, after: f64) {
        *self += (after - before) as f32;
    }
}

/// A fraction of 65536, twice: filling a vector from 32 bits costs only a load.
impl Weight for [u16; 2] {
    const TOTAL: f64 = u16::MAX as f64;

    /// Rounding the running sum keeps the total exact, so that flat areas keep their value.
    fn grow(&mut self, before: f64, after: f64) {
        *self = [self[0] + ((after + 0.5) as u16 - (before + 0.5) as u16); 2];
    }
}

/// The weights of an antialiased bilinear resize along one axis: a run of input samples for each output pixel.
#[derive(Default)]
pub struct Filter<W> {
    /// The first input sample that is used, and how many are.
    pub origin: usize,
    pub extent: usize,
    /// For each run: its first sample, counted from `origin`, and its length.
    pub runs: Vec<(u32, u32)>,
    /// The length of the longest run. The weights of each are padded to it with zeros.
    pub taps: usize,
    pub weights: Vec<W>,
}

impl<W: Weight> Filter<W> {
    /// Scales the pixels `start..start + length` to `outputs` pixels, with a triangle as wide as
    /// two input or two output pixels, whichever is more: Pillow's and PyTorch's "bilinear".
    ///
    /// In a subsampled plane a sample takes the weights of all `1 << subsampling` pixels that it
    /// covers, which gives the same result as resizing the picture after converting it to RGB.
    pub fn new(start: usize, length: usize, outputs: usize, subsampling: u32) -> Self {
        let scale = length as f64 / outputs as f64;
        let radius = scale.max(1.0);
        let origin = start >> subsampling;
        let sample = |pixel: usize| ((start + pixel) >> subsampling) - origin;
        let centre = |output: usize| (output as f64 + 0.5) * scale;
        let pixels = |output| {
            let first = (centre(output) - radius + 0.5).max(0.0) as usize;
            first..((centre(output) + radius + 0.5) as usize).min(length)
        };
        let runs: Vec<_> = (0..outputs)
            .map(|output| (sample(pixels(output).start) as u32, sample(pixels(output).end - 1) as u32))
            .map(|(first, last)| (first, last - first + 1))
            .collect();
        let taps = runs.iter().map(|run| run.1 as usize).max().unwrap_or(1);

        let mut weights = vec![W::default(); outputs * taps];
        for (output, weights) in weights.chunks_exact_mut(taps).enumerate() {
            let triangle = |pixel: usize| (radius - (pixel as f64 + 0.5 - centre(output)).abs()).max(0.0);
            let unit = W::TOTAL / pixels(output).map(triangle).sum::<f64>();
            let mut sum = 0.0;
            for pixel in pixels(output) {
                let before = sum;
                sum += triangle(pixel) * unit;
                weights[sample(pixel) - runs[output].0 as usize].grow(before, sum);
            }
        }
        Self { origin, extent: sample(length - 1) + 1, runs, taps, weights }
    }

    /// An output pixel's first input sample and its weights, without the padding.
    #[inline(always)]
    pub fn run(&self, output: usize) -> Option<(usize, &[W])> {
        let &(first, length) = self.runs.get(output)?;
        Some((self.origin + first as usize, &self.weights[output * self.taps..][..length as usize]))
    }
}
