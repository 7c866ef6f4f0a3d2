//! From HDR or wide-gamut signals to those of an ordinary BT.709 display (ITU-R BT.2100, BT.2087, BT.2408).
//!
//! HDR's reference white becomes white. A brighter colour keeps its hue, and is dimmed until it fits.

use std::array;

use super::lanes::{LANES, Tile};

/// Signals are counted in sixteenths of a level of 8 bits.
const TOP: usize = 255 * 16;
const WHITE_NITS: f64 = 203.0;
/// The peak of the reference display for HLG, whose system gamma is 1.2.
const HLG_NITS: f64 = 1000.0;
const GAMMA: f64 = 2.4;

const FROM_BT2020: [[f32; 3]; 3] = [
    [1.660_491, -0.587_641, -0.072_85],
    [-0.124_55, 1.132_9, -0.008_349],
    [-0.018_151, -0.100_579, 1.118_73],
];
const FROM_P3: [[f32; 3]; 3] =
    [[1.224_94, -0.224_94, 0.0], [-0.042_057, 1.042_057, 0.0], [-0.019_638, -0.078_636, 1.098_274]];
const FROM_BT709: [[f32; 3]; 3] = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Curve {
    Gamma,
    Pq,
    Hlg,
}

/// What a signal stands for, where that is not the light of a BT.709 display.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Light {
    curve: Curve,
    gamut: [[f32; 3]; 3],
}

impl Light {
    /// Both numbers are those of H.273. HDR without stated primaries has those of BT.2020.
    pub fn new(primaries: i32, transfer: i32) -> Option<Self> {
        let curve = match transfer {
            16 => Curve::Pq,
            18 => Curve::Hlg,
            _ => Curve::Gamma,
        };
        let gamut = match (primaries, curve) {
            (9, _) | (0 | 2, Curve::Pq | Curve::Hlg) => FROM_BT2020,
            (12, _) => FROM_P3,
            (_, Curve::Gamma) => return None,
            _ => FROM_BT709,
        };
        Some(Self { curve, gamut })
    }
}

/// The tables for one kind of light.
pub struct Tone {
    pub light: Light,
    /// By signal: the light, with white at 1, or for HLG the scene's light, up to 1.
    linear: Vec<f32>,
    /// By the square root of the scene's luminance: the factor from HLG's scene to its display.
    gain: Vec<f32>,
    /// By the square root of the light: its level.
    levels: Vec<u8>,
}

impl Tone {
    pub fn new(light: Light) -> Self {
        let shares = || (0..=TOP).map(|step| step as f64 / TOP as f64);
        Self {
            light,
            linear: shares().map(|signal| linear(light.curve, signal) as f32).collect(),
            gain: shares().map(|root| (HLG_NITS / WHITE_NITS * root.powf(0.4)) as f32).collect(),
            levels: shares().map(|root| (255.0 * root.powf(2.0 / GAMMA)).round() as u8).collect(),
        }
    }

    /// Writes up to 16 rows from the resized planes, which a `Colour`'s `matrix` turns into signals.
    #[inline(never)]
    pub fn write_rgb(&self, bands: &[Vec<Tile>; 3], matrix: &[[i16; 4]; 3], width: usize, rgb: &mut [u8]) {
        // What a `Colour` adds in order to round to 8 bits.
        const ROUNDING: i32 = 8;
        for (y, row) in rgb.chunks_exact_mut(3 * width).enumerate() {
            for (x, pixel) in row.as_chunks_mut().0.iter_mut().enumerate() {
                let planes: [_; 3] = array::from_fn(|plane| bands[plane][x / LANES][y][x % LANES] >> 1);
                *pixel = self.shown(matrix.map(|row| {
                    let sum: i32 = (0..3).map(|plane| i32::from(planes[plane]) * i32::from(row[plane])).sum();
                    ((sum >> 16) + i32::from(row[3]) - ROUNDING).clamp(0, TOP as i32) as usize
                }));
            }
        }
    }

    #[inline(always)]
    fn shown(&self, signals: [usize; 3]) -> [u8; 3] {
        let entry = |share: f32| ((share.max(0.0).sqrt() * TOP as f32 + 0.5) as usize).min(TOP);
        let mut light = signals.map(|signal| self.linear[signal]);
        if self.light.curve == Curve::Hlg {
            let gain = self.gain[entry(dot([0.2627, 0.678, 0.0593], light))];
            light = light.map(|channel| channel * gain);
        }
        let light = self.light.gamut.map(|row| dot(row, light));
        let dimming = light.into_iter().fold(1.0, f32::max).recip();
        light.map(|channel| self.levels[entry(channel * dimming)])
    }
}

#[inline(always)]
fn dot(a: [f32; 3], b: [f32; 3]) -> f32 {
    a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
}

fn linear(curve: Curve, signal: f64) -> f64 {
    match curve {
        Curve::Gamma => signal.powf(GAMMA),
        Curve::Pq => {
            let power = signal.powf(32.0 / 2523.0);
            let ratio = (power - 107.0 / 128.0).max(0.0) / (2413.0 / 128.0 - 2392.0 / 128.0 * power);
            10_000.0 / WHITE_NITS * ratio.powf(8192.0 / 1305.0)
        }
        Curve::Hlg if signal <= 0.5 => signal * signal / 3.0,
        Curve::Hlg => (((signal - 0.559_910_73) / 0.178_832_77).exp() + 0.284_668_92) / 12.0,
    }
}
