use super::{FusedOp, Parts};
use crate::conformance::{Case, Paging, Trial};
use crate::ops::PREFILL_TOKENS;
use crate::{
    Cost, Error, Host, KvCache, ReshapeAndCache, ReshapeAndCacheArgs, Result, RmsNorm, RmsNormArgs, RopeFrequencies,
    RopeFromCache, RopeFromCacheArgs, RopeNeox, RopeNeoxArgs, Step, Tensor, Weight,
};

/// The optional [`RmsNorm`] of each head of the queries and then of the keys, RoPE on both, and [`ReshapeAndCache`] of
/// the keys and values. It returns the queries.
pub struct RotateAndCache;

/// Where RoPE's angles come from.
#[derive(Clone, Copy, Debug)]
pub enum Angles<'a> {
    /// The table of [`RopeFromCache`].
    Table(&'a Tensor),
    /// The frequencies of [`RopeNeox`].
    Direct(&'a RopeFrequencies),
}

/// The arguments of [`RotateAndCache`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RotateAndCacheArgs<'a> {
    /// `[tokens, heads * head_dim]`.
    pub queries: &'a Tensor,
    /// `[tokens, kv_heads * head_dim]`.
    pub keys: &'a Tensor,
    /// The same shape.
    pub values: &'a Tensor,
    /// The norms' weights for queries and for keys, each `[1, head_dim]`.
    pub norms: Option<(&'a Weight, &'a Weight)>,
    /// The epsilon of both norms.
    pub epsilon: f32,
    /// The angles, for whole heads.
    pub angles: Angles<'a>,
    /// The layer's cache, which gives `head_dim`.
    pub cache: &'a KvCache,
    /// Gives the positions and the slots.
    pub step: &'a Step,
}

impl<'a> RotateAndCacheArgs<'a> {
    /// Rotates and stores, with no norms.
    pub fn new(
        [queries, keys, values]: [&'a Tensor; 3],
        angles: Angles<'a>,
        cache: &'a KvCache,
        step: &'a Step,
    ) -> Self {
        Self { queries, keys, values, norms: None, epsilon: 0.0, angles, cache, step }
    }

    /// Normalises each head first.
    pub fn with_norms(self, queries: &'a Weight, keys: &'a Weight, epsilon: f32) -> Self {
        Self { norms: Some((queries, keys)), epsilon, ..self }
    }
}

impl FusedOp for RotateAndCache {
    const NAME: &'static str = "RotateAndCache";
    type Args<'a> = RotateAndCacheArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RotateAndCacheArgs { queries, keys, values, norms, epsilon, angles, cache, step });

    #[inline]
    fn decompose(args: &RotateAndCacheArgs<'_>, parts: &mut Parts<'_, '_>) -> Result<Tensor> {
        let head_dim = args.cache.layout().head_dim;
        let rotated = match args.angles {
            Angles::Table(table) => table.cols(),
            Angles::Direct(frequencies) => frequencies.head_dim(),
        };
        if rotated != head_dim || args.norms.is_some_and(|(q, k)| [q, k].iter().any(|it| it.shape().cols() != head_dim))
        {
            return Err(Error::input(format!("the angles and the norms must each span one head of {head_dim}")));
        }
        let mut norm = |x, weight| parts.call::<RmsNorm>(RmsNormArgs::new(x, weight, args.epsilon));
        let normed = match args.norms {
            Some((queries, keys)) => Some((norm(args.queries, queries)?, norm(args.keys, keys)?)),
            None => None,
        };
        let (queries, keys) = normed.as_ref().map_or((args.queries, args.keys), |(queries, keys)| (queries, keys));
        let mut rotate = |x| match args.angles {
            Angles::Table(table) => parts.call::<RopeFromCache>(RopeFromCacheArgs::new(x, table, args.step)),
            Angles::Direct(frequencies) => parts.call::<RopeNeox>(RopeNeoxArgs::new(x, frequencies, args.step)),
        };
        let (queries, keys) = (rotate(queries)?, rotate(keys)?);
        parts.call::<ReshapeAndCache>(ReshapeAndCacheArgs::new(&keys, args.values, args.cache, args.step))?;
        Ok(queries)
    }

