//! Launches a kernel over matrices of any size.
//!
//! A launch is one dispatch for each way of binding one piece of every operand that some of its work needs. Almost
//! always each operand is one piece, and so the launch one dispatch, unless that would keep the GPU busy too long.

use std::ops::Range;

use opsel_ops::Result;

use crate::Gpu;
use crate::kernels::{Axis, Define, GRID_WIDTH, Operand, Variant};
use crate::matrix::{Element, Matrix};
use crate::stream::Dispatch;

/// The lanes of a kernel that has one for each element.
pub const CELL_LANES: usize = 128;

/// A launch that is too much work for one dispatch is cut into runs of at least this many rows.
const FEWEST_ROWS: usize = 16;

/// The part of a launch that one dispatch covers.
pub struct Span {
    pub rows: Range<usize>,
    pub outputs: Range<usize>,
}

#[must_use]
pub struct Launch<'a> {
    gpu: &'a Gpu,
    variant: Variant,
    matrices: Vec<&'a Matrix>,
    numbers: Vec<u32>,
    work_in_row: usize,
}

impl Gpu {
    /// Begins a launch of the template `kernel`, with this many lanes in a workgroup.
    pub(crate) fn kernel(&self, kernel: &'static str, lanes: usize) -> Launch<'_> {
        let (defines, operands, numbers) = Default::default();
        let variant = Variant { kernel, lanes, defines, operands, numbers };
        Launch { gpu: self, variant, matrices: Vec::new(), numbers: Vec::new(), work_in_row: 0 }
    }
}

impl<'a> Launch<'a> {
    pub fn flag(self, name: &'static str, value: bool) -> Self {
        self.define(name, Define::Flag(value))
    }

    pub fn constant(self, name: &'static str, value: usize) -> Self {
        self.define(name, Define::Count(value))
    }

    pub fn choice(self, name: &'static str, value: &'static str) -> Self {
        self.define(name, Define::Name(value))
    }

    fn define(mut self, name: &'static str, value: Define) -> Self {
        self.variant.defines.push((name, value));
        self
    }

    /// The `u32` that the kernel has as `p.NAME`, or the largest one. Unlike a constant it needs no variant of its own.
    pub fn count(self, name: &'static str, value: usize) -> Self {
        self.number(name, "u32", value.try_into().unwrap_or(u32::MAX))
    }

    pub fn float(self, name: &'static str, value: f32) -> Self {
        self.number(name, "f32", value.to_bits())
    }

    fn number(mut self, name: &'static str, kind: &'static str, bits: u32) -> Self {
        self.variant.numbers.push((name, kind));
        self.numbers.push(bits);
        self
    }

    /// An operand of which the kernel reads its own rows.
    pub fn input(self, name: &'static str, matrix: &'a Matrix) -> Self {
        self.operand(name, matrix, Axis::Rows, false)
    }

    /// An operand of which the kernel writes its own rows.
    pub fn output(self, name: &'static str, matrix: &'a Matrix) -> Self {
        self.operand(name, matrix, Axis::Rows, true)
    }

    /// An operand with a row for each output.
    pub fn weight(self, name: &'static str, matrix: &'a Matrix) -> Self {
        self.operand(name, matrix, Axis::Outputs, false)
    }

    /// An operand of which the kernel may read any row.
    pub fn table(self, name: &'static str, matrix: &'a Matrix) -> Self {
        self.operand(name, matrix, Axis::Any, false)
    }

    /// An operand of which the kernel may write any row.
    pub fn cache(self, name: &'static str, matrix: &'a Matrix) -> Self {
        self.operand(name, matrix, Axis::Any, true)
    }

    /// An operand of one row.
    pub fn vector(self, name: &'static str, matrix: &'a Matrix) -> Self {
        self.operand(name, matrix, Axis::Whole, false)
    }

    fn operand(mut self, name: &'static str, matrix: &'a Matrix, axis: Axis, writes: bool) -> Self {
        self.variant.operands.push(Operand { name, axis, element: matrix.element, writes });
        self.matrices.push(matrix);
        self
    }

