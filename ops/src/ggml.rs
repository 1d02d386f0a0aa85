//! The quantised formats of ggml, in which GGUF files store matrices.

use std::array::from_fn;
use std::fmt;

use half::f16;

use crate::{AffineWeight, Bytes, Error, HostTensor, Result, Shape};

/// Elements in a [`GgmlRun`].
const RUN: usize = 32;

/// A format of blocks, under ggml's name. Each gives an element's value in the terms of its [`GgmlRun`].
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
    /// `scale * factors[half] * (code - 32)` for each half of a run, in blocks of 256.
    Q6_K,
}

/// 32 consecutive elements of a block, unpacked. [`GgmlType`] says what they are worth.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GgmlRun {
    /// Four unsigned codes in each word, the first in its lowest byte.
    pub codes: [u32; 8],
    /// The bits of the block's `f16` scale.
    pub scale: u16,
    /// The bits of the block's `f16` offset, where it has one.
    pub offset: u16,
    /// The run's own factors, where it has them.
    pub factors: [i8; 2],
}

impl GgmlType {
    /// Every type.
    pub const ALL: &[Self] =
        &[Self::Q4_0, Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q8_0, Self::Q4_K, Self::Q5_K, Self::Q6_K];

    /// Bits in a code.
    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q6_K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// Elements in a block.
    #[inline]
    pub const fn block_len(self) -> usize {
        if matches!(self, Self::Q4_K | Self::Q5_K | Self::Q6_K) { 256 } else { RUN }
    }

    /// Bytes in a block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        let header = match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => 2,
            Self::Q4_1 | Self::Q5_1 => 4,
            Self::Q4_K | Self::Q5_K => 16,
            Self::Q6_K => 18,
        };
        header + self.block_len() * self.bits() / 8
    }

    /// Where a block has its scale, and its offset if it has one.
    #[inline]
    pub(crate) const fn halves(self) -> (usize, Option<usize>) {
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => (0, None),
            Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K => (0, Some(2)),
            Self::Q6_K => (208, None),
        }
    }

    /// Elements `32 * run` onwards of a row of blocks.
    ///
    /// # Panics
    /// When the row has no such run.
    #[inline(always)]
    pub fn unpack(self, row: &[u8], run: usize) -> GgmlRun {
        const NIBBLES: u32 = 0x0f0f_0f0f;
        const ONES: u32 = 0x0101_0101;
        let runs = self.block_len() / RUN;
        let (block, run) = (&row[run / runs * self.block_bytes()..][..self.block_bytes()], run % runs);
        let word = |at: usize| u32::from_le_bytes(block[at..at + 4].try_into().expect("four bytes"));
        let half = |at: usize| u16::from_le_bytes([block[at], block[at + 1]]);
        let eight = |at: usize, shift: usize, mask: u32| from_fn::<_, 8, _>(|w| word(at + 4 * w) >> shift & mask);
        let joined = |low: [u32; 8], high: [u32; 8]| from_fn(|w| low[w] | high[w] << 4);
        // A block of 32 ends with its nibbles: the first 16 codes are the low ones.
        let nibbles = || from_fn(|w| word(block.len() - 16 + 4 * (w % 4)) >> (w / 4 * 4) & NIBBLES);
        // The product puts each of four bits at the bottom of a byte.
        let fifth_bits = || from_fn(|w| ((word(block.len() - 20) >> (4 * w) & 15) * 0x0020_4081) & ONES);
        // In a block of 256, two runs share 32 bytes.
        let shared_nibbles = |at: usize| eight(at + run / 2 * 32, run % 2 * 4, NIBBLES);
        let codes = match self {
            Self::Q4_0 | Self::Q4_1 => nibbles(),
            Self::Q5_0 | Self::Q5_1 => joined(nibbles(), fifth_bits()),
            Self::Q8_0 => from_fn(|w| word(2 + 4 * w) ^ ONES << 7),
            Self::Q4_K => shared_nibbles(16),
            Self::Q5_K => joined(shared_nibbles(48), eight(16, run, ONES)),
            Self::Q6_K => joined(
                eight(run / 4 * 64 + run % 2 * 32, run % 4 / 2 * 4, NIBBLES),
                eight(128 + run / 4 * 32, run % 4 * 2, 3 * ONES),
            ),
        };
        let factors = match self {
            // Six bits each. Those of the last four runs are a nibble, and the two bits that the first four leave.
            Self::Q4_K | Self::Q5_K if run < 4 => [block[4 + run] & 63, block[8 + run] & 63],
            Self::Q4_K | Self::Q5_K => {
                [block[8 + run] & 15 | block[run] >> 6 << 4, block[8 + run] >> 4 | block[4 + run] >> 6 << 4]
            }
            Self::Q6_K => [block[192 + 2 * run], block[193 + 2 * run]],
            _ => [0; 2],
        };
        let (scale, offset) = self.halves();
        GgmlRun { codes, scale: half(scale), offset: offset.map_or(0, half), factors: factors.map(u8::cast_signed) }
    }

    /// The `scale` and `bias` for which the elements of one half of a run are `code * scale + bias`.
    #[inline]
    fn affine(self, run: &GgmlRun, half: usize) -> (f32, f32) {
        let [scale, offset] = [run.scale, run.offset].map(|bits| f16::from_bits(bits).to_f32());
        let centred = |scale: f32| (scale, scale * -((1 << (self.bits() - 1)) as f32));
        match self {
            Self::Q4_0 | Self::Q5_0 | Self::Q8_0 => centred(scale),
            Self::Q4_1 | Self::Q5_1 => (scale, offset),
            Self::Q4_K | Self::Q5_K => (scale * f32::from(run.factors[0]), -offset * f32::from(run.factors[1])),
            Self::Q6_K => centred(scale * f32::from(run.factors[half])),
        }
    }
}

