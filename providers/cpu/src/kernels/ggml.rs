//! 8-bit activations against ggml's integer formats, in the layout of [`ggml_panels`](crate::ggml_panels).
//!
//! Codes are unsigned, and their products with a run of activations are summed in integers. Such a sum starts from minus
//! the share of the type's centre, which is exact. It also halves the sum's range, so that up to 5 bits, and 6 in half a
//! run, it fits the 16 bits in which some tiers add. A run then adds `scale * sum`, and `bias * Σ x` if it has an offset.

use std::marker::PhantomData;

use bytemuck::Zeroable;

use super::matmul::Microkernel;
use super::rounded::Rounded;
use super::tiling::Stream;
use super::unpacked::{Quantised, Runs};
use crate::ggml_panels::{Factors, Field, Header, Kind, Planes, RUN};
use crate::simd::{Halves, LANES, Lanes, Line, Simd, Tile};

#[derive(Clone, Copy)]
pub(super) struct Ggml<K>(pub(super) PhantomData<K>);

impl<K: Kind> Ggml<K> {
    /// Whether the kernel multiplies by whole bytes.
    const IS_WIDE: bool = K::LAYOUT.centre == 128;

    /// What the tier's bytes exceed their values by.
    #[inline(always)]
    const fn excess<S: Simd>() -> f32 {
        K::LAYOUT.centre as f32 - if Self::IS_WIDE { S::BYTE_OFFSET } else { 0.0 }
    }

    /// The start of an integer sum over the activations `bytes`, each lane of which may be the sum of two.
    #[inline(always)]
    fn start<S: Simd>(s: S, bytes: S::F) -> u32 {
        const FIRST_PAIRS: Lanes = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
        let share = |bytes: S::F| (-Self::excess::<S>() * s.reduce_sum(bytes)) as i32;
        if S::SUMS_PAIRS && !Self::IS_WIDE {
            let first = s.mul(bytes, s.load(&FIRST_PAIRS));
            u32::from(share(first) as u16) | share(s.sub(bytes, first)).cast_unsigned() << 16
        } else {
            share(bytes).cast_unsigned()
        }
    }

    /// The scale and the bias of one part of run `run` of a group. The bias means nothing without an offset.
    #[inline(always)]
    fn scale_and_bias<S: Simd>(s: S, header: &Line, factors: &Factors, run: usize, part: usize) -> (S::F, S::F) {
        let halves = bytemuck::must_cast_ref::<_, [Halves; 2]>(header);
        let (scale, bias) = match K::LAYOUT.header {
            Header::Scales => (s.load_f16(&halves[run % 2]), s.splat(0.0)),
            Header::ScaleAndOffset => (s.load_f16(&halves[0]), s.load_f16(&halves[1])),
            Header::Exponents => {
                let exponents = s.shift_left(s.shift_right(s.load_words(header), 8 * run as i32), 23);
                (s.mask(exponents, f32::INFINITY.to_bits()), s.splat(0.0))
            }
            Header::Factors { centre, .. } => {
                let vectors = bytemuck::must_cast_ref::<_, [[i8; LANES]; 32]>(factors);
                let of_scale = s.load_i8(&vectors[K::LAYOUT.factor(run, part, false) % 32]);
                let of_offset = s.load_i8(&vectors[K::LAYOUT.factor(run, part, true) % 32]);
                let of_scale = if centre == 0 { of_scale } else { s.sub(of_scale, s.splat(f32::from(centre))) };
                let offset = s.sub(s.splat(-0.0), s.load_f16(&halves[1]));
                (s.mul(s.load_f16(&halves[0]), of_scale), s.mul(offset, of_offset))
            }
        };
        // A type with an offset has no centre of its own, so the one that was taken off comes back.
        (scale, if K::LAYOUT.centre != 0 { s.mul_add(scale, s.splat(Self::excess::<S>()), bias) } else { bias })
    }

