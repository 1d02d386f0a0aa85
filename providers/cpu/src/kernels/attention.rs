//! Paged attention, a tile of queries at a time.
//!
//! The queries of a sequence that read one KV head are numbered token by token and cut into tiles, so prefill and
//! decode are the same code and a key is loaded once for a whole tile. Keys are cut into segments at fixed positions.
//! Each segment gives a partial softmax, and partials are merged in order. So a query's result is the same, bit for
//! bit, in any tile, and whether its segments ran on one thread or on many.

use std::ops::Range;

use opsel_ops::{BlockTable, PagedAttentionArgs, Result};

use super::dense::accumulate;
use super::extended::soft_cap;
use crate::kv::BLOCK;
use crate::pool::Disjoint;
use crate::scratch::with_scratch;
use crate::simd::{Halves, LANES, Lanes, Simd, Tile, prefetch};
use crate::{Cpu, CpuKvCache};

/// Positions in a segment. A tile's scores for one segment stay in the first-level cache.
const SEGMENT: usize = 256;

/// With fewer tiles than this for each thread, every segment becomes a task of its own.
const TILES_PER_THREAD: usize = 4;

/// Below this many products of a query feature with a key, the caller works alone.
const SERIAL_WORK: usize = 1 << 13;

/// Up to a tile of queries that read the same KV head.
struct Queries<'a> {
    table: &'a BlockTable,
    kv_head: usize,
    /// The row and the position of the sequence's first token in this step.
    first_row: usize,
    first_position: usize,
    /// Query `n` is head `n % group` of the KV head's group, in token `n / group`.
    numbers: Range<usize>,
}

/// A tile of queries, and the positions that it sees in one segment.
struct Part<'a> {
    tile: &'a Queries<'a>,
    keys: Range<usize>,
}

impl Part<'_> {
    fn block_ids(&self) -> &[u32] {
        let table = self.tile.table;
        &table.blocks()[self.keys.start / BLOCK - table.first()..self.keys.end.div_ceil(BLOCK) - table.first()]
    }
}

/// The softmax of one query over some of its keys is `head_vectors` vectors of weighted values, not yet divided, and
/// then one vector that holds the largest score and the sum of the weights. A sum of zero means no keys.
const LARGEST: usize = 0;
const TOTAL: usize = 1;

struct Attention<'a, S> {
    s: S,
    queries: &'a [f32],
    cache: &'a CpuKvCache,
    out: Disjoint<'a, f32>,
    scale: f32,
    window: usize,
    soft_cap: Option<f32>,
    sinks: Option<&'a [f32]>,
    /// Query heads for each KV head.
    group: usize,
}

pub(crate) fn attend<S: Simd>(
    s: S,
    cpu: &Cpu,
    args: &PagedAttentionArgs<'_>,
    queries: &[f32],
    sinks: Option<&[f32]>,
    cache: &CpuKvCache,
    out: &mut [f32],
) -> Result<()> {
    if let Some(blocks) = &cache.f32_blocks {
        blocks.attend(s, cpu, args, queries, sinks, out);
        return Ok(());
    }
    let (group, window) = (args.heads() / cache.layout.kv_heads, args.window.unwrap_or(usize::MAX));
    let (out, scale, soft_cap) = (Disjoint::new(out), args.scale, args.soft_cap);
    let attention = Attention { s, queries, cache, out, scale, window, soft_cap, sinks, group };
    let (mut tiles, mut work) = (Vec::new(), 0);
    for sequence in args.step.sequences() {
        let (table, count) = (sequence.block_table(args.cache.group()), sequence.rows().len() * group);
        let (first_row, first_position) = (sequence.rows().start, sequence.positions().start);
        work += sequence.rows().len() * args.queries.cols() * sequence.positions().end.min(window);
        for kv_head in 0..cache.layout.kv_heads {
            tiles.extend((0..count).step_by(S::FLOAT_ROWS).map(|first| Queries {
                table,
                kv_head,
                first_row,
                first_position,
                numbers: first..count.min(first + S::FLOAT_ROWS),
            }));
        }
    }
    if work < SERIAL_WORK {
        tiles.iter().for_each(|tile| attention.whole(tile, None));
    } else if tiles.len() >= TILES_PER_THREAD * cpu.pool().threads() {
        cpu.pool().for_each(tiles.len(), |tile| attention.whole(&tiles[tile], tiles.get(tile + 1)));
    } else {
        attention.by_segment(cpu, &tiles)?;
    }
    Ok(())
}

