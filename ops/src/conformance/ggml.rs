//! Seeded matrices in ggml's formats.

use half::f16;
use rand::{Rng, RngCore};

use super::Trial;
use crate::{Bytes, GgmlType, GgmlWeight, HostWeight, Result, Shape};

impl Trial<'_> {
    /// Any bits are valid codes and factors, so only the scales and offsets are chosen. The blocks start at an odd
    /// address.
    pub(super) fn ggml_weight(&mut self, shape: Shape, kind: GgmlType) -> Result<HostWeight> {
        let mut bytes = vec![0; 1 + shape.elements() / kind.block_len() * kind.block_bytes()];
        self.rng.fill_bytes(&mut bytes);
        // The largest factor, with the sign that the format gives the offset.
        let factor: f32 = match kind {
            GgmlType::Q4_K | GgmlType::Q5_K => -63.0,
            GgmlType::Q6_K => 127.0,
            _ => 1.0,
        };
        let (scale_at, offset_at) = kind.halves();
        for block in bytes[1..].chunks_mut(kind.block_bytes()) {
            let spread = self.rng.random_range(0.1..0.25) * if self.rng.random() { 1.0 } else { -1.0 };
            let mut put =
                |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
            put(scale_at, spread / factor.abs() / (1 << kind.bits()) as f32);
            if let Some(at) = offset_at {
                put(at, -spread / factor * self.rng.random_range(0.4..0.6));
            }
        }
        let bytes = Bytes::new(bytes);
        GgmlWeight::new(kind, shape, bytes.slice(1..bytes.len())?).map(HostWeight::Ggml)
    }
}
