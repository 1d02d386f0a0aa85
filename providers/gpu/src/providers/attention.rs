//! Attention over the paged cache.

use opsel_ops::extended::LatentAttention;
use opsel_ops::kit::{self, Table};
use opsel_ops::{DType, Decline, KvCache, PagedAttention, Result, Shape, Step, Tensor, Weight};

use super::{Call, rope};
use crate::adapter::SHARED_BYTES;
use crate::cache::padded_dim;
use crate::launch::CELL_LANES;
use crate::matrix::{Element, Matrix};
use crate::weight;

/// The longest key, of which the kernel's shared memory holds four queries.
const LONGEST_KEY: usize = 1024;
/// A context is split until there are this many workgroups, which fills a large GPU, or a split has this few keys.
const ENOUGH_GROUPS: usize = 1024;
const FEWEST_KEYS: usize = 256;

struct Attention<'a> {
    queries: &'a Tensor,
    /// The rest of each query, when a slot's key and value are one latent key.
    rope_queries: Option<&'a Tensor>,
    cache: &'a KvCache,
    step: &'a Step,
    /// The features in a head of the output.
    out_dim: usize,
    scale: f32,
    window: Option<usize>,
    soft_cap: Option<f32>,
    sinks: Option<&'a Weight>,
}

/// How the work is shared out. It depends only on what the steps of one recording have in common.
struct Tiling {
    lanes: usize,
    /// The quads of features that a query has room for, and those of a value.
    room: usize,
    value_quads: usize,
    /// A workgroup's queries are these many heads of these many rows, in this many fours.
    fours: usize,
    heads: usize,
    rows: usize,
}

impl Attention<'_> {
    fn heads(&self) -> usize {
        self.queries.cols() / self.out_dim
    }

    /// The heads that read each KV head.
    fn sharing(&self) -> usize {
        self.heads() / self.cache.layout().kv_heads
    }

    fn tiling(&self) -> Tiling {
        let (head_dim, is_decoding) = (self.cache.layout().head_dim, self.step.rows() == self.step.sequences().len());
        let padded = padded_dim(head_dim);
        let room = (if self.rope_queries.is_some() { padded / 2 } else { padded / 4 }).next_multiple_of(32);
        let value_quads = (self.out_dim + if self.out_dim > head_dim { padded - head_dim } else { 0 }).div_ceil(4);
        let lanes = value_quads.next_power_of_two().max(64);
        // The queries, then for each lane a place, its weights and two reductions, then the shares.
        let fits = |fours: &usize| 64 * room * fours + lanes * (4 + 16 * fours + 32) + 32 * fours <= SHARED_BYTES;
        let wanted = if is_decoding { self.sharing().div_ceil(4).next_power_of_two() } else { 4 };
        let fours = [4, 2].into_iter().filter(|&fours| fours <= wanted).find(fits).unwrap_or(1);
        let heads = self.sharing().min(4 * fours);
        Tiling { lanes, room, value_quads, fours, heads, rows: if is_decoding { 1 } else { 4 * fours / heads } }
    }

    fn run(&self, call: &Call<'_>) -> Result<Matrix> {
        let (gpu, layout, tiling, step) = (call.device(), self.cache.layout(), self.tiling(), self.step);
        let [positions, sequences, blocks] =
            [Table::Positions, Table::Sequences, Table::Blocks(self.cache.group())].map(|it| call.step_input(step, it));
        let (positions, sequences, blocks, cache) = (positions?, sequences?, blocks?, call.kv(self.cache)?);
        let sinks = self.sinks.map(|sinks| weight::matrix(call, sinks)).transpose()?;

        let groups = |rows: usize| rows.div_ceil(tiling.rows) * layout.kv_heads * self.sharing().div_ceil(tiling.heads);
        let keys = self.window.unwrap_or(usize::MAX).min(kit::table_width(step) * layout.block_size);
        let split_cols = self.heads() * (self.out_dim + 2);
        let fitting = gpu.memory.binding_bytes / (4 * split_cols);
        let splits = (keys / FEWEST_KEYS).min(ENOUGH_GROUPS / groups(step.rows())).min(fitting).max(1);
        let is_partial = splits * cache.matrix.pieces.len() * blocks.pieces.len() > 1;
        let partials = is_partial.then(|| gpu.floats(Shape::new(step.rows(), splits * split_cols))).transpose()?;
        let out = gpu.floats(self.queries.shape())?;

        gpu.kernel("attention", tiling.lanes)
            .constant("fours", tiling.fours)
            .constant("room", tiling.room)
            .constant("block_size", layout.block_size)
            .flag("wide_cache", layout.dtype == DType::F32)
            .input("queries", call.tensor(self.queries)?)
            .with(self.rope_queries.map(|it| call.tensor(it)).transpose()?, |launch, rope_queries| {
                launch.flag("latent", true).input("rope_queries", rope_queries)
            })
            .with(sinks.as_deref(), |launch, sinks| launch.flag("sinks", true).vector("sinks", sinks))
            .with(self.soft_cap, |launch, cap| launch.flag("soft_cap", true).float("cap", cap))
            .input("positions", &positions)
            .input("sequences", &sequences)
            .table("blocks", &blocks)
            .table("cache", &cache.matrix)
            .seen_as(Element::WordQuad)
            .output("out", partials.as_ref().unwrap_or(&out))
            .count("kv_heads", layout.kv_heads)
            .count("sharing", self.sharing())
            .count("head_dim", layout.head_dim)
            .count("out_dim", self.out_dim)
            .count("value_quads", tiling.value_quads)
            .count("tile_heads", tiling.heads)
            .count("tile_rows", tiling.rows)
            .count("splits", splits)
            .count("is_partial", is_partial.into())
            .count("window", self.window.unwrap_or(usize::MAX))
            .float("scale", self.scale)
            .costing(keys * self.heads() * 2 * layout.head_dim.max(self.out_dim))
            .over(|span| groups(span.rows.len()) * splits)?;

        if let Some(partials) = &partials {
            gpu.kernel("merge_splits", CELL_LANES)
                .input("partials", partials)
                .output("out", &out)
                .count("cols", self.queries.cols())
                .count("out_dim", self.out_dim)
                .count("splits", splits)
                .over_cells(self.queries.cols())?;
        }
        Ok(out)
    }
}

fn fits(key_len: usize) -> Result<(), Decline> {
    Decline::unless(key_len <= LONGEST_KEY, "a key has more than 1024 features")
}

provide!(PagedAttention[SOFT_CAP, SINKS], accepts: |args| fits(args.cache.layout().head_dim), |call, args| {
    let opsel_ops::PagedAttentionArgs { queries, cache, step, scale, window, soft_cap, sinks, .. } = *args;
    let out_dim = cache.layout().head_dim;
    Attention { queries, rope_queries: None, cache, step, out_dim, scale, window, soft_cap, sinks }.run(call)
});

provide!(LatentAttention, accepts: |args| fits(2 * args.cache.layout().head_dim), |call, args| {
    let launch = rope::storing(call, args.latents, args.rope_keys)?.flag("joins", true).count("rank", args.rank());
    rope::store(call, launch, args.cache, args.step, 1)?;
    let (queries, rope_queries, cache, step) = (args.queries, Some(args.rope_queries), args.cache, args.step);
    let (out_dim, scale) = (args.rank(), args.scale);
    Attention { queries, rope_queries, cache, step, out_dim, scale, window: None, soft_cap: None, sinks: None }.run(call)
});