impl<S: Simd> Attention<'_, S> {
    #[inline(always)]
    fn partial_len(&self) -> usize {
        self.cache.head_vectors + 1
    }

    /// Vectors for a tile's queries and its scores.
    fn workspace_len(&self) -> usize {
        S::FLOAT_ROWS * (self.cache.head_vectors + SEGMENT / BLOCK)
    }

    /// Where a query's head starts, in the queries and in the output.
    #[inline(always)]
    fn offset(&self, tile: &Queries<'_>, number: usize) -> usize {
        let (layout, row) = (&self.cache.layout, tile.first_row + number / self.group);
        ((row * layout.kv_heads + tile.kv_head) * self.group + number % self.group) * layout.head_dim
    }

    /// The positions that a query sees.
    #[inline(always)]
    fn visible(&self, tile: &Queries<'_>, number: usize) -> Range<usize> {
        let end = tile.first_position + number / self.group + 1;
        end.saturating_sub(self.window)..end
    }

    /// The positions that any query of the tile sees, cut into segments.
    fn parts<'t>(&self, tile: &'t Queries<'t>) -> impl ExactSizeIterator<Item = Part<'t>> + use<'t, S> {
        let (start, end) = (self.visible(tile, tile.numbers.start).start, self.visible(tile, tile.numbers.end - 1).end);
        let part = move |n: usize| Part { tile, keys: start.max(n * SEGMENT)..end.min((n + 1) * SEGMENT) };
        (start / SEGMENT..end.div_ceil(SEGMENT)).map(part)
    }

    fn whole(&self, tile: &Queries<'_>, next_tile: Option<&Queries<'_>>) {
        let len = tile.numbers.len() * self.partial_len();
        with_scratch(self.workspace_len() + 2 * len, |scratch| {
            let (merged, rest) = scratch.split_at_mut(len);
            let (partials, workspace) = rest.split_at_mut(len);
            let mut later = self.parts(tile).skip(1).chain(next_tile.and_then(|tile| self.parts(tile).next()));
            for (index, part) in self.parts(tile).enumerate() {
                if index == 0 {
                    self.segment(&part, later.next().as_ref(), true, workspace, merged);
                } else {
                    self.segment(&part, later.next().as_ref(), false, workspace, partials);
                    self.merge(merged, partials);
                }
            }
            self.finish(tile, merged);
        });
    }

    fn by_segment(&self, cpu: &Cpu, tiles: &[Queries<'_>]) -> Result<()> {
        let parts: Vec<_> = tiles.iter().flat_map(|tile| self.parts(tile)).collect();
        let stride = tiles.iter().map(|tile| tile.numbers.len()).max().unwrap_or(1) * self.partial_len();
        let mut buffer = cpu.floats(parts.len() * stride * LANES)?;
        let mut rest = buffer.values_mut().as_chunks_mut().0;
        cpu.pool().for_each_chunk(rest, stride, |task, partials| {
            let (part, next) = (&parts[task], parts.get(task + 1));
            with_scratch(self.workspace_len(), |workspace| self.segment(part, next, true, workspace, partials));
        });
        for tile in tiles {
            let partials;
            (partials, rest) = rest.split_at_mut(self.parts(tile).len() * stride);
            let len = tile.numbers.len() * self.partial_len();
            let (merged, later) = partials.split_at_mut(stride);
            later.chunks(stride).for_each(|partials| self.merge(&mut merged[..len], partials));
            self.finish(tile, merged);
        }
        Ok(())
    }

    /// Writes each query's partial softmax over `part`. `next` is what this thread will probably be given next, and
    /// `first` says that the workspace lacks the tile's queries.
    fn segment(
        &self,
        part: &Part<'_>,
        next: Option<&Part<'_>>,
        first: bool,
        workspace: &mut [Lanes],
        partials: &mut [Lanes],
    ) {
        S::float_tile(part.tile.numbers.len(), Segment { attention: self, part, next, first, workspace, partials });
    }

    fn merge(&self, merged: &mut [Lanes], partials: &[Lanes]) {
        let (s, len) = (self.s, self.partial_len());
        s.enter(
            #[inline(always)]
            || {
                for (merged, partial) in merged.chunks_mut(len).zip(partials.chunks(len)) {
                    let (old, new) = (merged[len - 1], partial[len - 1]);
                    if old[TOTAL] == 0.0 {
                        merged.copy_from_slice(partial);
                    } else if new[TOTAL] != 0.0 {
                        let largest = old[LARGEST].max(new[LARGEST]);
                        let old_weight = s.exp(s.splat(old[LARGEST] - largest));
                        let new_weight = s.exp(s.splat(new[LARGEST] - largest));
                        for (merged, partial) in merged.iter_mut().zip(partial) {
                            s.store(s.mul_add(s.load(partial), new_weight, s.mul(s.load(merged), old_weight)), merged);
                        }
                        merged[len - 1][LARGEST] = largest;
                    }
                }
            },
        );
    }

    fn finish(&self, tile: &Queries<'_>, merged: &[Lanes]) {
        let (s, len) = (self.s, self.partial_len());
        s.enter(
            #[inline(always)]
            || {
                for (number, merged) in tile.numbers.clone().zip(merged.chunks(len)) {
                    let (head, summary) = (tile.kv_head * self.group + number % self.group, &merged[len - 1]);
                    let sink = self.sinks.map_or(0.0, |sinks| (sinks[head] - summary[LARGEST]).exp());
                    let inverse = s.splat(1.0 / (summary[TOTAL] + sink));
                    // SAFETY: a query is in one tile, and a tile is finished once.
                    let out = unsafe { self.out.slice(self.offset(tile, number), self.cache.layout.head_dim) };
                    for (out, sums) in out.chunks_mut(LANES).zip(merged) {
                        s.store_some(s.mul(s.load(sums), inverse), out);
                    }
                }
            },
        );
    }
}

