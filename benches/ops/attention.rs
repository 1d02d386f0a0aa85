//! Paged attention by depth. Decoding counts the bytes of keys and values; for prefill an "elem" is a FLOP.

use std::ops::Range;

use criterion::{Criterion, SamplingMode, Throughput};
use opsel_ops::*;

use crate::inputs::{self, WORKING_SET};

/// Name, heads, KV heads and head size.
const SHAPES: [(&str, usize, usize, usize); 2] = [("smollm2-135m", 9, 3, 64), ("mistral-7b", 32, 8, 128)];

fn step(context: &Context, positions: Range<usize>) -> Result<Step> {
    let table = BlockTable::new(0, (0..positions.end.div_ceil(context.kv_block_size()) as u32).collect());
    let sequence = Sequence::new(vec![0; positions.len()], positions.start).with_block_tables(vec![table]);
    Step::new(vec![sequence], context.kv_block_size())
}

fn filled_caches(context: &Context, count: usize, tokens: usize, heads: usize, dim: usize) -> Result<Vec<KvCache>> {
    let (site, step) = (context.site::<ReshapeAndCache>("bench")?, step(context, 0..tokens)?);
    let rows = inputs::activations(context, tokens, heads * dim)?;
    let fill = |_| {
        let cache = context.kv_cache(context.kv_dtype(), tokens.div_ceil(context.kv_block_size()), heads, dim, 0)?;
        site.call(ReshapeAndCacheArgs::new(&rows, &rows, &cache, &step))?;
        Ok(cache)
    };
    (0..count).map(fill).collect()
}

pub fn bench(criterion: &mut Criterion, context: &Context) -> Result<()> {
    let site = context.site::<PagedAttention>("bench")?;
    for (name, heads, kv_heads, head_dim) in SHAPES {
        let mut group = criterion.benchmark_group(format!("attention/{name}"));
        group.sampling_mode(SamplingMode::Flat).sample_size(10);
        for (rows, depth) in [(1, 128), (1, 512), (1, 2048), (1, 8192), (512, 512), (512, 2048)] {
            let step = step(context, depth - rows..depth)?;
            let queries = inputs::activations(context, rows, heads * head_dim)?;
            let bytes = 2 * depth * kv_heads * head_dim * context.kv_dtype().size();
            let flops = 4 * heads * head_dim * (depth - rows + 1..=depth).sum::<usize>();
            let (mut caches, mut turn) = (None, 0);
            group.throughput(match rows {
                1 => Throughput::BytesDecimal(bytes as u64),
                _ => Throughput::Elements(flops as u64),
            });
            group.bench_function(format!("rows={rows}/depth={depth}"), |b| {
                let count = WORKING_SET.div_ceil(bytes);
                let caches =
                    caches.get_or_insert_with(|| filled_caches(context, count, depth, kv_heads, head_dim).unwrap());
                b.iter(|| {
                    turn = (turn + 1) % count;
                    site.call(PagedAttentionArgs::new(&queries, &caches[turn], &step, 0.125)).unwrap()
                });
            });
        }
    }
    Ok(())
}
