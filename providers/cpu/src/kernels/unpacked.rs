//! Many rows against quantised weights that a task has first unpacked, to a byte for each code and `f32` scales.
//!
//! Without an instruction for dot products, arithmetic bounds a tile, and cutting codes and factors out of their lines
//! takes from a sixth to half of it. Here that is done once for all rows. Each output is summed as the weight's own
//! kernel sums it, and so has the same bits.

use std::mem::MaybeUninit;

use super::matmul::Microkernel;
use super::rounded::{RUN, Rounded};
use super::tiling::Stream;
use crate::simd::{Line, Simd, Tile};

/// From this many rows on, unpacking pays for itself.
pub(super) const UNPACKING_ROWS: usize = 32;

/// Runs whose integer sums are taken before any is scaled. Sixteen registers cannot hold both kinds of sums, and in a
/// loop of their own the long chains of float instructions do not hold up the products.
const STRETCH: usize = 8;

/// Their sums take 12 of AVX2's 16 registers.
const TILE_ROWS: usize = 6;

/// A kernel whose panels can be unpacked.
pub(super) trait Quantised<S: Simd>: Microkernel<S, Packed = Rounded> {
    /// Whether its codes are wide, in the sense of [`Simd::dot`].
    const IS_WIDE: bool;
    /// Whether its sums begin at [`Rounded::start`].
    const HAS_START: bool;
    /// The parts of a run that have a scale of their own: 1 or 2.
    const PARTS: usize;
    const HAS_BIAS: bool;
    /// An unpacked run is a line for each four inputs, then each part's scales, then any biases.
    const RUN_LINES: usize = RUN / 4 + Self::PARTS * (1 + Self::HAS_BIAS as usize);

    /// Runs that share a bias, which is added after the last of them: a power of two.
    fn runs_per_bias(self) -> usize;

    /// Writes each run of `panel` to `out`.
    fn unpack(self, s: S, panel: &[Line], out: Runs<'_>);
}

#[derive(Clone, Copy)]
pub(super) struct Unpacked<K>(pub(super) K);

impl<S: Simd, K: Quantised<S>> Microkernel<S> for Unpacked<K> {
    type Packed = Rounded;
    const RUN: usize = RUN;
    const ROWS: usize = TILE_ROWS;
    const UNPACKED_LINES: Option<usize> = Some(K::RUN_LINES);

    #[inline(always)]
    fn shape(_: usize, tile: impl Tile) {
        tile.run::<TILE_ROWS, 1>();
    }

    #[inline(always)]
    fn pack(self, s: S, row: &[f32], out: &mut [Rounded], stride: usize) {
        self.0.pack(s, row, out, stride);
    }

    fn expand(self, s: S, panel: &[Line], _: &[Line], out: &mut [Line]) {
        s.enter(
            #[inline(always)]
            || self.0.unpack(s, panel, out.chunks_exact_mut(K::RUN_LINES)),
        );
    }

    #[inline(always)]
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Rounded; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS] {
        const { assert!(COLS == 1) };
        let (panel, last_of_bias) = (panels[0], self.0.runs_per_bias() - 1);
        assert_eq!(panel.lines.len(), x.len() * K::RUN_LINES);
        let mut sums = [s.splat(0.0); ROWS];
        let mut held = [[MaybeUninit::<[S::Dot; ROWS]>::uninit(); 2]; STRETCH];
        for (stretch, (x, lines)) in x.chunks(STRETCH).zip(panel.lines.chunks(STRETCH * K::RUN_LINES)).enumerate() {
            let runs = x.iter().zip(lines.chunks_exact(K::RUN_LINES));
            for (run, ((x, lines), held)) in runs.clone().zip(&mut held).enumerate() {
                // This asks for packed lines, which for 4 bits are half as many.
                for line in 0..K::RUN_LINES / 2 {
                    panel.prefetch((stretch * STRETCH + run) * (K::RUN_LINES / 2) + line);
                }
                held[0].write(dots::<S, K, ROWS, 0>(s, x, lines));
                if const { K::PARTS == 2 } {
                    held[1].write(dots::<S, K, ROWS, 1>(s, x, lines));
                }
            }
            for (run, ((x, lines), held)) in runs.zip(&held).enumerate() {
                for part in 0..K::PARTS {
                    // SAFETY: the loop above has written each part of the same runs.
                    let (dots, scale) = (unsafe { held[part].assume_init_ref() }, s.load_words(&lines[RUN / 4 + part]));
                    for row in 0..ROWS {
                        let dot = s.dot_to_f32(dots[row], K::IS_WIDE);
                        sums[row] = s.mul_add(dot, s.mul(s.splat(x[row].step), scale), sums[row]);
                    }
                    if K::HAS_BIAS && run & last_of_bias == last_of_bias {
                        let bias = s.load_words(&lines[RUN / 4 + K::PARTS + part]);
                        for row in 0..ROWS {
                            sums[row] = s.mul_add(s.splat(x[row].total(part)), bias, sums[row]);
                        }
                    }
                }
            }
        }
        sums.map(|sum| [sum; COLS])
    }
}

/// Where [`Quantised::unpack`] writes.
pub(super) type Runs<'a> = std::slice::ChunksExactMut<'a, Line>;

/// The integer sums of one part of a run.
#[inline(always)]
fn dots<S: Simd, K: Quantised<S>, const ROWS: usize, const PART: usize>(
    s: S,
    x: &[Rounded; ROWS],
    lines: &[Line],
) -> [S::Dot; ROWS] {
    let mut dots = [s.dot_from(0); ROWS];
    if K::HAS_START {
        for row in 0..ROWS {
            dots[row] = s.dot_from(x[row].start(PART));
        }
    }
    // A macro, since the compiler unrolls no loop of this size.
    macro_rules! add {
        ($($word:literal)*) => {$(
            let codes = s.bits(&lines[$word], 0, u32::MAX);
            for row in 0..ROWS {
                dots[row] = s.dot(dots[row], codes, x[row].words[$word], K::IS_WIDE);
            }
        )*};
    }
    if const { PART == 0 } {
        add!(0 1 2 3);
    }
    if const { PART + 1 == K::PARTS } {
        add!(4 5 6 7);
    }
    dots
}
