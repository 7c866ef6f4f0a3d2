//! Transpositions of bytes and of bits. Vector code takes the bulk where it can, and plain code the rest.

/// Item `i` of `out` gets byte `i` of each plane.
pub fn interleave(planes: &[&[u8]], out: &mut [u8]) {
    match planes.len() {
        2 => interleave_fixed::<2>(planes, out),
        3 => interleave_fixed::<3>(planes, out),
        4 => interleave_fixed::<4>(planes, out),
        8 => interleave_fixed::<8>(planes, out),
        16 => interleave_fixed::<16>(planes, out),
        typesize => {
            // A few items at a time, so that the strided writes stay in cache.
            for (number, items) in out.chunks_mut(256 * typesize).enumerate() {
                for (byte, plane) in planes.iter().enumerate() {
                    for (item, &value) in items.chunks_exact_mut(typesize).zip(&plane[256 * number..]) {
                        item[byte] = value;
                    }
                }
            }
        }
    }
}

fn interleave_fixed<const N: usize>(planes: &[&[u8]], out: &mut [u8]) {
    let (items, _) = out.as_chunks_mut::<N>();
    let planes: [&[u8]; N] = std::array::from_fn(|byte| &planes[byte][..items.len()]);
    let done = vector::interleave::<N, false>(planes, items);
    crate::cpu::vectorized(
        #[inline(always)]
        || {
            for i in done..items.len() {
                for byte in 0..N {
                    items[i][byte] = planes[byte][i];
                }
            }
        },
    );
}

/// Bit `b` of byte `i` of `out` gets bit `i` of row `b`, counting from the low bit of the row's first byte.
pub fn interleave_bits(rows: [&[u8]; 8], out: &mut [u8]) {
    let (groups, _) = out.as_chunks_mut::<8>();
    let done = vector::interleave::<8, true>(rows, groups);
    for (i, group) in groups.iter_mut().enumerate().skip(done) {
        *group = transpose_bits(rows.map(|row| row[i]));
    }
}

/// The inverse of `interleave`, into planes that follow each other.
pub fn separate(items: &[u8], typesize: usize, planes: &mut [u8]) {
    let done = match typesize {
        1 => return planes.copy_from_slice(items),
        2 => vector::separate::<2, false>(items, planes),
        4 => vector::separate::<4, false>(items, planes),
        8 => vector::separate::<8, false>(items, planes),
        16 => vector::separate::<16, false>(items, planes),
        _ => 0,
    };
    for (byte, plane) in planes.chunks_exact_mut(items.len() / typesize).enumerate() {
        for (value, item) in plane.iter_mut().zip(items.chunks_exact(typesize)).skip(done) {
            *value = item[byte];
        }
    }
}

/// The inverse of `interleave_bits`, into rows that follow each other.
pub fn separate_bits(bytes: &[u8], rows: &mut [u8]) {
    let done = vector::separate::<8, true>(bytes, rows);
    let (groups, _) = bytes.as_chunks::<8>();
    for (i, &group) in groups.iter().enumerate().skip(done) {
        for (bit, byte) in transpose_bits(group).into_iter().enumerate() {
            rows[bit * groups.len() + i] = byte;
        }
    }
}

/// Swaps the off-diagonal quarters of each 2×2, then 4×4, then the whole 8×8 square of bits.
fn transpose_bits(rows: [u8; 8]) -> [u8; 8] {
    let mut square = u64::from_le_bytes(rows);
    for (distance, mask) in [(7, 0x00AA_00AA_00AA_00AA), (14, 0x0000_CCCC_0000_CCCC), (28, 0xF0F0_F0F0)] {
        let differing = (square ^ square >> distance) & mask;
        square ^= differing | differing << distance;
    }
    square.to_le_bytes()
}

/// Both functions return how many items they did. With `BITS`, they also transpose the bits of each item.
#[cfg(target_arch = "x86_64")]
mod vector {
    use std::arch::x86_64::{__m256i, _MM_HINT_T0};

    use bytemuck::{bytes_of, cast, pod_read_unaligned};
    use pulp::x86::V3;

    use crate::cpu::{riffle, with_avx2};

