//! The quantised formats of ggml, in which GGUF files store matrices.

mod weight;

use std::array::from_fn;
use std::fmt;

use half::f16;

pub use weight::GgmlWeight;

/// Elements in a [`GgmlRun`].
const RUN: usize = 32;

/// A format of blocks, under ggml's name. Each gives an element's value in the terms of its [`GgmlRun`], where `half`
/// is 0 for the first 16 elements and 1 for the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum GgmlType {
    /// `scale * (code - 8)`, in blocks of 32.
    Q4_0,
    /// `scale * code + offset`, in blocks of 32.
    Q4_1,
    /// `scale * (code - 16)`, in blocks of 32.
    Q5_0,
    /// `scale * code + offset`, in blocks of 32.
    Q5_1,
    /// `scale * (code - 128)`, in blocks of 32.
    Q8_0,
    /// `scale * factors[0] * code - offset * factors[1]`, in blocks of 256.
    Q4_K,
    /// `scale * factors[0] * code - offset * factors[1]`, in blocks of 256.
    Q5_K,
    /// `scale * factors[half] * (code - 32)`, in blocks of 256.
    Q6_K,
    /// `scale * factors[half] * code - offset * offset_factors[half]`, in blocks of 256.
    Q2_K,
    /// `scale * factors[half] * (code - 4)`, in blocks of 256.
    Q3_K,
    /// `scale * levels[code]`, in blocks of 32.
    IQ4_NL,
    /// `scale * factors[0] * levels[code]`, in blocks of 256.
    IQ4_XS,
    /// `wide_scale * levels[code]`, in blocks of 32. The levels are E2M1 floats, doubled, and the scale a power of 2.
    MXFP4,
    /// `wide_scale` times the E4M3 float that the code is, in blocks of an `f32` and 32 codes. No GGUF file has this
    /// type: it is the form in which a device meets the FP8 matrices of safetensors files.
    FP8,
}

/// 32 consecutive elements of a block, unpacked. [`GgmlType`] says what they are worth.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GgmlRun {
    /// Four unsigned codes in each word, the first in its lowest byte.
    pub codes: [u32; 8],
    /// The bits of the block's `f16` scale, where it has one.
    pub scale: u16,
    /// The bits of the block's `f16` offset, where it has one.
    pub offset: u16,
    /// The run's own factors, where it has them.
    pub factors: [i8; 2],
    /// The factors of Q2_K's offset.
    pub offset_factors: [i8; 2],
    /// The block's scale, where that is no `f16`.
    pub wide_scale: f32,
}

impl GgmlType {
    /// Every type.
    pub const ALL: &[Self] = &[
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q8_0,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
        Self::Q2_K,
        Self::Q3_K,
        Self::IQ4_NL,
        Self::IQ4_XS,
        Self::MXFP4,
        Self::FP8,
    ];

