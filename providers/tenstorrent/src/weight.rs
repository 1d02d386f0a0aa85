//! Weights on the chip, in the layout of their role.

use std::cell::RefCell;
use std::str::FromStr;

use half::bf16;
use opsel_ops::{Error, HostWeight, Result, Shape, WeightRole};

use crate::matrix::Matrix;
use crate::programs;
use crate::tiles::{TILE, Tiles};
use crate::ttnn::{Buffer, Chip, Format};

/// What `--device-opt weights=` takes: the format of the matrices that are multiplied.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum WeightFormat {
    #[default]
    Bf16,
    Bfp8,
}

impl FromStr for WeightFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "bf16" => Ok(Self::Bf16),
            "bfp8" => Ok(Self::Bfp8),
            _ => Err("expected bf16 or bfp8"),
        }
    }
}

impl WeightFormat {
    /// What a weight takes on the chip, whatever it takes in its file.
    pub fn size_in_bytes(self, shape: Shape, role: WeightRole) -> u64 {
        let format =
            if role == WeightRole::Matmul && self == Self::Bfp8 { Format::Bfp8Tiles } else { Format::Bf16Tiles };
        shape.rows().div_ceil(TILE) as u64 * shape.cols().div_ceil(TILE) as u64 * format.tile_bytes() as u64
    }
}

/// A weight on a Tenstorrent chip: what [`Call::weight`](opsel_ops::Call::weight) gives.
pub struct ChipWeight {
    role: WeightRole,
    /// For a matmul it is `[inputs, outputs]`, so that a call transposes nothing, and the first fused call moves it
    /// beside the others of that call. A table is row-major, as a lookup reads it.
    matrix: RefCell<Matrix>,
}

impl ChipWeight {
    /// A weight in the role [`WeightRole::Vector`], as a matrix of one row.
    pub fn row(&self) -> Result<Matrix> {
        self.in_role(WeightRole::Vector)
    }

    pub(crate) fn in_role(&self, role: WeightRole) -> Result<Matrix> {
        if self.role != role {
            return Err(Error::input(format!("the weight has the role {:?}, expected {role:?}", self.role)));
        }
        Ok(self.matrix.borrow().clone())
    }

    pub(crate) fn upload(chip: &Chip, weight: &HostWeight, role: WeightRole, format: WeightFormat) -> Result<Self> {
        let (shape, whole_tiles) = (weight.shape(), |size: usize| size.next_multiple_of(TILE));
        let (rows, cols) = (shape.rows(), shape.cols());
        let for_each_row = |set: &mut dyn FnMut(usize, &[f32])| {
            let mut values = vec![0.0; cols];
            for row in 0..rows {
                weight.read_row(row, &mut values);
                set(row, &values);
            }
        };
        let matrix = match role {
            WeightRole::Matmul => {
                let mut tiles = Tiles::zeros([cols, rows].map(whole_tiles));
                for_each_row(&mut |output, row| (0..cols).for_each(|input| tiles.set(input, output, row[input])));
                let buffer = tiles.upload(chip)?;
                let buffer = if format == WeightFormat::Bfp8 { buffer.to_bfp8()? } else { buffer };
                Matrix::new(buffer, Shape::new(cols, rows))
            }
            WeightRole::Embedding => {
                let mut table = Vec::with_capacity(rows * whole_tiles(cols));
                for_each_row(&mut |index, row| {
                    table.extend(row.iter().copied().map(bf16::from_f32));
                    table.resize((index + 1) * whole_tiles(cols), bf16::ZERO);
                });
                Matrix::new(chip.upload(Format::Bf16Rows, [rows, whole_tiles(cols)], &table)?, shape)
            }
            _ => Matrix::new(
                Tiles::from_rows([rows, cols].map(whole_tiles), &weight.floats(), cols).upload(chip)?,
                shape,
            ),
        };
        Ok(Self { role, matrix: matrix.into() })
    }

    /// Moves `weights` side by side into one buffer, unless any of them shares one already.
    pub(crate) fn join(weights: &[&Self]) -> Result<()> {
        let parts = weights.iter().map(|weight| weight.in_role(WeightRole::Matmul)).collect::<Result<Vec<_>>>()?;
        if parts.len() < 2 || parts.iter().any(|part| part.stride() != part.tiles()[1]) {
            return Ok(());
        }
        let (model, cols) = (&parts[0].buffer, parts.iter().map(|part| part.buffer.size()[1]).sum());
        let (joined, mut first) = (model.chip().allocate(model.format(), [model.size()[0], cols])?, 0);
        for (weight, part) in weights.iter().zip(&parts) {
            let moved = Matrix::window(&joined, first, part.shape());
            programs::copy((part, 0), (&moved, 0), part.tiles()[0])?;
            weight.matrix.replace(moved);
            first += part.stride();
        }
        Ok(())
    }

    /// `x · weightᵀ` for each weight, with one matmul for those that share a buffer.
    pub(crate) fn project(x: &Matrix, weights: &[&Self], format: Format) -> Result<Vec<Matrix>> {
        let (input, mut last) = (x.alone()?, None::<(Buffer, Buffer)>);
        let project = |weight: &&Self| {
            let weight = weight.in_role(WeightRole::Matmul)?;
            let (inputs, outputs) = (weight.shape().rows(), weight.shape().cols());
            if x.shape().cols() != inputs {
                return Err(Error::shape("x", x.shape(), format!("rows of {inputs}")));
            }
            let (_, product) = match last.take().filter(|(buffer, _)| *buffer == weight.buffer) {
                Some(known) => last.insert(known),
                None => last.insert((weight.buffer.clone(), input.matmul(&weight.buffer, format)?)),
            };
            Ok(Matrix::window(product, weight.first, Shape::new(x.shape().rows(), outputs)))
        };
        weights.iter().map(project).collect()
    }
}
