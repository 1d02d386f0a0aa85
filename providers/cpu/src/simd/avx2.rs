//! AVX2 with FMA and F16C: Haswell, Zen and later. A vector is two registers.

use std::arch::x86_64::*;

use super::{Halves, LANES, Lanes, Line, Portable, Simd, Tile, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// The value of an expression for each of the two registers.
macro_rules! both {
    ($half:ident => $value:expr) => {
        [
            {
                let $half = 0;
                $value
            },
            {
                let $half = 1;
                $value
            },
        ]
    };
}

/// Half of a line. The read is volatile so that the compiler loads it again for each use: holding it between uses
/// would push a sum out of the 16 registers.
#[inline(always)]
fn reload(line: &Line, half: usize) -> __m256i {
    // SAFETY: a line is 64 bytes at an alignment of 64, and any bits are a valid vector.
    unsafe { line.0.as_ptr().cast::<__m256i>().add(half & 1).read_volatile() }
}

/// Makes the compiler finish a sum here. Left alone, it regroups integer sums into more registers than there are.
#[inline]
#[target_feature(enable = "avx2")]
fn settled([mut low, mut high]: Ints) -> Ints {
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!(
            "/* {} {} */",
            inout(ymm_reg) low, inout(ymm_reg) high,
            options(nostack, readonly, preserves_flags),
        );
    }
    [low, high]
}

impl Simd for Avx2 {
    const FLOAT_ROWS: usize = 6;
    const INT_ROWS: usize = 4;
    const UNPACKS: bool = true;
    const BYTE_OFFSET: f32 = 128.0;
    const SUMS_PAIRS: bool = true;

    type Floats = Self;
    type Bf16 = Portable;
    type F = Floats;
    type Bytes = Ints;
    type Dot = Ints;