/// The work on one [`Part`].
struct Segment<'a, S> {
    attention: &'a Attention<'a, S>,
    part: &'a Part<'a>,
    next: Option<&'a Part<'a>>,
    first: bool,
    workspace: &'a mut [Lanes],
    partials: &'a mut [Lanes],
}

/// One head of a block. Reading its keys prefetches its values, and reading those prefetches `later_keys`, so memory
/// is kept busy at an even rate across pages that need not be adjacent.
#[derive(Clone, Copy, Default)]
struct Block<'a> {
    keys: &'a [Halves],
    values: &'a [Halves],
    later_keys: &'a [Halves],
}

impl<S: Simd> Tile for Segment<'_, S> {
    #[inline(always)]
    fn run<const ROWS: usize, const COLS: usize>(self) {
        let Self { attention, part, next, first, workspace, partials } = self;
        let (s, cache, len, Part { tile, keys }) = (attention.s, attention.cache, attention.partial_len(), part);
        let (mut blocks, ids) = ([Block::default(); SEGMENT / BLOCK], part.block_ids());
        let blocks = &mut blocks[..ids.len()];
        for (block, &id) in blocks.iter_mut().zip(ids) {
            let (keys, values) = cache.block(tile.kv_head, id as usize);
            *block = Block { keys, values, later_keys: values };
        }
        if let Some(next) = next {
            for (block, &id) in blocks.iter_mut().zip(next.block_ids()) {
                block.later_keys = cache.block(next.tile.kv_head, id as usize).0;
            }
        }
        let (queries, scores) = workspace.as_chunks_mut::<ROWS>().0.split_at_mut(cache.head_vectors);
        let (scores, origin) = (&mut scores[..blocks.len()], keys.start / BLOCK * BLOCK);
        s.enter(
            #[inline(always)]
            || {
                if first {
                    gather_queries(attention, tile, queries);
                }
                score::<S, ROWS, COLS>(s, queries, blocks, scores);
                if let Some(cap) = attention.soft_cap {
                    for scores in scores.as_flattened_mut() {
                        s.store(soft_cap(s, s.load(scores), cap), scores);
                    }
                }
                for (row, number) in tile.numbers.clone().enumerate() {
                    let visible = attention.visible(tile, number);
                    let seen = visible.start.saturating_sub(origin)..visible.end.min(keys.end).saturating_sub(origin);
                    partials[row * len + len - 1] = softmax(s, scores, row, seen);
                }
            },
        );
        let partials = &mut partials[..tile.numbers.len() * len];
        s.enter(
            #[inline(always)]
            || weigh::<S, ROWS, COLS>(s, scores, blocks, keys.start - origin..keys.end - origin, len, partials),
        );
    }
}

/// Copies the tile's queries, scaled, to `[head_vectors, ROWS]`. Spare rows are zero.
#[inline(always)]
fn gather_queries<S: Simd, const ROWS: usize>(
    attention: &Attention<'_, S>,
    tile: &Queries<'_>,
    out: &mut [[Lanes; ROWS]],
) {
    let s = attention.s;
    if tile.numbers.len() < ROWS {
        out.fill([[0.0; LANES]; ROWS]);
    }
    for (row, number) in tile.numbers.clone().enumerate() {
        let query = &attention.queries[attention.offset(tile, number)..][..attention.cache.layout.head_dim];
        for (out, features) in out.iter_mut().zip(query.chunks(LANES)) {
            s.store(s.mul(s.load_some(features, 0.0), s.splat(attention.scale)), &mut out[row]);
        }
    }
}

