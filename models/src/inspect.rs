//! What the checks of `opsel-proof` ask about a checkpoint's stored tensors.

use std::collections::BTreeSet;

use opsel_ops::{HostTensor, HostWeight};

use crate::Checkpoint;

impl Checkpoint {
    /// The name of the stored tensor that `weight` is, or is a part of. A weight that a model rebuilt has none.
    #[doc(hidden)]
    pub fn tensor_name(&self, weight: &HostWeight) -> Option<&str> {
        let start = match weight {
            HostWeight::Dense(tensor) => tensor.bytes().as_ptr(),
            HostWeight::Affine(affine) => affine.codes().bytes().as_ptr(),
            HostWeight::Ggml(ggml) => ggml.stored_row(0).as_ptr(),
            _ => return None,
        };
        let tensors = self.weights().tensors();
        tensors.names().find(|name| tensors.get(name).is_some_and(|it| it.bytes.as_ptr_range().contains(&start)))
    }

    /// The one-dimensional float tensors, which are the weights of norms and the biases.
    #[doc(hidden)]
    pub fn vectors(&self) -> impl Iterator<Item = (&str, HostTensor)> {
        let weights = self.weights();
        weights.tensors().names().filter_map(|name| match weights.tensors().get(name)?.shape[..] {
            [len] => Some((name, weights.floats(name, &[len], "", &mut BTreeSet::new()).ok()?)),
            _ => None,
        })
    }
}
