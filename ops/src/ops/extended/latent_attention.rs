use crate::conformance::{Case, Paging, Tolerance, Trial};
use crate::ops::paged_attention::{check_held, weighted_mean};
use crate::ops::reshape_and_cache::store;
use crate::ops::{check_positive, dot};
use crate::{Cost, Error, Host, HostTensor, KvCache, Op, Result, Shape, Step, Tensor, TensorSpec};

/// Stores each token's latent and rotary key in a paged cache, and then attends causally to what its sequence has
/// there. All heads read the same entry, and its latent is both a part of the key and the whole value.
///
/// A score is `scale * (query · latent + rope_query · rope_key)`, and the output, in the shape of the queries, is
/// `softmax(scores) · latents`. The cache has one head: a token's entry is its latent and then its rotary key, and the
/// first half of that is held as the head's key and the second half as its value. No other slot changes, and slots that
/// no query sees may hold any finite values.
pub struct LatentAttention;

/// The arguments of [`LatentAttention`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LatentAttentionArgs<'a> {
    /// `[tokens, heads * rank]`.
    pub queries: &'a Tensor,
    /// `[tokens, heads * rope_dim]`, already rotated.
    pub rope_queries: &'a Tensor,
    /// `[tokens, rank]`.
    pub latents: &'a Tensor,
    /// `[tokens, rope_dim]`, already rotated.
    pub rope_keys: &'a Tensor,
    /// The layer's cache, with one head of `(rank + rope_dim) / 2` features.
    pub cache: &'a KvCache,
    /// Gives the sequences, their positions, and their slots and block tables for the cache's group.
    pub step: &'a Step,
    /// What scores are multiplied by before the softmax.
    pub scale: f32,
}

