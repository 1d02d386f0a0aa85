//! Matrix products: which innermost loop serves a weight, and what all of them share.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use opsel_ops::Result;

use super::affine::Affine;
use super::bf16::{ByLine, EXPANDING_ROWS, Expanding, Paired};
use super::dense::{Bf16, Dense, F16, F32};
use super::fp8::Fp8;
use super::ggml::Ggml;
use super::rowwise;
use super::tiling::{self, Kernel, Operand, Product, Stream};
use super::unpacked::{Quantised, UNPACKING_ROWS, Unpacked};
use crate::ggml_panels::{ForKind, Kind, for_kind};
use crate::matrix::{Matrix, View};
use crate::panels::{Float, Format};
use crate::pool::Disjoint;
use crate::simd::{Bf16Dot, LANES, Line, Simd, Tile, prefetch};
use crate::{Cpu, compact};

/// Asks for the activations some way past this run of a tall tile. A long prompt's do not stay in cache between strips,
/// and the hardware's prefetcher stops at each page.
#[inline(always)]
pub(super) fn prefetch_after<T, const ROWS: usize>(run: &[T; ROWS]) {
    const AHEAD: usize = 64;
    if ROWS > 4 {
        for line in 0..size_of_val(run).div_ceil(size_of::<Line>()) {
            prefetch(run.as_ptr().cast::<Line>().wrapping_add(AHEAD + line));
        }
    }
}

/// The innermost loop for one weight format.
pub(super) trait Microkernel<S: Simd>: Copy + Sync {
    /// A run of one row's activations, in the form that [`Microkernel::multiply`] reads.
    type Packed: Pod + Send + Sync;
    /// Activations in a [`Microkernel::Packed`].
    const RUN: usize;
    /// The most rows in a tile.
    const ROWS: usize;
    /// The lines for each [`Microkernel::RUN`] inputs, if it reads panels only as [`Microkernel::expand`] leaves them.
    const UNPACKED_LINES: Option<usize> = None;

    /// Runs `tile` at the shape for `rows` rows.
    fn shape(rows: usize, tile: impl Tile);

    /// Runs `kernel` in a function that is compiled for the instructions that the other methods use.
    #[inline(always)]
    fn enter(self, s: S, kernel: impl FnOnce()) {
        s.enter(kernel);
    }

    /// Packs `row` into every `stride`th item of `out`.
    fn pack(self, s: S, row: &[f32], out: &mut [Self::Packed], stride: usize);

    /// Writes a stored panel in the form that it reads, where that is another.
    fn expand(self, s: S, panel: &[Line], spilled: &[Line], out: &mut [Line]) {
        compact::expand(s.floats(), panel, spilled, out);
    }

    /// The product of each row with each panel.
    fn multiply<const ROWS: usize, const COLS: usize>(
        self,
        s: S,
        x: &[[Self::Packed; ROWS]],
        panels: [Stream<'_>; COLS],
    ) -> [[S::F; COLS]; ROWS];
}

/// `out = x · weightᵀ`.
pub(crate) fn matmul<S: Simd>(s: S, cpu: &Cpu, x: &[f32], weight: &Matrix, out: &mut [f32]) -> Result<()> {
    tiling::multiply(cpu, x, &mut [operand(s, cpu, x, weight, out)], None)
}

/// Several products of `x`, which is packed once, as one job.
pub(crate) fn projections<'a, S: Simd>(
    s: S,
    cpu: &Cpu,
    x: &[f32],
    products: impl Iterator<Item = (&'a Matrix, &'a mut [f32])>,
) -> Result<()> {
    let mut operands: Vec<_> = products.map(|(weight, out)| operand(s, cpu, x, weight, out)).collect();
    tiling::multiply(cpu, x, &mut operands, None)
}

/// `out = silu(x · gateᵀ) * (x · upᵀ)`, for two weights of one shape.
pub(crate) fn gated<S: Simd>(s: S, cpu: &Cpu, x: &[f32], [gate, up]: [&Matrix; 2], out: &mut [f32]) -> Result<()> {
    let (mut ups, outputs, floats) = (cpu.floats(out.len())?, gate.panels.shape.rows(), s.floats());
    let combine = move |operands: &[Operand<'_>], rows: Range<usize>, panel: usize| {
        floats.enter(
            #[inline(always)]
            || {
                let (output, len) = (panel * LANES, LANES.min(outputs - panel * LANES));
                for start in rows.map(|row| row * outputs + output) {
                    // SAFETY: the task that calls this has just written these outputs, and they are its alone.
                    let (out, up) = unsafe { (operands[0].out.slice(start, len), operands[1].out.slice(start, len)) };
                    let value = rowwise::gate(floats, floats.load_some(out, 0.0), floats.load_some(up, 0.0));
                    floats.store_some(value, out);
                }
            },
        );
    };
    let operands = &mut [operand(s, cpu, x, gate, out), operand(s, cpu, x, up, ups.values_mut())];
    tiling::multiply(cpu, x, operands, Some(&combine))
}

