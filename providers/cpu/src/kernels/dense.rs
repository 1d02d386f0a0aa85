//! f32 activations against f32, f16 or bf16 weights, widened in registers.

use super::matmul::{Microkernel, prefetch_after};
use super::tiling::Stream;
use crate::panels::Float;
use crate::simd::{Halves, LANES, Lanes, Simd, Tile};

pub(super) trait Element: Copy + Sync {
    const FLOAT: Float;
}

#[derive(Clone, Copy)]
pub(super) struct F32;
#[derive(Clone, Copy)]
pub(super) struct F16;
#[derive(Clone, Copy)]
pub(super) struct Bf16;

impl Element for F32 {
    const FLOAT: Float = Float::F32;
}
impl Element for F16 {
    const FLOAT: Float = Float::F16;
}
impl Element for Bf16 {
    const FLOAT: Float = Float::Bf16;
}

#[derive(Clone, Copy)]
pub(super) struct Dense<E>(pub(super) E);

impl<S: Simd, E: Element> Microkernel<S> for Dense<E> {
    type Packed = Lanes;
    const RUN: usize = LANES;
    const ROWS: usize = S::FLOAT_ROWS;

    #[inline(always)]
    fn shape(rows: usize, tile: impl Tile) {
        S::float_tile(rows, tile);
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [Lanes], stride: usize) {
        for (run, values) in row.chunks(LANES).enumerate() {
            s.store(s.load_some(values, 0.0), &mut out[run * stride]);
        }
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Lanes; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        let pair_lines = E::FLOAT.pair_lines();
        for panel in panels {
            assert_eq!(panel.lines.len(), x.len() * LANES / 2 * pair_lines);
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        let mut at = 0;
        for x in x {
            prefetch_after(x);
            for pair in 0..LANES / 2 {
                // Written out twice, since the compiler does not unroll a body of this size.
                self.step(s, &mut sums, x, 2 * pair, &panels, at);
                self.step(s, &mut sums, x, 2 * pair + 1, &panels, at + pair_lines - 1);
                at += pair_lines;
            }
        }
        sums
    }
}

impl<E: Element> Dense<E> {
    /// Adds the products of one input, whose weights are in line `at` of each panel.
    #[inline(always)]
    fn step<S: Simd, const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        sums: &mut [[S::F; COLS]; ROWS],
        x: &[Lanes; ROWS],
        input: usize,
        panels: &[Stream<'_>; COLS],
        at: usize,
    ) {
        let (mut weights, second) = ([s.splat(0.0); COLS], input % 2 == 1);
        for col in 0..COLS {
            // SAFETY: `multiply` checked that each panel has the lines for all of its inputs.
            let line = unsafe { panels[col].lines.get_unchecked(at) };
            if !second || E::FLOAT == Float::F32 {
                panels[col].prefetch(at);
            }
            weights[col] = match E::FLOAT {
                Float::F32 => s.load(bytemuck::must_cast_ref(line)),
                Float::F16 => s.load_f16(&bytemuck::must_cast_ref::<_, [Halves; 2]>(line)[usize::from(second)]),
                Float::Bf16 => s.load_bf16_pair(line, second),
            };
            // One row has the widest tiles, with no registers to spare for holding every column's weights.
            if ROWS == 1 {
                sums[0][col] = s.mul_add(s.splat(x[0][input]), weights[col], sums[0][col]);
            }
        }
        if ROWS > 1 {
            accumulate(s, sums, x, input, weights);
        }
    }
}

/// `sums[row][col] += x[row][lane] * vectors[col]`: the step of every f32 product.
#[inline(always)]
pub(super) fn accumulate<S: Simd, const ROWS: usize, const COLS: usize>(
    s: S,
    sums: &mut [[S::F; COLS]; ROWS],
    x: &[Lanes; ROWS],
    lane: usize,
    vectors: [S::F; COLS],
) {
    for row in 0..ROWS {
        let x = s.splat(x[row][lane]);
        for col in 0..COLS {
            sums[row][col] = s.mul_add(x, vectors[col], sums[row][col]);
        }
    }
}
