//! The inverse DCT. Its weights and rounding give the same samples as libjpeg's default method.

/// 8×8 coefficients, row by row.
pub type Block = [i16; 64];

/// Weights of inputs 2 and 6 in outputs 0 and 1, with 13 fractional bits.
const EVEN: [[i16; 2]; 2] = [[10703, 4433], [4433, -10704]];
/// Weights of inputs 1, 3, 5 and 7 in outputs 0 to 3.
const ODD: [[i16; 4]; 4] = [
    [11363, 9633, 6437, 2260],
    [9633, -2259, -11362, -6436],
    [6437, -11362, 2261, 9633],
    [2260, -6436, 9633, -11363],
];
const ONE: i16 = 1 << 13;

// The pass down the columns keeps two extra bits; the pass along the rows drops them, divides by 8 and adds 128.
const COLUMN_SHIFT: i32 = 11;
const COLUMN_BIAS: i32 = 1 << (COLUMN_SHIFT - 1);
const ROW_SHIFT: i32 = 18;
const ROW_BIAS: i32 = (1 << (ROW_SHIFT - 1)) + (128 << ROW_SHIFT);

/// Dequantizes and transforms an even number of blocks that lie side by side into 8 rows of samples.
pub fn transform_row(blocks: &[Block], quantizer: &Block, samples: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if let Some(()) = crate::cpu::with_avx2(
        #[inline(always)]
        |cpu| avx2::transform_row(cpu, blocks, quantizer, samples),
    ) {
        return;
    }
    transform_row_portable(blocks, quantizer, samples);
}

fn transform_row_portable(blocks: &[Block], quantizer: &Block, samples: &mut [u8]) {
    for (index, block) in blocks.iter().enumerate() {
        let coefficients = std::array::from_fn(|i| block[i].wrapping_mul(quantizer[i]));
        let columns = pass(&coefficients, COLUMN_BIAS, COLUMN_SHIFT);
        let rows = pass(&columns, ROW_BIAS, ROW_SHIFT);
        for (row, out) in rows.as_chunks::<8>().0.iter().zip(samples.chunks_exact_mut(8 * blocks.len())) {
            out[8 * index..][..8].copy_from_slice(&row.map(|value| value.clamp(0, 255) as u8));
        }
    }
}

/// Transforms the columns and returns them as rows.
#[inline(always)]
fn pass(input: &Block, bias: i32, shift: i32) -> Block {
    let mut output = [0; 64];
    for column in 0..8 {
        let term = |row: usize, weight: i16| i32::from(input[8 * row + column]) * i32::from(weight);
        let scale = |sum: i32| (sum >> shift).clamp(i16::MIN.into(), i16::MAX.into()) as i16;
        for (i, odd) in ODD.iter().enumerate() {
            let (pair, sign) = if i < 2 { (i, 1) } else { (3 - i, -1) };
            let even = term(0, ONE) + term(4, [ONE, -ONE][pair]) + bias;
            let even = even + term(2, sign * EVEN[pair][0]) + term(6, sign * EVEN[pair][1]);
            let odd = term(1, odd[0]) + term(3, odd[1]) + term(5, odd[2]) + term(7, odd[3]);
            output[8 * column + i] = scale(even.wrapping_add(odd));
            output[8 * column + 7 - i] = scale(even.wrapping_sub(odd));
        }
    }
    output
}