fn operand<'a, S: Simd>(s: S, cpu: &Cpu, x: &[f32], weight: &'a Matrix, out: &'a mut [f32]) -> Operand<'a> {
    let (rows, view, floats) = (x.len() / weight.panels.shape.cols(), weight.view(cpu.pool()), s.floats());
    let mut reads_compact = false;
    let kernel = match weight.panels.format {
        Format::Dense(Float::F32) => boxed(floats, Dense(F32)),
        Format::Dense(Float::F16) => boxed(floats, Dense(F16)),
        Format::Dense(Float::Bf16) => {
            let spilled = spilled_for(&view, rows);
            reads_compact = spilled.is_some();
            match s.bf16().filter(|_| cpu.rounds_to_bf16()) {
                Some(dot) => for_bf16(dot.floats(), Paired(dot), spilled),
                None => for_bf16(floats, Dense(Bf16), spilled),
            }
        }
        Format::Affine { bits: 4, group_size, scales } => quantised(s, rows, Affine::<4> { group_size, scales }),
        Format::Affine { group_size, scales, .. } => quantised(s, rows, Affine::<8> { group_size, scales }),
        Format::Ggml(kind) => for_kind(kind, GgmlKernel { s, rows }),
        Format::Fp8 { group_size } => boxed(floats, Fp8 { group_size }),
    };
    Operand::new(kernel, view, reads_compact, Disjoint::new(out))
}

fn quantised<S: Simd>(s: S, rows: usize, kernel: impl Quantised<S> + 'static) -> Box<dyn Kernel> {
    if const { S::UNPACKS } && rows >= UNPACKING_ROWS { boxed(s, Unpacked(kernel)) } else { boxed(s, kernel) }
}

struct GgmlKernel<S> {
    s: S,
    rows: usize,
}

impl<S: Simd> ForKind for GgmlKernel<S> {
    type Output = Box<dyn Kernel>;

    fn run<K: Kind>(self) -> Box<dyn Kernel> {
        quantised(self.s, self.rows, Ggml::<K>(PhantomData))
    }
}

/// The spilled lines of a compact matrix, if its panels are best expanded in registers.
fn spilled_for<'a>(view: &View<'a>, rows: usize) -> Option<&'a [Line]> {
    view.stored.filter(|_| rows <= EXPANDING_ROWS)?.spilled
}

fn for_bf16<'a, S: Simd>(s: S, plain: impl ByLine<S> + 'a, spilled: Option<&'a [Line]>) -> Box<dyn Kernel + 'a> {
    match spilled {
        Some(spilled) => boxed(s, Expanding { plain, spilled }),
        None => boxed(s, plain),
    }
}

fn boxed<'a, S: Simd>(s: S, kernel: impl Microkernel<S> + 'a) -> Box<dyn Kernel + 'a> {
    Box::new(InTier { s, kernel })
}

struct InTier<S, K> {
    s: S,
    kernel: K,
}

impl<S: Simd, K: Microkernel<S>> Kernel for InTier<S, K> {
    fn most_rows(&self) -> usize {
        K::ROWS
    }

    fn height(&self, rows: usize) -> usize {
        let mut height = 0;
        K::shape(rows, Height(&mut height));
        height
    }

    fn row_words(&self, inputs: usize) -> usize {
        inputs.div_ceil(K::RUN) * size_of::<K::Packed>() / size_of::<u32>()
    }

    fn pack(&self, x: &[f32], inputs: usize, out: &mut [u32]) {
        let (Self { s, kernel }, out) = (self, bytemuck::cast_slice_mut::<_, K::Packed>(out));
        let height = out.len() / inputs.div_ceil(K::RUN);
        if x.len() < height * inputs {
            out.fill(K::Packed::zeroed());
        }
        kernel.enter(
            *s,
            #[inline(always)]
            || {
                for (index, row) in x.chunks(inputs).enumerate() {
                    kernel.pack(*s, row, &mut out[index..], height);
                }
            },
        );
    }

    fn unpacked_lines(&self, inputs: usize) -> Option<usize> {
        K::UNPACKED_LINES.map(|lines| inputs / K::RUN * lines)
    }

    fn expand(&self, panel: &[Line], spilled: &[Line], out: &mut [Line]) {
        self.kernel.expand(self.s, panel, spilled, out);
    }

    fn multiply(&self, product: &Product<'_>) {
        K::shape(product.rows.len(), Shaped { s: self.s, kernel: self.kernel, product });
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

struct Shaped<'a, S, K> {
    s: S,
    kernel: K,
    product: &'a Product<'a>,
}

impl<S: Simd, K: Microkernel<S>> Tile for Shaped<'_, S, K> {
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize>(self) {
        let Self { s, kernel, product } = self;
        let x = bytemuck::cast_slice::<_, K::Packed>(product.x).as_chunks::<ROWS>().0;
        kernel.enter(
            s,
            #[inline(always)]
            move || {
                let &Product { ref rows, panels, outputs, out, .. } = product;
                for panels in panels.chunks(COLS) {
                    // Spare columns multiply the first panel again, and their results are dropped.
                    let mut lines = [panels[0].1; COLS];
                    for (lines, panel) in lines.iter_mut().zip(panels) {
                        *lines = panel.1;
                    }
                    // A tall tile's stores would all miss the cache, and hold up the next tile.
                    for (number, _) in panels.iter().filter(|_| ROWS > 4) {
                        rows.clone().for_each(|row| prefetch(out.address(row * outputs + number * LANES)));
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
