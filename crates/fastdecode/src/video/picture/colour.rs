//! From the planes of a pixel format to RGB (ITU-T H.273).

use crate::error::Result;
use crate::video::unsupported;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Colour {
    /// 1 for grey, else 3.
    pub planes: usize,
    pub bit_depth: u32,
    /// For each of R, G and B: the weights of the planes in 3.13 fixed point, and an offset in 12.4.
    pub matrix: [[i16; 4]; 3],
}

impl Colour {
    /// `pixel_format` is FFmpeg's name. An unspecified matrix is taken as BT.601, as FFmpeg does.
    pub fn new(pixel_format: &str, matrix: i32, full_range: bool) -> Result<Self> {
        let unknown = || unsupported(format_args!("the pixel format {pixel_format}"));
        let (family, depth) = match pixel_format.strip_prefix("gray") {
            Some(depth) => ("gray", depth),
            None => pixel_format.split_once('p').ok_or_else(unknown)?,
        };
        let bit_depth = match depth.strip_suffix("le").map(str::parse) {
            None if depth.is_empty() => 8,
            Some(Ok(bits @ 9..=16)) => bits,
            _ => return Err(unknown()),
        };
        // White in full range is 2^n - 1, which is 255.75 on the scale of 8 bits when n is 10.
        let full = 255.0 / (256.0 - 0.5f64.powi(bit_depth as i32 - 8));
        let rows = match family {
            // FFmpeg reads and writes grey in full range, whatever its tag.
            "gray" => [[full, 0.0, 0.0, 0.0]; 3],
            "gbr" | "gbra" => [[0.0, 0.0, full, 0.0], [full, 0.0, 0.0, 0.0], [0.0, full, 0.0, 0.0]],
            _ if !family.starts_with("yuv") => return Err(unknown()),
            _ if full_range || family.starts_with("yuvj") => from_yuv(matrix, 0.0, full, full)?,
            _ => from_yuv(matrix, 16.0, 255.0 / 219.0, 255.0 / 224.0)?,
        };
        let planes = if family == "gray" { 1 } else { 3 };
        Ok(Self { planes, bit_depth, matrix: rows.map(fixed_point) })
    }
}

fn fixed_point([a, b, c, offset]: [f64; 4]) -> [i16; 4] {
    // Half a level rounds the result; each product has lost half a unit by being rounded down.
    let products = [a, b, c].iter().filter(|&&weight| weight != 0.0).count() as f64;
    [a * 8192.0, b * 8192.0, c * 8192.0, offset * 16.0 + 7.5 + products / 2.0]
        .map(|value| value.round() as i16)
}

fn from_yuv(matrix: i32, black: f64, luma_gain: f64, chroma_gain: f64) -> Result<[[f64; 4]; 3]> {
    let (kr, kb) = match matrix {
        1 => (0.2126, 0.0722),
        4 => (0.30, 0.11),
        7 => (0.212, 0.087),
        9 => (0.2627, 0.0593),
        // 0 says RGB and 3 is reserved; on YUV planes both only mean that nobody set the field.
        0 | 2 | 3 | 5 | 6 => (0.299, 0.114),
        _ => return Err(unsupported(format_args!("colour matrix {matrix} of H.273"))),
    };
    let (red, blue, kg) = (2.0 * (1.0 - kr), 2.0 * (1.0 - kb), 1.0 - kr - kb);
    let chroma = [(0.0, red), (-blue * kb / kg, -red * kr / kg), (blue, 0.0)];
    Ok(chroma.map(|(u, v)| {
        let (u, v) = (u * chroma_gain, v * chroma_gain);
        [luma_gain, u, v, -black * luma_gain - 128.0 * (u + v)]
    }))
}
