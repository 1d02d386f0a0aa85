//! AVX-512: Skylake Xeons and later. With `VNNI`, an integer dot product is one instruction: Cascade Lake, Zen 4.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::{Bf16Dot, Halves, LANES, Lanes, Line, Pairs, Simd, Tile, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool>(());

/// Makes the compiler finish a sum here. Left alone, it regroups integer sums into more registers than there are.
#[inline]
#[target_feature(enable = "avx512f")]
fn settled(mut sum: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {} */", inout(zmm_reg) sum, options(nostack, readonly, preserves_flags)) };
    sum
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const FLOAT_ROWS: usize = 12;
    const INT_ROWS: usize = 8;
    const BYTE_OFFSET: f32 = if VNNI { 0.0 } else { 128.0 };
    const SUMS_PAIRS: bool = !VNNI;

    type Floats = Avx512<false>;
    type Bf16 = Avx512Bf16;
    type F = __m512;
    type Bytes = __m512i;
    type Dot = __m512i;

    #[inline]
    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn floats(self) -> Avx512<false> {
        Avx512(())
    }

    #[inline]
    fn bf16(self) -> Option<Avx512Bf16> {
        (VNNI && is_x86_feature_detected!("avx512bf16")).then_some(Avx512Bf16(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn compiled_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found the features.
        unsafe { if VNNI { compiled_with_vnni(kernel) } else { compiled(kernel) } }
    }

    /// Up to 24 of the 32 registers hold sums. Tall tiles spread the cost of widening a weight over more rows.
    #[inline(always)]
    fn float_tile(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 4>(),
            2 | 3 => tile.run::<3, 4>(),
            4 => tile.run::<4, 4>(),
            5 | 6 => tile.run::<6, 2>(),
            7 | 8 => tile.run::<8, 2>(),
            _ => tile.run::<12, 2>(),
        }
    }

    /// Each sum takes two registers, one integer and one float.
    #[inline(always)]
    fn int_tile(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 4>(),
            2..=4 => tile.run::<4, 2>(),
            _ => tile.run::<8, 1>(),
        }
    }

    intrinsics! {
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load(from: &Lanes) -> __m512 { _mm512_loadu_ps(from.as_ptr()) }
        fn store(value: __m512, to: &mut Lanes) { _mm512_storeu_ps(to.as_mut_ptr(), value) }
        fn load_f16(from: &Halves) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast())) }
        fn load_f8(from: &[u8; LANES]) -> __m512 {
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.as_ptr().cast())));
            _mm512_cvtph_ps(_mm256_and_si256(halves, _mm256_set1_epi16(!0x4000)))
        }
        fn load_i8(from: &[i8; LANES]) -> __m512 {
            _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast())))
        }
        fn load_bf16(from: &Halves) -> __m512 {
            let words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.as_ptr().cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))
        }
        fn load_bf16_pair(from: &Line, high: bool) -> __m512 {
            let words = _mm512_load_si512(from.0.as_ptr().cast());
            let mask = _mm512_set1_epi32(-1 << 16);
            _mm512_castsi512_ps(if high { _mm512_and_si512(words, mask) } else { _mm512_slli_epi32::<16>(words) })
        }
        fn store_f16(value: __m512, to: &mut Halves) {
            _mm256_storeu_si256(to.as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value))
        }
        fn store_i8(value: __m512, to: &mut [i8; LANES]) {
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(_mm512_cvtps_epi32(value)))
        }

        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn reduce_sum(value: __m512) -> f32 { _mm512_reduce_add_ps(value) }
        fn reduce_max(value: __m512) -> f32 { _mm512_reduce_max_ps(value) }

        fn mask(words: __m512, mask: u32) -> __m512 {
            _mm512_castsi512_ps(_mm512_and_si512(_mm512_castps_si512(words), _mm512_set1_epi32(mask.cast_signed())))
        }
        fn or(a: __m512, b: __m512) -> __m512 { _mm512_or_ps(a, b) }
        fn add_words(a: __m512, b: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a), _mm512_castps_si512(b)))
        }
        fn shift_left(words: __m512, bits: i32) -> __m512 {
            _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(bits)))
        }
        fn shift_right(words: __m512, bits: i32) -> __m512 {
            _mm512_castsi512_ps(_mm512_srlv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(bits)))
        }

        fn nibbles(from: &Line, high: bool) -> __m512i {
            let words = _mm512_load_si512(from.0.as_ptr().cast());
            _mm512_and_si512(if high { _mm512_srli_epi32::<4>(words) } else { words }, _mm512_set1_epi8(0xf))
        }
        fn bytes(from: &Line) -> __m512i {
            let bytes = _mm512_load_si512(from.0.as_ptr().cast());
            if VNNI { bytes } else { _mm512_xor_si512(bytes, _mm512_set1_epi8(i8::MIN)) }
        }
        fn bits(from: &Line, shift: usize, mask: u32) -> __m512i {
            let words = _mm512_srlv_epi32(_mm512_load_si512(from.0.as_ptr().cast()), _mm512_set1_epi32(shift as i32));
            _mm512_and_si512(words, _mm512_set1_epi32(mask.cast_signed()))
        }
        fn join(low: __m512i, high: __m512i, shift: usize) -> __m512i {
            _mm512_or_si512(low, _mm512_sllv_epi32(high, _mm512_set1_epi32(shift as i32)))
        }
        fn look_up(bytes: __m512i, table: &[i8; 16]) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        fn store_bytes(bytes: __m512i, to: &mut Line) { _mm512_store_si512(to.0.as_mut_ptr().cast(), bytes) }
        fn dot_from(start: u32) -> __m512i { _mm512_set1_epi32(start.cast_signed()) }
        fn dot(sum: __m512i, weights: __m512i, x: u32, wide: bool) -> __m512i {
            let x = _mm512_set1_epi32(x.cast_signed());
            if VNNI {
                _mm512_dpbusd_epi32(sum, weights, x)
            } else if !wide {
                settled(_mm512_add_epi16(sum, _mm512_maddubs_epi16(weights, x)))
            } else {
                // With the weight's sign moved to `x`, a pair of products is at most 2 × 128 × 127 and fits an i16.
                let signed = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(weights), _mm512_setzero_si512(), x);
                let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights), signed);
                settled(_mm512_add_epi32(sum, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1))))
            }
        }
        fn dot_to_f32(sum: __m512i, wide: bool) -> __m512 {
            _mm512_cvtepi32_ps(if !VNNI && !wide { _mm512_madd_epi16(sum, _mm512_set1_epi16(1)) } else { sum })
        }
    }
}

/// `vdpbf16ps`: Cooper Lake, Sapphire Rapids, Zen 4.
#[derive(Clone, Copy)]
pub(crate) struct Avx512Bf16(());

impl Bf16Dot for Avx512Bf16 {
    type Floats = Avx512<false>;

    #[inline(always)]
    fn floats(self) -> Avx512<false> {
        Avx512(())
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
        fn compiled(kernel: impl FnOnce()) {
            kernel();
        }
        // SAFETY: `Simd::bf16` found the features.
        unsafe { compiled(kernel) }
    }

    intrinsics! {
        fn dot(sum: __m512, weights: __m512, x: u32) -> __m512 {
            let weights = transmute::<__m512, __m512bh>(weights);
            _mm512_dpbf16_ps(sum, weights, transmute::<__m512i, __m512bh>(_mm512_set1_epi32(x.cast_signed())))
        }
        fn round(values: __m512) -> Pairs { transmute::<__m256bh, Pairs>(_mm512_cvtneps_pbh(values)) }
    }
}
