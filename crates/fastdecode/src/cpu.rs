//! Vector instructions, chosen at run time. `pulp` keeps their use safe.

/// Runs `work` compiled for AVX2 and BMI where the processor has them. Mark the closure, and what it calls,
/// `#[inline(always)]`: code that is not inlined keeps the baseline instructions.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(cpu) = pulp::x86::V3::try_new() {
        return cpu.vectorize(work);
    }
    work()
}

/// Like `vectorized`, for work that is written with AVX2 intrinsics. `None` where the processor lacks them.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn with_avx2<R>(work: impl FnOnce(pulp::x86::V3) -> R) -> Option<R> {
    let cpu = pulp::x86::V3::try_new()?;
    Some(cpu.vectorize(
        #[inline(always)]
        move || work(cpu),
    ))
}

/// A perfect shuffle of the 16 × N bytes in the registers' low halves, and of those in their high halves.
/// It rotates the bits of each byte's position left by one, so repeating it transposes any matrix of bytes.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
pub fn riffle<const N: usize>(
    cpu: pulp::x86::V3,
    before: [std::arch::x86_64::__m256i; N],
) -> [std::arch::x86_64::__m256i; N] {
    let mut after = before;
    for i in 0..N / 2 {
        after[2 * i] = cpu.avx2._mm256_unpacklo_epi8(before[i], before[i + N / 2]);
        after[2 * i + 1] = cpu.avx2._mm256_unpackhi_epi8(before[i], before[i + N / 2]);
    }
    after
}
