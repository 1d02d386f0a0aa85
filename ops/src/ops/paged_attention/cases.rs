//! The conformance cases of [`PagedAttention`].

use super::{PagedAttention, PagedAttentionArgs};
use crate::conformance::{Case, Paging, Trial};
use crate::{DType, Result};

pub(super) fn plain() -> Vec<Case> {
    const SMALL: Heads = (4, 2, 64);
    const SMOLLM2: Heads = (9, 3, 64);
    const QWEN3: Heads = (16, 8, 128);
    const MISTRAL: Heads = (32, 8, 128);
    let case = |name, heads, window, spans| Batch::new(heads, window, spans).case(name);
    let mixed = || Batch::new(SMALL, None, |_| vec![(0, 9), (40, 1)]);
    let contiguous = |window, spans| Batch { contiguous: true, ..Batch::new(SMALL, window, spans) };
    let past_a_block = Batch::new(SMALL, None, |block| vec![(block + 9, 7), (2 * block + 1, 1)]);
    vec![
        case("one-key", (1, 1, 2), None, |_| vec![(0, 1)]),
        case("prefill-31", (3, 3, 24), None, |_| vec![(0, 31)]),
        case("prefill-32", (2, 1, 32), None, |_| vec![(0, 32)]),
        case("chunk", (5, 1, 80), Some(20), |_| vec![(45, 9)]),
        case("prefill-33", SMALL, None, |_| vec![(0, 33)]),
        case("block-ends", SMALL, None, |block| vec![(block - 1, 1), (block, 1), (0, 1), (2 * block - 2, 1)]),
        case("window-1", SMALL, Some(1), |_| vec![(30, 5), (9, 1)]),
        case("window-8", SMALL, Some(8), |block| vec![(0, 2 * block + 5), (3 * block + 1, 1), (block + 9, 7)]),
        case("window-past-the-end", SMALL, Some(4096), |_| vec![(0, 20), (40, 1)]),
        contiguous(None, |block| vec![(block + 3, block + 2), (2 * block + 1, 1)]).case("contiguous"),
        contiguous(Some(8), |block| vec![(block + 3, 12), (2 * block + 1, 1)]).case("contiguous-window-8"),
        Batch { windows: vec![None, Some(8), None], ..past_a_block }.case("three-groups"),
        Batch { widest: true, windows: vec![None, Some(8)], ..mixed() }.case("asks-for-f32"),
        Batch { widest: true, scores: Scores::Exactly(-128.0), ..mixed() }.case("asks-for-f32-lowest-scores"),
        Batch { scale: 0.05, ..mixed() }.case("own-scale"),
        // Below 0, padding that reaches the softmax outweighs the keys. Past 11, `exp` overflows f16.
        Batch { scores: Scores::Around(-8.0), ..mixed() }.case("low-scores"),
        Batch { scores: Scores::Around(12.0), ..mixed() }.case("high-scores"),
        // Past 88 either way, `exp` leaves the range of f32 unless the true maximum is subtracted first.
        Batch { scores: Scores::Exactly(-128.0), ..mixed() }.case("lowest-scores"),
        Batch { scores: Scores::Exactly(128.0), ..mixed() }.case("highest-scores"),
        window_edge(8),
        window_edge(33),
        window_edge(4096).real_shape().large(),
        case("ragged", (4, 2, 96), None, |_| vec![(0, 5), (70, 1)]).real_shape(),
        case("ragged", (2, 1, 160), None, |_| vec![(0, 5), (70, 1)]),
        case("ragged", (2, 2, 192), Some(8), |_| vec![(0, 5), (70, 1)]),
        case("ragged", (2, 1, 224), None, |_| vec![(0, 5), (70, 1)]),
        case("ragged", (4, 1, 256), None, |_| vec![(0, 5), (70, 1)]).real_shape(),
        case("prefill-70", SMOLLM2, None, |_| vec![(0, 70)]).real_shape(),
        case("ragged", SMOLLM2, None, |block| vec![(block + 5, 19), (300, 1), (0, 3)]).real_shape(),
        case("decode-batch", SMOLLM2, None, |_| (0..16).map(|sequence| (5 * sequence, 1)).collect()).real_shape(),
        case("decode-2048", SMOLLM2, None, |_| vec![(2048, 1)]).real_shape(),
        case("chunk-512", SMOLLM2, None, |_| vec![(512, 512)]).real_shape().large(),
        case("ragged", QWEN3, None, |_| vec![(0, 17), (70, 1)]).real_shape(),
        case("decode", MISTRAL, None, |_| vec![(100, 1)]).real_shape(),
        case("prefill-33", MISTRAL, Some(4096), |_| vec![(0, 33)]).real_shape(),
        case("window-4096", MISTRAL, Some(4096), |_| vec![(4200, 3)]).real_shape().large(),
        case("prefill-16x32", (64, 8, 128), None, |_| vec![(0, 32); 16]).real_shape().large(),
    ]
}

