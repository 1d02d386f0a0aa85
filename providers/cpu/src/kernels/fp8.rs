//! f32 activations against FP8 weights, widened in registers. A group's sum is then multiplied by its scale.

use super::dense::accumulate;
use super::matmul::{Microkernel, prefetch_after};
use super::tiling::Stream;
use crate::simd::{LANES, Lanes, Simd, Tile};

#[derive(Clone, Copy)]
pub(super) struct Fp8 {
    pub(super) group_size: usize,
}

impl<S: Simd> Microkernel<S> for Fp8 {
    type Packed = Lanes;
    const RUN: usize = LANES;
    /// The tallest tiles of floats leave no registers for the widening.
    const ROWS: usize = S::INT_ROWS;

    #[inline(always)]
    fn shape(rows: usize, tile: impl Tile) {
        S::float_tile(rows, tile);
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [Lanes], stride: usize) {
        for (run, values) in row.as_chunks().0.iter().enumerate() {
            s.store(s.load(values), &mut out[run * stride]);
        }
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Lanes; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        let runs = self.group_size / LANES;
        for panel in panels {
            assert_eq!(panel.lines.len(), x.len().div_ceil(runs) + x.len() * LANES / 4);
        }
        let (mut sums, mut weights) = ([[s.splat(0.0); COLS]; ROWS], [s.splat(0.0); COLS]);
        let mut at = 0;
        for group in x.chunks(runs) {
            let (header, mut unscaled) = (at, [[s.splat(0.0); COLS]; ROWS]);
            at += 1;
            for x in group {
                prefetch_after(x);
                for line in 0..LANES / 4 {
                    for panel in panels {
                        panel.prefetch(at);
                    }
                    for input in 0..4 {
                        for col in 0..COLS {
                            // SAFETY: by the assertion, each panel has the lines for all of its inputs.
                            let codes = unsafe { panels[col].lines.get_unchecked(at) };
                            let codes = &bytemuck::must_cast_ref::<_, [[u8; LANES]; 4]>(codes)[input];
                            weights[col] = s.load_f8(codes);
                        }
                        accumulate(s, &mut unscaled, x, 4 * line + input, weights);
                    }
                    at += 1;
                }
            }
            for col in 0..COLS {
                panels[col].prefetch(header);
                let scale = s.load_words(&panels[col].lines[header]);
                for row in 0..ROWS {
                    sums[row][col] = s.mul_add(unscaled[row][col], scale, sums[row][col]);
                }
            }
        }
        sums
    }
}
