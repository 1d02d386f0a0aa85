//! A tensor on the chip, and the arithmetic that any crate's provider may do with it.

use std::cell::OnceCell;

use half::bf16;
use opsel_ops::{Error, HostTensor, Result, Shape};

use crate::programs::{self, Combine, Function};
use crate::tiles::{TILE, Tiles, padded};
use crate::ttnn::{Buffer, Chip, Format};
use crate::weight::ChipWeight;

/// A tensor on a Tenstorrent chip: what [`Call::tensor`](opsel_ops::Call::tensor) gives, and what a provider returns.
///
/// Each method checks its operands and queues one program, which computes in f32 and rounds its result to bf16. A
/// model's logits are f32, and stay so through the methods that work on each element. All methods can be recorded for
/// replay. A clone is the same tensor.
#[derive(Clone)]
pub struct Matrix {
    /// Floats as tiles, with as many rows as [`padded`] gives; or ids, as one row that may be longer than they are.
    pub(crate) buffer: Buffer,
    /// Its first column in the buffer, in tiles. Fused projections lie side by side.
    pub(crate) first: usize,
    shape: Shape,
    rows: OnceCell<Buffer>,
}

impl Matrix {
    /// Its rows and columns.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// `self + other`, element by element. Here and below, an `other` of one row goes with every row, and one of one
    /// column with every column.
    pub fn add(&self, other: &Self) -> Result<Self> {
        programs::elementwise(self, None, Some((Combine::Add, other)))
    }

    /// `self - other`, element by element.
    pub fn subtract(&self, other: &Self) -> Result<Self> {
        programs::elementwise(self, None, Some((Combine::Subtract, other)))
    }

    /// `self * other`, element by element.
    pub fn multiply(&self, other: &Self) -> Result<Self> {
        programs::elementwise(self, None, Some((Combine::Multiply, other)))
    }

    /// `self / other`, element by element.
    pub fn divide(&self, other: &Self) -> Result<Self> {
        programs::elementwise(self, None, Some((Combine::Divide, other)))
    }

    /// `function` of each element.
    pub fn map(&self, function: Function) -> Result<Self> {
        programs::elementwise(self, Some(function), None)
    }

    /// The same shape, with the sum of each row in all its elements.
    pub fn row_sums(&self) -> Result<Self> {
        programs::row_sums(&self.narrowed()?)
    }

    /// `self · weightᵀ`, for a weight in the role [`WeightRole::Matmul`](opsel_ops::WeightRole::Matmul).
    pub fn matmul(&self, weight: &ChipWeight) -> Result<Self> {
        Ok(ChipWeight::project(self, &[weight], Format::Bf16Tiles)?.remove(0))
    }
}

impl Matrix {
    pub(crate) fn new(buffer: Buffer, shape: Shape) -> Self {
        Self { buffer, first: 0, shape, rows: OnceCell::new() }
    }

    /// Its columns from the tile `first` on.
    pub(crate) fn window(buffer: &Buffer, first: usize, shape: Shape) -> Self {
        Self { first, ..Self::new(buffer.clone(), shape) }
    }

    /// One that holds anything.
    pub(crate) fn allocate(chip: &Chip, shape: Shape) -> Result<Self> {
        Ok(Self::new(chip.allocate(Format::Bf16Tiles, padded(shape))?, shape))
    }

    pub(crate) fn upload(chip: &Chip, tensor: &HostTensor) -> Result<Self> {
        let shape = tensor.shape();
        let buffer = match tensor.dtype().is_float() {
            true => Tiles::from_rows(padded(shape), &tensor.floats(), shape.cols()).upload(chip),
            false => chip.upload(Format::Uint32Rows, [1, shape.elements()], &tensor.ids()?),
        };
        Ok(Self::new(buffer?, shape))
    }

    pub(crate) fn download(&self, shape: Shape) -> Result<HostTensor> {
        if shape != self.shape {
            return Err(Error::device(format!("the provider returned a matrix of {}, expected {shape}", self.shape)));
        }
        if self.buffer.format() == Format::Uint32Rows {
            let mut ids = self.buffer.read()?;
            ids.truncate(shape.elements());
            return HostTensor::from_u32(shape, ids);
        }
        let values = match self.holds_f32() {
            true => Tiles::<f32>::read(&self.buffer)?.to_rows(self.first * TILE, shape),
            false => Tiles::<bf16>::read(&self.buffer)?.to_rows(self.first * TILE, shape),
        };
        HostTensor::from_f32(shape, values)
    }

    pub(crate) fn holds_f32(&self) -> bool {
        self.buffer.format() == Format::F32Tiles
    }

    /// Its floats in bf16, which is all that most programs read.
    pub(crate) fn narrowed(&self) -> Result<Self> {
        self.expect_floats()?;
        if self.holds_f32() { programs::narrow(self) } else { Ok(self.clone()) }
    }

    pub(crate) fn expect_floats(&self) -> Result<()> {
        match self.buffer.format() {
            Format::Bf16Tiles | Format::F32Tiles => Ok(()),
            _ => Err(Error::input("the matrix holds ids, expected floats")),
        }
    }

    pub(crate) fn chip(&self) -> &Chip {
        self.buffer.chip()
    }

    /// The rows of tiles that hold any of it, and the tiles in each.
    pub(crate) fn tiles(&self) -> [usize; 2] {
        [self.shape.rows(), self.shape.cols()].map(|size| size.div_ceil(TILE))
    }

    /// The tiles in a row of its buffer.
    pub(crate) fn stride(&self) -> usize {
        self.buffer.size()[1] / TILE
    }

    /// A buffer of bf16 with no other columns, as TT-NN's calls need.
    pub(crate) fn alone(&self) -> Result<Buffer> {
        if self.holds_f32() || self.stride() == self.tiles()[1] {
            return Ok(self.narrowed()?.buffer);
        }
        let alone = Self::allocate(self.chip(), self.shape)?;
        programs::copy((self, 0), (&alone, 0), self.tiles()[0]).map(|()| alone.buffer)
    }

    /// Row-major, for a table that serves many lookups. After a fallback, a table is an ordinary upload.
    pub(crate) fn as_table(&self) -> Result<&Buffer> {
        if let Some(rows) = self.rows.get() {
            return Ok(rows);
        }
        let rows = self.alone()?.untilize()?;
        Ok(self.rows.get_or_init(|| rows))
    }
}
