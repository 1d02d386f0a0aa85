//! The ops of latent attention, written apart from their references, with their planted faults.

use opsel_ops::extended::*;
use opsel_ops::*;

use crate::device::Rig;
use crate::faults::*;
use crate::kernels::*;

plant! { FAULTS:
    FirstHeadsWeight = "heads-all-use-first-weight" in HeadMatmul on "tiny-deepseek-v3";
    RopeDropped = "latent-scores-without-rope" in LatentAttention on "tiny-deepseek-v3";
    AttendsBeforeStoring = "latent-misses-its-own-token" in LatentAttention on "tiny-deepseek-v3";
}

register_provider!(Kernels<Honest>: HeadMatmul, LatentAttention);

provide!(HeadMatmul -> HostTensor, |call, args| {
    let (shape, heads, mut out) = (args.head_shape(), args.weights.len(), Vec::new());
    for (index, x) in call.tensor(args.x)?.floats().chunks(shape.cols()).enumerate() {
        let weight = call.weight(&args.weights[if is::<F, FirstHeadsWeight>() { 0 } else { index % heads }])?;
        out.extend(weight.chunks(shape.cols()).map(|row| dot(x, row)));
    }
    call.device().store(Shape::new(args.x.rows(), heads * shape.rows()), out)
});

provide!(LatentAttention -> HostTensor, |call, args| {
    let (queries, rope_queries) = (call.tensor(args.queries)?.floats(), call.tensor(args.rope_queries)?.floats());
    let (latents, rope_keys) = (call.tensor(args.latents)?.floats(), call.tensor(args.rope_keys)?.floats());
    let (mut cache, heads, rank, rope_dim) = (call.kv_mut(args.cache)?, args.heads(), args.rank(), args.rope_dim());
    let (KvLayout { block_size, head_dim: half, .. }, mut out) = (cache.layout, Vec::new());
    for sequence in args.step.sequences() {
        let start = |position| sequence.block_table(args.cache.group()).slot(position, block_size) * half;
        let stored = |at| [&cache.keys[start(at)..][..half], &cache.values[start(at)..][..half]].concat();
        let mut entries: Vec<_> = (0..sequence.positions().start).map(stored).collect();
        for (row, position) in sequence.rows().zip(sequence.positions()) {
            let entry = [&latents[row * rank..][..rank], &rope_keys[row * rope_dim..][..rope_dim]].concat();
            cache.keys[start(position)..][..half].copy_from_slice(&entry[..half]);
            cache.values[start(position)..][..half].copy_from_slice(&entry[half..]);
            entries.push(entry);
            let seen = &entries[..(entries.len() - usize::from(is::<F, AttendsBeforeStoring>())).max(1)];
            for head in row * heads..(row + 1) * heads {
                let rope_query = &rope_queries[head * rope_dim..][..if is::<F, RopeDropped>() { 0 } else { rope_dim }];
                let score = |entry: &Vec<f32>| dot(&queries[head * rank..][..rank], entry) + dot(rope_query, &entry[rank..]);
                let scores: Vec<_> = seen.iter().map(|entry| args.scale * score(entry)).collect();
                let top = scores.iter().copied().fold(f32::MIN, f32::max);
                let total: f32 = scores.iter().map(|score| (score - top).exp()).sum();
                let weights: Vec<_> = scores.iter().map(|score| call.device().dtype.round((score - top).exp() / total)).collect();
                out.extend((0..rank).map(|i| seen.iter().zip(&weights).map(|(entry, w)| w * entry[i]).sum::<f32>()));
            }
        }
    }
    call.device().store(args.queries.shape(), out)
});
