//! What a call reads, and the work that it takes.

use crate::{HostWeight, KvCache, StateCache, Tensor, Weight};

/// An op's own account of one call, from [`Op::cost`](crate::Op::cost). `profile` rates the call's time against it.
#[derive(Default)]
#[non_exhaustive]
pub struct Cost {
    /// The tensors that it reads.
    pub tensors: Vec<Tensor>,
    /// The weights that it reads, as the model gave them to the device.
    pub weights: Vec<HostWeight>,
    /// The bytes of keys, values and state that it must read or write.
    pub cache_bytes: u64,
    /// The multiplications and additions of its sums of products. Other arithmetic is not counted.
    pub flops: u64,
}

impl Cost {
    /// That of a call which reads these tensors and nothing else.
    pub fn reading(tensors: &[&Tensor]) -> Self {
        Self { tensors: tensors.iter().map(|tensor| tensor.share()).collect(), ..Self::default() }
    }

    /// That of multiplying `x` by each of `weights`.
    pub fn of_products(x: &Tensor, weights: &[&Weight]) -> Self {
        let flops = weights.iter().map(|weight| 2 * x.rows() as u64 * weight.shape().elements() as u64).sum();
        Self::reading(&[x]).with_weights(weights).with_flops(flops)
    }

    /// Adds weights that it reads.
    pub fn with_weights(mut self, weights: &[&Weight]) -> Self {
        self.weights.extend(weights.iter().map(|weight| weight.host().clone()));
        self
    }

    /// Sets its multiplications and additions.
    pub fn with_flops(self, flops: u64) -> Self {
        Self { flops, ..self }
    }

    /// Adds reading or writing the keys and values of so many tokens.
    pub fn with_kv(self, cache: &KvCache, tokens: usize) -> Self {
        let bytes = 2 * tokens * cache.layout().width() * cache.layout().dtype.size();
        Self { cache_bytes: self.cache_bytes + bytes as u64, ..self }
    }

    /// Adds reading and writing the state of so many sequences.
    pub fn with_state(self, cache: &StateCache, sequences: usize) -> Self {
        Self { cache_bytes: self.cache_bytes + 2 * sequences as u64 * cache.layout().slot_bytes(), ..self }
    }
}
