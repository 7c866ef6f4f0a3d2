//! The vector operations in AVX2. The token `Avx2` proves that the processor has it.

use std::arch::x86_64::*;

use bytemuck::{Zeroable, cast};
use fearless_simd::{Avx2, kernel};

use super::lanes::{Instructions, LANES, Lanes, Matrix, Tile, Weight};

impl Instructions for Avx2 {
    #[inline(always)]
    fn add_products(self, sums: Lanes, values: Lanes, weight: Weight) -> Lanes {
        cast(add_products(self, cast(sums), cast(values), cast(weight)))
    }

    #[inline(always)]
    fn shift_left(self, values: Lanes, bits: u32) -> Lanes {
        cast(shift_left(self, cast(values), bits))
    }

    #[inline(always)]
    fn add(self, a: Lanes, b: Lanes) -> Lanes {
        cast(add(self, cast(a), cast(b)))
    }

    #[inline(always)]
    fn subtract_256th(self, a: Lanes, b: Lanes) -> Lanes {
        cast(subtract_256th(self, cast(a), cast(b)))
    }

    #[inline(always)]
    fn transpose(self, tile: &Tile, mut put: impl FnMut(usize, Lanes)) {
        for half in 0..2 {
            for (x, column) in eight_columns(self, tile, half).into_iter().enumerate() {
                put(8 * half + x, cast(column));
            }
        }
    }

    #[inline(always)]
    fn to_rgb(self, [a, b, c]: [&Lanes; 3], matrix: &Matrix) -> [u8; 3 * LANES] {
        cast(to_rgb(self, [cast(*a), cast(*b), cast(*c)], matrix))
    }
}

kernel!(
    #[inline(always)]
    fn add_products(_avx2: Avx2, sums: __m256i, values: __m256i, weight: i32) -> __m256i {
        _mm256_add_epi16(sums, _mm256_mulhi_epu16(values, _mm256_set1_epi32(weight)))
    }
);

kernel!(
    #[inline(always)]
    fn shift_left(_avx2: Avx2, values: __m256i, bits: u32) -> __m256i {
        _mm256_sll_epi16(values, _mm_cvtsi32_si128(bits as i32))
    }
);

kernel!(
    #[inline(always)]
    fn add(_avx2: Avx2, a: __m256i, b: __m256i) -> __m256i {
        _mm256_adds_epu16(a, b)
    }
);

kernel!(
    #[inline(always)]
    fn subtract_256th(_avx2: Avx2, a: __m256i, b: __m256i) -> __m256i {
        _mm256_subs_epu16(a, _mm256_srli_epi16::<8>(b))
    }
);

kernel!(
    /// Each half of a register transposes its own 8x8 block, in three rounds of interleaving.
    #[inline(always)]
    fn eight_columns(_avx2: Avx2, tile: &Tile, half: usize) -> [__m256i; 8] {
        let mut rows = <[__m256i; 8]>::zeroed();
        for (y, row) in rows.iter_mut().enumerate() {
            let (upper, lower) = (tile[y].as_chunks::<8>().0, tile[y + 8].as_chunks::<8>().0);
            *row = _mm256_set_m128i(cast(lower[half]), cast(upper[half]));
        }
        for _ in 0..3 {
            let before = rows;
            for y in 0..4 {
                rows[2 * y] = _mm256_unpacklo_epi16(before[y], before[y + 4]);
                rows[2 * y + 1] = _mm256_unpackhi_epi16(before[y], before[y + 4]);
            }
        }
        rows
    }
);

/// For each third of 16 interleaved pixels and each channel: which pixel goes to which byte.
const INTERLEAVE: [[[i8; 16]; 3]; 3] = {
    let mut shuffles = [[[-1; 16]; 3]; 3];
    let mut byte = 0;
    while byte < 48 {
        shuffles[byte / 16][byte % 3][byte % 16] = (byte / 3) as i8;
        byte += 1;
    }
    shuffles
};

kernel!(
    #[inline(always)]
    fn to_rgb(_avx2: Avx2, planes: [__m256i; 3], matrix: &Matrix) -> [__m128i; 3] {
        let mut rgb = <[__m128i; 3]>::zeroed();
        for (channel, row) in matrix.iter().enumerate() {
            let mut sum = cast(row[3]);
            for (plane, &weight) in planes.iter().zip(row) {
                let product = _mm256_mulhi_epi16(_mm256_srli_epi16::<1>(*plane), cast(weight));
                sum = _mm256_add_epi16(sum, product);
            }
            let [left, right] = cast(_mm256_srai_epi16::<4>(sum));
            let bytes = _mm_packus_epi16(left, right);
            for (third, shuffles) in rgb.iter_mut().zip(&INTERLEAVE) {
                *third = _mm_or_si128(*third, _mm_shuffle_epi8(bytes, cast(shuffles[channel])));
            }
        }
        rgb
    }
);