    /// Has the kernel see the last operand as an array of `element`.
    pub fn seen_as(mut self, element: Element) -> Self {
        self.variant.operands.last_mut().into_iter().for_each(|operand| operand.element = element);
        self
    }

    /// The multiply-adds that a row takes at most, for a kernel that may run long.
    pub fn costing(self, work_in_row: usize) -> Self {
        Self { work_in_row, ..self }
    }

    /// Applies `add` if there is a value.
    pub fn with<T>(self, value: Option<T>, add: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => add(self, value),
            None => self,
        }
    }

    /// Runs a lane for each of `cols` in each row.
    pub fn over_cells(self, cols: usize) -> Result<()> {
        let lanes = self.variant.lanes;
        self.over(|span| (span.rows.len() * cols).div_ceil(lanes))
    }

    /// Runs as many workgroups as `groups` asks for in each span.
    pub fn over(self, groups: impl Fn(&Span) -> usize) -> Result<()> {
        let pipeline = self.gpu.kernels.pipeline(&self.gpu.memory.stream, &self.variant)?;
        let sweeps: usize = self.along(Axis::Any).map(|matrix| matrix.pieces.len()).product();
        let affordable = (self.gpu.memory.stream.most_work / self.work_in_row.max(1)).max(FEWEST_ROWS);
        for rows in self.spans(Axis::Rows, 1 << affordable.ilog2().min(31)) {
            for outputs in self.spans(Axis::Outputs, usize::MAX) {
                let span = Span { rows: rows.clone(), outputs };
                (0..sweeps).try_for_each(|sweep| self.dispatch(&pipeline, &span, sweep, groups(&span)))?;
            }
        }
        Ok(())
    }

    fn along(&self, axis: Axis) -> impl Iterator<Item = &Matrix> {
        self.matrices.iter().zip(&self.variant.operands).filter(move |(_, it)| it.axis == axis).map(|(it, _)| *it)
    }

    /// Runs of an axis that lie in one piece of each of its operands. A power of two as `longest` keeps them so.
    fn spans(&self, axis: Axis, longest: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let len = self.along(axis).map(|matrix| matrix.rows).max().unwrap_or(1);
        let step = self.along(axis).map(|matrix| matrix.piece_rows).min().unwrap_or(1).min(longest);
        (0..len).step_by(step).map(move |first| first..len.min(first + step))
    }

    /// `sweep` counts through the combinations of pieces of the operands that may be needed at any row.
    fn dispatch(&self, pipeline: &crate::kernels::Pipeline, span: &Span, sweep: usize, groups: usize) -> Result<()> {
        let header = [groups, sweep, span.rows.start, span.rows.end, span.outputs.start, span.outputs.end];
        let (mut numbers, mut entries, mut digits) = (header[..self.variant.header().len()].to_vec(), vec![], sweep);
        for ((matrix, operand), binding) in self.matrices.iter().zip(&self.variant.operands).zip(0..) {
            let (buffer, held) = matrix.piece_of(match operand.axis {
                Axis::Rows | Axis::Whole => span.rows.start,
                Axis::Outputs => span.outputs.start,
                Axis::Any => {
                    let piece = digits % matrix.pieces.len();
                    digits /= matrix.pieces.len();
                    piece * matrix.piece_rows
                }
            });
            let stride = if matrix.rows == 1 { 0 } else { matrix.row_bytes / operand.element.bytes() };
            numbers.extend(&[held.start, stride, held.end][..operand.axis.fields().len()]);
            entries.push(wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() });
        }
        let stream = &self.gpu.memory.stream;
        stream.counts.bind_groups.update(|count| count + 1);
        let descriptor = wgpu::BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
        let dispatch = Dispatch {
            pipeline: pipeline.pipeline.clone(),
            bind_group: stream.guarded(|| stream.device.create_bind_group(&descriptor))?,
            immediates: numbers.into_iter().map(|number| number as u32).chain(self.numbers.iter().copied()).collect(),
            grid: [groups.min(GRID_WIDTH) as u32, groups.div_ceil(GRID_WIDTH) as u32],
        };
        stream.dispatch(dispatch, span.rows.len().saturating_mul(self.work_in_row))
    }
}