    /// Bits in a code.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::Q2_K => 2,
            Self::Q3_K => 3,
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K | Self::IQ4_NL | Self::IQ4_XS | Self::MXFP4 => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 | Self::FP8 => 8,
        }
    }

    /// Elements in a block.
    #[inline]
    pub const fn block_len(self) -> usize {
        match self {
            Self::Q2_K | Self::Q3_K | Self::Q4_K | Self::Q5_K | Self::Q6_K | Self::IQ4_XS => 256,
            _ => RUN,
        }
    }

    /// Bytes in a block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        let header = match self {
            Self::MXFP4 => 1,
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::IQ4_NL => 2,
            Self::Q4_1 | Self::Q5_1 | Self::FP8 => 4,
            Self::IQ4_XS => 8,
            Self::Q3_K => 14,
            Self::Q4_K | Self::Q5_K => 16,
            Self::Q6_K => 18,
            Self::Q2_K => 20,
        };
        header + self.block_len() * self.bits() / 8
    }

    /// What each code stands for, in the types whose sixteen levels are not evenly spaced.
    #[inline]
    pub const fn levels(self) -> Option<&'static [i8; 16]> {
        match self {
            Self::IQ4_NL | Self::IQ4_XS => {
                Some(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])
            }
            Self::MXFP4 => Some(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
            _ => None,
        }
    }

    /// Where a block has its `f16` scale and its `f16` offset.
    #[inline]
    pub(crate) const fn halves(self) -> [Option<usize>; 2] {
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 | Self::IQ4_NL | Self::IQ4_XS => [Some(0), None],
            Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K => [Some(0), Some(2)],
            Self::Q2_K => [Some(80), Some(82)],
            Self::Q3_K => [Some(108), None],
            Self::Q6_K => [Some(208), None],
            Self::MXFP4 | Self::FP8 => [None; 2],
        }
    }

    /// Elements `32 * run` onwards of a row of blocks.
    ///
    /// # Panics
    /// When the row has no such run.
    #[inline(always)]
    pub fn unpack(self, row: &[u8], run: usize) -> GgmlRun {
        let runs = self.block_len() / RUN;
        let (block, run) = (&row[run / runs * self.block_bytes()..][..self.block_bytes()], run % runs);
        let half = |at: Option<usize>| at.map_or(0, |at| u16::from_le_bytes([block[at], block[at + 1]]));
        let [scale, offset] = self.halves();
        GgmlRun {
            codes: self.codes(block, run),
            scale: half(scale),
            offset: half(offset),
            factors: self.factors(block, run).map(u8::cast_signed),
            offset_factors: from_fn(|half| if self == Self::Q2_K { (block[2 * run + half] >> 4) as i8 } else { 0 }),
            wide_scale: match self {
                // 2 to the power of the byte less 128. The first two are subnormal.
                Self::MXFP4 if block[0] < 2 => f32::from_bits(1 << (21 + block[0])),
                Self::MXFP4 => f32::from_bits(u32::from(block[0] - 1) << 23),
                Self::FP8 => f32::from_bits(word(block, 0)),
                _ => 0.0,
            },
        }
    }

    #[inline(always)]
    fn codes(self, block: &[u8], run: usize) -> [u32; 8] {
        const NIBBLES: u32 = 0x0f0f_0f0f;
        const ONES: u32 = 0x0101_0101;
        let eight =
            |at: usize, shift: usize, mask: u32| from_fn::<_, 8, _>(|w| word(block, at + 4 * w) >> shift & mask);
        let joined = |low: [u32; 8], high: [u32; 8], shift: usize| from_fn(|w| low[w] | high[w] << shift);
        // The first 16 codes are the low nibbles of 16 bytes.
        let nibbles = |at: usize| from_fn(|w| word(block, at + 4 * (w % 4)) >> (w / 4 * 4) & NIBBLES);
        // The product puts each of four bits at the bottom of a byte.
        let fifth_bits = || from_fn(|w| ((word(block, block.len() - 20) >> (4 * w) & 15) * 0x0020_4081) & ONES);
        // Two runs share 32 bytes, or four do.
        let shared_nibbles = |at: usize| eight(at + run / 2 * 32, run % 2 * 4, NIBBLES);
        let shared_pairs = |at: usize| eight(at + run / 4 * 32, run % 4 * 2, 3 * ONES);
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::IQ4_NL | Self::MXFP4 => nibbles(block.len() - 16),
            Self::Q5_0 | Self::Q5_1 => joined(nibbles(block.len() - 16), fifth_bits(), 4),
            Self::Q8_0 => from_fn(|w| word(block, 2 + 4 * w) ^ ONES << 7),
            Self::FP8 => eight(4, 0, u32::MAX),
            Self::IQ4_XS => nibbles(8 + 16 * run),
            Self::Q2_K => shared_pairs(16),
            Self::Q3_K => joined(shared_pairs(32), eight(0, run, ONES), 2),
            Self::Q4_K => shared_nibbles(16),
            Self::Q5_K => joined(shared_nibbles(48), eight(16, run, ONES), 4),
            Self::Q6_K => joined(eight(run / 4 * 64 + run % 2 * 32, run % 4 / 2 * 4, NIBBLES), shared_pairs(128), 4),
        }
    }

    #[inline(always)]
    fn factors(self, block: &[u8], run: usize) -> [u8; 2] {
        let signed = |low: u8, high: u8| (low & 15 | (high & 3) << 4).wrapping_sub(32);
        match self {
            Self::Q2_K => [block[2 * run] & 15, block[2 * run + 1] & 15],
            Self::Q3_K => from_fn(|half| {
                let index = 2 * run + half;
                signed(block[96 + index % 8] >> (index / 8 * 4), block[104 + index % 4] >> (index / 4 * 2))
            }),
            // Six bits each. Those of the last four runs are a nibble, and the two bits that the first four leave.
            Self::Q4_K | Self::Q5_K if run < 4 => [block[4 + run] & 63, block[8 + run] & 63],
            Self::Q4_K | Self::Q5_K => {
                [block[8 + run] & 15 | block[run] >> 6 << 4, block[8 + run] >> 4 | block[4 + run] >> 6 << 4]
            }
            Self::Q6_K => [block[192 + 2 * run], block[193 + 2 * run]],
            Self::IQ4_XS => [signed(block[4 + run / 2] >> (run % 2 * 4), block[2 + run / 4] >> (run % 4 * 2)), 0],
            _ => [0; 2],
        }
    }

    /// What a code is worth before it is scaled: itself, one of the type's [levels](Self::levels), or an E4M3 float.
    #[inline]
    pub fn level(self, code: u8) -> f32 {
        match self.levels() {
            Some(levels) => f32::from(levels[usize::from(code & 15)]),
            None if self == Self::FP8 => E4M3[usize::from(code)],
            None => f32::from(code),
        }
    }

    /// The `scale` and `bias` for which the elements of one half of a run are `level(code) * scale + bias`.
    #[inline]
    pub fn affine(self, run: &GgmlRun, half: usize) -> (f32, f32) {
        let [scale, offset] = [run.scale, run.offset].map(|bits| f16::from_bits(bits).to_f32());
        let centred = |scale: f32| (scale, scale * -((1 << (self.bits() - 1)) as f32));
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => centred(scale),
            Self::Q4_1 | Self::Q5_1 => (scale, offset),
            Self::Q2_K => (scale * f32::from(run.factors[half]), -offset * f32::from(run.offset_factors[half])),
            Self::Q4_K | Self::Q5_K => (scale * f32::from(run.factors[0]), -offset * f32::from(run.factors[1])),
            Self::Q3_K | Self::Q6_K => centred(scale * f32::from(run.factors[half])),
            Self::IQ4_NL => (scale, 0.0),
            Self::IQ4_XS => (scale * f32::from(run.factors[0]), 0.0),
            Self::MXFP4 | Self::FP8 => (run.wide_scale, 0.0),
        }
    }
}

impl fmt::Display for GgmlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[inline(always)]
fn word(block: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(block[at..at + 4].try_into().expect("four bytes"))
}

/// Each float of a sign, four bits of exponent with a bias of 7, and three of fraction. It has no infinity, and is NaN
/// where those seven bits are set.
static E4M3: [f32; 256] = {
    let (mut values, mut code) = ([f32::NAN; 256], 0);
    while code < 127 {
        let in_smallest_steps = if code < 8 { code } else { (8 + code % 8) << (code / 8 - 1) };
        values[code] = in_smallest_steps as f32 / 512.0;
        values[code + 128] = -values[code];
        code += 1;
    }
    values
};
