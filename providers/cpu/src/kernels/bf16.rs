//! The kernels that only bf16 weights have: for activations rounded to bf16, and for [`compact`](crate::compact) panels.

use super::dense::{Bf16, Dense};
use super::matmul::{Microkernel, prefetch_after};
use super::tiling::Stream;
use crate::compact::{BLOCK, Reader};
use crate::simd::{Bf16Dot, LANES, Lanes, Line, Pairs, Simd, Tile};

/// A kernel for plain bf16 panels, one line at a time.
pub(super) trait ByLine<S: Simd>: Microkernel<S> {
    /// Adds the products of one pair of inputs of a run with the `line` of weights.
    fn add_line(self, s: S, sum: S::F, x: &Self::Packed, pair: usize, line: S::F) -> S::F;
}

impl<S: Simd> ByLine<S> for Dense<Bf16> {
    #[inline(always)]
    fn add_line(self, s: S, sum: S::F, x: &Lanes, pair: usize, line: S::F) -> S::F {
        let sum = s.mul_add(s.splat(x[2 * pair]), s.shift_left(line, 16), sum);
        s.mul_add(s.splat(x[2 * pair + 1]), s.mask(line, u32::MAX << 16), sum)
    }
}

/// bf16 activations against bf16 weights, with an instruction that takes two inputs at once.
#[derive(Clone, Copy)]
pub(super) struct Paired<D>(pub(super) D);

impl<S: Simd, D: Bf16Dot<Floats = S>> ByLine<S> for Paired<D> {
    #[inline(always)]
    fn add_line(self, _: S, sum: S::F, x: &Pairs, pair: usize, line: S::F) -> S::F {
        self.0.dot(sum, line, x[pair])
    }
}

impl<S: Simd, D: Bf16Dot<Floats = S>> Microkernel<S> for Paired<D> {
    type Packed = Pairs;
    const RUN: usize = LANES;
    const ROWS: usize = S::FLOAT_ROWS;

    #[inline(always)]
    fn shape(rows: usize, tile: impl Tile) {
        S::float_tile(rows, tile);
    }

    #[inline(always)]
    fn enter(self, _: S, kernel: impl FnOnce()) {
        self.0.enter(kernel);
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [Pairs], stride: usize) {
        for (run, values) in row.chunks(LANES).enumerate() {
            out[run * stride] = self.0.round(s.load_some(values, 0.0));
        }
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Pairs; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        for panel in panels {
            assert_eq!(panel.lines.len(), x.len() * LANES / 2);
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        let mut at = 0;
        for x in x {
            prefetch_after(x);
            for pair in 0..LANES / 2 {
                let mut lines = [s.splat(0.0); COLS];
                for col in 0..COLS {
                    // SAFETY: by the assertion, each panel has a line for every pair.
                    let line = unsafe { panels[col].lines.get_unchecked(at) };
                    panels[col].prefetch(at);
                    lines[col] = s.load_words(line);
                }
                for row in 0..ROWS {
                    for col in 0..COLS {
                        sums[row][col] = self.add_line(s, sums[row][col], &x[row], pair, lines[col]);
                    }
                }
                at += 1;
            }
        }
        sums
    }
}

/// `plain`, on compact panels that it expands in registers. It sums in the same order, and so gives the same bits.
#[derive(Clone, Copy)]
pub(super) struct Expanding<'a, K> {
    pub(super) plain: K,
    pub(super) spilled: &'a [Line],
}

/// The most rows for [`Expanding`]. Taller tiles have no registers to spare, and share panels expanded into cache.
pub(super) const EXPANDING_ROWS: usize = 4;

impl<S: Simd, K: ByLine<S>> Microkernel<S> for Expanding<'_, K> {
    type Packed = K::Packed;
    const RUN: usize = LANES;
    const ROWS: usize = EXPANDING_ROWS;

    #[inline(always)]
    fn shape(rows: usize, tile: impl Tile) {
        match rows {
            1 => tile.run::<1, 4>(),
            2 => tile.run::<2, 4>(),
            _ => tile.run::<4, 2>(),
        }
    }

    #[inline(always)]
    fn enter(self, s: S, kernel: impl FnOnce()) {
        self.plain.enter(s, kernel);
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [K::Packed], stride: usize) {
        self.plain.pack(s, row, out, stride);
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[K::Packed; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        let blocks = 2 * x.len();
        let mut readers = [Reader::new(panels[0].lines, blocks, self.spilled); COLS];
        for col in 1..COLS {
            readers[col] = Reader::new(panels[col].lines, blocks, self.spilled);
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        for number in 0..blocks {
            let (x, first) = (&x[number / 2], number % 2 * BLOCK);
            unrolled::<COLS>(
                #[inline(always)]
                |col| {
                    for (pair, &line) in readers[col].block(s, number).iter().enumerate() {
                        for row in 0..ROWS {
                            sums[row][col] = self.plain.add_line(s, sums[row][col], &x[row], first + pair, line);
                        }
                    }
                },
            );
        }
        sums
    }
}

/// `(0..COLS).for_each(body)`, written out. The compiler keeps a loop with a large body, and then its sums in memory.
#[inline(always)]
fn unrolled<const COLS: usize>(mut body: impl FnMut(usize)) {
    const { assert!(matches!(COLS, 1 | 2 | 4)) };
    body(0);
    if COLS > 1 {
        body(1);
    }
    if COLS > 2 {
        body(2);
        body(3);
    }
}
