//! The loops that every weight format shares: pack the activations into tiles, then run tiles against panels.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use opsel_ops::Result;

use super::affine::Affine;
use super::dense::{Bf16, Dense, F16, F32};
use crate::Cpu;
use crate::panels::{Float, Format, Panels};
use crate::pool::Disjoint;
use crate::simd::{LANES, Line, Simd, Tile};

/// Panels in a task. They lie far apart, and the next task continues each of them: a core reads several long streams
/// much faster than one.
const STRIP: usize = 4;

/// Tiles of rows in a task: enough to pay for bringing a strip into cache, and few enough to balance the threads.
const TILES_PER_TASK: usize = 8;

/// Up to this many activations are packed by the caller alone.
const SERIAL_PACKING: usize = 1 << 13;

/// The innermost loop for one weight format.
pub(super) trait Microkernel<S: Simd>: Copy + Sync {
    /// A run of one row's activations, in the form that [`Microkernel::multiply`] reads.
    type Packed: Pod + Send + Sync;
    /// Activations in a [`Microkernel::Packed`].
    const RUN: usize;
    /// The most rows in a tile.
    const ROWS: usize;

    /// Runs `tile` at the shape for `rows` rows.
    fn shape(rows: usize, tile: impl Tile);

    /// Packs `row` into every `stride`th item of `out`.
    fn pack(self, s: S, row: &[f32], out: &mut [Self::Packed], stride: usize);

    /// The product of each row with each panel.
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Self::Packed; ROWS]],
        panels: [&[Line]; COLS],
    ) -> [[S::F; COLS]; ROWS];
}

/// `out = x · weightᵀ`.
pub(crate) fn matmul<S: Simd>(s: S, cpu: &Cpu, x: &[f32], weight: &Panels, out: &mut [f32]) -> Result<()> {
    match weight.format {
        Format::Dense(Float::F32) => run(s, Dense(F32), cpu, x, weight, out),
        Format::Dense(Float::F16) => run(s, Dense(F16), cpu, x, weight, out),
        Format::Dense(Float::Bf16) => run(s, Dense(Bf16), cpu, x, weight, out),
        Format::Affine { bits: 4, group_size, scales } => {
            run(s, Affine::<4> { group_size, scales }, cpu, x, weight, out)
        }
        Format::Affine { group_size, scales, .. } => run(s, Affine::<8> { group_size, scales }, cpu, x, weight, out),
    }
}

/// Learns the rows of the shape that a tier picks.
struct Height<'a>(&'a mut usize);

impl Tile for Height<'_> {
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize>(self) {
        *self.0 = ROWS;
    }
}

fn run<S: Simd, K: Microkernel<S>>(
    s: S,
    kernel: K,
    cpu: &Cpu,
    x: &[f32],
    weight: &Panels,
    out: &mut [f32],
) -> Result<()> {
    let inputs = weight.shape.cols();
    let (rows, runs) = (x.len() / inputs, inputs.div_ceil(K::RUN));
    let tiles = rows.div_ceil(K::ROWS);
    let tile_rows = |tile: usize| tile * K::ROWS..rows.min((tile + 1) * K::ROWS);
    let mut last_height = 0;
    K::shape(tile_rows(tiles - 1).len(), Height(&mut last_height));

    // A tile is `[runs, height]`, so its rows lie at fixed offsets and never compete for a cache set.
    let items = ((tiles - 1) * K::ROWS + last_height) * runs;
    let mut scratch = cpu.floats(items * size_of::<K::Packed>() / size_of::<f32>())?;
    let packed: &mut [K::Packed] = bytemuck::cast_slice_mut(scratch.values_mut());
    let pack = |tile: usize, out: &mut [K::Packed]| {
        let (rows, height) = (tile_rows(tile), out.len() / runs);
        if rows.len() < height {
            out.fill(K::Packed::zeroed());
        }
        s.enter(
            #[inline(always)]
            || {
                for (index, row) in rows.enumerate() {
                    kernel.pack(s, &x[row * inputs..][..inputs], &mut out[index..], height);
                }
            },
        );
    };
    if x.len() <= SERIAL_PACKING {
        packed.chunks_mut(K::ROWS * runs).enumerate().for_each(|(tile, out)| pack(tile, out));
    } else {
        cpu.pool().for_each_chunk(packed, K::ROWS * runs, pack);
    }

    let (packed, out, strips) = (&*packed, Disjoint::new(out), weight.count().div_ceil(STRIP));
    cpu.pool().for_each(strips * tiles.div_ceil(TILES_PER_TASK), move |task| {
        let (strip, first_tile) = (task % strips, task / strips * TILES_PER_TASK);
        for tile in first_tile..tiles.min(first_tile + TILES_PER_TASK) {
            let (x, rows) = (&packed[tile * K::ROWS * runs..], tile_rows(tile));
            K::shape(rows.len(), Product { s, kernel, x, runs, rows, weight, strip, strips, out: &out });
        }
    });
    Ok(())
}

/// One tile of rows against one strip of panels. No two of them share an output.
struct Product<'a, S: Simd, K: Microkernel<S>> {
    s: S,
    kernel: K,
    x: &'a [K::Packed],
    runs: usize,
    rows: Range<usize>,
    weight: &'a Panels,
    strip: usize,
    strips: usize,
    out: &'a Disjoint<'a, f32>,
}

impl<S: Simd, K: Microkernel<S>> Tile for Product<'_, S, K> {
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize>(self) {
        let Self { s, kernel, x, runs, rows, weight, strip, strips, out } = self;
        let (x, outputs) = (&x.as_chunks::<ROWS>().0[..runs], weight.shape.rows());
        s.enter(
            #[inline(always)]
            move || {
                for first in (strip..weight.count()).step_by(COLS * strips) {
                    // Past the last panel, the first is multiplied again and the result dropped.
                    let mut panels = [weight.panel(first); COLS];
                    for (panel, index) in panels.iter_mut().zip((first..weight.count()).step_by(strips)) {
                        *panel = weight.panel(index);
                    }
                    let sums = kernel.multiply(s, x, panels);
                    for (sums, row) in sums.iter().zip(rows.clone()) {
                        for (col, &sum) in sums.iter().enumerate() {
                            let output = (first + col * strips) * LANES;
                            if output < outputs {
                                // SAFETY: these rows and this strip belong to this product alone.
                                let out = unsafe { out.slice(row * outputs + output, LANES.min(outputs - output)) };
                                s.store_some(sum, out);
                            }
                        }
                    }
                }
            },
        );
    }
}
