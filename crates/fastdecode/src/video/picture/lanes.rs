//! The vector operations of the resize, on 16 samples in 8.8 fixed point.

use std::array;

pub const LANES: usize = 16;
pub type Lanes = [u16; LANES];
pub type Tile = [Lanes; LANES];

/// An instruction set. The methods as written here define the results, which an override keeps.
pub trait Instructions: Copy {
    #[inline(always)]
    fn widen(self, bytes: &[u8; LANES]) -> Lanes {
        array::from_fn(|x| u16::from(bytes[x]) << 8)
    }

    /// `sums + values * weight / 65536`, rounded down.
    #[inline(always)]
    fn add_products(self, sums: Lanes, values: Lanes, weight: u16) -> Lanes {
        array::from_fn(|x| sums[x].saturating_add(((u32::from(values[x]) * u32::from(weight)) >> 16) as u16))
    }

    #[inline(always)]
    fn transpose(self, from: &Tile, to: &mut Tile) {
        for (x, column) in to.iter_mut().enumerate() {
            *column = array::from_fn(|y| from[y][x]);
        }
    }

    /// Applies a `Colour`'s matrix and interleaves the channels.
    #[inline(always)]
    fn to_rgb(self, planes: [&Lanes; 3], matrix: &[[i16; 4]; 3]) -> [u8; 3 * LANES] {
        let mut rgb = [0; 3 * LANES];
        for (x, pixel) in rgb.as_chunks_mut::<3>().0.iter_mut().enumerate() {
            for (value, row) in pixel.iter_mut().zip(matrix) {
                let term = |plane: usize| {
                    ((i32::from((planes[plane][x] >> 1) as i16) * i32::from(row[plane])) >> 16) as i16
                };
                *value = ((term(0) + term(1) + term(2) + row[3]) >> 4).clamp(0, 255) as u8;
            }
        }
        rgb
    }
}

/// Whatever the compiler makes of the definitions: SSE2 on x86-64, NEON on AArch64.
#[derive(Clone, Copy)]
pub struct Portable;

impl Instructions for Portable {}