    /// The codes of four inputs, from the lines of their run.
    #[inline(always)]
    fn codes<S: Simd>(s: S, lines: &[Line], word: usize) -> S::Bytes {
        match const { (K::LAYOUT.codes.bits, K::LAYOUT.levels) } {
            (8, _) => s.bytes(&lines[word]),
            (_, None) => bytes(s, K::LAYOUT.codes, lines, word),
            (_, Some(levels)) => {
                let table = levels.map(|level| level.wrapping_add_unsigned(Self::excess::<S>() as u8));
                s.look_up(bytes(s, K::LAYOUT.codes, lines, word), &table)
            }
        }
    }

    /// Unpacks the factors of a header that has any.
    #[inline(always)]
    fn read_factors<S: Simd>(s: S, header: &[Line], factors: &mut Factors) {
        if let Header::Factors { planes, .. } = K::LAYOUT.header {
            for (index, out) in factors.iter_mut().enumerate().take(planes.lines) {
                s.store_bytes(bytes(s, planes, &header[1..], index), out);
            }
        }
    }

    /// Adds the products of the four inputs of `word`, for the run whose lines start at `at`.
    ///
    /// # Safety
    /// A run must start there in each panel.
    #[inline(always)]
    unsafe fn step<S: Simd, const ROWS: usize, const COLS: usize>(
        s: S,
        dots: &mut [[S::Dot; COLS]; ROWS],
        x: &[Rounded; ROWS],
        panels: &[Stream<'_>; COLS],
        at: usize,
        word: usize,
    ) {
        for col in 0..COLS {
            // SAFETY: the caller's promise.
            let lines = unsafe { panels[col].lines.get_unchecked(at..at + K::LAYOUT.codes.stored_lines()) };
            if word < lines.len() {
                panels[col].prefetch(at + word);
            }
            let codes = Self::codes(s, lines, word);
            for row in 0..ROWS {
                dots[row][col] = s.dot(dots[row][col], codes, x[row].words[word], Self::IS_WIDE);
            }
        }
    }
}

/// Line `index` of those that `stored` holds as `planes`.
#[inline(always)]
fn bytes<S: Simd>(s: S, planes: Planes, stored: &[Line], index: usize) -> S::Bytes {
    let Field { line, shift, mask } = planes.field(index, false);
    let low =
        if planes.low_bits() == 4 { s.nibbles(&stored[line], shift > 0) } else { s.bits(&stored[line], shift, mask) };
    match planes.field(index, true) {
        Field { mask: 0, .. } => low,
        Field { line, shift, mask } => s.join(low, s.bits(&stored[line], shift, mask), planes.low_bits()),
    }
}

impl<S: Simd, K: Kind> Quantised<S> for Ggml<K> {
    const IS_WIDE: bool = Self::IS_WIDE;
    const HAS_START: bool = Self::excess::<S>() != 0.0;
    const PARTS: usize = K::LAYOUT.parts;
    const HAS_BIAS: bool = K::LAYOUT.has_offset;

    #[inline(always)]
    fn runs_per_bias(self) -> usize {
        1
    }

    #[inline(always)]
    fn unpack(self, s: S, panel: &[Line], mut out: Runs<'_>) {
        let (layout, mut factors) = (K::LAYOUT, Factors::zeroed());
        for group in panel.chunks(layout.panel_lines(layout.runs())) {
            let (header, runs) = group.split_at(layout.header_lines());
            Self::read_factors(s, header, &mut factors);
            for (run, (lines, out)) in runs.chunks_exact(layout.codes.stored_lines()).zip(&mut out).enumerate() {
                for (word, out) in out[..RUN / 4].iter_mut().enumerate() {
                    s.store_bytes(Self::codes(s, lines, word), out);
                }
                for part in 0..layout.parts {
                    let (scale, bias) = Self::scale_and_bias(s, &header[0], &factors, run, part);
                    s.store(scale, bytemuck::must_cast_mut(&mut out[RUN / 4 + part]));
                    if layout.has_offset {
                        s.store(bias, bytemuck::must_cast_mut(&mut out[RUN / 4 + layout.parts + part]));
                    }
                }
            }
        }
    }
}

impl<S: Simd, K: Kind> Microkernel<S> for Ggml<K> {
    type Packed = Rounded;
    const RUN: usize = RUN;
    const ROWS: usize = S::INT_ROWS;

