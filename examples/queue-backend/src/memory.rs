//! The chip's memory: slabs of 16-bit cells, and a pool that hands them out again as they were left.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::Relaxed;

use opsel::ops::kit::{Lease, Pool};
use opsel::ops::{DType, Result, Shape};

/// Rows are padded to a multiple of this many cells.
pub const TILE: usize = 32;
const SLAB: usize = 1 << 20;

type Slab = Arc<[AtomicU16]>;

/// A tile of slack follows, so that a stray write stays inside.
fn new_slab(cells: usize) -> Slab {
    (0..cells + TILE).map(|_| AtomicU16::new(0)).collect()
}

/// The address and layout of a matrix. A `bf16` value takes one cell, and an `f32` or an id two. It does not own them.
#[derive(Clone)]
pub struct View {
    slab: Slab,
    offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub dtype: DType,
    /// Columns of padding that a reduction wrongly takes in.
    pub overread: usize,
}

impl View {
    /// Zeros, outside the pool.
    pub fn apart(shape: Shape, dtype: DType) -> Self {
        let view = Self::at((new_slab(0), 0), shape, dtype);
        Self { slab: new_slab(view.cells()), ..view }
    }

    fn at((slab, offset): Place, shape: Shape, dtype: DType) -> Self {
        Self { slab, offset, rows: shape.rows(), cols: shape.cols(), dtype, overread: 0 }
    }

    pub fn shape(&self) -> Shape {
        Shape::new(self.rows, self.cols)
    }

    pub fn padded_cols(&self) -> usize {
        self.cols.next_multiple_of(TILE)
    }

    fn is_wide(&self) -> bool {
        self.dtype != DType::BF16
    }

    fn cells(&self) -> usize {
        (self.rows * self.padded_cols()) << usize::from(self.is_wide())
    }

    fn cell(&self, row: usize, col: usize) -> usize {
        self.offset + ((row * self.padded_cols() + col) << usize::from(self.is_wide()))
    }

    pub fn get(&self, row: usize, col: usize) -> f32 {
        let (cell, bits) = (self.cell(row, col), |cell: usize| u32::from(self.slab[cell].load(Relaxed)));
        let bits = bits(cell) << 16 | if self.is_wide() { bits(cell + 1) } else { 0 };
        if self.dtype.is_float() { f32::from_bits(bits) } else { bits as f32 }
    }

    pub fn set(&self, row: usize, col: usize, value: f32) {
        let bits = if self.dtype.is_float() { self.dtype.round(value).to_bits() } else { value as u32 };
        self.slab[self.cell(row, col)].store((bits >> 16) as u16, Relaxed);
        if self.is_wide() {
            self.slab[self.cell(row, col) + 1].store(bits as u16, Relaxed);
        }
    }

    pub fn id(&self, row: usize, col: usize) -> usize {
        self.get(row, col) as usize
    }

    pub fn row(&self, row: usize) -> Vec<f32> {
        (0..self.cols).map(|col| self.get(row, col)).collect()
    }

    pub fn read(&self) -> Vec<f32> {
        (0..self.rows).flat_map(|row| self.row(row)).collect()
    }

    /// Writes from the start of `first_row`, and leaves the padding as it is.
    pub fn write(&self, first_row: usize, values: &[f32]) {
        for (row, values) in (first_row..).zip(values.chunks(self.cols)) {
            values.iter().enumerate().for_each(|(col, &value)| self.set(row, col, value));
        }
    }

    /// The tile that follows it in memory.
    pub fn neighbour(&self) -> Self {
        Self::at((self.slab.clone(), self.offset + self.cells()), Shape::new(1, TILE), DType::BF16)
    }
}

/// Where some cells start.
pub type Place = (Slab, usize);

/// Cells from the pool, which get back there when the last handle goes.
pub struct Buffer {
    pub view: View,
    /// A planted mistake.
    pub is_stuck: Cell<bool>,
    _lease: Lease<Place>,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.is_stuck.get() {
            crate::faults::hang();
        }
    }
}

#[derive(Default)]
pub struct Memory {
    pub pool: Pool<Place>,
    slab: RefCell<Slab>,
    used: Cell<usize>,
}

impl Memory {
    pub fn allocate(&self, shape: Shape, dtype: DType) -> Result<Buffer> {
        let cells = View::at((Slab::default(), 0), shape, dtype).cells();
        let lease = self.pool.lease(cells, || {
            if self.used.get() + cells + TILE > self.slab.borrow().len() {
                self.slab.replace(new_slab(cells.max(SLAB)));
                self.used.set(0);
            }
            Ok((self.slab.borrow().clone(), self.used.replace(self.used.get() + cells)))
        })?;
        Ok(Buffer { view: View::at(lease.clone(), shape, dtype), is_stuck: Cell::new(false), _lease: lease })
    }
}
