//! The instruction-set tiers, behind one trait of 16-lane operations.
//!
//! Every tier works on 16 lanes, in one register or in several, so weights and KV blocks have one layout and each
//! kernel is written once. A tier adds only its instructions and the tile shapes that fit its registers.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

use bytemuck::{Pod, Zeroable};

#[cfg(target_arch = "x86_64")]
pub(crate) use self::{avx2::Avx2, avx512::Avx512};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;

pub(crate) const LANES: usize = 16;

/// Sixteen f32 values in memory.
pub(crate) type Lanes = [f32; LANES];

/// Sixteen 16-bit floats in memory.
pub(crate) type Halves = [u16; LANES];

/// Sixteen bf16 values in memory, two in each word.
pub(crate) type Pairs = [u32; LANES / 2];

/// One aligned cache line: a 32-bit word for each lane.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line(pub(crate) [u32; LANES]);

/// A kernel that keeps `ROWS` × `COLS` vectors of sums in registers.
pub(crate) trait Tile {
    /// `ROWS` may exceed the rows asked for; `COLS` is 1, 2 or 4.
    fn run<const ROWS: usize, const COLS: usize>(self);
}

/// A tier. A value exists only on a CPU that has its instructions, which makes the methods safe.
///
/// The methods compile to single instructions only when inlined into [`Simd::enter`], so whatever lies between the two
/// is `#[inline(always)]`, and uses `for` loops where an iterator adaptor would take a closure.
pub(crate) trait Simd: Copy + Send + Sync + 'static {
    /// The most rows that [`Simd::float_tile`] takes.
    const FLOAT_ROWS: usize;
    /// The most rows that [`Simd::int_tile`] takes.
    const INT_ROWS: usize;
    /// Whether many rows go faster against quantised weights that are first unpacked. Set it only on a measurement.
    const UNPACKS: bool = false;
    /// What [`Simd::bytes`] subtracts from each weight.
    const BYTE_OFFSET: f32;
    /// Whether a [`Simd::dot`] that is not wide keeps two sums of 16 bits in each lane: one of the first two products of
    /// every four, and one of the others. They may wrap on the way, but must end in range.
    const SUMS_PAIRS: bool;

    /// The lowest tier with the same float instructions. Kernels that need no others are compiled for it alone.
    type Floats: Simd;
    /// What [`Simd::bf16`] gives.
    type Bf16: Bf16Dot;
    /// 16 × f32, or the bits of 16 words.
    type F: Copy;
    /// 16 × 4 small integer weights.
    type Bytes: Copy;
    /// 16 integer sums, each of at most 32 products.
    type Dot: Copy;

    fn detect() -> Option<Self>;
    fn floats(self) -> Self::Floats;
    /// The dot product of bf16 pairs, where both the tier and the CPU have one.
    fn bf16(self) -> Option<Self::Bf16>;
    /// Runs `kernel` in a function of its own that is compiled for this tier.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Runs `tile` at this tier's best shape for `rows` rows of f32 sums.
    fn float_tile(rows: usize, tile: impl Tile);
    /// Runs `tile` at this tier's best shape for `rows` rows of integer sums.
    fn int_tile(rows: usize, tile: impl Tile);

    fn splat(self, value: f32) -> Self::F;
    fn load(self, from: &Lanes) -> Self::F;
    fn store(self, value: Self::F, to: &mut Lanes);
    fn load_f16(self, from: &Halves) -> Self::F;
    /// E4M3 floats times [`F8_STEP`]. A NaN is read as if it were a number.
    fn load_f8(self, from: &[u8; LANES]) -> Self::F;
    fn load_i8(self, from: &[i8; LANES]) -> Self::F;
    fn load_bf16(self, from: &Halves) -> Self::F;
    /// The bf16 values in the low halves of the words, or in the high halves.
    fn load_bf16_pair(self, from: &Line, high: bool) -> Self::F;
    fn store_f16(self, value: Self::F, to: &mut Halves);
    /// Stores whole numbers in `-127..=127`.
    fn store_i8(self, value: Self::F, to: &mut [i8; LANES]);

    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// NaN where `b` is NaN.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// NaN where `b` is NaN.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    fn reduce_sum(self, value: Self::F) -> f32;
    fn reduce_max(self, value: Self::F) -> f32;

    fn mask(self, words: Self::F, mask: u32) -> Self::F;
    fn or(self, a: Self::F, b: Self::F) -> Self::F;
    /// Adds the words as integers.
    fn add_words(self, a: Self::F, b: Self::F) -> Self::F;
    fn shift_left(self, words: Self::F, bits: i32) -> Self::F;
    fn shift_right(self, words: Self::F, bits: i32) -> Self::F;

    /// The low or the high nibble of each byte.
    fn nibbles(self, from: &Line, high: bool) -> Self::Bytes;
    /// Each byte, less [`Simd::BYTE_OFFSET`].
    fn bytes(self, from: &Line) -> Self::Bytes;
    /// `word >> shift & mask`, for a shift below 32.
    fn bits(self, from: &Line, shift: usize, mask: u32) -> Self::Bytes;
    /// `low | high << shift` in each word.
    fn join(self, low: Self::Bytes, high: Self::Bytes, shift: usize) -> Self::Bytes;
    /// The entry of `table` that each byte, which is below 16, names.
    fn look_up(self, bytes: Self::Bytes, table: &[i8; 16]) -> Self::Bytes;
    fn store_bytes(self, bytes: Self::Bytes, to: &mut Line);
    /// Sums that each start from the `i32` in `start`, or from its two halves where they are [pairs](Simd::SUMS_PAIRS).
    fn dot_from(self, start: u32) -> Self::Dot;
    /// Adds to each lane the product of its four weights with the four signed bytes of `x`. `wide` weights are as
    /// [`Simd::bytes`] gives them, and others are below 64.
    fn dot(self, sum: Self::Dot, weights: Self::Bytes, x: u32, wide: bool) -> Self::Dot;
    fn dot_to_f32(self, sum: Self::Dot, wide: bool) -> Self::F;

    #[inline(always)]
    fn load_words(self, from: &Line) -> Self::F {
        self.load(bytemuck::must_cast_ref(from))
    }

    /// Loads up to 16 values; the other lanes get `fill`.
    #[inline(always)]
    fn load_some(self, from: &[f32], fill: f32) -> Self::F {
        if let Some(lanes) = from.first_chunk() {
            return self.load(lanes);
        }
        let mut lanes = [fill; LANES];
        lanes[..from.len()].copy_from_slice(from);
        self.load(&lanes)
    }

    /// Stores as many lanes as `to` has room for.
    #[inline(always)]
    fn store_some(self, value: Self::F, to: &mut [f32]) {
        if let Some(lanes) = to.first_chunk_mut() {
            return self.store(value, lanes);
        }
        let mut lanes = [0.0; LANES];
        self.store(value, &mut lanes);
        to.copy_from_slice(&lanes[..to.len()]);
    }

    /// Rounds values below 2²² to the nearest whole number.
    #[inline(always)]
    fn round(self, value: Self::F) -> Self::F {
        self.sub(self.add(value, self.splat(ROUNDER)), self.splat(ROUNDER))
    }

    /// `eˣ` to a relative error of 3e-7. It is exactly zero from -88 down, and stops rising at 88.
    #[inline(always)]
    fn exp(self, x: Self::F) -> Self::F {
        // ln 2 in two parts, the first short enough that its product with `n` is exact.
        const LN_2_HIGH: f32 = 355.0 / 512.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let x = self.min(self.splat(88.0), self.max(self.splat(-88.0), x));
        // eˣ = 2ⁿ · eʳ with |r| ≤ ln 2 / 2. The low bits of `biased` hold n + 127, the exponent field of 2ⁿ.
        let bias = self.splat(ROUNDER + 127.0);
        let biased = self.mul_add(x, self.splat(std::f32::consts::LOG2_E), bias);
        let n = self.sub(biased, bias);
        let r = self.mul_add(n, self.splat(-LN_2_LOW), self.mul_add(n, self.splat(-LN_2_HIGH), x));
        let mut series = self.splat(1.0 / 720.0);
        for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
            series = self.mul_add(series, r, self.splat(coefficient));
        }
        self.mul(series, self.shift_left(biased, 23))
    }
}