    #[inline(always)]
    fn shape(rows: usize, tile: impl Tile) {
        S::int_tile(rows, tile);
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [Rounded], stride: usize) {
        for (run, values) in row.as_chunks::<LANES>().0.as_chunks().0.iter().enumerate() {
            let out = &mut out[run * stride];
            let halves = out.round(s, values);
            let step = out.step;
            let whole = s.add(halves[0], halves[1]);
            // An exponent is that of twice the scale. The sum carries a NaN to the result.
            let worth = if K::LAYOUT.header == Header::Exponents { 0.5 } else { 1.0 };
            out.step = worth * step + 0.0 * s.reduce_sum(whole);
            for (part, half) in halves.into_iter().enumerate().take(K::LAYOUT.parts) {
                let bytes = if K::LAYOUT.parts == 1 { whole } else { half };
                if <Self as Quantised<S>>::HAS_START {
                    out.set_start(part, Self::start(s, bytes));
                }
                if K::LAYOUT.has_offset {
                    out.set_total(part, step * s.reduce_sum(bytes));
                }
            }
        }
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Rounded; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        let layout = K::LAYOUT;
        for panel in panels {
            assert_eq!(panel.lines.len(), layout.panel_lines(x.len()));
        }
        let (mut sums, mut factors) = ([[s.splat(0.0); COLS]; ROWS], [Factors::zeroed(); COLS]);
        let mut at = 0;
        for group in x.chunks(layout.runs()) {
            let mut headers = [&Line([0; LANES]); COLS];
            for col in 0..COLS {
                // SAFETY: by the assertion, the panels have a header for each group.
                let lines = unsafe { panels[col].lines.get_unchecked(at..at + layout.header_lines()) };
                headers[col] = &lines[0];
                for line in 0..lines.len() {
                    panels[col].prefetch(at + line);
                }
                Self::read_factors(s, lines, &mut factors[col]);
            }
            at += layout.header_lines();
            for (run, x) in group.iter().enumerate() {
                // A macro, since the compiler unrolls no loop of this size, and the shifts should be constants.
                macro_rules! add_part {
                    ($part:literal: $($word:literal)*) => {{
                        let mut dots = [[s.dot_from(0); COLS]; ROWS];
                        if <Self as Quantised<S>>::HAS_START {
                            for row in 0..ROWS {
                                dots[row] = [s.dot_from(x[row].start($part)); COLS];
                            }
                        }
                        // SAFETY: by the assertion, the panels have the lines of each run.
                        $(unsafe { Self::step(s, &mut dots, x, &panels, at, $word) };)*
                        for col in 0..COLS {
                            let (scale, bias) = Self::scale_and_bias(s, headers[col], &factors[col], run, $part);
                            for row in 0..ROWS {
                                let (sum, dot) = (&mut sums[row][col], s.dot_to_f32(dots[row][col], Self::IS_WIDE));
                                *sum = s.mul_add(dot, s.mul(s.splat(x[row].step), scale), *sum);
                                if layout.has_offset {
                                    *sum = s.mul_add(s.splat(x[row].total($part)), bias, *sum);
                                }
                            }
                        }
                    }};
                }
                if const { K::LAYOUT.parts == 2 } {
                    add_part!(0: 0 1 2 3);
                    add_part!(1: 4 5 6 7);
                } else {
                    add_part!(0: 0 1 2 3 4 5 6 7);
                }
                at += layout.codes.stored_lines();
            }
        }
        sums
    }
}