    #[inline]
    fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline]
    fn bf16(self) -> Option<Portable> {
        None
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found the features.
        unsafe { compiled(kernel) }
    }

    /// Up to 12 of the 16 registers hold sums; two hold weights and one the broadcast activation.
    #[inline(always)]
    fn float_tile(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 4>(),
            2 => tile.run::<2, 2>(),
            3 => tile.run::<3, 1>(),
            4 => tile.run::<4, 1>(),
            _ => tile.run::<6, 1>(),
        }
    }

    /// Eight registers hold integer sums. The float sums, touched once in 32 columns, live on the stack.
    #[inline(always)]
    fn int_tile(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 2>(),
            2 => tile.run::<2, 1>(),
            _ => tile.run::<4, 1>(),
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [_mm256_set1_ps(value); 2] }
        fn load(from: &Lanes) -> Floats { both!(h => _mm256_loadu_ps(from.as_ptr().add(8 * h))) }
        fn store(value: Floats, to: &mut Lanes) {
            _mm256_storeu_ps(to.as_mut_ptr(), value[0]);
            _mm256_storeu_ps(to.as_mut_ptr().add(8), value[1]);
        }
        fn load_f16(from: &Halves) -> Floats {
            both!(h => _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().add(8 * h).cast())))
        }
        fn load_f8(from: &[u8; LANES]) -> Floats {
            let halves = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(from.as_ptr().cast())));
            let halves = _mm256_and_si256(halves, _mm256_set1_epi16(!0x4000));
            [_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves))]
        }
        fn load_i8(from: &[i8; LANES]) -> Floats {
            both!(h => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.as_ptr().add(8 * h).cast()))))
        }
        fn load_bf16(from: &Halves) -> Floats {
            let words = both!(h => _mm256_cvtepu16_epi32(_mm_loadu_si128(from.as_ptr().add(8 * h).cast())));
            both!(h => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words[h])))
        }
        fn load_bf16_pair(from: &Line, high: bool) -> Floats {
            both!(h => _mm256_castsi256_ps(if high {
                _mm256_and_si256(reload(from, h), _mm256_set1_epi32(-1 << 16))
            } else {
                _mm256_slli_epi32::<16>(reload(from, h))
            }))
        }
        fn store_f16(value: Floats, to: &mut Halves) {
            let halves = both!(h => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(value[h]));
            _mm256_storeu_si256(to.as_mut_ptr().cast(), _mm256_set_m128i(halves[1], halves[0]))
        }
        fn store_i8(value: Floats, to: &mut [i8; LANES]) {
            let words = both!(h => _mm256_cvtps_epi32(value[h]));
            let shorts = both!(h => {
                _mm_packs_epi32(_mm256_castsi256_si128(words[h]), _mm256_extracti128_si256::<1>(words[h]))
            });
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm_packs_epi16(shorts[0], shorts[1]))
        }

        fn add(a: Floats, b: Floats) -> Floats { both!(h => _mm256_add_ps(a[h], b[h])) }
        fn sub(a: Floats, b: Floats) -> Floats { both!(h => _mm256_sub_ps(a[h], b[h])) }
        fn mul(a: Floats, b: Floats) -> Floats { both!(h => _mm256_mul_ps(a[h], b[h])) }
        fn div(a: Floats, b: Floats) -> Floats { both!(h => _mm256_div_ps(a[h], b[h])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { both!(h => _mm256_fmadd_ps(a[h], b[h], c[h])) }
        fn max(a: Floats, b: Floats) -> Floats { both!(h => _mm256_max_ps(a[h], b[h])) }
        fn min(a: Floats, b: Floats) -> Floats { both!(h => _mm256_min_ps(a[h], b[h])) }
        fn reduce_sum(value: Floats) -> f32 {
            let eight = _mm256_add_ps(value[0], value[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn reduce_max(value: Floats) -> f32 {
            let eight = _mm256_max_ps(value[0], value[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }

        fn mask(words: Floats, mask: u32) -> Floats {
            both!(h => _mm256_and_ps(words[h], _mm256_castsi256_ps(_mm256_set1_epi32(mask.cast_signed()))))
        }
        fn or(a: Floats, b: Floats) -> Floats { both!(h => _mm256_or_ps(a[h], b[h])) }
        fn add_words(a: Floats, b: Floats) -> Floats {
            both!(h => _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(a[h]), _mm256_castps_si256(b[h]))))
        }
        fn shift_left(words: Floats, bits: i32) -> Floats {
            both!(h => _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(words[h]), _mm256_set1_epi32(bits))))
        }
        fn shift_right(words: Floats, bits: i32) -> Floats {
            both!(h => _mm256_castsi256_ps(_mm256_srlv_epi32(_mm256_castps_si256(words[h]), _mm256_set1_epi32(bits))))
        }

        fn nibbles(from: &Line, high: bool) -> Ints {
            let words = both!(h => if high { _mm256_srli_epi32::<4>(reload(from, h)) } else { reload(from, h) });
            both!(h => _mm256_and_si256(words[h], _mm256_set1_epi8(0xf)))
        }
        fn bytes(from: &Line) -> Ints { both!(h => _mm256_xor_si256(reload(from, h), _mm256_set1_epi8(i8::MIN))) }
        fn bits(from: &Line, shift: usize, mask: u32) -> Ints {
            let (shift, mask) = (_mm256_set1_epi32(shift as i32), _mm256_set1_epi32(mask.cast_signed()));
            both!(h => _mm256_and_si256(_mm256_srlv_epi32(reload(from, h), shift), mask))
        }
        fn join(low: Ints, high: Ints, shift: usize) -> Ints {
            both!(h => _mm256_or_si256(low[h], _mm256_sllv_epi32(high[h], _mm256_set1_epi32(shift as i32))))
        }
        fn look_up(bytes: Ints, table: &[i8; 16]) -> Ints {
            both!(h => _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), bytes[h]))
        }
        fn store_bytes(bytes: Ints, to: &mut Line) { to.0.as_mut_ptr().cast::<Ints>().write(bytes) }
        fn dot_from(start: u32) -> Ints { [_mm256_set1_epi32(start.cast_signed()); 2] }
        fn dot(sum: Ints, weights: Ints, x: u32, wide: bool) -> Ints {
            let x = _mm256_set1_epi32(x.cast_signed());
            settled(if wide {
                // With the weight's sign moved to `x`, a pair of products is at most 2 × 128 × 127 and fits an i16.
                let pairs = both!(h => _mm256_maddubs_epi16(_mm256_abs_epi8(weights[h]), _mm256_sign_epi8(x, weights[h])));
                both!(h => _mm256_add_epi32(sum[h], _mm256_madd_epi16(pairs[h], _mm256_set1_epi16(1))))
            } else {
                let pairs = settled(both!(h => _mm256_maddubs_epi16(weights[h], x)));
                both!(h => _mm256_add_epi16(sum[h], pairs[h]))
            })
        }
        fn dot_to_f32(sum: Ints, wide: bool) -> Floats {
            both!(h => _mm256_cvtepi32_ps(if wide { sum[h] } else { _mm256_madd_epi16(sum[h], _mm256_set1_epi16(1)) }))
        }
    }
}
