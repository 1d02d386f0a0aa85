//! Seeded matrices in ggml's formats.

use half::f16;
use rand::{Rng, RngCore};

use super::Trial;
use crate::{Bytes, GgmlType, GgmlWeight, HostWeight, Result, Shape};

impl Trial<'_> {
    /// Any bits are valid codes and factors, but for FP8's NaN, so only the scales and offsets are chosen. The blocks
    /// start at an odd address.
    pub(super) fn ggml_weight(&mut self, shape: Shape, kind: GgmlType) -> Result<HostWeight> {
        let mut bytes = vec![0; 1 + shape.elements() / kind.block_len() * kind.block_bytes()];
        self.rng.fill_bytes(&mut bytes);
        // The largest factor, with the sign that the format gives the offset.
        let factor: f32 = match kind {
            GgmlType::Q2_K => -15.0,
            GgmlType::Q4_K | GgmlType::Q5_K => -63.0,
            GgmlType::Q3_K | GgmlType::IQ4_XS => 32.0,
            GgmlType::Q6_K => 127.0,
            _ => 1.0,
        };
        let levels = if kind.levels().is_some() { 256.0 } else { (1 << kind.bits()) as f32 };
        for block in bytes[1..].chunks_mut(kind.block_bytes()) {
            let spread = self.rng.random_range(0.1..0.25) * if self.rng.random() { 1.0 } else { -1.0 };
            let mut put =
                |at: usize, value: f32| block[at..at + 2].copy_from_slice(&f16::from_f32(value).to_le_bytes());
            match kind.halves() {
                [Some(scale_at), offset_at] => {
                    put(scale_at, spread / factor.abs() / levels);
                    if let Some(at) = offset_at {
                        put(at, -spread / factor * self.rng.random_range(0.4..0.6));
                    }
                }
                _ if kind == GgmlType::MXFP4 => block[0] = self.rng.random_range(120..123),
                _ => {
                    block[..4].copy_from_slice(&(spread / 448.0).to_le_bytes());
                    block[4..].iter_mut().filter(|code| **code & 127 == 127).for_each(|code| *code -= 1);
                }
            }
        }
        let bytes = Bytes::new(bytes);
        GgmlWeight::new(kind, shape, bytes.slice(1..bytes.len())?).map(HostWeight::Ggml)
    }
}
