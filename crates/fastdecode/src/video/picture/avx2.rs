//! The vector operations in AVX2. The token `V3` proves that the processor has it.

use std::arch::x86_64::{__m128i, __m256i};

use bytemuck::{Zeroable, cast};
use pulp::x86::V3;

use super::lanes::{Instructions, LANES, Lanes, Matrix, Tile, Weight};
use crate::cpu::{RGB_SHUFFLES, transpose_8x8};

impl Instructions for V3 {
    #[inline(always)]
    fn add_products(self, sums: Lanes, values: Lanes, weight: Weight) -> Lanes {
        let products = self.avx2._mm256_mulhi_epu16(cast(values), self.avx._mm256_set1_epi32(cast(weight)));
        cast(self.avx2._mm256_add_epi16(cast(sums), products))
    }

    #[inline(always)]
    fn shift_left(self, values: Lanes, bits: u32) -> Lanes {
        cast(self.avx2._mm256_sll_epi16(cast(values), self.sse2._mm_cvtsi32_si128(bits as i32)))
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        cast(self.avx2._mm256_adds_epu16(cast(a), cast(b)))
    }

    #[inline(always)]
    fn subtract_256th(self, a: Lanes, b: Lanes) -> Lanes {
        cast(self.avx2._mm256_subs_epu16(cast(a), self.avx2._mm256_srli_epi16::<8>(cast(b))))
    }

    /// Each half of a register transposes its own 8x8 block.
    #[inline(always)]
    fn transpose(self, tile: &Tile, mut put: impl FnMut(usize, Lanes)) {
        for half in 0..2 {
            let mut rows = <[__m256i; 8]>::zeroed();
            for (y, row) in rows.iter_mut().enumerate() {
                let (upper, lower) = (tile[y].as_chunks::<8>().0, tile[y + 8].as_chunks::<8>().0);
                *row = self.avx._mm256_set_m128i(cast(lower[half]), cast(upper[half]));
            }
            for (x, column) in transpose_8x8(self, rows).into_iter().enumerate() {
                put(8 * half + x, cast(column));
            }
        }
    }

    #[inline(always)]
    fn to_rgb(self, [a, b, c]: [&Lanes; 3], matrix: &Matrix) -> [u8; 3 * LANES] {
        let Self { avx2, sse2, ssse3, .. } = self;
        let planes: [__m256i; 3] = [cast(*a), cast(*b), cast(*c)];
        let mut rgb = <[__m128i; 3]>::zeroed();
        for (channel, row) in matrix.iter().enumerate() {
            let mut sum = cast(row[3]);
            for (plane, &weight) in planes.iter().zip(row) {
                let product = avx2._mm256_mulhi_epi16(avx2._mm256_srli_epi16::<1>(*plane), cast(weight));
                sum = avx2._mm256_add_epi16(sum, product);
            }
            let [left, right] = cast(avx2._mm256_srai_epi16::<4>(sum));
            let bytes = sse2._mm_packus_epi16(left, right);
            for (third, shuffles) in rgb.iter_mut().zip(&RGB_SHUFFLES) {
                *third = sse2._mm_or_si128(*third, ssse3._mm_shuffle_epi8(bytes, cast(shuffles[channel])));
            }
        }
        cast(rgb)
    }
}
