//! The weights of an antialiased bilinear resize along one axis.

/// For each output pixel, a run of input samples and their weights, which add up to `u16::MAX`.
pub struct Filter {
    /// The first input sample that is used, and how many are.
    pub origin: usize,
    pub extent: usize,
    /// For each run: its first sample, counted from `origin`, and its length.
    runs: Vec<(u32, u32)>,
    weights: Vec<u16>,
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
        let (mut runs, mut weights) = (Vec::with_capacity(outputs), Vec::new());
        for output in 0..outputs {
            let centre = (output as f64 + 0.5) * scale;
            let pixels =
                (centre - radius + 0.5).max(0.0) as usize..((centre + radius + 0.5) as usize).min(length);
            let (first, taken) = (sample(pixels.start), weights.len());
            let taps = sample(pixels.end - 1) - first + 1;
            runs.push((first as u32, taps as u32));
            weights.resize(taken + taps, 0);

            let triangle = |pixel: usize| (radius - (pixel as f64 + 0.5 - centre).abs()).max(0.0);
            let unit = f64::from(u16::MAX) / pixels.clone().map(triangle).sum::<f64>();
            // Rounding the running sum keeps the total exact, so that flat areas keep their value.
            let (mut sum, mut given) = (0.0, 0);
            for pixel in pixels {
                sum += triangle(pixel) * unit;
                let due = (sum + 0.5) as u16;
                weights[taken + sample(pixel) - first] += due - given;
                given = due;
            }
        }
        Self { origin, extent: sample(length - 1) + 1, runs, weights }
    }

    /// For each output pixel: its first input sample, counted from `origin`, and the weights.
    #[inline(always)]
    pub fn runs(&self) -> impl Iterator<Item = (usize, &[u16])> {
        let mut rest = self.weights.as_slice();
        self.runs.iter().map(move |&(first, taps)| {
            let weights;
            (weights, rest) = rest.split_at(taps as usize);
            (first as usize, weights)
        })
    }
}