impl fmt::Display for GgmlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A matrix whose rows are ggml's blocks. A device meets one only if it says so in
/// [`Device::reads_ggml`](crate::Device::reads_ggml).
#[derive(Clone)]
pub struct GgmlWeight {
    kind: GgmlType,
    shape: Shape,
    pub(crate) bytes: Bytes,
    /// Each group of this many rows is stored with its two halves interleaved, which for 2 changes nothing.
    interleaved: usize,
}

impl GgmlWeight {
    /// Checks that `bytes` are the rows of `shape`, each of whole blocks.
    pub fn new(kind: GgmlType, shape: Shape, bytes: Bytes) -> Result<Self> {
        if shape.rows() == 0 || shape.cols() == 0 || !shape.cols().is_multiple_of(kind.block_len()) {
            return Err(Error::shape("weight", shape, format!("rows of whole {kind} blocks of {}", kind.block_len())));
        }
        let blocks = shape.rows().saturating_mul(shape.cols() / kind.block_len());
        let (expected, found) = (blocks.saturating_mul(kind.block_bytes()), bytes.size());
        if expected != found {
            return Err(Error::input(format!("{kind}{shape} takes {expected} bytes, found {found}")));
        }
        Ok(Self { kind, shape, bytes, interleaved: 2 })
    }

    /// Reads each head's even stored rows and then its odd ones, which undoes llama.cpp's order of q and k at no cost.
    pub fn with_interleaved_heads(self, head_dim: usize) -> Result<Self> {
        if !head_dim.is_multiple_of(2) || !self.shape.rows().is_multiple_of(head_dim) {
            return Err(Error::shape("weight", self.shape, format!("whole heads of an even size, not {head_dim}")));
        }
        Ok(Self { interleaved: head_dim, ..self })
    }

    /// The format of its blocks.
    #[inline]
    pub fn kind(&self) -> GgmlType {
        self.kind
    }

    /// The shape of the matrix that it stands for.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The blocks of one row, at any alignment. Rows need not lie in order.
    ///
    /// # Panics
    /// When the row does not exist.
    pub fn row(&self, row: usize) -> &[u8] {
        let (within, half) = (row % self.interleaved, self.interleaved / 2);
        let (stored, len) = (row - within + within % half * 2 + within / half, self.bytes.size() / self.shape.rows());
        &self.bytes[stored * len..][..len]
    }

    /// The same values exactly, as 4 or 8 bits in groups of 32 with `f32` scales. Q6_K, which scales groups of 16, has
    /// no such form.
    pub fn to_affine(&self) -> Option<AffineWeight> {
        if self.kind == GgmlType::Q6_K {
            return None;
        }
        let (bits, groups) = (self.kind.bits().next_power_of_two(), Shape::new(self.shape.rows(), self.runs()));
        let words = Shape::new(groups.rows(), groups.cols() * bits);
        let (mut codes, mut scales, mut biases) = (Vec::with_capacity(words.elements()), Vec::new(), Vec::new());
        for row in (0..groups.rows()).map(|row| self.row(row)) {
            for run in (0..groups.cols()).map(|run| self.kind.unpack(row, run)) {
                if bits == 8 {
                    codes.extend(run.codes);
                } else {
                    let narrow = |word: u32| (word | word >> 4) & 0xff | (word >> 8 | word >> 12) & 0xff00;
                    codes.extend(run.codes.as_chunks().0.iter().map(|&[low, high]| narrow(low) | narrow(high) << 16));
                }
                let (scale, bias) = self.kind.affine(&run, 0);
                scales.push(scale);
                biases.push(bias);
            }
        }
        let (scales, biases) = (HostTensor::from_f32(groups, scales).ok()?, HostTensor::from_f32(groups, biases).ok()?);
        AffineWeight::new(HostTensor::from_u32(words, codes).ok()?, scales, biases, bits, RUN).ok()
    }

    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let row = self.row(row);
        for (run, out) in out.chunks_mut(RUN).enumerate() {
            let run = self.kind.unpack(row, run);
            let codes: [[u8; RUN / 2]; 2] = bytemuck::cast(run.codes.map(u32::to_le_bytes));
            for (half, out) in out.chunks_mut(RUN / 2).enumerate() {
                let (scale, bias) = self.kind.affine(&run, half);
                out.iter_mut().zip(codes[half]).for_each(|(out, code)| *out = f32::from(code) * scale + bias);
            }
        }
    }

    fn runs(&self) -> usize {
        self.shape.cols() / RUN
    }
}

impl fmt::Debug for GgmlWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind, self.shape)
    }
}