/// The cases of each feature. A provider that lacks one declines only these.
pub(super) fn of_features() -> Vec<Case> {
    const GEMMA2: Heads = (8, 4, 256);
    const GPT_OSS: Heads = (64, 8, 64);
    let mixed = |window| Batch::new((4, 2, 64), window, |_| vec![(0, 9), (40, 1), (290, 3)]);
    let capped = |cap, batch| Batch { soft_cap: Some(cap), ..batch };
    let with_sinks = |batch| Batch { sinks: true, ..batch };
    vec![
        capped(1.5, mixed(None)).case("soft-cap"),
        // A cap that is applied after the mask gives hidden keys a weight.
        capped(1.5, mixed(Some(8))).case("soft-cap-window-8"),
        capped(1.5, Batch { widest: true, ..mixed(None) }).case("soft-cap-asks-for-f32"),
        capped(1.5, Batch { scores: Scores::Exactly(128.0), ..mixed(None) }).case("soft-cap-saturated"),
        capped(5.0, Batch::new(GEMMA2, Some(4096), |_| vec![(0, 17), (70, 1)])).case("soft-cap").real_shape(),
        capped(50.0, Batch::new(GEMMA2, None, |_| vec![(0, 512)])).case("soft-cap-prefill-512").real_shape().large(),
        with_sinks(Batch::new((1, 1, 32), None, |_| vec![(0, 1)])).case("sinks-one-key"),
        with_sinks(mixed(None)).case("sinks"),
        with_sinks(mixed(Some(8))).case("sinks-window-8"),
        with_sinks(Batch { widest: true, ..mixed(None) }).case("sinks-asks-for-f32"),
        with_sinks(Batch { scores: Scores::Exactly(-128.0), ..mixed(None) }).case("sinks-lowest-scores"),
        with_sinks(Batch { scores: Scores::Exactly(128.0), ..mixed(None) }).case("sinks-highest-scores"),
        with_sinks(Batch::new(GPT_OSS, Some(128), |_| vec![(0, 9), (200, 1)])).case("sinks").real_shape(),
        with_sinks(Batch::new(GPT_OSS, Some(128), |_| vec![(0, 512)])).case("sinks-prefill-512").real_shape().large(),
        with_sinks(capped(1.5, mixed(None))).case("soft-cap-and-sinks"),
    ]
}

/// Query heads, KV heads and `head_dim`.
type Heads = (usize, usize, usize);
/// Each sequence's first position and number of tokens, from the block size.
type Spans = fn(usize) -> Vec<(usize, usize)>;

#[derive(Clone, Copy)]
enum Scores {
    Random,
    Around(f32),
    /// All equal, so that `bf16` holds them however large they are.
    Exactly(f32),
}

/// A ragged batch over random keys and values.
struct Batch {
    heads: Heads,
    spans: Spans,
    /// One for each KV group. The groups share one step and are called in turn, as a model's layers are.
    windows: Vec<Option<usize>>,
    contiguous: bool,
    widest: bool,
    scale: f32,
    scores: Scores,
    soft_cap: Option<f32>,
    sinks: bool,
}

impl Batch {
    fn new(heads: Heads, window: Option<usize>, spans: Spans) -> Self {
        let scale = (heads.2 as f32).powf(-0.5);
        Self {
            heads,
            spans,
            windows: vec![window],
            contiguous: false,
            widest: false,
            scale,
            scores: Scores::Random,
            soft_cap: None,
            sinks: false,
        }
    }

    fn case(self, name: &str) -> Case {
        let (heads, kv_heads, head_dim) = self.heads;
        Case::new(format!("h{heads}-kv{kv_heads}-d{head_dim}-{name}"), move |trial| self.check(trial))
    }

