//! Plain Rust on arrays, which the compiler vectorises for the baseline of the target.

use std::array::from_fn;

use super::{Bf16Dot, Halves, LANES, Lanes, Line, Simd, Tile};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

/// Widens an f16 without a branch, so that the loop around it vectorises.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const REBIAS: f32 = (1u128 << (127 - 15)) as f32;
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    let not_finite = if bits & 0x7c00 == 0x7c00 { f32::INFINITY.to_bits() } else { 0 };
    f32::from_bits((f32::from_bits(magnitude) * REBIAS).to_bits() | not_finite | sign)
}

/// Defines methods of [`Simd`] from the value of one lane.
macro_rules! lanewise {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty { $lane:pat => $value:expr })*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            from_fn(|$lane| $value)
        }
    )*};
}

impl Simd for Portable {
    const FLOAT_ROWS: usize = 3;
    const INT_ROWS: usize = 2;
    const BYTE_OFFSET: f32 = 0.0;
    const SUMS_PAIRS: bool = false;

    type Floats = Self;
    type Bf16 = Self;
    type F = Lanes;
    type Bytes = [u32; LANES];
    /// Exact: 32 products of at most 255 × 127 stay below 2²⁴. Baseline x86-64 has no 32-bit integer multiply.
    type Dot = Lanes;

    #[inline]
    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline]
    fn bf16(self) -> Option<Self> {
        Some(self)
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline(always)]
    fn float_tile(rows: usize, tile: impl Tile) {
        if rows == 1 { tile.run::<1, 1>() } else { tile.run::<3, 1>() }
    }

    #[inline(always)]
    fn int_tile(rows: usize, tile: impl Tile) {
        if rows == 1 { tile.run::<1, 1>() } else { tile.run::<2, 1>() }
    }

    lanewise! {
        fn splat(value: f32) -> Lanes { _ => value }
        fn load(from: &Lanes) -> Lanes { i => from[i] }
        fn load_f16(from: &Halves) -> Lanes { i => widen_f16(from[i]) }
        fn load_f8(from: &[u8; LANES]) -> Lanes { i => widen_f16((i16::from(from[i] as i8) << 7) as u16 & !0x4000) }
        fn load_i8(from: &[i8; LANES]) -> Lanes { i => f32::from(from[i]) }
        fn load_bf16(from: &Halves) -> Lanes { i => f32::from_bits(u32::from(from[i]) << 16) }
        fn load_bf16_pair(from: &Line, high: bool) -> Lanes {
            i => f32::from_bits(if high { from.0[i] & (u32::MAX << 16) } else { from.0[i] << 16 })
        }

        fn add(a: Lanes, b: Lanes) -> Lanes { i => a[i] + b[i] }
        fn sub(a: Lanes, b: Lanes) -> Lanes { i => a[i] - b[i] }
        fn mul(a: Lanes, b: Lanes) -> Lanes { i => a[i] * b[i] }
        fn div(a: Lanes, b: Lanes) -> Lanes { i => a[i] / b[i] }
        fn mul_add(a: Lanes, b: Lanes, c: Lanes) -> Lanes { i => a[i] * b[i] + c[i] }
        fn max(a: Lanes, b: Lanes) -> Lanes { i => if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Lanes, b: Lanes) -> Lanes { i => if a[i] < b[i] { a[i] } else { b[i] } }

        fn mask(words: Lanes, mask: u32) -> Lanes { i => f32::from_bits(words[i].to_bits() & mask) }
        fn or(a: Lanes, b: Lanes) -> Lanes { i => f32::from_bits(a[i].to_bits() | b[i].to_bits()) }
        fn add_words(a: Lanes, b: Lanes) -> Lanes { i => f32::from_bits(a[i].to_bits().wrapping_add(b[i].to_bits())) }
        fn shift_left(words: Lanes, bits: i32) -> Lanes { i => f32::from_bits(words[i].to_bits() << bits) }
        fn shift_right(words: Lanes, bits: i32) -> Lanes { i => f32::from_bits(words[i].to_bits() >> bits) }

        fn nibbles(from: &Line, high: bool) -> [u32; LANES] { i => (from.0[i] >> (4 * u32::from(high))) & 0x0f0f_0f0f }
        fn bytes(from: &Line) -> [u32; LANES] { i => from.0[i] }
        fn bits(from: &Line, shift: usize, mask: u32) -> [u32; LANES] { i => from.0[i] >> shift & mask }
        fn join(low: [u32; LANES], high: [u32; LANES], shift: usize) -> [u32; LANES] { i => low[i] | high[i] << shift }
        fn dot_from(start: u32) -> Lanes { _ => start.cast_signed() as f32 }
    }

    /// Inlined, its 64 loads would take long to compile and gain nothing.
    #[inline(never)]
    fn look_up(self, bytes: [u32; LANES], table: &[i8; 16]) -> [u32; LANES] {
        bytemuck::must_cast(bytemuck::must_cast::<_, [u8; 4 * LANES]>(bytes).map(|byte| table[usize::from(byte & 15)]))
    }

    #[inline(always)]
    fn store_bytes(self, bytes: [u32; LANES], to: &mut Line) {
        to.0 = bytes;
    }

    #[inline(always)]
    fn store(self, value: Lanes, to: &mut Lanes) {
        *to = value;
    }

    #[inline(always)]
    fn store_f16(self, value: Lanes, to: &mut Halves) {
        *to = value.map(|lane| half::f16::from_f32(lane).to_bits());
    }

    #[inline(always)]
    fn store_i8(self, value: Lanes, to: &mut [i8; LANES]) {
        *to = value.map(|lane| lane as i8);
    }

    #[inline(always)]
    fn reduce_sum(self, value: Lanes) -> f32 {
        value.iter().sum()
    }

    #[inline(always)]
    fn reduce_max(self, value: Lanes) -> f32 {
        value.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn dot(self, mut sum: Lanes, weights: [u32; LANES], x: u32, _wide: bool) -> Lanes {
        for (byte, x) in x.to_le_bytes().into_iter().enumerate() {
            let weight = from_fn(|i| ((weights[i] >> (8 * byte)) & 0xff).cast_signed() as f32);
            sum = self.mul_add(weight, self.splat(f32::from(x.cast_signed())), sum);
        }
        sum
    }

    #[inline(always)]
    fn dot_to_f32(self, sum: Lanes, _wide: bool) -> Lanes {
        sum
    }
}

/// The instruction in plain arithmetic. It gains no speed: it lets every machine test the kernels that use it.
impl Bf16Dot for Portable {
    type Floats = Self;

    #[inline(always)]
    fn floats(self) -> Self {
        self
    }

    #[inline(always)]
    fn enter(self, kernel: impl FnOnce()) {
        Simd::enter(self, kernel);
    }

    #[inline(always)]
    fn dot(self, sum: Lanes, weights: Lanes, x: u32) -> Lanes {
        const HIGH: u32 = u32::MAX << 16;
        let sum = self.mul_add(self.mask(weights, HIGH), self.splat(f32::from_bits(x & HIGH)), sum);
        self.mul_add(self.shift_left(weights, 16), self.splat(f32::from_bits(x << 16)), sum)
    }
}