impl<'a> LatentAttentionArgs<'a> {
    /// Attention over all earlier positions. Each pair has the latent part and then the rotary part.
    pub fn new(
        [queries, rope_queries]: [&'a Tensor; 2],
        [latents, rope_keys]: [&'a Tensor; 2],
        cache: &'a KvCache,
        step: &'a Step,
        scale: f32,
    ) -> Self {
        Self { queries, rope_queries, latents, rope_keys, cache, step, scale }
    }

    /// The number of query heads.
    #[inline]
    pub fn heads(&self) -> usize {
        self.queries.cols() / self.rank()
    }

    /// Features in a latent.
    #[inline]
    pub fn rank(&self) -> usize {
        self.latents.cols()
    }

    /// Features in a rotary key.
    #[inline]
    pub fn rope_dim(&self) -> usize {
        self.rope_keys.cols()
    }
}

impl Op for LatentAttention {
    const NAME: &'static str = "LatentAttention";
    type Args<'a> = LatentAttentionArgs<'a>;
    type Output = Tensor;
    crate::exportable!(LatentAttentionArgs { queries, rope_queries, latents, rope_keys, cache, step, scale });

    #[inline]
    fn validate(args: &LatentAttentionArgs<'_>) -> Result<TensorSpec> {
        let (heads, rank, rope_dim) = (args.heads().max(1), args.rank(), args.rope_dim());
        for (argument, tensor, cols) in [
            ("queries", args.queries, heads * rank),
            ("rope_queries", args.rope_queries, heads * rope_dim),
            ("latents", args.latents, rank),
            ("rope_keys", args.rope_keys, rope_dim),
        ] {
            let expected = Shape::new(args.step.rows(), cols);
            if tensor.float_shape(argument)? != expected {
                return Err(Error::shape(argument, tensor.shape(), expected));
            }
        }
        let (cache, layout) = (args.cache, args.cache.layout());
        if layout.kv_heads != 1 || 2 * layout.head_dim != rank + rope_dim {
            return Err(Error::input(format!("`cache` is {cache:?}, expected one head of ({rank} + {rope_dim}) / 2")));
        }
        check_positive("scale", args.scale)?;
        check_held(cache, args.step, |_| 0)?;
        Ok(TensorSpec::floats(args.queries.shape()))
    }

    fn reference(args: &LatentAttentionArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (heads, rank, rope_dim, half) = (args.heads(), args.rank(), args.rope_dim(), args.cache.layout().head_dim);
        let (latents, rope_keys) = (host.tensor(args.latents)?, host.tensor(args.rope_keys)?);
        let (mut keys, mut values) = (Vec::new(), Vec::new());
        for (latent, rope_key) in latents.floats().chunks(rank).zip(rope_keys.floats().chunks(rope_dim)) {
            let entry = [latent, rope_key].concat();
            keys.extend(&entry[..half]);
            values.extend(&entry[half..]);
        }
        store(host, args.cache, args.step, &keys, &values)?;

        let (queries, rope_queries) = (host.tensor(args.queries)?, host.tensor(args.rope_queries)?);
        let (queries, rope_queries, mut out) = (queries.floats(), rope_queries.floats(), Vec::new());
        for sequence in args.step.sequences() {
            let mut entries = Vec::new();
            for &block in sequence.block_table(args.cache.group()).blocks() {
                let data = host.read_kv(args.cache, block as usize)?;
                let halves = data.keys.chunks(half).zip(data.values.chunks(half));
                entries.extend(halves.map(|(key, value)| [key, value].concat()));
            }
            for (row, position) in sequence.rows().zip(sequence.positions()) {
                for head in row * heads..(row + 1) * heads {
                    let query =
                        [&queries[head * rank..][..rank], &rope_queries[head * rope_dim..][..rope_dim]].concat();
                    let seen = &entries[..=position];
                    let scores: Vec<_> = seen.iter().map(|entry| f64::from(args.scale) * dot(&query, entry)).collect();
                    out.extend(weighted_mean(&scores, seen.iter().map(|entry| &entry[..]), rank));
                }
            }
        }
        HostTensor::from_f32(args.queries.shape(), out)
    }

    fn cost(args: &LatentAttentionArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        let entries = args.step.sequences().iter().map(|sequence| sequence.positions().end).sum();
        let scores: u64 = args.step.positions().iter().map(|&position| u64::from(position) + 1).sum();
        let flops = 2 * scores * (2 * args.queries.cols() + args.rope_queries.cols()) as u64;
        let cost = Cost::reading(&[args.queries, args.rope_queries, args.latents, args.rope_keys]);
        Ok(cost.with_kv(args.cache, entries).with_flops(flops))
    }

    fn tolerance(_: &LatentAttentionArgs<'_>) -> Tolerance {
        Tolerance::ATTENTION
    }

    fn cache_tolerance(_: &LatentAttentionArgs<'_>) -> Tolerance {
        Tolerance::KV_STORE
    }

    fn cases() -> Vec<Case> {
        const SMALL: [usize; 3] = [4, 48, 16];
        let case = |name, sizes, spans| Batch::new(sizes, spans).case(name);
        let mixed = || Batch::new(SMALL, |_| vec![(0, 9), (40, 1)]);
        vec![
            case("one-key", [1, 2, 2], |_| vec![(0, 1)]),
            case("prefill-33", [3, 24, 6], |_| vec![(0, 33)]),
            case("more-rope-than-latent", [17, 7, 33], |_| vec![(5, 3), (0, 2)]),
            case("block-ends", SMALL, |block| vec![(block - 1, 1), (block, 1), (0, 1), (2 * block - 2, 1)]),
            case("long", [2, 32, 8], |_| vec![(1020, 9), (600, 1)]),
            Batch { widest: true, ..mixed() }.case("asks-for-f32"),
            // Past 88 either way, `exp` leaves the range of f32 unless the true maximum is subtracted first.
            Batch { score: Some(-128.0), ..mixed() }.case("lowest-scores"),
            Batch { score: Some(128.0), ..mixed() }.case("highest-scores"),
            case("decode", [128, 512, 64], |_| vec![(100, 1)]).real_shape(),
            case("ragged", [16, 512, 64], |block| vec![(block + 5, 9), (70, 1), (0, 3)]).real_shape(),
            case("decode-4096", [128, 512, 64], |_| vec![(4096, 1)]).real_shape().large(),
            case("prefill-256", [16, 512, 64], |_| vec![(0, 256)]).real_shape().large(),
        ]
    }
}

/// A ragged batch over random entries.
struct Batch {
    /// Heads, rank and `rope_dim`.
    sizes: [usize; 3],
    /// Each sequence's first position and number of tokens, from the block size.
    spans: fn(usize) -> Vec<(usize, usize)>,
    widest: bool,
    /// Makes every score exactly this.
    score: Option<f32>,
}

impl Batch {
    fn new(sizes: [usize; 3], spans: fn(usize) -> Vec<(usize, usize)>) -> Self {
        Self { sizes, spans, widest: false, score: None }
    }

    fn case(self, name: &str) -> Case {
        let [heads, rank, rope_dim] = self.sizes;
        Case::new(format!("h{heads}-r{rank}-p{rope_dim}-{name}"), move |trial| self.check(trial))
    }

    fn check(&self, trial: &mut Trial<'_>) -> Result<()> {
        const SCALE: f32 = 0.0625;
        let (spans, [heads, rank, rope_dim]) = (trial.moved(&(self.spans)(trial.block_size())), self.sizes);
        let (lengths, half): (Vec<_>, _) =
            (spans.iter().map(|(first, len)| first + len).collect(), (rank + rope_dim) / 2);
        // Parts of `len` features. With a fixed score, the last feature of the rotary parts carries it.
        let parts = |trial: &mut Trial<'_>, count: usize, len: usize, deviation: f32, last: Option<f32>| {
            let mut values = trial.values(count * len, deviation);
            values.chunks_mut(len).for_each(|part| part[len - 1] = last.unwrap_or(part[len - 1]));
            values
        };
        let paging = Paging { widest: self.widest, ..Paging::new(1, half) };
        let groups = [trial.paged_cache(paging, &lengths, |trial, sequence, at| {
            (at < spans[sequence].0).then(|| (trial.values(half, 1.0), parts(trial, 1, half, 1.0, self.score)))
        })?];
        let step = trial.paged_step(&spans, &groups)?;
        let mut tensor = |count: usize, len: usize, deviation: f32, last: Option<f32>| {
            let values = parts(trial, step.rows() * count, len, deviation, last);
            trial.tensor_of(step.rows(), count * len, values)
        };
        // Both parts of a query weigh alike in its scores.
        let spread = |len: usize| if self.score.is_some() { 0.0 } else { 1.0 / SCALE / (len as f32).sqrt() };
        let queries = tensor(heads, rank, spread(rank), None)?;
        let rope_queries = tensor(heads, rope_dim, spread(rope_dim), self.score.map(|_| 1.0 / SCALE))?;
        let (latents, rope_keys) = (tensor(1, rank, 1.0, None)?, tensor(1, rope_dim, 1.0, self.score)?);
        let (queries, keys) = ([&queries, &rope_queries], [&latents, &rope_keys]);
        trial.check::<LatentAttention>(LatentAttentionArgs::new(queries, keys, &groups[0].cache, &step, SCALE))
    }
}

crate::register_op!(LatentAttention);
