//! Keys and values in `f32`, and attention over them, for a model that `f16` would change.

use opsel_ops::{KvBlock, KvLayout, PagedAttentionArgs};

use crate::Cpu;
use crate::kernels::extended::{add_scaled, soft_cap};
use crate::kv::BLOCK;
use crate::simd::{LANES, Simd};

/// The blocks that have been written, in their logical order.
pub(crate) struct F32Blocks {
    blocks: Vec<Option<KvBlock>>,
    /// What a block reads as until it is written.
    zeros: KvBlock,
}

impl F32Blocks {
    pub(crate) fn new(layout: &KvLayout) -> Self {
        Self { blocks: Vec::new(), zeros: KvBlock::filled(layout, 0.0) }
    }

    #[inline(always)]
    pub(crate) fn block(&self, block: usize) -> &KvBlock {
        self.blocks.get(block).and_then(Option::as_ref).unwrap_or(&self.zeros)
    }

    pub(crate) fn store(&mut self, slots: &[u32], keys: &[f32], values: &[f32]) {
        let width = self.zeros.keys.len() / BLOCK;
        for (&slot, (key, value)) in slots.iter().zip(keys.chunks(width).zip(values.chunks(width))) {
            let (block, start) = (slot as usize / BLOCK, slot as usize % BLOCK * width);
            if self.blocks.len() <= block {
                self.blocks.resize(block + 1, None);
            }
            let block = self.blocks[block].get_or_insert_with(|| self.zeros.clone());
            block.keys[start..][..width].copy_from_slice(key);
            block.values[start..][..width].copy_from_slice(value);
        }
    }

    /// A task for each head of each token, with a softmax that is rescaled block by block.
    pub(crate) fn attend<S: Simd>(
        &self,
        s: S,
        cpu: &Cpu,
        args: &PagedAttentionArgs<'_>,
        queries: &[f32],
        sinks: Option<&[f32]>,
        out: &mut [f32],
    ) {
        let cap = args.soft_cap;
        let (layout, heads, factor) = (*args.cache.layout(), args.heads(), args.scale);
        let (width, head_dim) = (layout.width(), layout.head_dim);
        let mut tokens = Vec::new();
        for sequence in args.step.sequences() {
            let table = sequence.block_table(args.cache.group());
            tokens.extend(sequence.positions().map(|position| (table, args.visible(position))));
        }
        cpu.pool().for_each_chunk(out, head_dim, |task, out| {
            let ((table, visible), query) = (&tokens[task / heads], &queries[task * head_dim..][..head_dim]);
            let head_start = task % heads / (heads / layout.kv_heads) * head_dim;
            s.enter(
                #[inline(always)]
                || {
                    let (mut top, mut total) = (f32::MIN, 0.0);
                    out.fill(0.0);
                    for index in visible.start / BLOCK..visible.end.div_ceil(BLOCK) {
                        let (block, first) =
                            (self.block(table.blocks()[index - table.first()] as usize), index * BLOCK);
                        let seen = visible.start.saturating_sub(first)..BLOCK.min(visible.end - first);
                        let mut weights = [f32::NEG_INFINITY; BLOCK];
                        for token in seen.clone() {
                            weights[token] = factor * dot(s, query, &block.keys[token * width + head_start..]);
                        }
                        if let Some(cap) = cap {
                            s.store_some(
                                soft_cap(s, s.load_some(&weights[seen.clone()], 0.0), cap),
                                &mut weights[seen.clone()],
                            );
                        }
                        let scores = s.load(&weights);
                        let earlier = top;
                        top = s.reduce_max(s.max(s.splat(top), scores));
                        let (fade, exponentials) = ((earlier - top).exp(), s.exp(s.sub(scores, s.splat(top))));
                        s.store(exponentials, &mut weights);
                        total = total * fade + s.reduce_sum(exponentials);
                        rescale(out, fade);
                        for token in seen {
                            add_scaled(s, &block.values[token * width + head_start..], weights[token], out);
                        }
                    }
                    rescale(out, 1.0 / (total + sinks.map_or(0.0, |sinks| (sinks[task % heads] - top).exp())));
                },
            );
        });
    }
}

#[inline(always)]
fn rescale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

/// The product of `a` with the start of `b`.
#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sums = s.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b[..a.len()].chunks(LANES)) {
        sums = s.mul_add(s.load_some(a, 0.0), s.load_some(b, 0.0), sums);
    }
    s.reduce_sum(sums)
}
