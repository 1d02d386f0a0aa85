//! The layout of ggml's integer formats in [panels](crate::panels). It takes the bytes of the blocks, and for Q3_K, Q6_K
//! and IQ4_XS up to 3% more.
//!
//! A panel is a row of groups. A group is a [`Header`], and then a line for each bit of a code for each run of 32 inputs.
//! The last group may have fewer runs than the others.
//!
//! Codes and factors are cut into [planes](Planes), so that a shift and a mask give a whole line of them as bytes.

use std::array::from_fn;
use std::borrow::Cow;

use bytemuck::Zeroable;
use opsel_ops::{GgmlType, GgmlWeight};

use crate::simd::{Halves, LANES, Line};

/// Inputs in a run.
pub(crate) const RUN: usize = 32;

/// A group's factors as bytes: a vector for each part of each run, and then as many for the offset.
pub(crate) type Factors = [Line; 8];

/// What a group's header holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Header {
    /// A line with the `f16` scales of two runs.
    Scales,
    /// A line with the `f16` scales and offsets of one run.
    ScaleAndOffset,
    /// A line with a byte in each word for the exponent of each of four runs.
    Exponents,
    /// The scales and offsets of eight runs, and then their [`Factors`], each stored with `centre` added.
    Factors { planes: Planes, centre: u8 },
}

/// How `lines` lines of bytes, of which only the low `bits` bits are used, lie in fewer lines. The low 2, 4 or 8 bits
/// are one plane and any others a second. In a plane, the fields of a byte, lowest first, belong to successive lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Planes {
    pub(crate) bits: usize,
    pub(crate) lines: usize,
}

/// Where one line's bytes have some of their bits: `stored[line] >> shift & mask`.
pub(crate) struct Field {
    pub(crate) line: usize,
    pub(crate) shift: usize,
    pub(crate) mask: u32,
}

impl Planes {
    #[inline(always)]
    pub(crate) const fn stored_lines(self) -> usize {
        self.lines * self.bits / 8
    }

    /// The width of the first plane.
    #[inline(always)]
    pub(crate) const fn low_bits(self) -> usize {
        1 << self.bits.ilog2()
    }

    /// The low bits of line `index`, or the others.
    #[inline(always)]
    pub(crate) const fn field(self, index: usize, high: bool) -> Field {
        let low = self.low_bits();
        let (first, width) = if high { (self.lines * low / 8, self.bits - low) } else { (0, low) };
        Field { line: first + index * width / 8, shift: index * width % 8, mask: ((1 << width) - 1) * 0x0101_0101 }
    }

    /// Writes `plain` to `out`, which is zeroed.
    #[inline(always)]
    fn pack(self, plain: &[Line; 8], out: &mut [Line]) {
        for (index, plain) in plain.iter().enumerate().take(self.lines) {
            for (high, below) in [(false, 0), (true, self.low_bits())] {
                let Field { line, shift, mask } = self.field(index, high);
                if mask != 0 {
                    out[line].0 = from_fn(|lane| out[line].0[lane] | (plain.0[lane] >> below & mask) << shift);
                }
            }
        }
    }
}

/// All that the layout and the kernel need to know of a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub(crate) header: Header,
    /// Those of one run, a line for each four inputs.
    pub(crate) codes: Planes,
    /// The parts of a run that have a scale of their own: 1 or 2.
    pub(crate) parts: usize,
    pub(crate) has_offset: bool,
    /// What the kernel takes from each code. With levels, it first looks each code up and adds this.
    pub(crate) centre: u8,
    pub(crate) levels: Option<&'static [i8; 16]>,
}

impl Layout {
    /// `None` for a type that no integer kernel reads.
    #[inline(always)]
    pub(crate) const fn of(kind: GgmlType) -> Option<Self> {
        const fn factors(bits: usize, lines: usize, centre: u8) -> Header {
            Header::Factors { planes: Planes { bits, lines }, centre }
        }
        let (header, parts, has_offset, centre) = match kind {
            GgmlType::Q4_0 => (Header::Scales, 1, false, 8),
            GgmlType::Q5_0 => (Header::Scales, 1, false, 16),
            GgmlType::Q8_0 | GgmlType::IQ4_NL => (Header::Scales, 1, false, 128),
            GgmlType::Q4_1 => (Header::ScaleAndOffset, 1, true, 0),
            GgmlType::Q5_1 => (Header::ScaleAndOffset, 1, true, 16),
            GgmlType::MXFP4 => (Header::Exponents, 1, false, 12),
            GgmlType::Q2_K => (factors(4, 8, 0), 2, true, 0),
            GgmlType::Q3_K => (factors(6, 4, 32), 2, false, 4),
            GgmlType::Q4_K => (factors(6, 4, 0), 1, true, 0),
            GgmlType::Q5_K => (factors(6, 4, 0), 1, true, 16),
            GgmlType::Q6_K => (factors(8, 4, 0), 2, false, 32),
            GgmlType::IQ4_XS => (factors(8, 2, 0), 1, false, 128),
            _ => return None,
        };
        let codes = Planes { bits: kind.bits(), lines: RUN / 4 };
        Some(Self { header, codes, parts, has_offset, centre, levels: kind.levels() })
    }