    fn check(&self, trial: &mut Trial<'_>) -> Result<()> {
        let (spans, (heads, kv_heads, head_dim)) = (trial.moved(&(self.spans)(trial.block_size())), self.heads);
        let (lengths, width): (Vec<_>, _) =
            (spans.iter().map(|(first, len)| first + len).collect(), kv_heads * head_dim);
        // The first feature of each head carries the scores' offset.
        let (offset, key_deviation) = match self.scores {
            Scores::Random => (None, 1.0),
            Scores::Around(offset) => (Some(offset), 1.0),
            Scores::Exactly(offset) => (Some(offset), 0.0),
        };
        let with_first = |mut values: Vec<f32>, first: Option<f32>| {
            values.iter_mut().step_by(head_dim).for_each(|value| *value = first.unwrap_or(*value));
            values
        };
        let mut groups = Vec::new();
        for (group, &window) in self.windows.iter().enumerate() {
            let paging = Paging { group, kv_heads, head_dim, window, contiguous: self.contiguous, widest: self.widest };
            groups.push(trial.paged_cache(paging, &lengths, |trial, sequence, at| {
                let seen = window.is_none_or(|window| at + window > spans[sequence].0);
                seen.then(|| (with_first(trial.values(width, key_deviation), offset), trial.values(width, 1.0)))
            })?);
        }
        let step = trial.paged_step(&spans, &groups)?;
        let queries = with_first(trial.values(step.rows() * heads * head_dim, 1.5), offset.map(|_| 1.0 / self.scale));
        let queries = trial.tensor_of(step.rows(), heads * head_dim, queries)?;
        // Sinks differ from head to head, and take much of the attention of a query with a few dozen keys.
        let sink = |head: usize| offset.unwrap_or(0.0) + [2.0, 4.0, -1.0, 3.0, 1.0][head % 5];
        let sinks = self.sinks.then(|| trial.vector_of(DType::BF16, (0..heads).map(sink).collect())).transpose()?;
        groups.iter().try_for_each(|group| {
            let args = PagedAttentionArgs::new(&queries, &group.cache, &step, self.scale);
            let args = args.with_window(group.window).with_soft_cap(self.soft_cap).with_sinks(sinks.as_ref());
            trial.check::<PagedAttention>(args)
        })
    }
}

/// Every position from where the window first fills to two blocks later: each as a decode, then all as one chunk.
///
/// One key among thousands is within rounding, so one head aims at the oldest key that it sees and the other at the
/// newest, and each also at the neighbour that it must not see. One key too many or too few then changes the output.
fn window_edge(window: usize) -> Case {
    const HEADS: usize = 2;
    const HEAD_DIM: usize = 128;
    Case::new(format!("h{HEADS}-kv1-d{HEAD_DIM}-window-{window}-edge"), move |trial| {
        let sweep = window - 2..window + 2 * trial.block_size() + 1;
        // Keys of one length, so that each aimed-at key scores alike.
        let signs = |trial: &mut Trial<'_>| trial.values(HEAD_DIM, 1.0).iter().map(|value| value.signum()).collect();
        let keys: Vec<Vec<f32>> = (0..=sweep.end).map(|_| signs(trial)).collect();
        let paging = Paging::new(1, HEAD_DIM).with_window(Some(window));
        let fill = |trial: &mut Trial<'_>, _, at: usize| Some((keys[at].clone(), trial.values(HEAD_DIM, 1.0)));
        let groups = [trial.paged_cache(paging, &[keys.len()], fill)?];
        let query = |position: usize| -> Vec<f32> {
            let old_edge = [position.checked_sub(window), (position + 1).checked_sub(window)];
            let new_edge = [Some(position), Some(position + 1)];
            let aim = |pair: [Option<usize>; 2], i: usize| pair.iter().flatten().map(|&at| keys[at][i]).sum::<f32>();
            [old_edge, new_edge].into_iter().flat_map(|pair| (0..HEAD_DIM).map(move |i| aim(pair, i))).collect()
        };
        let decodes = sweep.clone().map(|position| position..position + 1);
        for positions in decodes.chain([sweep]) {
            let step = trial.paged_step(&[(positions.start, positions.len())], &groups)?;
            let queries = trial.tensor_of(step.rows(), HEADS * HEAD_DIM, positions.flat_map(query).collect())?;
            let args = PagedAttentionArgs::new(&queries, &groups[0].cache, &step, (HEAD_DIM as f32).powf(-0.5));
            trial.check::<PagedAttention>(args.with_window(Some(window)))?;
        }
        Ok(())
    })
}
