//! Writing to the paged cache, and attending to it.
//!
//! MLX has no paged kernel, so each sequence is one call of its attention kernel, on a slice of the cache where that
//! will do and on a gathered copy where not.

use std::rc::Rc;

use opsel_ops::{
    Call, KvCache, PagedAttention, PagedAttentionArgs, Provider, ReshapeAndCache, ReshapeAndCacheArgs, Result,
    Sequence, Step,
};

use super::visibility::Visibility;
use super::{NAME, OnMlx, select, upload_ids};
use crate::device::Mlx;
use crate::kv::Cache;
use crate::mlx::{Array, Mask, Selection};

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

    fn run(call: &Call<'_, Mlx<GPU>>, args: &PagedAttentionArgs<'_>) -> Result<Array> {
        let (device, cache) = (call.device(), reserved(call, args.cache, args.step)?);
        let (stream, sequences, tokens) = (&device.stream, args.step.sequences(), args.step.rows());
        let views = call.per_step(args.step, (args.cache.group(), args.window), || {
            sequences.iter().map(|sequence| view(call, args, sequence)).collect::<Result<Vec<_>>>()
        })?;

        let layout = args.cache.layout();
        let queries = stream.astype(call.tensor(args.queries)?, layout.dtype)?;
        let queries = stream.reshape(&queries, &[tokens, args.heads(), layout.head_dim])?;
        let attend = |(sequence, (slots, mask)): (&Sequence, &(Selection, Mask))| {
            let counter = match slots {
                Selection::Run(_) => &device.counters.attention_sliced,
                Selection::Indices(_) => &device.counters.attention_gathered,
            };
            counter.update(|count| count + 1);
            let queries = stream.transpose(&stream.slice(&queries, 0, sequence.rows())?)?;
            let [keys, values] = cache.read(stream, slots)?;
            stream.transpose(&stream.attention([&queries, &keys, &values], args.scale, mask)?)
        };
        let outputs = sequences.iter().zip(views.iter()).map(attend).collect::<Result<Vec<_>>>()?;
        stream.reshape(&stream.astype(&stream.concatenate(&outputs, 0)?, device.dtype)?, &[tokens, args.queries.cols()])
    }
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
    args: &PagedAttentionArgs<'_>,
    sequence: &Sequence,
) -> Result<(Selection, Mask)> {
    let (table, positions) = (sequence.block_table(args.cache.group()), sequence.positions());
    let Visibility { slots, mask } =
        Visibility::new(table, args.step.block_size(), positions.clone(), |position| args.visible(position));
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