/// An instruction that multiplies pairs of bf16 values. A value exists only on a CPU that has it.
pub(crate) trait Bf16Dot: Copy + Send + Sync + 'static {
    /// The tier of its vectors.
    type Floats: Simd;

    fn floats(self) -> Self::Floats;
    /// As [`Simd::enter`], with this instruction too.
    fn enter(self, kernel: impl FnOnce());
    /// Adds to each lane the products of its two `weights` with the two halves of `x`.
    fn dot(self, sum: Vector<Self>, weights: Vector<Self>, x: u32) -> Vector<Self>;

    /// Rounds to the nearest bf16 values, with ties to even.
    #[inline(always)]
    fn round(self, values: Vector<Self>) -> Pairs {
        let (mut lanes, mut halves) = ([0.0; LANES], [0; LANES]);
        self.floats().store(values, &mut lanes);
        for (half, value) in halves.iter_mut().zip(lanes) {
            *half = half::bf16::from_f32(value).to_bits();
        }
        bytemuck::must_cast::<Halves, _>(halves)
    }
}

type Vector<D> = <<D as Bf16Dot>::Floats as Simd>::F;

/// Whether a tier of this CPU has [`Simd::bf16`] as an instruction.
pub(crate) fn has_bf16_instruction() -> bool {
    #[cfg(target_arch = "x86_64")]
    return Avx512::<true>::detect().and_then(Simd::bf16).is_some();
    #[cfg(target_arch = "aarch64")]
    return Neon::detect().and_then(Simd::bf16).is_some();
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    return false;
}

