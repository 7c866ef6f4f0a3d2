//! The usual picture, 8-bit 4:2:0, to RGB at its own size, in AVX2.
//!
//! libswscale converts these on x86-64 with vectors half as wide. Rounding where it rounds gives
//! the same bytes in less time, for only the pixels of the crop and with no padded copy.

use std::arch::x86_64::{__m128i, __m256i};
use std::array;

use bytemuck::{Zeroable, cast};
use pulp::x86::V3;

use super::Plane;
use super::colour::Colour;
use crate::ffmpeg::{Format, Picture};
use crate::geometry::Rect;

const STEP: usize = 32;

/// False, with nothing done, unless the picture and the processor are of the right kind.
pub fn convert(
    picture: Picture,
    format: Format,
    planes: &[Plane],
    colour: Colour,
    crop: Rect,
    rgb: &mut [u8],
) -> bool {
    let Format { width, height, matrix, full_range } = format;
    let black = match picture.pixel_format() {
        "yuv420p" if !full_range => 16,
        "yuv420p" | "yuvj420p" => 0,
        _ => return false,
    };
    let is_usual = (width | height) % 2 == 0 && matches!(matrix, 1 | 2 | 5 | 6) && !picture.is_interlaced();
    let Some(cpu) = V3::try_new().filter(|_| is_usual) else {
        return false;
    };
    for (y, rgb) in (crop.top..).zip(rgb.chunks_exact_mut(3 * crop.width)) {
        let rows = [(0, y), (1, y / 2), (2, y / 2)]
            .map(|(plane, y): (usize, _)| &planes[plane].bytes[y * planes[plane].stride..]);
        convert_row(cpu, rows, crop.left, colour.matrix, black, rgb);
    }
    true
}

/// For each third of 16 interleaved pixels and each channel: where each byte comes from, given
/// the 8 even pixels and then the 8 odd ones. Both halves of a register do the same.
const INTERLEAVE: [[[[i8; 16]; 2]; 3]; 3] = {
    let mut shuffles = [[[[-1; 16]; 2]; 3]; 3];
    let mut place = 0;
    while place < 2 * 48 {
        let (half, byte) = (place / 48, place % 48);
        shuffles[byte / 16][byte % 3][half][byte % 16] = (byte / 3 % 2 * 8 + byte / 6) as i8;
        place += 1;
    }
    shuffles
};

/// Converts pixels from `left` on. Those before an even column or after the last whole step go
/// through a padded copy.
fn convert_row(cpu: V3, rows: [&[u8]; 3], left: usize, matrix: [[i16; 4]; 3], black: i16, rgb: &mut [u8]) {
    let from = |x: usize| [&rows[0][x..], &rows[1][x / 2..], &rows[2][x / 2..]];
    let (head, rgb) = rgb.split_at_mut(3 * (left % 2));
    let (whole, tail) = rgb.as_chunks_mut();
    let first = left + left % 2;
    convert_steps(cpu, from(first), matrix, black, whole);
    for (x, part) in [(left, head), (first + STEP * whole.len(), tail)] {
        if !part.is_empty() {
            let padded =
                from(x & !1).map(|row| array::from_fn::<_, STEP, _>(|x| row.get(x).copied().unwrap_or(0)));
            let mut step = [[0; 3 * STEP]];
            convert_steps(cpu, padded.each_ref().map(|row| &row[..]), matrix, black, &mut step);
            part.copy_from_slice(&step[0][3 * (x % 2)..][..part.len()]);
        }
    }
}

fn convert_steps(cpu: V3, rows: [&[u8]; 3], matrix: [[i16; 4]; 3], black: i16, rgb: &mut [[u8; 3 * STEP]]) {
    let luma = rows[0].as_chunks::<STEP>().0;
    let (u, v) = (rows[1].as_chunks::<{ STEP / 2 }>().0, rows[2].as_chunks::<{ STEP / 2 }>().0);
    cpu.vectorize(
        #[inline(always)]
        move || {
            for (((rgb, y), u), v) in rgb.iter_mut().zip(luma).zip(u).zip(v) {
                *rgb = cast(convert_step(cpu, cast(*y), cast(*u), cast(*v), matrix, black));
            }
        },
    );
}

/// `(values - zero) * weight`. Three bits are added to the 13 of the weight, so that the high half
/// of the product is whole levels.
#[inline(always)]
fn scale(V3 { avx, avx2, .. }: V3, values: __m256i, zero: i16, weight: i16) -> __m256i {
    let centred = avx2._mm256_sub_epi16(values, avx._mm256_set1_epi16(zero));
    avx2._mm256_mulhi_epi16(avx2._mm256_slli_epi16::<3>(centred), avx._mm256_set1_epi16(weight))
}

#[inline(always)]
fn convert_step(
    cpu: V3,
    y: __m256i,
    u: __m128i,
    v: __m128i,
    matrix: [[i16; 4]; 3],
    black: i16,
) -> [__m128i; 6] {
    let avx2 = cpu.avx2;
    let [[gain, _, red_v, _], [_, green_u, green_v, _], [_, blue_u, ..]] = matrix;
    let (u, v) = (avx2._mm256_cvtepu8_epi16(u), avx2._mm256_cvtepu8_epi16(v));
    let even = scale(cpu, avx2._mm256_and_si256(y, cpu.avx._mm256_set1_epi16(0xff)), black, gain);
    let odd = scale(cpu, avx2._mm256_srli_epi16::<8>(y), black, gain);
    let green = avx2._mm256_add_epi16(scale(cpu, u, 128, green_u), scale(cpu, v, 128, green_v));

    let mut thirds = <[__m256i; 3]>::zeroed();
    for (channel, chroma) in
        [scale(cpu, v, 128, red_v), green, scale(cpu, u, 128, blue_u)].into_iter().enumerate()
    {
        let bytes =
            avx2._mm256_packus_epi16(avx2._mm256_add_epi16(even, chroma), avx2._mm256_add_epi16(odd, chroma));
        for (third, shuffles) in thirds.iter_mut().zip(&INTERLEAVE) {
            *third = avx2._mm256_or_si256(*third, avx2._mm256_shuffle_epi8(bytes, cast(shuffles[channel])));
        }
    }
    let [[a, d], [b, e], [c, f]]: [[__m128i; 2]; 3] = cast(thirds);
    [a, b, c, d, e, f]
}
