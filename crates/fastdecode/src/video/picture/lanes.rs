//! The vector operations of the resize, on 16 samples in 8.8 fixed point.

use std::array;

pub const LANES: usize = 16;
pub type Lanes = [u16; LANES];
pub type Tile = [Lanes; LANES];
pub type Weight = [u16; 2];
pub type Filter = crate::geometry::Filter<Weight>;

/// A `Colour`'s matrix with each entry repeated across a vector.
pub type Matrix = [[[i16; LANES]; 4]; 3];

/// An instruction set. The methods as written here define the results, which an override keeps.
pub trait Instructions: Copy {
    /// `sums + values * weight`, rounded down.
    #[inline(always)]
    fn add_products(self, sums: Lanes, values: Lanes, [weight, _]: Weight) -> Lanes {
        array::from_fn(|x| sums[x].wrapping_add(((u32::from(values[x]) * u32::from(weight)) >> 16) as u16))
    }

    #[inline(always)]
    fn shift_left(self, values: Lanes, bits: u32) -> Lanes {
        array::from_fn(|x| values[x] << bits)
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        array::from_fn(|x| a[x].saturating_add(b[x]))
    }

    /// `a - b / 256`, or 0 if that is less.
    #[inline(always)]
    fn subtract_256th(self, a: Lanes, b: Lanes) -> Lanes {
        array::from_fn(|x| a[x].saturating_sub(b[x] >> 8))
    }

    /// Hands each column of `tile` to `put`, with its number.
    #[inline(always)]
    fn transpose(self, tile: &Tile, mut put: impl FnMut(usize, Lanes)) {
        for x in 0..LANES {
            put(x, tile.each_ref().map(|row| row[x]));
        }
    }

    /// Applies a `Colour`'s matrix and interleaves the channels.
    #[inline(always)]
    fn to_rgb(self, planes: [&Lanes; 3], matrix: &Matrix) -> [u8; 3 * LANES] {
        let mut rgb = [0; 3 * LANES];
        for (x, pixel) in rgb.as_chunks_mut::<3>().0.iter_mut().enumerate() {
            for (value, row) in pixel.iter_mut().zip(matrix) {
                let term = |plane: usize| {
                    ((i32::from((planes[plane][x] >> 1) as i16) * i32::from(row[plane][x])) >> 16) as i16
                };
                *value = ((term(0) + term(1) + term(2) + row[3][x]) >> 4).clamp(0, 255) as u8;
            }
        }
        rgb
    }
}

/// Whatever the compiler makes of the definitions: SSE2 on x86-64, NEON on AArch64.
#[derive(Clone, Copy)]
pub struct Portable;

impl Instructions for Portable {}
