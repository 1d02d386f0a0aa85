//! From stored tensors to the weights that a model asks for, with their shapes checked.

use std::collections::BTreeSet;
use std::fmt::Display;

use opsel_ops::{Bytes, DType, Error, GgmlWeight, HostTensor, HostWeight, Result, Shape};
use safetensors::Dtype;

use super::CONFIG;
use super::quantization::{self, MATRIX_SUFFIXES, Module, Quantization};
use super::tensors::{Element, StoredTensor, Tensors};
use crate::files::derived;

pub(crate) struct Weights {
    origin: String,
    /// What messages call the config.
    config: &'static str,
    tensors: Tensors,
    quantization: Option<Quantization>,
}

/// The names of the tensors that a model has asked for.
pub(super) type Read = BTreeSet<String>;

impl Weights {
    pub(super) fn new(
        origin: String,
        config: &'static str,
        tensors: Tensors,
        quantization: Option<Quantization>,
    ) -> Self {
        Self { origin, config, tensors, quantization }
    }

    pub(super) fn origin(&self) -> &str {
        &self.origin
    }

    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }

    /// Whether the matrix of `module` is stored, in any form.
    pub fn has_matrix(&self, module: &str) -> bool {
        MATRIX_SUFFIXES.iter().any(|suffix| self.tensors.get(&format!("{module}{suffix}")).is_some())
    }

    /// The matrix of `module`, dense or quantised. With a `stack` it is that many matrices, one below the other, whose
    /// tensor may have the module's own name.
    pub fn matrix(&self, module: &str, stack: Option<usize>, shape: Shape, read: &mut Read) -> Result<HostWeight> {
        let is_bare = stack.is_some() && self.tensors.get(module).is_some();
        let weight = if is_bare { module.to_owned() } else { format!("{module}.weight") };
        let mut module = Module { weights: self, prefix: module, stack, shape, read };
        if let Some(quantised) = quantization::read(self.quantization.as_ref(), &mut module)? {
            return Ok(quantised);
        }
        let (dims, shape) = (module.with_stack(&[shape.rows(), shape.cols()]), module.stacked_shape());
        let Some(Element::Ggml(kind)) = self.tensors.get(&weight).map(|stored| stored.element) else {
            return self.floats(&weight, &dims, "", read).map(HostWeight::Dense);
        };
        let stored = self.stored(&weight, &dims, "", read)?;
        let blocks = GgmlWeight::new(kind, shape, stored.bytes.clone())?;
        stored.interleaved_heads.into_iter().try_fold(blocks, GgmlWeight::with_interleaved_heads).map(HostWeight::Ggml)
    }

    /// An unread tensor in a layer or module that runs, such as a bias, means that the checkpoint is of another model
    /// and would give wrong numbers in silence. Other leftovers, such as a value head, get a warning.
    pub(super) fn check_unread(&self, architecture: &str, read: &Read) -> Result<()> {
        let read: BTreeSet<&str> = read.iter().map(|name| self.stored_name(name)).collect();
        let is_spare = |name: &str| {
            name.ends_with("rotary_emb.inv_freq")
                || self.quantization.as_ref().is_some_and(|it| it.has_no_use_for(name))
        };
        let unread = |name: &&str| !read.contains(name) && !is_spare(name);
        let unread: Vec<&str> = self.tensors.names().filter(unread).collect();
        let running: BTreeSet<&str> = read.iter().map(|name| part_of(name)).collect();
        if let Some(name) = unread.iter().find(|name| running.contains(part_of(name))) {
            return Err(self.error(name, format!("is stored, but is not supported by {architecture}")));
        }
        if let Some(first) = unread.first() {
            let (origin, count) = (&self.origin, unread.len());
            tracing::warn!("{origin}: {architecture} does not use {count} of the stored tensors, such as {first}");
        }
        Ok(())
    }

    pub fn floats(&self, name: &str, shape: &[usize], reason: &str, read: &mut Read) -> Result<HostTensor> {
        let dtype = match self.tensors.get(name).ok_or_else(|| self.error(name, "is missing"))?.element {
            Element::Plain(Dtype::F32) => DType::F32,
            Element::Plain(Dtype::F16) => DType::F16,
            Element::Plain(Dtype::BF16) => DType::BF16,
            Element::Plain(Dtype::F8_E4M3) if self.quantization.is_none() => {
                return Err(
                    self.error(name, format!("has the dtype F8_E4M3, but {CONFIG} has no `quantization_config`"))
                );
            }
            other => return Err(self.error(name, format!("has the dtype {other}; expected F32, F16 or BF16"))),
        };
        let stored = self.stored(name, shape, reason, read)?;
        let bytes = match stored.interleaved_heads {
            Some(head_dim) => separate_halves(stored.bytes.clone(), shape[0], head_dim),
            None => stored.bytes.clone(),
        };
        let (cols, rows) = shape.split_last().map_or((1, 1), |(&cols, rest)| (cols, rest.iter().product()));
        HostTensor::new(Shape::new(rows, cols), dtype, bytes)
    }

    pub(super) fn stored(&self, name: &str, shape: &[usize], reason: &str, read: &mut Read) -> Result<&StoredTensor> {
        let stored = self.tensors.get(name).ok_or_else(|| self.error(name, "is missing"))?;
        if stored.shape != shape {
            let (found, config) = (&stored.shape, self.config);
            return Err(self.error(name, format!("has the shape {found:?}, but {config} implies {shape:?}{reason}")));
        }
        read.insert(name.to_owned());
        Ok(stored)
    }

    fn stored_name<'a>(&'a self, name: &'a str) -> &'a str {
        self.tensors.find(name).map_or(name, |(stored, _)| stored)
    }

    pub(super) fn error(&self, tensor: &str, problem: impl Display) -> Error {
        Error::input(format!("{}: tensor {} {problem}", self.origin, self.stored_name(tensor)))
    }
}

/// A copy with each head's even rows before its odd ones.
fn separate_halves(stored: Bytes, rows: usize, head_dim: usize) -> Bytes {
    derived(stored.len(), move || {
        let (row, mut copy) = (stored.len() / rows, Vec::<u8>::with_capacity(stored.len()));
        for head in stored.chunks(head_dim * row) {
            (0..2).flat_map(|half| head.chunks(row).skip(half).step_by(2)).for_each(|row| copy.extend_from_slice(row));
        }
        stored.release();
        copy
    })
}

/// The numbered layer that a tensor lies in, such as `model.layers.3`, or else its module.
fn part_of(name: &str) -> &str {
    let mut prefixes = name.match_indices('.').map(|(dot, _)| &name[..dot]);
    let is_layer = |prefix: &&str| prefix.rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok());
    prefixes.clone().find(is_layer).or(prefixes.next_back()).unwrap_or(name)
}