    fn cost(args: &RotateAndCacheArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        let mut tensors = vec![args.queries, args.keys, args.values];
        if let Angles::Table(table) = args.angles {
            tensors.push(table);
        }
        let norms = Vec::from_iter(args.norms.into_iter().flat_map(|(queries, keys)| [queries, keys]));
        Ok(Cost::reading(&tensors).with_weights(&norms).with_kv(args.cache, args.keys.rows()))
    }

    fn cases() -> Vec<Case> {
        let mut cases = Vec::new();
        for direct in [false, true] {
            let case = |name: &str, heads: usize, paging: Paging, norms: bool, spans: Spans| {
                let Paging { kv_heads, head_dim, .. } = paging;
                let id = format!("h{heads}-kv{kv_heads}-d{head_dim}-{name}{}", if direct { "-direct" } else { "" });
                Case::new(id, move |trial| check(trial, heads, paging, norms, direct, spans))
            };
            let (small, f32_keys) = (Paging::new(2, 64), Paging { widest: true, ..Paging::new(2, 64) });
            cases.extend([
                case("inside-a-block", 3, Paging::new(3, 24), false, |_| vec![(3, 5)]),
                case("norms", 6, Paging::new(3, 24), true, |block| vec![(block - 2, 33)]),
                case("block-ends", 4, small, false, |block| vec![(block - 1, 1), (block, 1), (0, 1)]),
                case("window", 4, small.with_window(Some(8)), false, |block| vec![(2 * block + 9, 7)]),
                case("asks-for-f32", 4, f32_keys, false, |block| vec![(block - 1, 3), (3, 1)]),
                case("decode", 9, Paging::new(3, 64), false, |_| vec![(301, 1)]).real_shape(),
                case("ragged", 9, Paging::new(3, 64), false, |_| vec![(0, 40), (57, 1), (7, 3)]).real_shape(),
                case("decode-norms", 16, Paging::new(8, 128), true, |_| vec![(70, 1)]).real_shape(),
                case("ragged", 2, Paging::new(2, 96), false, |_| vec![(0, 5), (57, 1)]).real_shape(),
                case("ragged-norms", 2, Paging::new(1, 256), true, |_| vec![(0, 5), (57, 1)]).real_shape(),
                case("prefill-512", 64, Paging::new(8, 128), true, |_| vec![(0, PREFILL_TOKENS)]).real_shape().large(),
            ]);
        }
        cases
    }
}

/// Each sequence's first position and number of tokens, from the block size.
type Spans = fn(usize) -> Vec<(usize, usize)>;

fn check(trial: &mut Trial<'_>, heads: usize, paging: Paging, norms: bool, direct: bool, spans: Spans) -> Result<()> {
    let (head_dim, width) = (paging.head_dim, paging.kv_heads * paging.head_dim);
    let (groups, step) = trial.caches_to_write(&[paging], &spans(trial.block_size()))?;
    let mut tensor = |cols| trial.tensor(step.rows(), cols, 1.0);
    let (queries, keys, values) = (tensor(heads * head_dim)?, tensor(width)?, tensor(width)?);
    let (frequencies, positions) =
        (RopeFrequencies::for_case(head_dim, norms)?, step.max_position() + 3 - trial.round() as u32);
    let table = (!direct).then(|| trial.tensor_of(positions as usize, head_dim, frequencies.cos_sin(0..positions)));
    let table = table.transpose()?;
    let angles = table.as_ref().map_or(Angles::Direct(&frequencies), Angles::Table);
    let args = RotateAndCacheArgs::new([&queries, &keys, &values], angles, &groups[0].cache, &step);
    let (query_norm, key_norm) = (trial.norm_weight(head_dim)?, trial.norm_weight(head_dim)?);
    trial.check::<RotateAndCache>(if norms { args.with_norms(&query_norm, &key_norm, 1e-6) } else { args })
}

crate::register_op!(RotateAndCache);
