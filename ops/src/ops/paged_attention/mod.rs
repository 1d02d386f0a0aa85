use std::ops::Range;

use super::{check_positive, check_vector, dot, soft_capped};
use crate::conformance::{Case, Tolerance};
use crate::{Cost, Error, Feature, Host, HostTensor, KvCache, Op, Result, Step, Tensor, TensorSpec, Weight};

mod cases;

/// Causal, grouped-query attention of a ragged batch over a paged cache, which already holds this step's keys and
/// values.
///
/// The query at position `i` sees the key at position `j` of its own sequence when `0 <= i - j < window`. Query head
/// `h` reads KV head `h / (heads / kv_heads)`. The output, in the shape of the queries, is
/// `softmax(scale * q · k) · v`. Slots that no query sees may hold any finite values.
pub struct PagedAttention;

impl PagedAttention {
    /// A call has a [`soft_cap`](PagedAttentionArgs::soft_cap).
    pub const SOFT_CAP: Feature = Feature::new("soft cap");
    /// A call has [`sinks`](PagedAttentionArgs::sinks).
    pub const SINKS: Feature = Feature::new("sinks");
}

/// The arguments of [`PagedAttention`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PagedAttentionArgs<'a> {
    /// `[tokens, heads * head_dim]`.
    pub queries: &'a Tensor,
    /// The layer's cache, which gives `kv_heads` and `head_dim`.
    pub cache: &'a KvCache,
    /// Gives the sequences, their positions, and their block tables for the cache's group.
    pub step: &'a Step,
    /// What scores are multiplied by before the softmax. It need not be `1 / sqrt(head_dim)`.
    pub scale: f32,
    /// How many keys a query sees at most, its own included.
    pub window: Option<usize>,
    /// Each score, once scaled, becomes `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// `[1, heads]`, in the role [`WeightRole::Vector`](crate::WeightRole::Vector): for each head one more score in the
    /// softmax, neither scaled nor capped, whose value is zero.
    pub sinks: Option<&'a Weight>,
}

impl<'a> PagedAttentionArgs<'a> {
    /// Attention over all earlier positions.
    pub fn new(queries: &'a Tensor, cache: &'a KvCache, step: &'a Step, scale: f32) -> Self {
        Self { queries, cache, step, scale, window: None, soft_cap: None, sinks: None }
    }

    /// Limits each query to a sliding window.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }

    /// Bends the scores to stay within `±cap`.
    pub fn with_soft_cap(self, soft_cap: Option<f32>) -> Self {
        Self { soft_cap, ..self }
    }

    /// Lets each head give some of its attention to nothing.
    pub fn with_sinks(self, sinks: Option<&'a Weight>) -> Self {
        Self { sinks, ..self }
    }

    /// The number of query heads.
    #[inline]
    pub fn heads(&self) -> usize {
        self.queries.cols() / self.cache.layout().head_dim
    }

    /// The positions of the keys that the query at `position` sees.
    #[inline]
    pub fn visible(&self, position: usize) -> Range<usize> {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))..position + 1
    }
}

impl Op for PagedAttention {
    const NAME: &'static str = "PagedAttention";
    type Args<'a> = PagedAttentionArgs<'a>;
    type Output = Tensor;
    crate::exportable!(PagedAttentionArgs { queries, cache, step, scale, window; soft_cap, sinks });

    #[inline]
    fn validate(args: &PagedAttentionArgs<'_>) -> Result<TensorSpec> {
        let (queries, layout) = (args.queries.float_shape("queries")?, args.cache.layout());
        if queries.rows() != args.step.rows() || !queries.cols().is_multiple_of(layout.width()) {
            let expected =
                format!("{} rows of a multiple of {} heads of {}", args.step.rows(), layout.kv_heads, layout.head_dim);
            return Err(Error::shape("queries", queries, expected));
        }
        if args.window == Some(0) || !(args.scale.is_finite() && args.scale > 0.0) {
            let (window, scale) = (args.window, args.scale);
            return Err(Error::input(format!("`window` is {window:?} and `scale` {scale}, expected both above 0")));
        }
        args.soft_cap.map_or(Ok(()), |cap| check_positive("soft_cap", cap))?;
        check_vector("sinks", args.sinks, args.heads())?;
        check_held(args.cache, args.step, |position| args.visible(position).start)?;
        Ok(TensorSpec::floats(queries))
    }