    pub fn interleave<const N: usize, const BITS: bool>(planes: [&[u8]; N], items: &mut [[u8; N]]) -> usize {
        if !N.is_power_of_two() {
            return 0;
        }
        let (groups, _) = items.as_chunks_mut::<32>();
        let ran = with_avx2(
            #[inline(always)]
            |cpu| {
                let planes = planes.map(|plane| &plane.as_chunks::<32>().0[..groups.len()]);
                for (number, group) in groups.iter_mut().enumerate() {
                    // The output is new memory, and the processor's own prefetch stops at each page.
                    for line in 0..N / 2 {
                        let ahead = group.as_ptr().cast::<i8>().wrapping_add(2048 + 64 * line);
                        cpu.sse._mm_prefetch::<_MM_HINT_T0>(ahead);
                    }
                    let mut registers = [cast([0u8; 32]); N];
                    for i in 0..N {
                        registers[i] = cast(planes[i][number]);
                    }
                    if BITS {
                        transpose_bits(cpu, &mut registers);
                    }
                    for _ in 0..N.ilog2() {
                        registers = riffle(cpu, registers);
                    }
                    let (out, _) = group.as_flattened_mut().as_chunks_mut::<32>();
                    for i in 0..N / 2 {
                        out[i] = cast(
                            cpu.avx2
                                ._mm256_permute2x128_si256::<0x20>(registers[2 * i], registers[2 * i + 1]),
                        );
                    }
                    for i in 0..N / 2 {
                        out[N / 2 + i] = cast(
                            cpu.avx2
                                ._mm256_permute2x128_si256::<0x31>(registers[2 * i], registers[2 * i + 1]),
                        );
                    }
                }
            },
        );
        ran.map_or(0, |()| 32 * groups.len())
    }

    pub fn separate<const N: usize, const BITS: bool>(items: &[u8], planes: &mut [u8]) -> usize {
        let count = items.len() / N;
        let ran = with_avx2(
            #[inline(always)]
            |cpu| {
                for (number, group) in items.chunks_exact(32 * N).enumerate() {
                    let mut registers: [__m256i; N] = [cast([0u8; 32]); N];
                    for (i, register) in registers.iter_mut().enumerate() {
                        // Joined as arrays of bytes, the halves would be taken apart byte by byte.
                        let low = pod_read_unaligned(&group[16 * i..][..16]);
                        let high = pod_read_unaligned(&group[16 * (N + i)..][..16]);
                        *register = cpu.avx._mm256_set_m128i(high, low);
                    }
                    for _ in 0..4 {
                        registers = riffle(cpu, registers);
                    }
                    if BITS {
                        transpose_bits(cpu, &mut registers);
                    }
                    for (i, register) in registers.iter().enumerate() {
                        planes[i * count + 32 * number..][..32].copy_from_slice(bytes_of(register));
                    }
                }
            },
        );
        ran.map_or(0, |()| count / 32 * 32)
    }

    /// Transposes 32 squares of bits, each made of one byte from each of 8 registers.
    #[inline(always)]
    fn transpose_bits(cpu: V3, rows: &mut [__m256i]) {
        swap_quarters::<1>(cpu, rows, [0, 2, 4, 6], 0x55);
        swap_quarters::<2>(cpu, rows, [0, 1, 4, 5], 0x33);
        swap_quarters::<4>(cpu, rows, [0, 1, 2, 3], 0x0F);
    }

    #[inline(always)]
    fn swap_quarters<const SIZE: i32>(cpu: V3, rows: &mut [__m256i], upper_rows: [usize; 4], mask: u8) {
        let v = cpu.avx2;
        for upper in upper_rows {
            let lower = upper + SIZE as usize;
            let differing = v._mm256_xor_si256(v._mm256_srli_epi16::<SIZE>(rows[upper]), rows[lower]);
            let differing = v._mm256_and_si256(differing, cast([mask; 32]));
            rows[lower] = v._mm256_xor_si256(rows[lower], differing);
            rows[upper] = v._mm256_xor_si256(rows[upper], v._mm256_slli_epi16::<SIZE>(differing));
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod vector {
    pub fn interleave<const N: usize, const BITS: bool>(_: [&[u8]; N], _: &mut [[u8; N]]) -> usize {
        0
    }

    pub fn separate<const N: usize, const BITS: bool>(_: &[u8], _: &mut [u8]) -> usize {
        0
    }
}
