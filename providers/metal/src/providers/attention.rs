//! Writing to the paged cache, and attending to it.
//!
//! MLX has no paged kernel, so each sequence is one call of its attention kernel, on a slice of the cache where that
//! will do and on a gathered copy where not.

use std::rc::Rc;

use opsel_ops::extended::{LatentAttention, LatentAttentionArgs};
use opsel_ops::{
    Call, Feature, KvCache, PagedAttention, PagedAttentionArgs, Provider, ReshapeAndCache, ReshapeAndCacheArgs, Result,
    Sequence, Step,
};

use super::visibility::Visibility;
use super::{NAME, OnMlx, exact, select, upload_ids};
use crate::device::Mlx;
use crate::kv::Cache;
use crate::mlx::{Array, Mask, Scores, Selection};

impl<const GPU: bool> Provider<ReshapeAndCache> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ReshapeAndCacheArgs<'_>) -> Result<()> {
        store(call, [call.tensor(args.keys)?, call.tensor(args.values)?], args.cache, args.step)
    }
}

/// Writes keys and values to the slots of `step`.
pub(super) fn store<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    rows: [&Array; 2],
    cache: &KvCache,
    step: &Step,
) -> Result<()> {
    let (device, storage) = (call.device(), reserved(call, cache, step)?);
    let slots = call.per_step(step, cache.group(), || select(call, step.slot_mapping(cache.group())))?;
    device.note_write(&storage);
    storage.write(&device.stream, &slots, step.rows(), rows)
}

impl<const GPU: bool> Provider<PagedAttention> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;
    const FEATURES: &'static [Feature] = &[PagedAttention::SOFT_CAP, PagedAttention::SINKS];

    fn run(call: &Call<'_, Mlx<GPU>>, args: &PagedAttentionArgs<'_>) -> Result<Array> {
        let stream = &call.device().stream;
        let scores = Scores { scale: args.scale, soft_cap: args.soft_cap, sinks: exact(call, args.sinks)? };
        let queries = stream
            .reshape(call.tensor(args.queries)?, &[args.step.rows(), args.heads(), args.cache.layout().head_dim])?;
        let out = attend(call, &queries, args.cache, args.step, args.window, |queries, [keys, values], mask| {
            stream.attention([queries, &keys, &values], &scores, mask)
        })?;
        stream.reshape(&out, &[args.step.rows(), args.queries.cols()])
    }
}

impl<const GPU: bool> Provider<LatentAttention> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &LatentAttentionArgs<'_>) -> Result<Array> {
        let (stream, tokens, half) = (&call.device().stream, args.step.rows(), args.cache.layout().head_dim);
        let entries =
            stream.concatenate(&[call.tensor(args.latents)?.clone(), call.tensor(args.rope_keys)?.clone()], 1)?;
        let halves = [&stream.slice(&entries, 1, 0..half)?, &stream.slice(&entries, 1, half..2 * half)?];
        store(call, halves, args.cache, args.step)?;

        let by_head = |queries, size| stream.reshape(call.tensor(queries)?, &[tokens, args.heads(), size]);
        let queries = [by_head(args.queries, args.rank())?, by_head(args.rope_queries, args.rope_dim())?];
        let scores = Scores { scale: args.scale, soft_cap: None, sinks: None };
        let out =
            attend(call, &stream.concatenate(&queries, 2)?, args.cache, args.step, None, |queries, halves, mask| {
                let entries = stream.concatenate(&halves, 2)?;
                stream.attention([queries, &entries, &stream.slice(&entries, 2, 0..args.rank())?], &scores, mask)
            })?;
        stream.reshape(&out, &[tokens, args.queries.cols()])
    }
}

/// Gives `kernel` each sequence's `queries`, its keys and values, and its mask. The queries and the result are
/// `[tokens, heads, size]`, and the kernel has them with the heads first.
fn attend<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    queries: &Array,
    cache: &KvCache,
    step: &Step,
    window: Option<usize>,
    kernel: impl Fn(&Array, [Array; 2], &Mask) -> Result<Array>,
) -> Result<Array> {
    let (device, storage) = (call.device(), reserved(call, cache, step)?);
    let (stream, sequences) = (&device.stream, step.sequences());
    let views = call.per_step(step, (cache.group(), window), || {
        sequences.iter().map(|sequence| view(call, cache, sequence, window)).collect::<Result<Vec<_>>>()
    })?;
    let queries = stream.astype(queries, cache.layout().dtype)?;
    let attend = |(sequence, (slots, mask)): (&Sequence, &(Selection, Mask))| {
        let counter = match slots {
            Selection::Run(_) => &device.counters.attention_sliced,
            Selection::Indices(_) => &device.counters.attention_gathered,
        };
        counter.update(|count| count + 1);
        let queries = stream.transpose(&stream.slice(&queries, 0, sequence.rows())?)?;
        stream.transpose(&kernel(&queries, storage.read(stream, slots)?, mask)?)
    };
    let outputs = sequences.iter().zip(views.iter()).map(attend).collect::<Result<Vec<_>>>()?;
    device.narrow(&stream.concatenate(&outputs, 0)?)
}

/// The storage of `cache`, with room for every block that `step` names.
fn reserved<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, cache: &KvCache, step: &Step) -> Result<Rc<Cache>> {
    let storage = call.kv(cache)?.clone();
    storage.reserve(&call.device().stream, step.max_block(cache.group()).unwrap_or(0) as usize)?;
    Ok(storage)
}

/// The slots that `sequence` reads, and its mask over them, on the device.
fn view<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    cache: &KvCache,
    sequence: &Sequence,
    window: Option<usize>,
) -> Result<(Selection, Mask)> {
    let (table, positions) = (sequence.block_table(cache.group()), sequence.positions());
    let visible = |position: usize| window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1;
    let Visibility { slots, mask } = Visibility::new(table, cache.layout().block_size, positions.clone(), visible);
    let slots = match slots {
        Selection::Run(run) => Selection::Run(run),
        Selection::Indices(indices) => Selection::Indices(upload_ids(call, &indices)?),
    };
    let mask = match mask {
        Mask::All => Mask::All,
        Mask::Causal => Mask::Causal,
        Mask::Explicit(sees) => {
            call.count_upload(sees.len());
            Mask::Explicit(Array::of_bools(&sees, &[positions.len(), sees.len() / positions.len()])?)
        }
    };
    Ok((slots, mask))
}
