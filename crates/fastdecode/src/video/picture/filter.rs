//! The weights of an antialiased bilinear resize along one axis.

/// Weights add up to `1 << WEIGHT_BITS`.
pub const WEIGHT_BITS: u32 = 14;

/// For each output pixel, a run of input samples and their weights.
pub struct Filter {
    /// The first input sample that is used, and how many are.
    pub origin: usize,
    pub extent: usize,
    /// Where each run starts, counted from `origin`.
    pub starts: Vec<u32>,
    /// `taps` weights for each run, padded with zeros.
    pub weights: Vec<i16>,
    pub taps: usize,
}

impl Filter {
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
        let widest = (0..outputs).map(pixels).map(|run| sample(run.end - 1) - sample(run.start) + 1).max();
        let taps = widest.unwrap_or(1).next_multiple_of(4);

        let (mut starts, mut weights) = (Vec::with_capacity(outputs), vec![0; outputs * taps]);
        for (output, weights) in weights.chunks_exact_mut(taps).enumerate() {
            let first = sample(pixels(output).start);
            let triangle = |pixel: usize| (radius - (pixel as f64 + 0.5 - centre(output)).abs()).max(0.0);
            let unit = f64::from(1 << WEIGHT_BITS) / pixels(output).map(triangle).sum::<f64>();
            // Rounding the running sum keeps the total exact, so that flat areas keep their value.
            let (mut sum, mut given) = (0.0, 0);
            for pixel in pixels(output) {
                sum += triangle(pixel) * unit;
                let due = (sum + 0.5) as i16;
                weights[sample(pixel) - first] += due - given;
                given = due;
            }
            starts.push(first as u32);
        }
        Self { origin, extent: sample(length - 1) + 1, starts, weights, taps }
    }

    /// The first input sample of an output pixel, and its weights without the padding.
    pub fn run(&self, output: usize) -> (usize, &[i16]) {
        let weights = &self.weights[output * self.taps..][..self.taps];
        let used = weights.iter().rposition(|&weight| weight != 0).map_or(0, |last| last + 1);
        (self.origin + self.starts[output] as usize, &weights[..used])
    }
}
