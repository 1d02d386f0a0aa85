//! The layout of the KV cache.
//!
//! Entries are f16. One head of one block holds its keys and then its values. Keys are `[head_dim, 16 tokens]`, a
//! token in each lane, and values are `[16 tokens, head_dim]`, so neither product of attention sums across lanes.
//! `head_dim` is padded with zeros to a multiple of 16.
//!
//! A block gets its memory when it is first written, from an arena that all layers share. Memory thus grows with use
//! and still lies on huge pages.

use std::fmt;

use half::f16;
use opsel_ops::{DType, Error, KvBlock, KvLayout, Result};

use crate::Cpu;
use crate::kv_f32::F32Blocks;
use crate::pages::{Arena, Region};
use crate::simd::{Halves, LANES, Portable, Simd, prefetch};

/// Tokens in a block.
pub(crate) const BLOCK: usize = LANES;

/// Fewer key elements than this are stored by the caller alone.
const SERIAL_STORE: usize = 1 << 10;

/// One layer's keys and values on the [`Cpu`]. A provider reads them in place with [`CpuKvCache::keys`] and
/// [`CpuKvCache::values`].
pub struct CpuKvCache {
    /// Each head's blocks, as far as the highest that has been written.
    heads: Vec<Vec<Option<Region>>>,
    /// What a block reads as until it is written.
    zeros: Region,
    pub(crate) layout: KvLayout,
    /// Vectors in one token's head.
    pub(crate) head_vectors: usize,
    /// In place of `heads`, when the model asks for f32.
    pub(crate) f32_blocks: Option<F32Blocks>,
}

impl CpuKvCache {
    pub(crate) fn new(layout: &KvLayout, arena: &Arena) -> Result<Self> {
        let (head_vectors, mut heads) = (layout.head_dim.div_ceil(LANES), Vec::new());
        heads
            .try_reserve_exact(layout.kv_heads)
            .map_err(|_| Error::input(format!("{layout:?} cannot fit in memory")))?;
        heads.resize_with(layout.kv_heads, Vec::new);
        let f32_blocks = (layout.dtype == DType::F32).then(|| F32Blocks::new(layout));
        // A vector of keys and one of values make a line.
        Ok(Self {
            heads,
            zeros: arena.take(head_vectors.saturating_mul(BLOCK))?,
            layout: *layout,
            head_vectors,
            f32_blocks,
        })
    }

    /// The keys and the values of one head in one block.
    #[inline(always)]
    pub(crate) fn block(&self, head: usize, block: usize) -> (&[Halves], &[Halves]) {
        let lines = self.heads[head].get(block).and_then(Option::as_ref).unwrap_or(&self.zeros).lines();
        bytemuck::must_cast_slice(lines).split_at(lines.len())
    }

    /// Stores each row of `[rows, kv_heads * head_dim]` keys and values in its slot. What exceeds f16 becomes NaN.
    pub(crate) fn store<S: Simd>(
        &mut self,
        s: S,
        cpu: &Cpu,
        slots: &[u32],
        keys: &[f32],
        values: &[f32],
    ) -> Result<()> {
        if let Some(blocks) = &mut self.f32_blocks {
            blocks.store(slots, keys, values);
            return Ok(());
        }
        for blocks in &mut self.heads {
            for block in slots.iter().map(|&slot| slot as usize / BLOCK) {
                if blocks.len() <= block {
                    blocks.resize_with(block + 1, || None);
                }
                if blocks[block].is_none() {
                    blocks[block] = Some(cpu.kv_arena().take(self.zeros.lines().len())?);
                }
            }
        }
        let KvLayout { kv_heads, head_dim, .. } = self.layout;
        let heads_per_task = if keys.len() < SERIAL_STORE { kv_heads } else { 1 };
        cpu.pool().for_each_chunk(&mut self.heads, heads_per_task, move |task, heads| {
            s.enter(
                #[inline(always)]
                || {
                    for (head, blocks) in (task * heads_per_task..).zip(heads) {
                        for (row, &slot) in slots.iter().enumerate() {
                            let Some(block) = &mut blocks[slot as usize / BLOCK] else {
                                unreachable!("given memory above")
                            };
                            let (block, start) =
                                (bytemuck::must_cast_slice_mut(block.lines_mut()), (row * kv_heads + head) * head_dim);
                            store_token(
                                s,
                                block,
                                slot as usize % BLOCK,
                                &keys[start..][..head_dim],
                                &values[start..][..head_dim],
                            );
                        }
                    }
                },
            );
        });
        Ok(())
    }

    pub(crate) fn read(&self, block: usize) -> KvBlock {
        let mut data = KvBlock::new(Vec::new(), Vec::new());
        for token in 0..BLOCK {
            for head in 0..self.layout.kv_heads {
                for (view, row) in
                    [(self.keys(block, head), &mut data.keys), (self.values(block, head), &mut data.values)]
                {
                    row.extend((0..self.layout.head_dim).map(|feature| view.get(token, feature)));
                }
            }
        }
        data
    }

    pub(crate) fn write(&mut self, cpu: &Cpu, block: usize, data: &KvBlock) -> Result<()> {
        let slots: [u32; BLOCK] = std::array::from_fn(|token| (block * BLOCK + token) as u32);
        self.store(Portable, cpu, &slots, &data.keys, &data.values)
    }
}

#[inline(always)]
fn store_token<S: Simd>(s: S, block: &mut [Halves], token: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = block.split_at_mut(block.len() / 2);
    // A key touches every line of its block, and stores would miss the cache one after another.
    keys.iter().step_by(2).for_each(|line| prefetch(line));
    for (from, to) in value.chunks(LANES).zip(&mut values[token * key.len().div_ceil(LANES)..]) {
        *to = narrow(s, from);
    }
    for (from, to) in key.chunks(LANES).zip(keys.as_chunks_mut::<LANES>().0) {
        let halves = narrow(s, from);
        for lane in 0..LANES {
            to[lane][token] = halves[lane];
        }
    }
}

/// A value past f16 must reach the logits. Clamped it would be a silent error, and as −∞ a key that is never seen.
#[inline(always)]
fn narrow<S: Simd>(s: S, values: &[f32]) -> Halves {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    /// Times this, a value of 2¹⁶ or more overflows f32.
    const PROBE: f32 = (1_u128 << 112) as f32;
    let (values, mut halves) = (s.load_some(values, 0.0), [0; LANES]);
    let probe = s.mul(values, s.splat(PROBE));
    s.store_f16(s.sub(s.min(s.splat(LIMIT), s.max(s.splat(-LIMIT), values)), s.sub(probe, probe)), &mut halves);
    halves
}

impl fmt::Debug for CpuKvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layout.fmt(f)
    }
}
