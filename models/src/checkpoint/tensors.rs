//! The stored tensors of a checkpoint, whatever its files are.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use opsel_ops::{Bytes, Error, GgmlType, Result};
use safetensors::Dtype;
use sha2::{Digest, Sha256};

/// Hashing drops its pages this often, so that it does not leave the whole file resident.
const SCAN_BYTES: usize = 4 << 20;
/// A fingerprint takes this much from each end of a tensor.
const END_BYTES: usize = 2048;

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

#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub element: Element,
    pub shape: Vec<usize>,
    /// At any alignment.
    pub bytes: Bytes,
    /// The size of a head, where the rows of its two halves are stored in turn, as llama.cpp's RoPE wants them.
    pub interleaved_heads: Option<usize>,
}

/// A stored tensor as a model sees it: under another name, and perhaps cut or changed.
pub(crate) struct View {
    /// The stored name.
    pub source: String,
    pub tensor: StoredTensor,
}

pub(crate) struct Tensors {
    stored: BTreeMap<String, StoredTensor>,
    views: BTreeMap<String, View>,
    /// The stored tensors that no model is to ask for.
    hidden: BTreeSet<String>,
}

impl Tensors {
    /// `alias` gives the name under which a model asks for a stored tensor, where that is another.
    pub fn new(
        origin: &str,
        stored: BTreeMap<String, StoredTensor>,
        alias: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let view = |(name, tensor): (&String, &StoredTensor)| {
            Some((alias(name)?, View { source: name.clone(), tensor: tensor.clone() }))
        };
        let views = distinct(origin, stored.iter().filter_map(view))?;
        Ok(Self { stored, views, hidden: BTreeSet::new() })
    }

    /// A stored tensor that is the source of none of these views has no part in the model.
    pub fn seen_as(
        origin: &str,
        stored: BTreeMap<String, StoredTensor>,
        views: impl Iterator<Item = (String, View)>,
    ) -> Result<Self> {
        let views = distinct(origin, views)?;
        let sources: BTreeSet<_> = views.values().map(|view| &view.source).collect();
        let hidden = stored.keys().filter(|name| !sources.contains(name)).cloned().collect();
        Ok(Self { stored, views, hidden })
    }

    /// The stored name of the tensor that a model calls `name`, and the tensor. A decoder that was saved without its
    /// head has no `model.` in its names.
    pub fn find(&self, name: &str) -> Option<(&str, &StoredTensor)> {
        let view = |name| self.views.get(name).map(|view: &View| (&view.source, &view.tensor));
        let find = |name| view(name).or_else(|| self.stored.get_key_value(name));
        find(name).or_else(|| find(name.strip_prefix("model.")?)).map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.find(name).map(|(_, tensor)| tensor)
    }

    /// As they are stored.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.stored.keys().filter(|name| !self.hidden.contains(*name)).map(String::as_str)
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

    /// A hash of every tensor's name, type and shape, and of the bytes at its two ends. It reads next to nothing.
    pub fn fingerprint(&self) -> String {
        let mut hash = Sha256::new();
        for (name, StoredTensor { element, shape, bytes, .. }) in &self.stored {
            let end = bytes.len().min(END_BYTES);
            hash.update(
                [format!("{name} {element} {shape:?}").as_bytes(), &bytes[..end], &bytes[bytes.len() - end..]].concat(),
            );
            bytes.release();
        }
        format!("{:.16x}", hash.finalize())
    }

    pub fn size_in_bytes(&self) -> u64 {
        self.stored.values().map(|tensor| tensor.bytes.len() as u64).sum()
    }
}

fn distinct(origin: &str, views: impl Iterator<Item = (String, View)>) -> Result<BTreeMap<String, View>> {
    let mut distinct = BTreeMap::<String, View>::new();
    for (name, view) in views {
        if let Some(View { source: other, .. }) = distinct.get(&name) {
            return Err(Error::input(format!(
                "{origin}: tensor {name} is stored twice, as {other} and {}",
                view.source
            )));
        }
        distinct.insert(name, view);
    }
    Ok(distinct)
}
