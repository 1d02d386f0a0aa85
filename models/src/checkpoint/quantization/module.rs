//! The tensors of one quantised matrix.

use std::fmt::Display;

use opsel_ops::{Bytes, Error, HostTensor, Result, Shape};
use safetensors::Dtype;

use super::super::CONFIG;
use super::super::tensors::Element;
use super::super::weights::{Read, Weights};
use super::scheme::Tile;

const REASON: &str = " for its quantisation";

/// A matrix that a model has asked for. Each of its tensors goes by what follows the module's name.
pub(crate) struct Module<'a> {
    pub weights: &'a Weights,
    pub prefix: &'a str,
    /// How many matrices its tensors stack, if they have a dimension for that.
    pub stack: Option<usize>,
    /// Of one matrix.
    pub shape: Shape,
    pub read: &'a mut Read,
}

impl Module<'_> {
    pub fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.prefix)
    }

    pub fn has(&self, suffix: &str) -> bool {
        self.weights.tensors().get(&self.name(suffix)).is_some()
    }

    pub fn dtype(&self, suffix: &str) -> Option<Dtype> {
        match self.weights.tensors().get(&self.name(suffix))?.element {
            Element::Plain(dtype) => Some(dtype),
            Element::Ggml(_) => None,
        }
    }

    /// The dimensions of a tensor for one matrix.
    pub fn dims(&self, suffix: &str) -> Result<Vec<usize>> {
        let stored = self.weights.tensors().get(&self.name(suffix)).ok_or_else(|| self.error(suffix, "is missing"))?;
        Ok(stored.shape.iter().copied().skip(usize::from(self.stack.is_some())).collect())
    }

    /// All its matrices, one below the other.
    pub fn stacked_shape(&self) -> Shape {
        Shape::new(self.stack.unwrap_or(1) * self.shape.rows(), self.shape.cols())
    }

    /// A tensor that has one of these types, and these dimensions for each matrix.
    pub fn bytes(&mut self, suffix: &str, dtypes: &[Dtype], dims: &[usize]) -> Result<Bytes> {
        let name = self.name(suffix);
        let stored = self.weights.stored(&name, &self.with_stack(dims), REASON, self.read)?;
        if !dtypes.iter().any(|&dtype| stored.element == Element::Plain(dtype)) {
            return Err(self.error(suffix, format!("has the dtype {}; expected {}", stored.element, dtypes[0])));
        }
        Ok(stored.bytes.clone())
    }

    pub fn floats(&mut self, suffix: &str, dims: &[usize]) -> Result<HostTensor> {
        self.weights.floats(&self.name(suffix), &self.with_stack(dims), REASON, self.read)
    }

    /// The one of `tiles` for which a tensor has a scale each. `turned` says that its rows follow the inputs.
    pub fn tile(&self, suffix: &str, tiles: &[Tile], turned: bool) -> Result<Shape> {
        let (dims, shape) = (self.dims(suffix)?, self.shape);
        let cut = |&[rows, cols]: &Tile| Shape::new(rows.min(shape.rows()), cols.min(shape.cols()));
        let expected = |tile: Shape| match self.grid(tile) {
            grid if turned => [grid.cols(), grid.rows()],
            grid => [grid.rows(), grid.cols()],
        };
        // Dimensions of 1 at the end may be left out.
        let padded = Vec::from_iter(dims.iter().copied().chain([1, 1]).take(dims.len().max(2)));
        tiles.iter().map(cut).find(|&tile| padded == expected(tile)).ok_or_else(|| {
            let all: Vec<_> = tiles.iter().map(|tile| format!("{:?}", expected(cut(tile)))).collect();
            self.error(suffix, format!("has the shape {dims:?}, but {CONFIG} implies {}{REASON}", all.join(" or ")))
        })
    }

    /// How many such tiles cover one matrix.
    pub fn grid(&self, tile: Shape) -> Shape {
        Shape::new(self.shape.rows().div_ceil(tile.rows()), self.shape.cols().div_ceil(tile.cols()))
    }

    /// Says that a tensor, if it is stored, adds nothing to the others.
    pub fn ignore(&mut self, suffix: &str) {
        self.read.insert(self.name(suffix));
    }

    pub fn error(&self, suffix: &str, problem: impl Display) -> Error {
        self.weights.error(&self.name(suffix), problem)
    }

    /// Names the tensor in the error of a weight that was made from it.
    pub fn checked<T>(&self, suffix: &str, weight: Result<T>) -> Result<T> {
        weight.map_err(|error| self.error(suffix, format!("cannot be run: {error}")).with_source(error))
    }

    pub fn with_stack(&self, dims: &[usize]) -> Vec<usize> {
        self.stack.iter().chain(dims).copied().collect()
    }
}
