use std::collections::BTreeMap;

use super::PREFILL_TOKENS;
use crate::conformance::{Case, Paging, Tolerance};
use crate::{Cost, Error, Host, KvCache, Op, Result, Shape, Step, Tensor};

/// Writes row `i` of the keys and values to slot `slot_mapping[i]` of the cache. No other slot changes.
pub struct ReshapeAndCache;

/// The arguments of [`ReshapeAndCache`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ReshapeAndCacheArgs<'a> {
    /// `[tokens, kv_heads * head_dim]`.
    pub keys: &'a Tensor,
    /// The same shape.
    pub values: &'a Tensor,
    /// The layer's cache.
    pub cache: &'a KvCache,
    /// Gives the slots, for the cache's group.
    pub step: &'a Step,
}

impl<'a> ReshapeAndCacheArgs<'a> {
    /// Stores this step's `keys` and `values` in `cache`.
    pub fn new(keys: &'a Tensor, values: &'a Tensor, cache: &'a KvCache, step: &'a Step) -> Self {
        Self { keys, values, cache, step }
    }

    /// The slot of each row. No two are equal.
    #[inline]
    pub fn slot_mapping(&self) -> &'a [u32] {
        self.step.slot_mapping(self.cache.group())
    }
}

impl Op for ReshapeAndCache {
    const NAME: &'static str = "ReshapeAndCache";
    type Args<'a> = ReshapeAndCacheArgs<'a>;
    type Output = ();
    crate::exportable!(ReshapeAndCacheArgs { keys, values, cache, step });

    #[inline]
    fn validate(args: &ReshapeAndCacheArgs<'_>) -> Result<()> {
        let expected = Shape::new(args.step.rows(), args.cache.layout().width());
        for (argument, tensor) in [("keys", args.keys), ("values", args.values)] {
            if tensor.float_shape(argument)? != expected {
                return Err(Error::shape(argument, tensor.shape(), expected));
            }
        }
        args.cache.check_step(args.step)
    }

    fn reference(args: &ReshapeAndCacheArgs<'_>, host: &mut Host<'_>) -> Result<()> {
        let (keys, values) = (host.tensor(args.keys)?, host.tensor(args.values)?);
        store(host, args.cache, args.step, &keys.floats(), &values.floats())
    }

    fn cost(args: &ReshapeAndCacheArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::reading(&[args.keys, args.values]).with_kv(args.cache, args.keys.rows()))
    }

    fn tolerance(_: &ReshapeAndCacheArgs<'_>) -> Tolerance {
        Tolerance::KV_STORE
    }

    fn cases() -> Vec<Case> {
        let case = |name, kv_heads, head_dim, spans| grouped_case(name, vec![Paging::new(kv_heads, head_dim)], spans);
        let (plain, windowed) = (Paging::new(2, 64), Paging { group: 1, window: Some(8), ..Paging::new(2, 64) });
        vec![
            case("first-slot", 1, 1, |_| vec![(0, 1)]),
            case("inside-a-block", 3, 24, |_| vec![(3, 5)]),
            case("whole-block", 2, 32, |block| vec![(block, block)]),
            case("wide-head", 1, 256, |_| vec![(3, 5)]).real_shape(),
            case("block-ends", 2, 64, |block| vec![(block - 1, 1), (block, 1), (0, 1), (block + 1, 1)]),
            grouped_case("contiguous", vec![Paging { contiguous: true, ..plain }], |block| {
                vec![(block - 1, block + 7)]
            }),
            grouped_case("two-groups", vec![plain, windowed], |block| vec![(block + 9, 7), (2 * block + 8, 1)]),
            grouped_case("asks-for-f32", vec![Paging { widest: true, ..Paging::new(3, 24) }], |block| {
                vec![(block - 1, block + 7), (3, 1)]
            }),
            case("decode", 3, 64, |block| vec![(block + 5, 1)]).real_shape(),
            case("prefill-33", 3, 64, |_| vec![(0, 33)]).real_shape(),
            case("ragged", 3, 64, |block| vec![(block - 1, 2 * block + 3), (7, 1), (0, 31)]).real_shape(),
            case("decode", 8, 128, |block| vec![(2 * block - 1, 1)]).real_shape(),
            case("chunk", 8, 128, |_| vec![(5, 40)]).real_shape(),
            case("ragged", 4, 96, |_| vec![(0, 5), (70, 1)]).real_shape(),
            case("prefill-512", 64, 128, |_| vec![(0, PREFILL_TOKENS)]).real_shape().large(),
        ]
    }
}

/// Writes each row of `keys` and `values` to its slot.
pub(super) fn store(host: &mut Host<'_>, cache: &KvCache, step: &Step, keys: &[f32], values: &[f32]) -> Result<()> {
    let (block_size, width) = (cache.layout().block_size, cache.layout().width());
    let mut by_block = BTreeMap::<usize, Vec<_>>::new();
    for (row, &slot) in step.slot_mapping(cache.group()).iter().enumerate() {
        by_block.entry(slot as usize / block_size).or_default().push((row, slot as usize % block_size));
    }
    for (block, rows) in by_block {
        let mut data = host.read_kv(cache, block)?;
        for (row, offset) in rows {
            data.keys[offset * width..][..width].copy_from_slice(&keys[row * width..][..width]);
            data.values[offset * width..][..width].copy_from_slice(&values[row * width..][..width]);
        }
        host.write_kv(cache, block, data)?;
    }
    Ok(())
}

/// One step that writes to each KV group in turn. `spans` gives each sequence's first position and number of tokens,
/// from the block size.
fn grouped_case(name: &str, groups: Vec<Paging>, spans: fn(usize) -> Vec<(usize, usize)>) -> Case {
    let Paging { kv_heads, head_dim, .. } = groups[0];
    Case::new(format!("h{kv_heads}-d{head_dim}-{name}"), move |trial| {
        let ((groups, step), width) =
            (trial.caches_to_write(&groups, &spans(trial.block_size()))?, kv_heads * head_dim);
        let (keys, values) = (trial.tensor(step.rows(), width, 1.0)?, trial.tensor(step.rows(), width, 1.0)?);
        let mut args = groups.iter().map(|group| ReshapeAndCacheArgs::new(&keys, &values, &group.cache, &step));
        args.try_for_each(|args| trial.check::<ReshapeAndCache>(args))
    })
}

crate::register_op!(ReshapeAndCache);
