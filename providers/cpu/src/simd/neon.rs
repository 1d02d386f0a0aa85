//! NEON with the dot-product extension: Apple silicon, Graviton 2, Cortex-A76 and later. A vector is four registers.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{Bf16Dot, Halves, LANES, Lanes, Line, Simd, Tile, intrinsics};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

type Floats = [float32x4_t; 4];
type Bytes = [int8x16_t; 4];
type Ints = [int32x4_t; 4];

/// The value of an expression for each of the four registers.
macro_rules! each {
    ($part:ident => $value:expr) => {
        [
            {
                let $part = 0;
                $value
            },
            {
                let $part = 1;
                $value
            },
            {
                let $part = 2;
                $value
            },
            {
                let $part = 3;
                $value
            },
        ]
    };
}

/// `vdotq_s32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: the instruction touches only its registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Simd for Neon {
    const FLOAT_ROWS: usize = 5;
    const INT_ROWS: usize = 4;
    const BYTE_OFFSET: f32 = 128.0;
    const SUMS_PAIRS: bool = false;

    type Floats = Self;
    type Bf16 = NeonBf16;
    type F = Floats;
    type Bytes = Bytes;
    type Dot = Ints;

    #[inline]
    fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline]
    fn bf16(self) -> Option<NeonBf16> {
        is_aarch64_feature_detected!("bf16").then_some(NeonBf16(self))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod")]
        fn compiled<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found the features.
        unsafe { compiled(kernel) }
    }

    /// Up to 20 of the 32 registers hold sums; eight hold a line of weights and its widened half.
    #[inline(always)]
    fn float_tile(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 2>(),
            2 => tile.run::<2, 1>(),
            3 => tile.run::<3, 1>(),
            4 => tile.run::<4, 1>(),
            _ => tile.run::<5, 1>(),
        }
    }

    /// Sixteen registers hold integer sums. The float sums, touched once in 32 columns, live on the stack.
    #[inline(always)]
    fn int_tile(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 2>(),
            2 => tile.run::<2, 1>(),
            _ => tile.run::<4, 1>(),
        }
    }

    intrinsics! {
        fn splat(value: f32) -> Floats { [vdupq_n_f32(value); 4] }
        fn load(from: &Lanes) -> Floats { each!(p => vld1q_f32(from.as_ptr().add(4 * p))) }
        fn store(value: Floats, to: &mut Lanes) {
            let _ = each!(p => vst1q_f32(to.as_mut_ptr().add(4 * p), value[p]));
        }
        fn load_f16(from: &Halves) -> Floats {
            each!(p => vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.as_ptr().add(4 * p)))))
        }
        fn load_f8(from: &[u8; LANES]) -> Floats {
            let halves = each!(p => vreinterpretq_u16_s16(vshll_n_s8::<7>(vld1_s8(from.as_ptr().add(p / 2 * 8).cast()))));
            let halves = each!(p => vandq_u16(halves[p], vdupq_n_u16(!0x4000)));
            let halves = each!(p => if p % 2 == 0 { vget_low_u16(halves[p]) } else { vget_high_u16(halves[p]) });
            each!(p => vcvt_f32_f16(vreinterpret_f16_u16(halves[p])))
        }
        fn load_i8(from: &[i8; LANES]) -> Floats {
            let shorts = each!(p => vmovl_s8(vld1_s8(from.as_ptr().add(p / 2 * 8))));
            each!(p => vcvtq_f32_s32(if p % 2 == 0 { vmovl_s16(vget_low_s16(shorts[p])) } else { vmovl_high_s16(shorts[p]) }))
        }
        fn load_bf16(from: &Halves) -> Floats {
            each!(p => vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from.as_ptr().add(4 * p)))))
        }
        fn load_bf16_pair(from: &Line, high: bool) -> Floats {
            let words = each!(p => vld1q_u32(from.0.as_ptr().add(4 * p)));
            let mask = vdupq_n_u32(u32::MAX << 16);
            each!(p => vreinterpretq_f32_u32(if high { vandq_u32(words[p], mask) } else { vshlq_n_u32::<16>(words[p]) }))
        }
        fn store_f16(value: Floats, to: &mut Halves) {
            let _ = each!(p => vst1_u16(to.as_mut_ptr().add(4 * p), vreinterpret_u16_f16(vcvt_f16_f32(value[p]))));
        }
        fn store_i8(value: Floats, to: &mut [i8; LANES]) {
            let shorts = each!(p => vmovn_s32(vcvtnq_s32_f32(value[p])));
            let (low, high) = (vcombine_s16(shorts[0], shorts[1]), vcombine_s16(shorts[2], shorts[3]));
            vst1q_s8(to.as_mut_ptr(), vcombine_s8(vmovn_s16(low), vmovn_s16(high)))
        }

        fn add(a: Floats, b: Floats) -> Floats { each!(p => vaddq_f32(a[p], b[p])) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(p => vsubq_f32(a[p], b[p])) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(p => vmulq_f32(a[p], b[p])) }
        fn div(a: Floats, b: Floats) -> Floats { each!(p => vdivq_f32(a[p], b[p])) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { each!(p => vfmaq_f32(c[p], a[p], b[p])) }
        fn max(a: Floats, b: Floats) -> Floats { each!(p => vmaxq_f32(a[p], b[p])) }
        fn min(a: Floats, b: Floats) -> Floats { each!(p => vminq_f32(a[p], b[p])) }
        fn reduce_sum(value: Floats) -> f32 {
            vaddvq_f32(vaddq_f32(vaddq_f32(value[0], value[2]), vaddq_f32(value[1], value[3])))
        }
        fn reduce_max(value: Floats) -> f32 {
            vmaxvq_f32(vmaxq_f32(vmaxq_f32(value[0], value[2]), vmaxq_f32(value[1], value[3])))
        }

        fn mask(words: Floats, mask: u32) -> Floats {
            each!(p => vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(words[p]), vdupq_n_u32(mask))))
        }
        fn or(a: Floats, b: Floats) -> Floats {
            each!(p => vreinterpretq_f32_u32(vorrq_u32(vreinterpretq_u32_f32(a[p]), vreinterpretq_u32_f32(b[p]))))
        }
        fn add_words(a: Floats, b: Floats) -> Floats {
            each!(p => vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(a[p]), vreinterpretq_u32_f32(b[p]))))
        }
        fn shift_left(words: Floats, bits: i32) -> Floats {
            each!(p => vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(words[p]), vdupq_n_s32(bits))))
        }
        fn shift_right(words: Floats, bits: i32) -> Floats {
            each!(p => vreinterpretq_f32_u32(vshlq_u32(vreinterpretq_u32_f32(words[p]), vdupq_n_s32(-bits))))
        }

        fn nibbles(from: &Line, high: bool) -> Bytes {
            let bytes = each!(p => vld1q_u8(from.0.as_ptr().add(4 * p).cast()));
            let mask = vdupq_n_u8(0xf);
            each!(p => vreinterpretq_s8_u8(if high { vshrq_n_u8::<4>(bytes[p]) } else { vandq_u8(bytes[p], mask) }))
        }
        fn bytes(from: &Line) -> Bytes {
            each!(p => veorq_s8(vld1q_s8(from.0.as_ptr().add(4 * p).cast()), vdupq_n_s8(i8::MIN)))
        }
        fn bits(from: &Line, shift: usize, mask: u32) -> Bytes {
            let words = each!(p => vshlq_u32(vld1q_u32(from.0.as_ptr().add(4 * p)), vdupq_n_s32(-(shift as i32))));
            each!(p => vreinterpretq_s8_u32(vandq_u32(words[p], vdupq_n_u32(mask))))
        }
        fn join(low: Bytes, high: Bytes, shift: usize) -> Bytes {
            let high = each!(p => vshlq_u32(vreinterpretq_u32_s8(high[p]), vdupq_n_s32(shift as i32)));
            each!(p => vorrq_s8(low[p], vreinterpretq_s8_u32(high[p])))
        }
        fn look_up(bytes: Bytes, table: &[i8; 16]) -> Bytes {
            each!(p => vqtbl1q_s8(vld1q_s8(table.as_ptr()), vreinterpretq_u8_s8(bytes[p])))
        }
        fn store_bytes(bytes: Bytes, to: &mut Line) { to.0.as_mut_ptr().cast::<Bytes>().write(bytes) }
        fn dot_from(start: u32) -> Ints { [vdupq_n_s32(start.cast_signed()); 4] }
        fn dot(sum: Ints, weights: Bytes, x: u32, _wide: bool) -> Ints {
            let x = vreinterpretq_s8_u32(vdupq_n_u32(x));
            each!(p => sdot(sum[p], weights[p], x))
        }
        fn dot_to_f32(sum: Ints, _wide: bool) -> Floats { each!(p => vcvtq_f32_s32(sum[p])) }
    }
}

/// `bfdot`: Apple M2, Graviton 3, Cortex-A710 and later.
#[derive(Clone, Copy)]
pub(crate) struct NeonBf16(Neon);

/// `vbfdotq_f32`, which stable Rust lacks.
#[inline]
#[target_feature(enable = "neon,bf16")]
fn bfdot(mut sum: float32x4_t, a: float32x4_t, b: uint32x4_t) -> float32x4_t {
    // SAFETY: the instruction touches only its registers.
    unsafe {
        asm!(
            "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

impl Bf16Dot for NeonBf16 {
    type Floats = Neon;

    #[inline(always)]
    fn floats(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod,bf16")]
        fn compiled(kernel: impl FnOnce()) {
            kernel();
        }
        // SAFETY: `Simd::bf16` found the features.
        unsafe { compiled(kernel) }
    }

    intrinsics! {
        fn dot(sum: Floats, weights: Floats, x: u32) -> Floats { each!(p => bfdot(sum[p], weights[p], vdupq_n_u32(x))) }
    }
}