/// Two blocks at once, one in each half of a register.
#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::__m256i;

    use bytemuck::cast;
    use pulp::x86::V3;

    use super::{Block, COLUMN_BIAS, COLUMN_SHIFT, EVEN, ODD, ONE, ROW_BIAS, ROW_SHIFT};

    #[inline(always)]
    pub fn transform_row(cpu: V3, blocks: &[Block], quantizer: &Block, samples: &mut [u8]) {
        let v = cpu.avx2;
        let (pairs, _) = blocks.as_chunks::<2>();
        let (samples, _) = samples.as_chunks_mut::<16>();
        let quantizer = side_by_side(quantizer, quantizer);
        for (index, [left, right]) in pairs.iter().enumerate() {
            let mut rows = side_by_side(left, right);
            for i in 0..8 {
                rows[i] = v._mm256_mullo_epi16(rows[i], quantizer[i]);
            }
            let columns = crate::cpu::transpose_8x8(cpu, pass::<COLUMN_SHIFT>(cpu, rows, COLUMN_BIAS));
            let row_pairs = transpose_to_bytes(cpu, pass::<ROW_SHIFT>(cpu, columns, ROW_BIAS));
            for (i, row_pair) in row_pairs.into_iter().enumerate() {
                let [upper, lower]: [[u8; 16]; 2] =
                    cast(v._mm256_permute4x64_epi64::<0b11_01_10_00>(row_pair));
                samples[2 * i * pairs.len() + index] = upper;
                samples[(2 * i + 1) * pairs.len() + index] = lower;
            }
        }
    }

    #[inline(always)]
    fn side_by_side(left: &Block, right: &Block) -> [__m256i; 8] {
        let (left, right) = (left.as_chunks::<8>().0, right.as_chunks::<8>().0);
        let mut rows = [cast([0u8; 32]); 8];
        for i in 0..8 {
            rows[i] = cast([left[i], right[i]]);
        }
        rows
    }

    #[inline(always)]
    fn pass<const SHIFT: i32>(cpu: V3, x: [__m256i; 8], bias: i32) -> [__m256i; 8] {
        let v = cpu.avx2;
        let (mut low, mut high) = ([x[0]; 4], [x[0]; 4]);
        for (i, (a, b)) in [(0, 4), (2, 6), (1, 3), (5, 7)].into_iter().enumerate() {
            low[i] = v._mm256_unpacklo_epi16(x[a], x[b]);
            high[i] = v._mm256_unpackhi_epi16(x[a], x[b]);
        }
        let (mut low, high) = (butterflies(cpu, low, bias), butterflies(cpu, high, bias));
        for i in 0..8 {
            low[i] = v._mm256_packs_epi32(
                v._mm256_srai_epi32::<SHIFT>(low[i]),
                v._mm256_srai_epi32::<SHIFT>(high[i]),
            );
        }
        low
    }

    #[inline(always)]
    fn butterflies(cpu: V3, [x04, x26, x13, x57]: [__m256i; 4], bias: i32) -> [__m256i; 8] {
        let v = cpu.avx2;
        let mut out = [x04; 8];
        for pair in 0..2 {
            let base = v._mm256_add_epi32(weigh(cpu, x04, ONE, [ONE, -ONE][pair]), cast([bias; 8]));
            let turn = weigh(cpu, x26, EVEN[pair][0], EVEN[pair][1]);
            for (i, even) in
                [(pair, v._mm256_add_epi32(base, turn)), (3 - pair, v._mm256_sub_epi32(base, turn))]
            {
                let [w1, w3, w5, w7] = ODD[i];
                let odd = v._mm256_add_epi32(weigh(cpu, x13, w1, w3), weigh(cpu, x57, w5, w7));
                out[i] = v._mm256_add_epi32(even, odd);
                out[7 - i] = v._mm256_sub_epi32(even, odd);
            }
        }
        out
    }

    #[inline(always)]
    fn weigh(cpu: V3, pairs: __m256i, first: i16, second: i16) -> __m256i {
        cpu.avx2._mm256_madd_epi16(pairs, cast([[first, second]; 8]))
    }

    #[inline(always)]
    fn transpose_to_bytes(cpu: V3, columns: [__m256i; 8]) -> [__m256i; 4] {
        let mut bytes = [columns[0]; 4];
        for i in 0..4 {
            bytes[i] = cpu.avx2._mm256_packus_epi16(columns[2 * i], columns[2 * i + 1]);
        }
        for _ in 0..3 {
            bytes = crate::cpu::riffle(cpu, bytes);
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_and_portable_code_agree() {
        let mut state = 1u32;
        for magnitude_bits in 1..=16 {
            let mut next = |_| {
                state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
                (state >> 16) as i16 >> (16 - magnitude_bits)
            };
            let blocks: [Block; 6] = std::array::from_fn(|_| std::array::from_fn(&mut next));
            let quantizer = std::array::from_fn(|i| 1 + i as i16 % 5);
            let (mut chosen, mut portable) = ([0; 6 * 64], [1; 6 * 64]);
            transform_row(&blocks, &quantizer, &mut chosen);
            transform_row_portable(&blocks, &quantizer, &mut portable);
            assert_eq!(chosen, portable, "coefficients of {magnitude_bits} bits");
        }
    }
}
