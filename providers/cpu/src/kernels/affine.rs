//! 8-bit activations against packed 4-bit or 8-bit weights.
//!
//! With `w = code * scale + bias`, a group adds `scale * Σ code · x + bias * Σ x`. The first sum is taken in integers.
//! The second is over the rounded activations too, so that the rounding errors meet `w` and not its two larger terms.

use bytemuck::{Pod, Zeroable};

use super::matmul::Microkernel;
use super::tiling::Stream;
use crate::panels::Float;
use crate::simd::{Halves, LANES, Lanes, Simd, Tile};

/// Activations that share a step size. With 64, one outlier would coarsen too many of its neighbours.
const RUN: usize = 32;

/// A run of activations, each `step` times a signed byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rounded {
    words: [u32; RUN / 4],
    step: f32,
    /// The sum of the rounded activations from the start of the weights' group to the end of this run.
    total: f32,
}

#[derive(Clone, Copy)]
pub(super) struct Affine<const BITS: usize> {
    pub(super) group_size: usize,
    pub(super) scales: Float,
}

impl<const BITS: usize> Affine<BITS> {
    /// Lines of codes for a run.
    const RUN_LINES: usize = RUN * BITS / 32;

    /// The scales (`which` = 0) or the biases (1) of the group that starts at line `at`.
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
            let at = at + which * (self.scales.pair_lines() - 1);
            // SAFETY: the header is part of the group.
            let line = unsafe { panel.lines.get_unchecked(at) };
            panel.prefetch(at);
            let halves = &bytemuck::must_cast_ref::<_, [Halves; 2]>(line)[which];
            *vector = match self.scales {
                Float::F32 => s.load(bytemuck::must_cast_ref(line)),
                Float::F16 => s.load_f16(halves),
                Float::Bf16 => s.load_bf16(halves),
            };
        }
        vectors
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
                let (step, [low, high]) = round_run(s, values, &mut out.words);
                out.step = step;
                total += out.step * s.reduce_sum(s.add(low, high));
                out.total = total;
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
            assert_eq!(panel.lines.len() * runs, x.len() * (header_lines + runs * Self::RUN_LINES));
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
            if BITS == 8 && S::BYTE_OFFSET != 0.0 {
                for col in 0..COLS {
                    biases[col] = s.mul_add(scales[col], s.splat(S::BYTE_OFFSET), biases[col]);
                }
            }
            for row in 0..ROWS {
                let total = s.splat(group[runs - 1][row].total);
                for col in 0..COLS {
                    sums[row][col] = s.mul_add(total, biases[col], sums[row][col]);
                }
            }
        }
        sums
    }
}

/// Writes a run of activations as bytes. Returns what a byte of 1 is worth, and the bytes as floats.
#[inline(always)]
pub(super) fn round_run<S: Simd>(s: S, [low, high]: &[Lanes; 2], words: &mut [u32; RUN / 4]) -> (f32, [S::F; 2]) {
    let (low, high, zero) = (s.load(low), s.load(high), s.splat(0.0));
    let largest = s.reduce_max(s.max(s.max(low, high), s.sub(zero, s.min(low, high))));
    // A run too small to invert counts as zeros. A NaN or an infinity reaches the result through the floats.
    let inverse = s.splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
    let (low, high) = (s.round(s.mul(low, inverse)), s.round(s.mul(high, inverse)));
    let [low_bytes, high_bytes] = bytemuck::must_cast_mut::<_, [[i8; LANES]; 2]>(words);
    s.store_i8(low, low_bytes);
    s.store_i8(high, high_bytes);
    (largest * (1.0 / 127.0), [low, high])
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