/// Whether a core expands [`compact`](crate::compact) panels faster than memory delivers them. With 128-bit vectors
/// that is doubtful.
pub(crate) fn has_wide_vectors() -> bool {
    #[cfg(target_arch = "x86_64")]
    return Avx2::detect().is_some();
    #[cfg(not(target_arch = "x86_64"))]
    return false;
}

/// What an E4M3 float of 1 is worth when its bits are moved into an `f16`, whose exponent has a larger bias.
pub(crate) const F8_STEP: f32 = 1.0 / 256.0;

/// 1.5 · 2²³: a sum with it has no bits left for a fraction.
const ROUNDER: f32 = 12_582_912.0;

/// Asks for the line at `address`, which need not be valid, in the second-level cache: it can wait for many more lines
/// at once than the first.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no state.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Transposes 4 × 4 words, with instructions that every CPU of the target has.
#[inline(always)]
pub(crate) fn transpose_words(rows: [[u8; 16]; 4]) -> [[u32; 4]; 4] {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE2 is part of x86-64.
    unsafe {
        use std::arch::x86_64::*;
        let [a, b, c, d]: [__m128i; 4] = bytemuck::must_cast(rows);
        let (ab, cd) = (_mm_unpacklo_epi32(a, b), _mm_unpacklo_epi32(c, d));
        let (ab_high, cd_high) = (_mm_unpackhi_epi32(a, b), _mm_unpackhi_epi32(c, d));
        bytemuck::must_cast([
            _mm_unpacklo_epi64(ab, cd),
            _mm_unpackhi_epi64(ab, cd),
            _mm_unpacklo_epi64(ab_high, cd_high),
            _mm_unpackhi_epi64(ab_high, cd_high),
        ])
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        let rows: [[u32; 4]; 4] = bytemuck::must_cast(rows);
        std::array::from_fn(|col| rows.map(|row| row[col]))
    }
}

/// Defines methods of [`Simd`] whose bodies use the instructions of the tier.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($arg:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only where the CPU has the instructions. Memory is reached through references of
            // the full size and alignment of the access.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;
