//! Turns rows of components into rows of pixels.

use super::frame::ColorSpace;

/// `rows` holds one row of each component, as wide as the picture.
#[inline(always)]
pub fn convert(color_space: ColorSpace, rows: [&[u8]; 4], out: &mut [u8]) {
    let [first, second, third, black] = rows;
    if color_space == ColorSpace::Grey {
        return out.copy_from_slice(first);
    }
    let (pixels, _) = out.as_chunks_mut::<3>();
    if matches!(color_space, ColorSpace::YCbCr | ColorSpace::Ycck) {
        ycbcr_to_rgb(first, second, third, pixels);
    } else {
        for (pixel, ((&a, &b), &c)) in pixels.iter_mut().zip(first.iter().zip(second).zip(third)) {
            *pixel = [a, b, c];
        }
    }
    if matches!(color_space, ColorSpace::Cmyk | ColorSpace::Ycck) {
        // Files follow Adobe in storing 255 for no ink, and YCCK inverts the three colours once more.
        let inversion = if color_space == ColorSpace::Ycck { 0xFF } else { 0 };
        for (pixel, &black) in pixels.iter_mut().zip(black) {
            *pixel = pixel.map(|ink| ((u16::from(ink ^ inversion) * u16::from(black) + 127) / 255) as u8);
        }
    }
}

// The weights of JFIF (full-range BT.601), with 16 fractional bits.
const RED_CR: i32 = 91881;
const GREEN_CB: i32 = -22554;
const GREEN_CR: i32 = -46802;
const BLUE_CB: i32 = 116130;
const HALF: i32 = 1 << 15;

#[inline(always)]
fn ycbcr_to_rgb(y: &[u8], cb: &[u8], cr: &[u8], pixels: &mut [[u8; 3]]) {
    #[cfg(target_arch = "x86_64")]
    if pixels.len() >= 32
        && let Some(()) = crate::cpu::with_avx2(
            #[inline(always)]
            |cpu| avx2::ycbcr_to_rgb(cpu, y, cb, cr, pixels),
        )
    {
        return;
    }
    ycbcr_to_rgb_portable(y, cb, cr, pixels);
}

fn ycbcr_to_rgb_portable(y: &[u8], cb: &[u8], cr: &[u8], pixels: &mut [[u8; 3]]) {
    for (pixel, ((&y, &cb), &cr)) in pixels.iter_mut().zip(y.iter().zip(cb).zip(cr)) {
        let (cb, cr) = (i32::from(cb) - 128, i32::from(cr) - 128);
        let offsets = [RED_CR * cr, GREEN_CB * cb + GREEN_CR * cr, BLUE_CB * cb];
        *pixel = offsets.map(|offset| (i32::from(y) + ((offset + HALF) >> 16)).clamp(0, 255) as u8);
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::__m256i;

    use bytemuck::cast;
    use pulp::x86::V3;

    use super::{BLUE_CB, GREEN_CB, GREEN_CR, HALF, RED_CR};
    use crate::cpu::RGB_SHUFFLES;

    /// Takes 32 pixels or more; the last step overlaps the one before.
    #[inline(always)]
    pub fn ycbcr_to_rgb(cpu: V3, y: &[u8], cb: &[u8], cr: &[u8], pixels: &mut [[u8; 3]]) {
        let v = cpu.avx2;
        let zero = cast([0u8; 32]);
        for start in (0..pixels.len()).step_by(32) {
            let start = start.min(pixels.len() - 32);
            let (y, cb, cr) = (load(y, start), load(cb, start), load(cr, start));
            let low = convert(
                cpu,
                v._mm256_unpacklo_epi8(y, zero),
                v._mm256_unpacklo_epi8(cb, zero),
                v._mm256_unpacklo_epi8(cr, zero),
            );
            let high = convert(
                cpu,
                v._mm256_unpackhi_epi8(y, zero),
                v._mm256_unpackhi_epi8(cb, zero),
                v._mm256_unpackhi_epi8(cr, zero),
            );
            let mut parts = [zero; 3];
            for channel in 0..3 {
                let bytes = v._mm256_packus_epi16(low[channel], high[channel]);
                for (part, picks) in parts.iter_mut().zip(&RGB_SHUFFLES) {
                    *part = v._mm256_or_si256(*part, v._mm256_shuffle_epi8(bytes, cast([picks[channel]; 2])));
                }
            }
            let ordered = [
                v._mm256_permute2x128_si256::<0x20>(parts[0], parts[1]),
                v._mm256_permute2x128_si256::<0x30>(parts[2], parts[0]),
                v._mm256_permute2x128_si256::<0x31>(parts[1], parts[2]),
            ];
            pixels[start..][..32].as_flattened_mut().copy_from_slice(bytemuck::bytes_of(&ordered));
        }
    }

    #[inline(always)]
    fn load(row: &[u8], start: usize) -> __m256i {
        bytemuck::pod_read_unaligned(&row[start..][..32])
    }

    /// Each weight is split into a whole number and a fraction that fits in 16 bits.
    #[inline(always)]
    fn convert(cpu: V3, y: __m256i, cb: __m256i, cr: __m256i) -> [__m256i; 3] {
        let v = cpu.avx2;
        let (cb, cr) =
            (v._mm256_sub_epi16(cb, cast([128i16; 16])), v._mm256_sub_epi16(cr, cast([128i16; 16])));
        let red = v._mm256_mulhrs_epi16(cr, cast([((RED_CR - (1 << 16)) / 2) as i16; 16]));
        let blue = v._mm256_mulhrs_epi16(cb, cast([((BLUE_CB - (2 << 16)) / 2) as i16; 16]));
        let mut green = [v._mm256_unpacklo_epi16(cb, cr), v._mm256_unpackhi_epi16(cb, cr)];
        for half in &mut green {
            let sum = v._mm256_madd_epi16(*half, cast([[GREEN_CB as i16, (GREEN_CR + (1 << 16)) as i16]; 8]));
            *half = v._mm256_srai_epi32::<16>(v._mm256_add_epi32(sum, cast([HALF; 8])));
        }
        [
            v._mm256_add_epi16(v._mm256_add_epi16(y, cr), red),
            v._mm256_add_epi16(v._mm256_sub_epi16(y, cr), v._mm256_packs_epi32(green[0], green[1])),
            v._mm256_add_epi16(v._mm256_add_epi16(y, v._mm256_add_epi16(cb, cb)), blue),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn vector_and_portable_code_agree_on_every_chroma() {
        let cb: Vec<u8> = (0..=255).chain(0..7).collect();
        for cr in 0..=255u8 {
            for luma in [0, 77, 128, 255] {
                let (y, cr) = (vec![luma; cb.len()], vec![cr; cb.len()]);
                let (mut chosen, mut portable) = (vec![[0; 3]; cb.len()], vec![[1; 3]; cb.len()]);
                ycbcr_to_rgb(&y, &cb, &cr, &mut chosen);
                ycbcr_to_rgb_portable(&y, &cb, &cr, &mut portable);
                assert_eq!(chosen, portable);
            }
        }
    }
}
