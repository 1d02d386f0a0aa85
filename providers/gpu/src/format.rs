//! How the rows of a weight lie on the device. They keep their stored width.
//!
//! Blocks of 18 or 210 bytes cannot be read in aligned loads. So a quantised row first holds the *wide* part of each
//! block, a multiple of 16 bytes, and then the *narrow* rest of each. `kernels/formats.wgsl` reads them.

use std::ops::Range;

use opsel_ops::{DType, GgmlType, HostWeight};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    Dense(DType),
    Affine { bits: usize, group_size: usize, scales: DType },
    Ggml(GgmlType),
}

/// A format, as the kernels' templates see it.
#[derive(Serialize)]
pub struct Layout {
    kind: String,
    /// Elements in a block.
    block_len: usize,
    /// A block's wide bytes.
    wide: usize,
    /// The narrow bytes that this many blocks have between them.
    narrow: usize,
    blocks_sharing: usize,
    scales: Option<String>,
    /// Sixteen signed bytes.
    levels: Option<[u32; 4]>,
}

/// The wide bytes of a block, for each type that the kernels read.
pub fn wide_part(kind: GgmlType) -> Option<Range<usize>> {
    use GgmlType::*;
    let end = kind.block_bytes();
    match kind {
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL | MXFP4 => Some(end - 16..end),
        Q8_0 | FP8 => Some(end - 32..end),
        IQ4_XS => Some(end - 128..end),
        Q2_K | Q3_K | Q4_K | Q5_K | Q6_K => Some(0..end - end % 16),
        _ => None,
    }
}

impl Format {
    pub const F32: Self = Self::Dense(DType::F32);

    /// The format that keeps `weight` as it is stored, or `f32` for one that the kernels do not know.
    pub fn of(weight: &HostWeight) -> Self {
        match weight {
            HostWeight::Dense(tensor) => Self::Dense(tensor.dtype()),
            HostWeight::Affine(it) => {
                Self::Affine { bits: it.bits(), group_size: it.group_size(), scales: it.scales().dtype() }
            }
            HostWeight::Ggml(ggml) if wide_part(ggml.kind()).is_some() => Self::Ggml(ggml.kind()),
            _ => Self::F32,
        }
    }

    pub fn layout(self) -> Layout {
        let plain = |kind: String, block_len, wide, narrow| Layout {
            kind,
            block_len,
            wide,
            narrow,
            blocks_sharing: 1,
            scales: None,
            levels: None,
        };
        match self {
            Self::Dense(dtype) => plain(dtype.to_string(), 1, dtype.size(), 0),
            Self::Affine { bits, group_size, scales } => Layout {
                blocks_sharing: group_size / 32,
                scales: Some(scales.to_string()),
                ..plain("affine".into(), 32, 4 * bits, 2 * scales.size())
            },
            Self::Ggml(kind) => {
                let (wide, levels) = (wide_part(kind).map_or(0, |wide| wide.len()), kind.levels().copied());
                let layout = plain(kind.to_string(), kind.block_len(), wide, kind.block_bytes() - wide);
                Layout { levels: levels.map(bytemuck::cast), ..layout }
            }
        }
    }

    /// The elements that a lane unpacks at once.
    pub fn unit(self) -> usize {
        if matches!(self, Self::Dense(_)) { 8 } else { 32 }
    }

    pub fn row_bytes(self, cols: usize) -> usize {
        let Layout { block_len, wide, narrow, blocks_sharing, .. } = self.layout();
        let blocks = cols.next_multiple_of(self.unit()) / block_len;
        (blocks * wide + blocks / blocks_sharing * narrow).next_multiple_of(16)
    }

    /// Writes one row of `weight`, of which this is the format, over zeros.
    pub fn pack(self, weight: &HostWeight, row: usize, out: &mut [u8]) {
        fn row_of(tensor: &opsel_ops::HostTensor, row: usize) -> &[u8] {
            let len = tensor.shape().cols() * tensor.dtype().size();
            &tensor.bytes()[row * len..][..len]
        }
        let mut free = out;
        let mut push = |bytes: &[u8]| {
            let (used, rest) = std::mem::take(&mut free).split_at_mut(bytes.len());
            used.copy_from_slice(bytes);
            free = rest;
        };
        match (weight, self) {
            (HostWeight::Dense(tensor), _) => push(row_of(tensor, row)),
            (HostWeight::Affine(affine), Self::Affine { scales, .. }) => {
                push(row_of(affine.codes(), row));
                let [scales, biases] =
                    [affine.scales(), affine.biases()].map(|it| row_of(it, row).chunks(scales.size()));
                scales.zip(biases).flat_map(<[_; 2]>::from).for_each(push);
            }
            (HostWeight::Ggml(ggml), Self::Ggml(kind)) => {
                let (blocks, wide) = (ggml.blocks(row), wide_part(kind).unwrap_or_default());
                let blocks = blocks.chunks(kind.block_bytes());
                blocks.clone().for_each(|block| push(&block[wide.clone()]));
                blocks.flat_map(|block| [&block[..wide.start], &block[wide.end..]]).for_each(push);
            }
            _ => {
                let mut values = vec![0.0; weight.shape().cols()];
                weight.read_row(row, &mut values);
                push(bytemuck::cast_slice(&values));
            }
        }
    }
}
