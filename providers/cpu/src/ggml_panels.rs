//! The layout of ggml's formats in [panels](crate::panels). It takes the bytes of the blocks, and for Q6_K 1% more.
//!
//! A panel is a row of groups. A group is a header, and then a line for each bit of a code for each run of 32 inputs.
//!
//! | Formats | Runs | The header |
//! |---|---|---|
//! | Q4_0, Q5_0, Q8_0 | 2, or 1 at the end | a line with the scales of both runs |
//! | Q4_1, Q5_1 | 1 | a line with the scales and the offsets |
//! | Q4_K, Q5_K | 8 | that line; two with a byte for each run, of its first factor and the low 2 bits of its second; one with a nibble for each run, of the second's other 4 bits |
//! | Q6_K | 8 | that line; four with a byte for each half of a run, of its factor plus 128 |
//!
//! Eight-bit codes lie four to a word. Others have their low nibbles in four lines, as 4-bit affine codes do. The bits
//! above those follow: the fields of each byte, lowest first, belong to that byte of successive words of four inputs.

use std::array::from_fn;

use bytemuck::Zeroable;
use opsel_ops::{GgmlType, GgmlWeight};

use crate::simd::{Halves, LANES, Line};

/// Inputs in a run.
pub(crate) const RUN: usize = 32;

/// What a group's header holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    Scales,
    ScaleAndOffset,
    SixBitFactors,
    ByteFactors,
}

impl Header {
    /// `None` for a type that no kernel reads.
    #[inline(always)]
    pub(crate) fn of(kind: GgmlType) -> Option<Self> {
        match kind {
            GgmlType::Q4_0 | GgmlType::Q5_0 | GgmlType::Q8_0 => Some(Self::Scales),
            GgmlType::Q4_1 | GgmlType::Q5_1 => Some(Self::ScaleAndOffset),
            GgmlType::Q4_K | GgmlType::Q5_K => Some(Self::SixBitFactors),
            GgmlType::Q6_K => Some(Self::ByteFactors),
            _ => None,
        }
    }

    /// The runs in a whole group.
    #[inline(always)]
    pub(crate) const fn runs(self) -> usize {
        match self {
            Self::Scales => 2,
            Self::ScaleAndOffset => 1,
            Self::SixBitFactors | Self::ByteFactors => 8,
        }
    }

    #[inline(always)]
    pub(crate) const fn lines(self) -> usize {
        match self {
            Self::Scales | Self::ScaleAndOffset => 1,
            Self::SixBitFactors => 4,
            Self::ByteFactors => 5,
        }
    }

    /// The lines of a panel of `runs` runs of `bits`-bit codes.
    #[inline(always)]
    pub(crate) const fn panel_lines(self, bits: usize, runs: usize) -> usize {
        runs.div_ceil(self.runs()) * self.lines() + runs * bits
    }
}

/// Writes one panel.
pub(crate) fn pack(weight: &GgmlWeight, panel: usize, out: &mut [Line]) {
    // With the type a constant, the unpacking has no branches: it is several times as fast.
    macro_rules! pack_each {
        ($($kind:ident),*) => {
            match weight.kind() {
                $(GgmlType::$kind => pack_as(GgmlType::$kind, weight, panel, out),)*
                other => unreachable!("{other} has no header"),
            }
        };
    }
    pack_each!(Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K);
}

#[inline(always)]
fn pack_as(kind: GgmlType, weight: &GgmlWeight, panel: usize, out: &mut [Line]) {
    let (Some(form), bits) = (Header::of(kind), kind.bits()) else { return };
    out.fill(Line::zeroed());
    for lane in 0..LANES.min(weight.shape().rows() - panel * LANES) {
        let row = weight.row(panel * LANES + lane);
        for (group, lines) in out.chunks_mut(form.panel_lines(bits, form.runs())).enumerate() {
            let (header, lines) = lines.split_at_mut(form.lines());
            for (index, lines) in lines.chunks_exact_mut(bits).enumerate() {
                let run = kind.unpack(row, group * form.runs() + index);
                for (line, word) in lines.iter_mut().zip(planes(bits, run.codes)) {
                    line.0[lane] = word;
                }
                let halves = bytemuck::must_cast_mut::<_, [Halves; 2]>(&mut header[0]);
                match form {
                    Header::Scales => halves[index][lane] = run.scale,
                    _ => (halves[0][lane], halves[1][lane]) = (run.scale, run.offset),
                }
                let [first, second] = run.factors.map(|factor| u32::from(factor.cast_unsigned()));
                if form == Header::SixBitFactors {
                    header[1 + index / 4].0[lane] |= (first | (second & 3) << 6) << (index % 4 * 8);
                    header[3].0[lane] |= second >> 2 << (index * 4);
                } else if form == Header::ByteFactors {
                    header[1 + index / 2].0[lane] |= ((first | second << 8) ^ 0x8080) << (index % 2 * 16);
                }
            }
        }
    }
}

/// A run's word for each of its `bits` lines.
#[inline(always)]
fn planes(bits: usize, codes: [u32; 8]) -> [u32; 8] {
    const NIBBLES: u32 = 0x0f0f_0f0f;
    let above = |words: &[u32]| words.iter().rev().fold(0, |all, word| all << (bits - 4) | word >> 4 & NIBBLES);
    from_fn(|line| match (bits, line) {
        (8, _) => codes[line],
        (_, ..4) => codes[2 * line] & NIBBLES | (codes[2 * line + 1] & NIBBLES) << 4,
        (5, 4) => above(&codes),
        (6, 4 | 5) => above(&codes[(line - 4) * 4..][..4]),
        _ => 0,
    })
}