    #[inline]
    fn features(args: &Self::Args<'_>) -> impl Iterator<Item = Feature> {
        args.soft_cap.map(|_| Self::SOFT_CAP).into_iter().chain(args.sinks.map(|_| Self::SINKS))
    }

    fn reference(args: &PagedAttentionArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let queries = host.tensor(args.queries)?;
        let (queries, layout) = (queries.floats(), args.cache.layout());
        let (head_dim, heads_per_kv) = (layout.head_dim, args.heads() / layout.kv_heads);
        let (sinks, mut out) = (args.sinks.map(|sinks| host.weight(sinks).floats()), Vec::with_capacity(queries.len()));
        for sequence in args.step.sequences() {
            let table = sequence.block_table(args.cache.group());
            let (mut keys, mut values) = (Vec::new(), Vec::new());
            for &block in table.blocks() {
                let data = host.read_kv(args.cache, block as usize)?;
                keys.extend(data.keys);
                values.extend(data.values);
            }
            let first_held = table.first() * layout.block_size;
            for (row, position) in sequence.rows().zip(sequence.positions()) {
                let row = &queries[row * args.queries.cols()..][..args.queries.cols()];
                for (head, query) in row.chunks(head_dim).enumerate() {
                    let start = |j: usize| (j - first_held) * layout.width() + head / heads_per_kv * head_dim;
                    let score = |j| f64::from(args.scale) * dot(query, &keys[start(j)..][..head_dim]);
                    let capped = |score| args.soft_cap.map_or(score, |cap| soft_capped(score, cap));
                    let sink = sinks.as_ref().map(|sinks| f64::from(sinks[head]));
                    let scores: Vec<_> = args.visible(position).map(score).map(capped).chain(sink).collect();
                    out.extend(weighted_mean(&scores, args.visible(position).map(|j| &values[start(j)..]), head_dim));
                }
            }
        }
        HostTensor::from_f32(args.queries.shape(), out)
    }

    fn cost(args: &PagedAttentionArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        let spans = args.step.sequences().iter().map(|sequence| sequence.positions());
        let keys = spans.map(|span| span.end - args.visible(span.start).start).sum();
        let scores: u64 = args.step.positions().iter().map(|&at| args.visible(at as usize).len() as u64).sum();
        Ok(Cost::reading(&[args.queries])
            .with_weights(args.sinks.as_slice())
            .with_kv(args.cache, keys)
            .with_flops(4 * scores * args.queries.cols() as u64))
    }

    fn tolerance(_: &PagedAttentionArgs<'_>) -> Tolerance {
        Tolerance::ATTENTION
    }

    fn cases() -> Vec<Case> {
        cases::plain().into_iter().chain(cases::of_features()).collect()
    }
}

/// Checks that `step` stays inside `cache`, and still holds the `oldest` key that each position sees.
#[inline]
pub(super) fn check_held(cache: &KvCache, step: &Step, oldest: impl Fn(usize) -> usize) -> Result<()> {
    cache.check_step(step)?;
    for (index, sequence) in step.sequences().iter().enumerate() {
        let oldest = oldest(sequence.positions().start);
        if oldest < sequence.block_table(cache.group()).first().saturating_mul(cache.layout().block_size) {
            return Err(Error::input(format!("sequence {index} sees position {oldest}, whose block is gone")));
        }
    }
    Ok(())
}

/// `softmax(scores) · values`, over the first `len` features of each value. Scores past the last value have none.
pub(super) fn weighted_mean<'v>(scores: &[f64], mut values: impl Iterator<Item = &'v [f32]>, len: usize) -> Vec<f32> {
    let best = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let (mut total, mut sums) = (0.0, vec![0.0; len]);
    for score in scores {
        let (weight, value) = ((score - best).exp(), values.next().unwrap_or_default());
        total += weight;
        sums.iter_mut().zip(value).for_each(|(sum, &v)| *sum += weight * f64::from(v));
    }
    sums.iter().map(|sum| (sum / total) as f32).collect()
}

crate::register_op!(PagedAttention);
