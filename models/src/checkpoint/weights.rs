//! From stored tensors to the weights that a model asks for, with their shapes checked.

use std::collections::BTreeSet;
use std::fmt::Display;

use opsel_ops::{AffineWeight, DType, Error, HostTensor, HostWeight, Result, Shape};
use safetensors::Dtype;

use super::quantization::{Packing, Quantization};
use super::tensors::Tensors;
use super::{CONFIG, Files};

pub(crate) struct Weights {
    origin: String,
    tensors: Tensors,
    quantization: Option<Quantization>,
}

/// The names of the tensors that a model has asked for.
type Read = BTreeSet<String>;

impl Weights {
    pub(super) fn open(files: &Files, quantization: Option<Quantization>) -> Result<Self> {
        Ok(Self { origin: files.origin(), tensors: Tensors::open(files)?, quantization })
    }

    pub fn tensors(&self) -> &Tensors {
        &self.tensors
    }

    /// The one-dimensional tensor `name`, as a row.
    pub fn vector(&self, name: &str, len: usize, read: &mut Read) -> Result<HostTensor> {
        self.floats(name, &[len], "", read)
    }

    /// The matrix of `module`, which is quantised when it has scales.
    pub fn matrix(&self, module: &str, shape: Shape, read: &mut Read) -> Result<HostWeight> {
        let [weight, scales, biases] = ["weight", "scales", "biases"].map(|part| format!("{module}.{part}"));
        let (rows, cols) = (shape.rows(), shape.cols());
        if self.tensors.get(&scales).is_none() {
            if self.tensors.get(&weight).is_some_and(|stored| stored.dtype == Dtype::U32) {
                return Err(self.error(&scales, format!("is missing, though {weight} holds packed U32 codes")));
            }
            return self.floats(&weight, &[rows, cols], "", read).map(HostWeight::Dense);
        }

        let packing = self.quantization.as_ref().and_then(|quantization| quantization.packing(module));
        let Some(Packing { bits, group_size }) = packing else {
            return Err(self.error(&scales, format!("is stored, but {CONFIG} gives that module no `quantization`")));
        };
        if !cols.is_multiple_of(group_size) {
            return Err(self.error(&weight, format!("has {cols} inputs, no multiple of `group_size` {group_size}")));
        }
        let reason = format!(" for `quantization` with bits {bits} and group_size {group_size}");
        let codes = self.tensor(&weight, &[rows, cols / (32 / bits)], &reason, read)?;
        let groups = [rows, cols / group_size];
        let (scales, biases) =
            (self.floats(&scales, &groups, &reason, read)?, self.floats(&biases, &groups, &reason, read)?);
        let affine = AffineWeight::new(codes, scales, biases, bits, group_size);
        affine.map(HostWeight::Affine).map_err(|error| self.error(&weight, format!("is not MLX affine: {error}")))
    }

    /// An unread tensor in a layer or module that runs, such as a bias, means that the checkpoint is of another model
    /// and would give wrong numbers in silence. Other leftovers, such as a value head, get a warning.
    pub(super) fn check_unread(&self, architecture: &str, read: &Read) -> Result<()> {
        let unread = |name: &&str| !read.contains(*name) && !name.ends_with("rotary_emb.inv_freq");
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

    fn floats(&self, name: &str, shape: &[usize], reason: &str, read: &mut Read) -> Result<HostTensor> {
        let tensor = self.tensor(name, shape, reason, read)?;
        if !tensor.dtype().is_float() {
            return Err(self.error(name, "has the dtype U32; expected F32, F16 or BF16"));
        }
        Ok(tensor)
    }

    fn tensor(&self, name: &str, shape: &[usize], reason: &str, read: &mut Read) -> Result<HostTensor> {
        let stored = self.tensors.get(name).ok_or_else(|| self.error(name, "is missing"))?;
        let dtype = match stored.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::BF16,
            Dtype::U32 => DType::U32,
            other => {
                return Err(self.error(name, format!("has the dtype {other}; expected F32, F16, BF16 or MLX's U32")));
            }
        };
        if stored.shape != shape {
            let found = &stored.shape;
            return Err(self.error(name, format!("has the shape {found:?}, but {CONFIG} implies {shape:?}{reason}")));
        }
        read.insert(name.to_owned());
        let (cols, rows) = shape.split_last().map_or((1, 1), |(&cols, rest)| (cols, rest.iter().product()));
        HostTensor::new(Shape::new(rows, cols), dtype, stored.bytes.clone())
    }

    fn error(&self, tensor: &str, problem: impl Display) -> Error {
        Error::input(format!("{}: tensor {tensor} {problem}", self.origin))
    }
}

/// The numbered layer that a tensor lies in, such as `model.layers.3`, or else its module.
fn part_of(name: &str) -> &str {
    let mut prefixes = name.match_indices('.').map(|(dot, _)| &name[..dot]);
    let is_layer = |prefix: &&str| prefix.rsplit('.').next().is_some_and(|last| last.parse::<u32>().is_ok());
    prefixes.clone().find(is_layer).or(prefixes.next_back()).unwrap_or(name)
}
