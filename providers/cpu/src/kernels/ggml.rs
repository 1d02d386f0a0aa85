//! 8-bit activations against ggml's formats, in the layout of [`ggml_panels`](crate::ggml_panels).
//!
//! Codes are unsigned, and their products with a run of activations are summed in integers. Below 6 bits a run then
//! adds `scale * Σ code · x + bias * Σ x`, as an affine group does. Q6_K and Q8_0 are centred on a fixed code, whose
//! share is taken from the integer sum: that is exact, and saves a multiplication.

use bytemuck::{Pod, Zeroable};

use super::matmul::Microkernel;
use super::tiling::Stream;
use crate::ggml_panels::{Header, RUN};
use crate::simd::{Halves, LANES, Line, Simd, Tile};

/// A run of activations, each `step` times a signed byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rounded {
    words: [u32; RUN / 4],
    step: f32,
    /// For each part of the run that has a scale: the sum of its activations, or for centred codes the sum of its
    /// bytes times the centre. A NaN or an infinity reaches the result through these.
    totals: [f32; 2],
}

/// `FACTORS` says that runs have factors of their own. That leaves no branch in the innermost loop: with one, the compiler
/// keeps activations and sums on the stack.
#[derive(Clone, Copy)]
pub(super) struct Ggml<const BITS: usize, const FACTORS: bool>(pub(super) Header);

impl<const BITS: usize, const FACTORS: bool> Ggml<BITS, FACTORS> {
    const IS_CENTRED: bool = BITS >= 6;

    /// The header, as a constant wherever it can be one.
    #[inline(always)]
    fn header(self) -> Header {
        match (BITS, FACTORS) {
            (6, _) => Header::ByteFactors,
            (_, true) => Header::SixBitFactors,
            (..8, _) if self.0 == Header::ScaleAndOffset => Header::ScaleAndOffset,
            _ => Header::Scales,
        }
    }

    /// The scale and the bias of one half of run `run` of a group. Centred codes do not use the bias.
    ///
    /// # Safety
    /// `header` must point to the group, which must have that run.
    #[inline(always)]
    unsafe fn scale_and_bias<S: Simd>(self, s: S, header: *const Line, run: usize, half: usize) -> (S::F, S::F) {
        // SAFETY: only lines of the header are asked for.
        let line = |index: usize| unsafe { &*header.add(index) };
        let halves = bytemuck::must_cast_ref::<_, [Halves; 2]>(line(0));
        match self.header() {
            Header::Scales | Header::ScaleAndOffset => {
                // Without an offset, the bias is a multiple of the scale.
                let has_offset = self.header() == Header::ScaleAndOffset;
                let times = s.splat([-((1 << (BITS - 1)) as f32), 1.0][usize::from(has_offset)]);
                (s.load_f16(&halves[run % 2]), s.mul(s.load_f16(&halves[(run % 2) | usize::from(has_offset)]), times))
            }
            Header::SixBitFactors => {
                let (bytes, shift) = (line(1 + run / 4), run % 4 * 8);
                let first = s.words_to_f32(s.bits(bytes, shift, 63));
                let second = s.words_to_f32(s.join(s.bits(bytes, shift + 6, 3), s.bits(line(3), run * 4, 15), 2));
                let offset = s.sub(s.splat(-0.0), s.load_f16(&halves[1]));
                (s.mul(s.load_f16(&halves[0]), first), s.mul(offset, second))
            }
            Header::ByteFactors => {
                let factor = s.words_to_f32(s.bits(line(1 + run / 2), run % 2 * 16 + half * 8, 255));
                (s.mul(s.load_f16(&halves[0]), s.sub(factor, s.splat(128.0))), s.splat(0.0))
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
            // SAFETY: a run has `BITS` lines.
            let line = |index: usize| unsafe { panels[col].lines.get_unchecked(at + index) };
            if word < BITS {
                panels[col].prefetch(at + word);
            }
            let codes = match BITS {
                4 => s.nibbles(line(word / 2), word % 2 == 1),
                5 => s.join(s.nibbles(line(word / 2), word % 2 == 1), s.bits(line(4), word, 0x0101_0101), 4),
                6 => {
                    let above = s.bits(line(4 + word / 4), word % 4 * 2, 0x0303_0303);
                    s.join(s.nibbles(line(word / 2), word % 2 == 1), above, 4)
                }
                _ => s.bytes(line(word)),
            };
            for row in 0..ROWS {
                dots[row][col] = s.dot::<BITS>(dots[row][col], codes, x[row].words[word]);
            }
        }
    }
}

impl<S: Simd, const BITS: usize, const FACTORS: bool> Microkernel<S> for Ggml<BITS, FACTORS> {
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
            let (step, [low, high]) = super::affine::round_run(s, values, &mut out.words);
            out.step = step;
            out.totals = match BITS {
                6 => [32.0 * s.reduce_sum(low), 32.0 * s.reduce_sum(high)],
                8 => [(128.0 - S::BYTE_OFFSET) * s.reduce_sum(s.add(low, high)), 0.0],
                _ => [step * s.reduce_sum(s.add(low, high)), 0.0],
            };
        }
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Rounded; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        let form = self.header();
        for panel in panels {
            assert_eq!(panel.lines.len(), form.panel_lines(BITS, x.len()));
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        let mut at = 0;
        for group in x.chunks(form.runs()) {
            let header = at;
            at += form.lines();
            for (run, x) in group.iter().enumerate() {
                for panel in panels {
                    panel.prefetch(header + run * form.lines() / 8);
                }
                // A macro, since the compiler unrolls no loop of this size, and the shifts should be constants.
                macro_rules! add_part {
                    ($part:literal: $($word:literal)*) => {{
                        let mut dots = [[s.dot_zero(); COLS]; ROWS];
                        // SAFETY: by the assertion, the panels have the lines of each run.
                        $(unsafe { Self::step(s, &mut dots, x, &panels, at, $word) };)*
                        for col in 0..COLS {
                            let header = panels[col].lines.as_ptr().wrapping_add(header);
                            // SAFETY: by the assertion, the panels have a header for each group.
                            let (scale, bias) = unsafe { self.scale_and_bias(s, header, run, $part) };
                            for row in 0..ROWS {
                                let (sum, total) = (&mut sums[row][col], s.splat(x[row].totals[$part]));
                                let dot = s.dot_to_f32::<BITS>(dots[row][col]);
                                let scale = s.mul(s.splat(x[row].step), scale);
                                *sum = match Self::IS_CENTRED {
                                    true => s.mul_add(s.sub(dot, total), scale, *sum),
                                    false => s.mul_add(dot, scale, s.mul_add(total, bias, *sum)),
                                };
                            }
                        }
                    }};
                }
                if BITS == 6 {
                    add_part!(0: 0 1 2 3);
                    add_part!(1: 4 5 6 7);
                } else {
                    add_part!(0: 0 1 2 3 4 5 6 7);
                }
                at += BITS;
            }
        }
        sums
    }
}
