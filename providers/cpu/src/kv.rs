//! The layout of the KV cache.
//!
//! Entries are f16. Each head has its own run of blocks, so attention streams through memory, and a block holds its
//! keys and then its values. Keys are `[head_dim, 16 tokens]`, a token in each lane; values are `[16 tokens, head_dim]`.
//! Neither product of attention then sums across lanes. `head_dim` is padded with zeros to a multiple of 16.

use std::fmt;
use std::ops::Range;

use half::f16;
use memmap2::MmapMut;
use opsel_ops::{Error, KvBlock, KvLayout, Result};

use crate::pages;
use crate::simd::{Halves, LANES, Portable, Simd};

/// Tokens in a block.
pub(crate) const BLOCK: usize = LANES;

/// One layer's keys and values on the [`Cpu`](crate::Cpu). Memory is committed as blocks are first written.
pub struct CpuKvCache {
    memory: MmapMut,
    pub(crate) layout: KvLayout,
    /// Vectors in one token's head.
    pub(crate) head_vectors: usize,
}

impl CpuKvCache {
    pub(crate) fn new(layout: &KvLayout) -> Result<Self> {
        let head_vectors = layout.head_dim.div_ceil(LANES);
        let factors = [layout.kv_heads, layout.blocks, head_vectors];
        let bytes = factors.into_iter().try_fold(2 * BLOCK * size_of::<Halves>(), usize::checked_mul);
        let bytes = bytes.ok_or_else(|| Error::input(format!("a KV cache of {layout:?} cannot fit in memory")))?;
        Ok(Self { memory: pages::map(bytes, "a KV cache")?, layout: *layout, head_vectors })
    }

    #[inline(always)]
    fn span(&self, head: usize, block: usize) -> Range<usize> {
        let len = 2 * BLOCK * self.head_vectors;
        let start = (head * self.layout.blocks + block) * len;
        start..start + len
    }

    /// The keys and the values of one head in one block.
    #[inline(always)]
    pub(crate) fn block(&self, head: usize, block: usize) -> (&[Halves], &[Halves]) {
        bytemuck::cast_slice(&self.memory)[self.span(head, block)].split_at(BLOCK * self.head_vectors)
    }

    /// Stores one token's `[kv_heads, head_dim]` key and value. What exceeds f16 saturates.
    #[inline(always)]
    pub(crate) fn store<S: Simd>(&mut self, s: S, slot: usize, key: &[f32], value: &[f32]) {
        let (head_dim, vectors, token) = (self.layout.head_dim, self.head_vectors, slot % BLOCK);
        for (head, (key, value)) in key.chunks(head_dim).zip(value.chunks(head_dim)).enumerate() {
            let span = self.span(head, slot / BLOCK);
            let (keys, values) = bytemuck::cast_slice_mut(&mut self.memory)[span].split_at_mut(BLOCK * vectors);
            for (from, to) in value.chunks(LANES).zip(&mut values[token * vectors..]) {
                *to = narrow(s, from);
            }
            for (from, to) in key.chunks(LANES).zip(keys.as_chunks_mut::<LANES>().0) {
                for (half, feature) in narrow(s, from).into_iter().zip(to) {
                    feature[token] = half;
                }
            }
        }
    }

    pub(crate) fn read(&self, block: usize) -> KvBlock {
        let mut data = KvBlock::new(Vec::new(), Vec::new());
        let (features, widen) = (0..self.layout.head_dim, |bits| f16::from_bits(bits).to_f32());
        for token in 0..BLOCK {
            for head in 0..self.layout.kv_heads {
                let (keys, values) = self.block(head, block);
                let values = values[token * self.head_vectors..].as_flattened();
                data.keys.extend(features.clone().map(|feature| widen(keys[feature][token])));
                data.values.extend(features.clone().map(|feature| widen(values[feature])));
            }
        }
        data
    }

    pub(crate) fn write(&mut self, block: usize, data: &KvBlock) {
        let width = self.layout.width();
        for (slot, (key, value)) in (block * BLOCK..).zip(data.keys.chunks(width).zip(data.values.chunks(width))) {
            self.store(Portable, slot, key, value);
        }
    }
}

#[inline(always)]
fn narrow<S: Simd>(s: S, values: &[f32]) -> Halves {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    let mut halves = [0; LANES];
    s.store_f16(s.min(s.splat(LIMIT), s.max(s.splat(-LIMIT), s.load_some(values, 0.0))), &mut halves);
    halves
}

impl fmt::Debug for CpuKvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}
