//! From stored tensors to the weights that a model asks for, with their shapes checked.

use std::collections::BTreeSet;
use std::fmt::Display;

use opsel_ops::{AffineWeight, Bytes, DType, Error, GgmlWeight, HostTensor, HostWeight, Result, Shape};
use safetensors::Dtype;

use super::CONFIG;
use super::quantization::{Packing, Quantization, widen};
use super::tensors::{Element, StoredTensor, Tensors};

pub(crate) struct Weights {
    origin: String,
    /// What messages call the config.
    config: &'static str,
    tensors: Tensors,
    quantization: Option<Quantization>,
}

/// The names of the tensors that a model has asked for.
type Read = BTreeSet<String>;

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

    /// The matrix of `module`, which is quantised when it has scales or a type of ggml's. With a `stack` it is that many
    /// matrices, one below the other.
    pub fn matrix(&self, module: &str, stack: Option<usize>, shape: Shape, read: &mut Read) -> Result<HostWeight> {
        let [weight, scales, biases] = ["weight", "scales", "biases"].map(|part| format!("{module}.{part}"));
        let (rows, cols) = (shape.rows(), shape.cols());
        let dims = |cols: usize| Vec::from_iter(stack.into_iter().chain([rows, cols]));
        let element = self.tensors.get(&weight).map(|stored| stored.element);
        if let Some(Element::Ggml(kind)) = element {
            let stored = self.stored(&weight, &dims(cols), "", read)?;
            let blocks = GgmlWeight::new(kind, shape, stored.bytes.clone())?;
            return stored
                .interleaved_heads
                .into_iter()
                .try_fold(blocks, GgmlWeight::with_interleaved_heads)
                .map(HostWeight::Ggml);
        }
        if self.tensors.get(&scales).is_none() {
            if element == Some(Element::Plain(Dtype::U32)) {
                return Err(self.error(&scales, format!("is missing, though {weight} holds packed U32 codes")));
            }
            return self.floats(&weight, &dims(cols), "", read).map(HostWeight::Dense);
        }

        let packing = self.quantization.as_ref().and_then(|quantization| quantization.packing(module));
        let Some(Packing { bits, group_size }) = packing else {
            return Err(self.error(&scales, format!("is stored, but {CONFIG} gives that module no `quantization`")));
        };
        if !cols.is_multiple_of(group_size) {
            return Err(self.error(&weight, format!("has {cols} inputs, no multiple of `group_size` {group_size}")));
        }
        let reason = format!(" for `quantization` with bits {bits} and group_size {group_size}");
        let codes = self.tensor(&weight, &dims(cols * bits / 32), &reason, read)?;
        let groups = dims(cols / group_size);
        let (scales, biases) =
            (self.floats(&scales, &groups, &reason, read)?, self.floats(&biases, &groups, &reason, read)?);
        let affine =
            widen(codes, bits).and_then(|(codes, bits)| AffineWeight::new(codes, scales, biases, bits, group_size));
        affine
            .map(HostWeight::Affine)
            .map_err(|error| self.error(&weight, format!("is not MLX affine: {error}")).with_source(error))
    }

    /// An unread tensor in a layer or module that runs, such as a bias, means that the checkpoint is of another model
    /// and would give wrong numbers in silence. Other leftovers, such as a value head, get a warning.
    pub(super) fn check_unread(&self, architecture: &str, read: &Read) -> Result<()> {
        let read: BTreeSet<&str> = read.iter().map(|name| self.stored_name(name)).collect();
        let unread = |name: &&str| !read.contains(name) && !name.ends_with("rotary_emb.inv_freq");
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
        let tensor = self.tensor(name, shape, reason, read)?;
        if !tensor.dtype().is_float() {
            return Err(self.error(name, "has the dtype U32; expected F32, F16 or BF16"));
        }
        Ok(tensor)
    }

    fn tensor(&self, name: &str, shape: &[usize], reason: &str, read: &mut Read) -> Result<HostTensor> {
        let dtype = match self.tensors.get(name).ok_or_else(|| self.error(name, "is missing"))?.element {
            Element::Plain(Dtype::F32) => DType::F32,
            Element::Plain(Dtype::F16) => DType::F16,
            Element::Plain(Dtype::BF16) => DType::BF16,
            Element::Plain(Dtype::U32) => DType::U32,
            other => {
                return Err(self.error(name, format!("has the dtype {other}; expected F32, F16, BF16 or MLX's U32")));
            }
        };
        let stored = self.stored(name, shape, reason, read)?;
        let bytes = match stored.interleaved_heads {
            Some(head_dim) => separate_halves(stored.bytes.clone(), shape[0], head_dim),
            None => stored.bytes.clone(),
        };
        let (cols, rows) = shape.split_last().map_or((1, 1), |(&cols, rest)| (cols, rest.iter().product()));
        HostTensor::new(Shape::new(rows, cols), dtype, bytes)
    }

    fn stored(&self, name: &str, shape: &[usize], reason: &str, read: &mut Read) -> Result<&StoredTensor> {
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

    fn error(&self, tensor: &str, problem: impl Display) -> Error {
        Error::input(format!("{}: tensor {} {problem}", self.origin, self.stored_name(tensor)))
    }
}

/// A copy with each head's even rows before its odd ones.
fn separate_halves(stored: Bytes, rows: usize, head_dim: usize) -> Bytes {
    Bytes::deferred(stored.len(), move || {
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