/// `scores[block][row]` is the product of that query with the block's 16 keys.
#[inline(always)]
fn score<S: Simd, const ROWS: usize, const COLS: usize>(
    s: S,
    queries: &[[Lanes; ROWS]],
    blocks: &[Block<'_>],
    scores: &mut [[Lanes; ROWS]],
) {
    for (first, scores) in (0..).step_by(COLS).zip(scores.chunks_mut(COLS)) {
        let (mut keys, mut next) = ([&[][..]; COLS], [std::ptr::null(); COLS]);
        for col in 0..COLS {
            let block = &blocks[(first + col).min(blocks.len() - 1)];
            (keys[col], next[col]) = (&block.keys.as_chunks::<LANES>().0[..queries.len()], block.values.as_ptr());
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        for (vector, queries) in queries.iter().enumerate() {
            // Two features fill a cache line.
            for pair in 0..LANES / 2 {
                let (mut even, mut odd) = ([s.splat(0.0); COLS], [s.splat(0.0); COLS]);
                for col in 0..COLS {
                    even[col] = s.load_f16(&keys[col][vector][2 * pair]);
                    prefetch(next[col].wrapping_add(vector * LANES + 2 * pair));
                }
                accumulate(s, &mut sums, queries, 2 * pair, even);
                for col in 0..COLS {
                    odd[col] = s.load_f16(&keys[col][vector][2 * pair + 1]);
                }
                accumulate(s, &mut sums, queries, 2 * pair + 1, odd);
            }
        }
        for (col, scores) in scores.iter_mut().enumerate() {
            for row in 0..ROWS {
                s.store(sums[row][col], &mut scores[row]);
            }
        }
    }
}

/// Turns one row of scores into weights, zero outside `seen`, and returns their largest score and their sum.
#[inline(always)]
fn softmax<S: Simd, const ROWS: usize>(s: S, scores: &mut [[Lanes; ROWS]], row: usize, seen: Range<usize>) -> Lanes {
    let mut largest = s.splat(f32::MIN);
    for (first, scores) in (0..).step_by(BLOCK).zip(scores.iter_mut()) {
        let scores = &mut scores[row];
        if first < seen.start || first + BLOCK > seen.end {
            let [start, end] = [seen.start, seen.end].map(|key| key.saturating_sub(first).min(BLOCK));
            let keep = (1u32 << end) - (1 << start.min(end));
            let mut masked = [0.0; LANES];
            for lane in 0..LANES {
                masked[lane] = if keep & 1 << lane != 0 { scores[lane] } else { f32::NEG_INFINITY };
            }
            *scores = masked;
        }
        largest = s.max(s.load(scores), largest);
    }
    let (largest, mut total) = (s.reduce_max(largest), s.splat(0.0));
    for scores in scores {
        let weights = s.exp(s.sub(s.load(&scores[row]), s.splat(largest)));
        s.store(weights, &mut scores[row]);
        total = s.add(total, weights);
    }
    let mut summary = [0.0; LANES];
    (summary[LARGEST], summary[TOTAL]) = (largest, s.reduce_sum(total));
    summary
}

/// Sums the values of the tokens in `keys`, by each row's weights, into that row's partial of `len` vectors.
#[inline(always)]
fn weigh<S: Simd, const ROWS: usize, const COLS: usize>(
    s: S,
    weights: &[[Lanes; ROWS]],
    blocks: &[Block<'_>],
    keys: Range<usize>,
    len: usize,
    partials: &mut [Lanes],
) {
    let vectors = len - 1;
    for first in (0..vectors).step_by(COLS) {
        let mut columns = [0; COLS];
        for (col, column) in columns.iter_mut().enumerate() {
            *column = (first + col).min(vectors - 1);
        }
        let mut sums = [[s.splat(0.0); COLS]; ROWS];
        for (index, (weights, &Block { values, later_keys, .. })) in weights.iter().zip(blocks).enumerate() {
            assert_eq!(values.len(), BLOCK * vectors);
            // Slots outside `keys` may hold anything, and a weight of zero would not cancel a NaN.
            let (start, end) = (keys.start.saturating_sub(index * BLOCK), keys.end - index * BLOCK);
            let mut token = start;
            loop {
                let mut features = [s.splat(0.0); COLS];
                for col in 0..COLS {
                    let at = token % BLOCK * vectors + columns[col];
                    // SAFETY: `columns[col] < vectors`, so `at` is within the length just checked.
                    features[col] = s.load_f16(unsafe { values.get_unchecked(at) });
                    if col % 2 == 0 {
                        prefetch(later_keys.as_ptr().wrapping_add(at));
                    }
                }
                accumulate(s, &mut sums, weights, token % BLOCK, features);
                token += 1;
                if token >= end.min(BLOCK) {
                    break;
                }
            }
        }
        // Constant bounds keep the sums in registers. Spare rows have no partial.
        for (row, sums) in sums.iter().enumerate() {
            for col in 0..COLS {
                if let Some(partial) = partials.get_mut(row * len + columns[col]) {
                    s.store(sums[col], partial);
                }
            }
        }
    }
}
