//! The loops that every weight format shares: pack the activations into tiles, then run tiles against panels.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use opsel_ops::Result;

use super::affine::Affine;
use super::dense::{Bf16, Dense, F16, F32};
use crate::Cpu;
use crate::panels::{Float, Format, PanelView, Panels};
use crate::pool::Disjoint;
use crate::simd::{LANES, Line, Simd, Tile};

/// Panels in a task. They lie far apart, and the next task continues each of them: a core reads several long streams
/// much faster than one.
const STRIP: usize = 4;

/// Tiles of rows in a task: enough to pay for bringing a strip into cache, and few enough to stay there.
const TILES_PER_TASK: usize = 4;

/// How many lines ahead of its reads a kernel asks for a panel.
pub(super) const PREFETCH: usize = 64;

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

/// How rows are cut into tiles: as few as possible, and then as even as the tier's shapes allow.
#[derive(Clone, Copy)]
struct Tiles {
    rows: usize,
    height: usize,
}

impl Tiles {
    fn count(self) -> usize {
        self.rows.div_ceil(self.height)
    }

    fn rows(self, tile: usize) -> Range<usize> {
        tile * self.height..self.rows.min((tile + 1) * self.height)
    }
}

/// How panels are cut into strips: first into equal shares, and each share into interleaved strips.
#[derive(Clone, Copy)]
struct Strips {
    panels: usize,
    shares: usize,
    per_share: usize,
}

impl Strips {
    fn new(panels: usize, shares: usize, width: usize) -> Self {
        let shares = shares.min(panels);
        Self { panels, shares, per_share: panels.div_ceil(shares).div_ceil(width) }
    }

    fn count(self) -> usize {
        self.shares * self.per_share
    }

    /// The strip holds every `per_share`th panel of this range.
    fn span(self, strip: usize) -> Range<usize> {
        let share = strip / self.per_share;
        share * self.panels / self.shares + strip % self.per_share..(share + 1) * self.panels / self.shares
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
    let height_for = |rows| {
        let mut height = 0;
        K::shape(rows, Height(&mut height));
        height
    };
    let inputs = weight.shape.cols();
    let (rows, runs) = (x.len() / inputs, inputs.div_ceil(K::RUN));
    let tiles = Tiles { rows, height: height_for(rows.div_ceil(rows.div_ceil(K::ROWS))) };

    // A tile is `[runs, height]`, so its rows lie at fixed offsets and never compete for a cache set.
    let last = tiles.rows(tiles.count() - 1);
    let (items, tile_len) = ((last.start + height_for(last.len())) * runs, tiles.height * runs);
    let mut scratch = cpu.floats(items * size_of::<K::Packed>() / size_of::<f32>())?;
    let packed: &mut [K::Packed] = bytemuck::cast_slice_mut(scratch.values_mut());
    let pack = move |tile: usize, out: &mut [K::Packed]| {
        let (rows, height) = (tiles.rows(tile), out.len() / runs);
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
        packed.chunks_mut(tile_len).enumerate().for_each(|(tile, out)| pack(tile, out));
    } else {
        cpu.pool().for_each_chunk(packed, tile_len, pack);
    }

    let blocks = tiles.count().div_ceil(TILES_PER_TASK);
    let strips = match rows {
        // Bound by memory: each thread gets the same number of bytes, as several streams.
        ..=4 => Strips::new(weight.count(), cpu.pool().threads(), STRIP),
        // Bound by arithmetic, with few tasks: small ones balance better.
        _ if blocks == 1 => Strips::new(weight.count(), 1, STRIP / 2),
        _ => Strips::new(weight.count(), 1, STRIP),
    };
    // The closure owns all that it needs: each reference to the caller's stack would cost a worker a cache miss.
    let (packed, weight, out) = (&*packed, weight.view(), Disjoint::new(out));
    cpu.pool().for_each(strips.count() * blocks, move |task| {
        let (span, block) = (strips.span(task % strips.count()), task / strips.count());
        for tile in block * tiles.count() / blocks..(block + 1) * tiles.count() / blocks {
            let (x, rows, span) = (&packed[tile * tile_len..], tiles.rows(tile), span.clone());
            let stride = strips.per_share;
            K::shape(rows.len(), Product { s, kernel, x, runs, rows, weight, span, stride, out: &out });
        }
    });
    Ok(())
}

/// One tile of rows against every `stride`th panel of `span`. No two products share an output.
struct Product<'a, S: Simd, K: Microkernel<S>> {
    s: S,
    kernel: K,
    x: &'a [K::Packed],
    runs: usize,
    rows: Range<usize>,
    weight: PanelView<'a>,
    span: Range<usize>,
    stride: usize,
    out: &'a Disjoint<'a, f32>,
}

impl<S: Simd, K: Microkernel<S>> Tile for Product<'_, S, K> {
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize>(self) {
        let Self { s, kernel, x, runs, rows, weight, span, stride, out } = self;
        let (x, outputs) = (&x.as_chunks::<ROWS>().0[..runs], weight.outputs);
        s.enter(
            #[inline(always)]
            move || {
                let mut first = span.start;
                while first < span.end {
                    // Past the end of the span, the first panel is multiplied again and the result dropped.
                    let mut panels = [weight.panel(first); COLS];
                    for (col, panel) in panels.iter_mut().enumerate().skip(1) {
                        if first + col * stride < span.end {
                            *panel = weight.panel(first + col * stride);
                        }
                    }
                    let sums = kernel.multiply(s, x, panels);
                    for col in 0..COLS {
                        if first + col * stride < span.end {
                            let output = (first + col * stride) * LANES;
                            let len = LANES.min(outputs - output);
                            for (sums, row) in sums.iter().zip(rows.clone()) {
                                // SAFETY: these rows of this panel belong to this product alone.
                                s.store_some(sums[col], unsafe { out.slice(row * outputs + output, len) });
                            }
                        }
                    }
                    first += COLS * stride;
                }
            },
        );
    }
}
