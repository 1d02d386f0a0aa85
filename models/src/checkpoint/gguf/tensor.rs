//! A GGUF tensor, and the ways to undo what the converter did to it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use opsel_ops::{Bytes, DType, Error, HostTensor, Result, Shape};
use safetensors::Dtype;

use crate::checkpoint::tensors::{Element, StoredTensor, View};
use crate::files::derived;

/// Values are read only from norms and the like.
const MAX_VALUES: usize = 1 << 18;

/// A tensor of a [`GgufTranslation`](super::GgufTranslation), of floats or of quantised blocks. Its *rows* run along
/// its first dimension, in Hugging Face's order of dimensions. It is cheap to clone, and slices share the file's bytes.
#[derive(Clone)]
pub struct GgufTensor {
    file: Arc<str>,
    /// The name of the stored tensor that it was made from.
    source: String,
    tensor: StoredTensor,
}

impl GgufTensor {
    pub(super) fn new(file: &str, name: &str, tensor: &StoredTensor) -> Self {
        Self { file: file.into(), source: name.to_owned(), tensor: tensor.clone() }
    }

    /// Its dimensions, of which there is at least one.
    pub fn shape(&self) -> &[usize] {
        &self.tensor.shape
    }

    /// These of its rows.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let row = self.row_bytes()?;
        if rows.is_empty() || rows.end > self.shape()[0] {
            return Err(self.error(format!("has no rows {rows:?}")));
        }
        let bytes = self.tensor.bytes.slice(rows.start * row..rows.end * row)?;
        Ok(self.with([&[rows.len()], &self.shape()[1..]].concat(), bytes))
    }

    /// All its rows, in parts of these sizes.
    pub fn split(&self, sizes: &[usize]) -> Result<Vec<Self>> {
        if sizes.iter().sum::<usize>() != self.shape()[0] {
            return Err(self.error(format!("does not hold parts of {sizes:?} rows")));
        }
        let starts = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)));
        starts.zip(sizes).map(|(start, size)| self.rows(start..start + size)).collect()
    }

    /// The rows of all `pieces`, which must have one type and one shape of row. They are copied to a temporary
    /// file when first read.
    pub fn join(pieces: &[Self]) -> Result<Self> {
        let first = pieces.first().ok_or_else(|| Error::input("there are no tensors to join"))?;
        let differs =
            |piece: &&Self| piece.tensor.element != first.tensor.element || piece.shape()[1..] != first.shape()[1..];
        if let Some(other) = pieces.iter().find(differs) {
            return Err(other.error(format!("cannot be joined to {}", first.source)));
        }
        let rows: usize = pieces.iter().map(|piece| piece.shape()[0]).sum();
        let parts = Vec::from_iter(pieces.iter().map(|piece| piece.tensor.bytes.clone()));
        let bytes = derived(rows * first.row_bytes()?, move || {
            let joined = Vec::from_iter(parts.iter().map(|part| &part[..])).concat();
            parts.iter().for_each(Bytes::release);
            joined
        });
        Ok(first.with([&[rows], &first.shape()[1..]].concat(), bytes))
    }

    /// The same values in another shape. Quantised blocks must keep the last dimension.
    pub fn reshaped(&self, shape: &[usize]) -> Result<Self> {
        let count = |shape: &[usize]| shape.iter().try_fold(1_usize, |count, &dim| count.checked_mul(dim));
        let keeps_blocks = matches!(self.tensor.element, Element::Plain(_)) || shape.last() == self.shape().last();
        if shape.is_empty() || count(shape) != count(self.shape()) || !keeps_blocks {
            return Err(self.error(format!("cannot take the shape {shape:?}")));
        }
        Ok(self.with(shape.to_vec(), self.tensor.bytes.clone()))
    }

    /// The values of a small tensor of floats.
    pub fn values(&self) -> Result<Vec<f32>> {
        let count = self.shape().iter().fold(1, |count: usize, &dim| count.saturating_mul(dim));
        let dtype = match self.tensor.element {
            _ if count > MAX_VALUES => return Err(self.error(format!("has over {MAX_VALUES} values"))),
            Element::Plain(Dtype::F32) => DType::F32,
            Element::Plain(Dtype::F16) => DType::F16,
            Element::Plain(Dtype::BF16) => DType::BF16,
            _ => return Err(self.error("is quantised; expected floats")),
        };
        Ok(HostTensor::new(Shape::new(1, count), dtype, self.tensor.bytes.clone())?.floats().into_owned())
    }

    /// A small tensor of floats, with `change` applied to each value.
    pub fn map(&self, change: impl Fn(f32) -> f32) -> Result<Self> {
        let bytes = Vec::from_iter(self.values()?.into_iter().flat_map(|value| change(value).to_le_bytes()));
        let mut changed = self.with(self.shape().to_vec(), Bytes::new(bytes));
        changed.tensor.element = Element::Plain(Dtype::F32);
        Ok(changed)
    }

    /// An input error that names the file and the tensor.
    pub fn error(&self, problem: impl fmt::Display) -> Error {
        Error::input(format!("{}: {self:?} {problem}", self.file))
    }

    pub(super) fn with_interleaved_heads(&self, head_dim: usize) -> Self {
        let mut marked = self.clone();
        marked.tensor.interleaved_heads = Some(head_dim);
        marked
    }

    pub(super) fn into_view(self) -> View {
        View { source: self.source, tensor: self.tensor }
    }

    fn with(&self, shape: Vec<usize>, bytes: Bytes) -> Self {
        let tensor = StoredTensor { shape, bytes, ..self.tensor };
        Self { file: self.file.clone(), source: self.source.clone(), tensor }
    }

    fn row_bytes(&self) -> Result<usize> {
        let count: usize = self.shape()[1..].iter().product();
        match self.tensor.element {
            Element::Plain(dtype) => Ok(count * dtype.bitsize() / 8),
            Element::Ggml(_) if self.shape().len() == 1 => Err(self.error("is quantised; expected floats")),
            Element::Ggml(kind) => Ok(count / kind.block_len() * kind.block_bytes()),
        }
    }
}

impl fmt::Debug for GgufTensor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "tensor {} ({} {:?})", self.source, self.tensor.element, self.shape())
    }
}
