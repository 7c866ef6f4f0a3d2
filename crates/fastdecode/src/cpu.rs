//! Vector instructions, chosen at run time. `pulp` keeps their use safe.

#[cfg(target_arch = "x86_64")]
use {pulp::x86::V3, std::arch::x86_64::__m256i};

/// Runs `work` compiled for AVX2 and BMI where the processor has them. Mark the closure, and what it calls,
/// `#[inline(always)]`: code that is not inlined keeps the baseline instructions.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = V3::try_new() {
        return cpu.vectorize(work);
    }
    work()
}

/// Like `vectorized`, for work that is written with AVX2 intrinsics. `None` where the processor lacks them.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn with_avx2<R>(work: impl FnOnce(V3) -> R) -> Option<R> {
    let cpu = V3::try_new()?;
    Some(cpu.vectorize(
        #[inline(always)]
        move || work(cpu),
    ))
}

/// A perfect shuffle of the 16 × N bytes in the registers' low halves, and of those in their high halves.
/// It rotates the bits of each byte's position left by one, so repeating it transposes any matrix of bytes.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn riffle<const N: usize>(cpu: V3, before: [__m256i; N]) -> [__m256i; N] {
    let mut after = before;
    for i in 0..N / 2 {
        after[2 * i] = cpu.avx2._mm256_unpacklo_epi8(before[i], before[i + N / 2]);
        after[2 * i + 1] = cpu.avx2._mm256_unpackhi_epi8(before[i], before[i + N / 2]);
    }
    after
}

/// Transposes the 8×8 16-bit values in the registers' low halves, and those in their high halves.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn transpose_8x8(cpu: V3, mut rows: [__m256i; 8]) -> [__m256i; 8] {
    for _ in 0..3 {
        let before = rows;
        for i in 0..4 {
            rows[2 * i] = cpu.avx2._mm256_unpacklo_epi16(before[i], before[i + 4]);
            rows[2 * i + 1] = cpu.avx2._mm256_unpackhi_epi16(before[i], before[i + 4]);
        }
    }
    rows
}

/// For each third of 16 RGB pixels and each channel: the pixel that a byte comes from, or none (-1).
#[cfg(target_arch = "x86_64")]
pub const RGB_SHUFFLES: [[[i8; 16]; 3]; 3] = {
    let (mut shuffles, mut byte) = ([[[-1; 16]; 3]; 3], 0);
    while byte < 48 {
        shuffles[byte / 16][byte % 3][byte % 16] = (byte / 3) as i8;
        byte += 1;
    }
    shuffles
};
