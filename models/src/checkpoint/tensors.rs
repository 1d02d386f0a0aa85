//! The stored tensors of a checkpoint, whatever its files are.

use std::collections::BTreeMap;
use std::fmt;

use opsel_ops::{Bytes, Error, GgmlType, Result};
use safetensors::Dtype;
use sha2::{Digest, Sha256};

/// Hashing drops its pages this often, so that it does not leave the whole file resident.
const SCAN_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Element {
    Plain(Dtype),
    Ggml(GgmlType),
}

impl fmt::Display for Element {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => dtype.fmt(formatter),
            Self::Ggml(kind) => kind.fmt(formatter),
        }
    }
}

pub(crate) struct StoredTensor {
    pub element: Element,
    pub shape: Vec<usize>,
    /// At any alignment.
    pub bytes: Bytes,
    /// The size of a head, where the rows of its two halves are stored in turn, as llama.cpp's RoPE wants them.
    pub interleaved_heads: Option<usize>,
}

pub(crate) struct Tensors {
    stored: BTreeMap<String, StoredTensor>,
    /// The stored name for each other name that a tensor goes by.
    aliases: BTreeMap<String, String>,
}

impl Tensors {
    /// `alias` gives the name under which a model asks for a stored tensor, where that is another.
    pub fn new(
        origin: &str,
        stored: BTreeMap<String, StoredTensor>,
        alias: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let mut aliases = BTreeMap::new();
        for (name, alias) in stored.keys().filter_map(|name| Some((name, alias(name)?))) {
            if let Some(other) = aliases.insert(alias.clone(), name.clone()) {
                return Err(Error::input(format!("{origin}: tensor {alias} is stored twice, as {other} and {name}")));
            }
        }
        Ok(Self { stored, aliases })
    }

    /// The stored name of the tensor that a model calls `name`, and the tensor. A decoder that was saved without its
    /// head has no `model.` in its names.
    pub fn find(&self, name: &str) -> Option<(&str, &StoredTensor)> {
        let find =
            |name| self.stored.get_key_value(name).or_else(|| self.stored.get_key_value(self.aliases.get(name)?));
        find(name).or_else(|| find(name.strip_prefix("model.")?)).map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.find(name).map(|(_, tensor)| tensor)
    }

    /// As they are stored.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.keys().map(String::as_str)
    }

    pub fn sha256(&self) -> String {
        let mut hash = Sha256::new();
        for (name, tensor) in &self.stored {
            let dims: Vec<String> = tensor.shape.iter().map(usize::to_string).collect();
            hash.update(format!("{name} {} {}\n", tensor.element, dims.join("x")));
            for piece in tensor.bytes.chunks(SCAN_BYTES) {
                hash.update(piece);
                tensor.bytes.release();
            }
        }
        format!("{:x}", hash.finalize())
    }

    pub fn size_in_bytes(&self) -> u64 {
        self.stored.values().map(|tensor| tensor.bytes.len() as u64).sum()
    }
}
