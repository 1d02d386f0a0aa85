//! Reading the KV cache in place.

use half::f16;

use crate::CpuKvCache;
use crate::kv::BLOCK;
use crate::simd::LANES;

/// The elements behind a [`KvView`], in the cache's own type.
#[derive(Clone, Copy, Debug)]
pub enum KvElements<'a> {
    /// Of an ordinary cache.
    F16(&'a [f16]),
    /// Of a model that asks for `f32`.
    F32(&'a [f32]),
}

/// The keys or the values of one head in one block, where they lie in the cache.
///
/// [`KvView::get`] reads one element. A faster kernel takes the [elements](KvView::elements) and the
/// [strides](KvView::strides), one of which is always 1.
///
/// ```
/// use opsel_cpu::CpuKvCache;
/// use opsel_ops::BlockTable;
///
/// /// The product of a query with a sequence's key at `position`. A provider gets `cache` from `Call::kv`.
/// fn score(cache: &CpuKvCache, table: &BlockTable, position: usize, kv_head: usize, query: &[f32]) -> f32 {
///     let slot = table.slot(position, CpuKvCache::BLOCK_SIZE);
///     let keys = cache.keys(slot / CpuKvCache::BLOCK_SIZE, kv_head);
///     query.iter().enumerate().map(|(feature, q)| q * keys.get(slot % CpuKvCache::BLOCK_SIZE, feature)).sum()
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct KvView<'a> {
    elements: KvElements<'a>,
    strides: [usize; 2],
}

impl<'a> KvView<'a> {
    /// The cache's own memory. It may also hold padding and other heads.
    #[inline]
    pub fn elements(&self) -> KvElements<'a> {
        self.elements
    }

    /// How many elements lie from one token to the next, and from one feature to the next.
    #[inline]
    pub fn strides(&self) -> [usize; 2] {
        self.strides
    }

    /// One feature of the block's `token`th token.
    ///
    /// # Panics
    /// It may, when the block has no such token or the head no such feature.
    #[inline]
    pub fn get(&self, token: usize, feature: usize) -> f32 {
        let at = token * self.strides[0] + feature * self.strides[1];
        match self.elements {
            KvElements::F16(elements) => elements[at].to_f32(),
            KvElements::F32(elements) => elements[at],
        }
    }
}

impl CpuKvCache {
    /// Tokens in a block.
    pub const BLOCK_SIZE: usize = BLOCK;

    /// The keys of one KV head in one block. A slot that its sequence has not written may hold anything, even a NaN.
    ///
    /// # Panics
    /// When the cache has no such head.
    #[inline]
    pub fn keys(&self, block: usize, head: usize) -> KvView<'_> {
        match &self.f32_blocks {
            Some(blocks) => self.f32_view(&blocks.block(block).keys, head),
            None => f16_view(self.block(head, block).0, [1, BLOCK]),
        }
    }

    /// The values, as [`CpuKvCache::keys`] gives the keys.
    #[inline]
    pub fn values(&self, block: usize, head: usize) -> KvView<'_> {
        match &self.f32_blocks {
            Some(blocks) => self.f32_view(&blocks.block(block).values, head),
            None => f16_view(self.block(head, block).1, [self.head_vectors * LANES, 1]),
        }
    }

    #[inline]
    fn f32_view<'a>(&self, rows: &'a [f32], head: usize) -> KvView<'a> {
        assert!(head < self.layout.kv_heads, "no head {head} in {self:?}");
        KvView { elements: KvElements::F32(&rows[head * self.layout.head_dim..]), strides: [self.layout.width(), 1] }
    }
}

#[inline]
fn f16_view(vectors: &[[u16; LANES]], strides: [usize; 2]) -> KvView<'_> {
    KvView { elements: KvElements::F16(bytemuck::must_cast_slice(vectors)), strides }
}
