//! 8-bit activations against packed 4-bit or 8-bit weights.
//!
//! With `w = code * scale + bias`, a group adds `scale * Σ code · x + bias * Σ x`. The first sum is taken in integers.
//! The second is over the rounded activations too, so that the rounding errors meet `w` and not its two larger terms.

use super::matmul::Microkernel;
use super::rounded::{RUN, Rounded};
use super::tiling::Stream;
use super::unpacked::{Quantised, Runs};
use crate::panels::Float;
use crate::simd::{Halves, LANES, Line, Simd, Tile};

#[derive(Clone, Copy)]
pub(super) struct Affine<const BITS: usize> {
    pub(super) group_size: usize,
    pub(super) scales: Float,
}

impl<const BITS: usize> Affine<BITS> {
    /// Lines of codes for a run.
    const CODE_LINES: usize = RUN * BITS / 32;

    /// The scales (`which` = 0) or the stored biases (1) of the group that starts at `header`.
    ///
    /// # Safety
    /// `header` must be at least a header long.
    #[inline(always)]
    unsafe fn stored<S: Simd>(self, s: S, header: &[Line], which: usize) -> S::F {
        // SAFETY: the caller's promise.
        let line = unsafe { header.get_unchecked(which * (self.scales.pair_lines() - 1)) };
        let halves = &bytemuck::must_cast_ref::<_, [Halves; 2]>(line)[which];
        match self.scales {
            Float::F32 => s.load_words(line),
            Float::F16 => s.load_f16(halves),
            Float::Bf16 => s.load_bf16(halves),
        }
    }

    /// [`Self::stored`] for the group that starts at line `at` of each panel.
    ///
    /// # Safety
    /// A group must start there.
    #[inline(always)]
    unsafe fn header<S: Simd, const COLS: usize>(
        self,
        s: S,
        panels: &[Stream<'_>; COLS],
        at: usize,
        which: usize,
    ) -> [S::F; COLS] {
        let mut vectors = [s.splat(0.0); COLS];
        for (vector, panel) in vectors.iter_mut().zip(panels) {
            panel.prefetch(at + which * (self.scales.pair_lines() - 1));
            // SAFETY: the header is part of the group.
            *vector = unsafe { self.stored(s, panel.lines.get_unchecked(at..), which) };
        }
        vectors
    }

    /// The bias that goes with the tier's form of the codes.
    #[inline(always)]
    fn bias<S: Simd>(s: S, scale: S::F, stored: S::F) -> S::F {
        if BITS == 8 && S::BYTE_OFFSET != 0.0 { s.mul_add(scale, s.splat(S::BYTE_OFFSET), stored) } else { stored }
    }
}

impl<S: Simd, const BITS: usize> Quantised<S> for Affine<BITS> {
    const IS_WIDE: bool = BITS == 8;
    const HAS_START: bool = false;
    const PARTS: usize = 1;
    const HAS_BIAS: bool = true;

    #[inline(always)]
    fn runs_per_bias(self) -> usize {
        self.group_size / RUN
    }

    #[inline(always)]
    fn unpack(self, s: S, panel: &[Line], mut out: Runs<'_>) {
        for group in panel.chunks_exact(self.scales.pair_lines() + self.group_size / RUN * Self::CODE_LINES) {
            let (header, runs) = group.split_at(self.scales.pair_lines());
            // SAFETY: that is a whole header.
            let (scale, bias) = unsafe { (self.stored(s, header, 0), self.stored(s, header, 1)) };
            for (lines, out) in runs.chunks_exact(Self::CODE_LINES).zip(&mut out) {
                for word in 0..RUN / 4 {
                    let codes =
                        if BITS == 4 { s.nibbles(&lines[word / 2], word % 2 == 1) } else { s.bytes(&lines[word]) };
                    s.store_bytes(codes, &mut out[word]);
                }
                s.store(scale, bytemuck::must_cast_mut(&mut out[RUN / 4]));
                s.store(Self::bias(s, scale, bias), bytemuck::must_cast_mut(&mut out[RUN / 4 + 1]));
            }
        }
    }
}

impl<S: Simd, const BITS: usize> Microkernel<S> for Affine<BITS> {
    type Packed = Rounded;
    const RUN: usize = RUN;
    const ROWS: usize = S::INT_ROWS;

    #[inline(always)]
    fn shape(rows: usize, tile: impl Tile) {
        S::int_tile(rows, tile);
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [Rounded], stride: usize) {
        let mut at = 0;
        for group in row.chunks(self.group_size) {
            let mut total = 0.0;
            for values in group.as_chunks::<LANES>().0.as_chunks().0 {
                let out = &mut out[at];
                let [low, high] = out.round(s, values);
                // It runs from the start of the weights' group, and carries a NaN to the result.
                total += out.step * s.reduce_sum(s.add(low, high));
                out.set_total(0, total);
                at += stride;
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
        let (runs, header_lines) = (self.group_size / RUN, self.scales.pair_lines());
        for panel in panels {
            assert_eq!(panel.lines.len() * runs, x.len() * (header_lines + runs * Self::CODE_LINES));
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        let mut at = 0;
        for group in x.chunks_exact(runs) {
            let header = at;
            at += header_lines;
            // SAFETY: by the assertion, the panels have a group of lines for each group of runs.
            let scales = unsafe { self.header(s, &panels, header, 0) };
            for x in group {
                let mut dots = [[s.dot_from(0); COLS]; ROWS];
                for pair in 0..RUN / 8 {
                    // SAFETY: as above.
                    unsafe {
                        step::<S, BITS, ROWS, COLS>(s, &mut dots, x, 2 * pair, &panels, at, false);
                        step::<S, BITS, ROWS, COLS>(s, &mut dots, x, 2 * pair + 1, &panels, at + BITS / 8, true);
                    }
                    at += BITS / 4;
                }
                for row in 0..ROWS {
                    let step = s.splat(x[row].step);
                    for col in 0..COLS {
                        let dot = s.dot_to_f32(dots[row][col], BITS == 8);
                        sums[row][col] = s.mul_add(dot, s.mul(step, scales[col]), sums[row][col]);
                    }
                }
            }
            // SAFETY: as above.
            let mut biases = unsafe { self.header(s, &panels, header, 1) };
            for col in 0..COLS {
                biases[col] = Self::bias(s, scales[col], biases[col]);
            }
            for row in 0..ROWS {
                let total = s.splat(group[runs - 1][row].total(0));
                for col in 0..COLS {
                    sums[row][col] = s.mul_add(total, biases[col], sums[row][col]);
                }
            }
        }
        sums
    }
}

/// Adds the products of four inputs, whose codes are in line `at` of each panel.
///
/// # Safety
/// Each panel must have that line.
#[inline(always)]
unsafe fn step<S: Simd, const BITS: usize, const ROWS: usize, const COLS: usize>(
    s: S,
    dots: &mut [[S::Dot; COLS]; ROWS],
    x: &[Rounded; ROWS],
    word: usize,
    panels: &[Stream<'_>; COLS],
    at: usize,
    second: bool,
) {
    for col in 0..COLS {
        // SAFETY: the caller's promise.
        let line = unsafe { panels[col].lines.get_unchecked(at) };
        if !second || BITS == 8 {
            panels[col].prefetch(at);
        }
        let codes = if BITS == 4 { s.nibbles(line, second) } else { s.bytes(line) };
        for row in 0..ROWS {
            dots[row][col] = s.dot(dots[row][col], codes, x[row].words[word], BITS == 8);
        }
    }
}