    /// The runs in a whole group.
    #[inline(always)]
    pub(crate) const fn runs(self) -> usize {
        match self.header {
            Header::ScaleAndOffset => 1,
            Header::Scales => 2,
            Header::Exponents => 4,
            Header::Factors { .. } => 8,
        }
    }

    #[inline(always)]
    pub(crate) const fn header_lines(self) -> usize {
        match self.header {
            Header::Factors { planes, .. } => 1 + planes.stored_lines(),
            _ => 1,
        }
    }

    /// The lines of a panel of `runs` runs.
    #[inline(always)]
    pub(crate) const fn panel_lines(self, runs: usize) -> usize {
        runs.div_ceil(self.runs()) * self.header_lines() + runs * self.codes.stored_lines()
    }

    /// Which vector of the [`Factors`] multiplies the scale of one part of a run, or its offset.
    #[inline(always)]
    pub(crate) const fn factor(self, run: usize, part: usize, of_offset: bool) -> usize {
        (of_offset as usize * self.runs() + run) * self.parts + part
    }
}

/// A [`GgmlType`] with a layout, as a type.
pub(crate) trait Kind: Copy + Sync + 'static {
    const KIND: GgmlType;
    const LAYOUT: Layout = Layout::of(Self::KIND).unwrap();
}

/// Work that is compiled for each [`Kind`], which leaves no branch on the type in its loops.
pub(crate) trait ForKind {
    type Output;

    fn run<K: Kind>(self) -> Self::Output;
}

macro_rules! kinds {
    ($($kind:ident)*) => {
        $(
            #[derive(Clone, Copy)]
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            struct $kind;

            impl Kind for $kind {
                const KIND: GgmlType = GgmlType::$kind;
            }
        )*

        /// Does `work` for a type that has a [`Layout`].
        pub(crate) fn for_kind<W: ForKind>(kind: GgmlType, work: W) -> W::Output {
            match kind {
                $(GgmlType::$kind => work.run::<$kind>(),)*
                _ => unreachable!("{kind} has no layout"),
            }
        }
    };
}
kinds!(Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4);

/// Writes one panel.
pub(crate) fn pack(weight: &GgmlWeight, panel: usize, out: &mut [Line]) {
    let rows: Vec<_> = (panel * LANES..weight.shape().rows()).take(LANES).map(|row| weight.blocks(row)).collect();
    for_kind(weight.kind(), Packing { rows: &rows, out });
}

struct Packing<'a> {
    /// The blocks of each lane.
    rows: &'a [Cow<'a, [u8]>],
    out: &'a mut [Line],
}

impl ForKind for Packing<'_> {
    type Output = ();

    fn run<K: Kind>(self) {
        let (layout, mut codes, mut factors) = (K::LAYOUT, [Line::zeroed(); RUN / 4], Factors::zeroed());
        let centre = if let Header::Factors { centre, .. } = layout.header { centre } else { 0 };
        for (group, lines) in self.out.chunks_mut(layout.panel_lines(layout.runs())).enumerate() {
            lines.fill(Line::zeroed());
            let (header, lines) = lines.split_at_mut(layout.header_lines());
            for (index, lines) in lines.chunks_exact_mut(layout.codes.stored_lines()).enumerate() {
                for (lane, row) in self.rows.iter().enumerate().take(LANES) {
                    let run = K::KIND.unpack(row, group * layout.runs() + index);
                    codes.iter_mut().zip(run.codes).for_each(|(line, word)| line.0[lane] = word);
                    let halves = bytemuck::must_cast_mut::<_, [Halves; 2]>(&mut header[0]);
                    match layout.header {
                        Header::Scales => halves[index][lane] = run.scale,
                        Header::Exponents => header[0].0[lane] |= (2.0 * run.wide_scale).to_bits() >> 23 << (8 * index),
                        _ => (halves[0][lane], halves[1][lane]) = (run.scale, run.offset),
                    }
                    if let Header::Factors { .. } = layout.header {
                        let vectors = bytemuck::must_cast_mut::<_, [[u8; LANES]; 32]>(&mut factors);
                        let of_offset = if layout.parts == 1 { [run.factors[1]; 2] } else { run.offset_factors };
                        for (part, of_offset) in of_offset.into_iter().enumerate().take(layout.parts) {
                            vectors[layout.factor(index, part, false)][lane] =
                                centre.wrapping_add_signed(run.factors[part]);
                            if layout.has_offset {
                                vectors[layout.factor(index, part, true)][lane] = of_offset.cast_unsigned();
                            }
                        }
                    }
                }
                layout.codes.pack(&codes, lines);
            }
            if let Header::Factors { planes, .. } = layout.header {
                planes.pack(&factors, &mut header[1..]);
            }
        }
    }
}
