//! The loops that every weight format shares: pack the activations into tiles, then run tiles against panels.

use std::iter::StepBy;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use opsel_ops::Result;

use super::affine::Affine;
use super::dense::{Bf16, Dense, F16, F32};
use crate::Cpu;
use crate::panels::{Float, Format, Panels};
use crate::pool::Disjoint;
use crate::scratch::with_scratch;
use crate::simd::{LANES, Line, Simd, Tile};

/// The most panels in a task. They lie far apart, and the next task continues each of them: a core reads several long streams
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
        Format::Dense(Float::F32) => run(s.floats(), Dense(F32), cpu, x, weight, out),
        Format::Dense(Float::F16) => run(s.floats(), Dense(F16), cpu, x, weight, out),
        Format::Dense(Float::Bf16) => run(s.floats(), Dense(Bf16), cpu, x, weight, out),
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

    fn panels(self, strip: usize) -> StepBy<Range<usize>> {
        let (share, start) = (strip / self.per_share, |share: usize| share * self.panels / self.shares);
        (start(share) + strip % self.per_share..start(share + 1)).step_by(self.per_share)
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

    let lines = weight.for_call(cpu.pool());
    if lines.is_none() {
        cpu.repacker().stand_down();
    }
    // A strip that has to be packed first is packed once, for all rows.
    let blocks = if lines.is_some() { tiles.count().div_ceil(TILES_PER_TASK) } else { 1 };
    let strips = match rows {
        // Bound by memory: each thread gets the same number of bytes, as several streams.
        ..=4 => Strips::new(weight.count(), cpu.pool().threads(), STRIP),
        // Bound by arithmetic, with few tasks: small ones balance better.
        _ if blocks == 1 => Strips::new(weight.count(), 1, STRIP / 2),
        _ => Strips::new(weight.count(), 1, STRIP),
    };
    // The closure owns all that it needs: each reference to the caller's stack would cost a worker a cache miss.
    let (packed, out, outputs, len) = (&*packed, Disjoint::new(out), weight.shape.rows(), weight.panel_lines);
    cpu.pool().for_each(strips.count() * blocks, move |task| {
        let (numbers, block) = (strips.panels(task % strips.count()), task / strips.count());
        let multiply = |panels: &[Panel<'_>]| {
            for tile in block * tiles.count() / blocks..(block + 1) * tiles.count() / blocks {
                let (x, rows) = (&packed[tile * tile_len..], tiles.rows(tile));
                K::shape(rows.len(), Product { s, kernel, x, runs, rows, panels, outputs, out: &out });
            }
        };
        let count = numbers.len();
        match lines {
            Some(lines) => multiply(&strip(numbers.map(|number| (number, &lines[number * len..][..len])))[..count]),
            None => with_scratch(count * len, |scratch| {
                numbers.clone().zip(scratch.chunks_mut(len)).for_each(|(number, out)| weight.pack(number, out));
                multiply(&strip(numbers.zip(scratch.chunks(len)))[..count]);
            }),
        }
    });
    if lines.is_none() {
        // The repacking may have ended meanwhile, and this call mapped the pages again.
        weight.release_host();
    }
    Ok(())
}

/// A panel's number and its lines.
type Panel<'a> = (usize, &'a [Line]);

#[inline(always)]
fn strip<'a>(mut panels: impl Iterator<Item = Panel<'a>>) -> [Panel<'a>; STRIP] {
    std::array::from_fn(|_| panels.next().unwrap_or_default())
}

/// One tile of rows against one strip. No two products share an output.
struct Product<'a, S: Simd, K: Microkernel<S>> {
    s: S,
    kernel: K,
    x: &'a [K::Packed],
    runs: usize,
    rows: Range<usize>,
    panels: &'a [Panel<'a>],
    outputs: usize,
    out: &'a Disjoint<'a, f32>,
}

impl<S: Simd, K: Microkernel<S>> Tile for Product<'_, S, K> {
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize>(self) {
        let Self { s, kernel, x, runs, rows, panels, outputs, out } = self;
        let x = &x.as_chunks::<ROWS>().0[..runs];
        s.enter(
            #[inline(always)]
            move || {
                for panels in panels.chunks(COLS) {
                    // Spare columns multiply the first panel again, and their results are dropped.
                    let mut lines = [panels[0].1; COLS];
                    for (lines, panel) in lines.iter_mut().zip(panels) {
                        *lines = panel.1;
                    }
                    let sums = kernel.multiply(s, x, lines);
                    for (col, (number, _)) in panels.iter().enumerate().take(COLS) {
                        let (output, len) = (number * LANES, LANES.min(outputs - number * LANES));
                        for (sums, row) in sums.iter().zip(rows.clone()) {
                            // SAFETY: these rows of this panel belong to this product alone.
                            s.store_some(sums[col], unsafe { out.slice(row * outputs + output, len) });
                        }
                    }
                }
            },
        );
    }
}
