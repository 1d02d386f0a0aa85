//! Latent attention, with a head in each lane.
//!
//! All heads read the same entries, so an element of the cache is broadcast to sixteen heads at once, and nothing is
//! ever summed across lanes. That also makes the cache's two layouts equally good: it is read in squares of 16 tokens
//! by 16 features, which lie one way round in the keys and the other in the values.
//!
//! Positions are cut into segments as in [`attention`](super::attention), so a query's result is the same, bit for bit,
//! in any batch and on any number of threads.

use std::ops::Range;

use opsel_ops::extended::LatentAttentionArgs;
use opsel_ops::{BlockTable, Result};

use crate::kv::BLOCK;
use crate::pool::Disjoint;
use crate::scratch::with_scratch;
use crate::simd::{LANES, Lanes, Simd};
use crate::{Cpu, CpuKvCache};

/// Positions in a segment.
const SEGMENT: usize = 256;

/// With fewer groups of queries than this for each thread, every segment becomes a task of its own.
const GROUPS_PER_THREAD: usize = 2;

type Square = [Lanes; LANES];

/// Up to sixteen heads of one token.
struct Group<'a> {
    table: &'a BlockTable,
    /// How many entries they see.
    seen: usize,
    /// Their numbers among the heads of all tokens.
    heads: Range<usize>,
}

impl Group<'_> {
    fn segments(&self) -> Range<usize> {
        0..self.seen.div_ceil(SEGMENT)
    }
}

/// A softmax over some entries is a square of weighted latents for each 16 features, not yet divided, and then one
/// square that holds the largest scores and the sums of the weights.
const LARGEST: usize = 0;
const TOTAL: usize = 1;

struct Attention<'a, S> {
    s: S,
    /// The latent parts and the rotary parts.
    queries: [&'a [f32]; 2],
    cache: &'a CpuKvCache,
    out: Disjoint<'a, f32>,
    scale: f32,
    rank: usize,
}

pub(crate) fn attend<S: Simd>(
    s: S,
    cpu: &Cpu,
    args: &LatentAttentionArgs<'_>,
    queries: [&[f32]; 2],
    cache: &CpuKvCache,
    out: &mut [f32],
) -> Result<()> {
    let attention = Attention { s, queries, cache, out: Disjoint::new(out), scale: args.scale, rank: args.rank() };
    let (heads, mut groups) = (args.heads(), Vec::new());
    for sequence in args.step.sequences() {
        let table = sequence.block_table(args.cache.group());
        for (row, position) in sequence.rows().zip(sequence.positions()) {
            let end = (row + 1) * heads;
            let group = |first: usize| Group { table, seen: position + 1, heads: first..end.min(first + LANES) };
            groups.extend((row * heads..end).step_by(LANES).map(group));
        }
    }
    let len = attention.partial_len();
    if groups.len() >= GROUPS_PER_THREAD * cpu.pool().threads() {
        cpu.pool().for_each(groups.len(), |group| attention.whole(&groups[group]));
        return Ok(());
    }
    let parts: Vec<_> = groups.iter().flat_map(|group| group.segments().map(move |it| (group, it))).collect();
    let mut buffer = cpu.floats(parts.len() * len * LANES * LANES)?;
    let mut rest: &mut [Square] = bytemuck::cast_slice_mut(buffer.values_mut());
    cpu.pool().for_each_chunk(rest, len, |task, partial| {
        let (group, segment) = parts[task];
        attention.with_queries(group, |queries, _| attention.segment(group, segment, queries, partial));
    });
    for group in &groups {
        let partials;
        (partials, rest) = rest.split_at_mut(group.segments().len() * len);
        let (merged, later) = partials.split_at_mut(len);
        later.chunks(len).for_each(|partial| attention.merge(merged, partial));
        attention.finish(group, merged);
    }
    Ok(())
}

impl<S: Simd> Attention<'_, S> {
    /// Where a feature of an entry is, counted over its squares: each half of an entry is padded to whole squares.
    #[inline(always)]
    fn place(&self, feature: usize) -> usize {
        let half = self.cache.layout.head_dim;
        if feature < half { feature } else { feature - half + self.cache.head_vectors * LANES }
    }

    /// Cuts `features` into runs that lie in one half and are short enough to transpose in cache, each with its place.
    fn runs(&self, features: Range<usize>) -> impl Iterator<Item = (Range<usize>, usize)> {
        const RUN: usize = 4 * LANES;
        let middle = self.cache.layout.head_dim.clamp(features.start, features.end);
        let cut = |half: Range<usize>| half.clone().step_by(RUN).map(move |start| start..half.end.min(start + RUN));
        cut(features.start..middle).chain(cut(middle..features.end)).map(|run| (run.clone(), self.place(run.start)))
    }

    #[inline(always)]
    fn partial_len(&self) -> usize {
        self.place(self.rank - 1) / LANES + 2
    }

    /// Lends `work` the group's queries, scaled and with a head in each lane, and room for two partials.
    fn with_queries(&self, group: &Group<'_>, work: impl FnOnce(&[Square], &mut [Square])) {
        let (squares, rope_dim) = (2 * self.cache.head_vectors, 2 * self.cache.layout.head_dim - self.rank);
        with_scratch((squares + 2 * self.partial_len()) * LANES, |scratch: &mut [Lanes]| {
            let (queries, room) = scratch.split_at_mut(squares * LANES);
            queries.fill([0.0; LANES]);
            for (part, first, len) in [(self.queries[0], 0, self.rank), (self.queries[1], self.rank, rope_dim)] {
                for (features, place) in self.runs(first..first + len) {
                    for (lane, head) in group.heads.clone().enumerate() {
                        let values = &part[head * len + features.start - first..][..features.len()];
                        queries[place..].iter_mut().zip(values).for_each(|(to, value)| to[lane] = value * self.scale);
                    }
                }
            }
            work(queries.as_chunks().0, room.as_chunks_mut().0);
        });
    }

    fn whole(&self, group: &Group<'_>) {
        self.with_queries(group, |queries, room| {
            let (merged, partial) = room.split_at_mut(self.partial_len());
            self.segment(group, 0, queries, merged);
            for segment in group.segments().skip(1) {
                self.segment(group, segment, queries, partial);
                self.merge(merged, partial);
            }
            self.finish(group, merged);
        });
    }

    /// Writes the group's softmax over one segment.
    fn segment(&self, group: &Group<'_>, segment: usize, queries: &[Square], partial: &mut [Square]) {
        let (s, seen) = (self.s, SEGMENT.min(group.seen - segment * SEGMENT));
        let blocks = &group.table.blocks()[segment * SEGMENT / BLOCK..][..seen.div_ceil(BLOCK)];
        let mut scores = [[[0.0; LANES]; BLOCK]; SEGMENT / BLOCK];
        partial.fill([[0.0; LANES]; LANES]);
        let (sums, summary) = partial.split_at_mut(self.partial_len() - 1);
        s.enter(
            #[inline(always)]
            || {
                let mut square = [[0.0; LANES]; LANES];
                for (&block, scores) in blocks.iter().zip(&mut scores) {
                    for (index, queries) in queries.iter().enumerate() {
                        let by_token = self.read(block as usize, index, BLOCK, &mut square);
                        multiply(s, &square, !by_token, queries, scores);
                    }
                }
                let (weights, unseen) = scores.as_flattened_mut().split_at_mut(seen);
                softmax(s, weights, &mut summary[0]);
                unseen.fill([0.0; LANES]);
                for (index, sums) in sums.iter_mut().enumerate() {
                    for (number, (&block, weights)) in blocks.iter().zip(&scores).enumerate() {
                        let by_token = self.read(block as usize, index, BLOCK.min(seen - number * BLOCK), &mut square);
                        multiply(s, &square, by_token, weights, sums);
                    }
                }
            },
        );
    }

    /// Widens the `index`th square of a block, and says whether its rows are tokens rather than features. The slots
    /// from `tokens` on become zeros: they may hold anything, and a weight of zero would not cancel a NaN.
    #[inline(always)]
    fn read(&self, block: usize, index: usize, tokens: usize, square: &mut Square) -> bool {
        let (s, vectors, half) = (self.s, self.cache.head_vectors, self.cache.layout.head_dim);
        let (is_key, vector) = if index < vectors { (true, index) } else { (false, index - vectors) };
        if let Some(blocks) = &self.cache.f32_blocks {
            let rows = if is_key { &blocks.block(block).keys } else { &blocks.block(block).values };
            for (row, features) in square.iter_mut().zip(rows.chunks(half)) {
                s.store(s.load_some(&features[vector * LANES..], 0.0), row);
            }
        } else if is_key {
            for (row, feature) in square.iter_mut().zip(&self.cache.block(0, block).0.as_chunks::<LANES>().0[vector]) {
                s.store(s.load_f16(feature), row);
            }
            if tokens < BLOCK {
                square.iter_mut().for_each(|row| row[tokens..].fill(0.0));
            }
            return false;
        } else {
            let values = self.cache.block(0, block).1;
            for (token, row) in square.iter_mut().enumerate() {
                s.store(s.load_f16(&values[token * vectors + vector]), row);
            }
        }
        if tokens < BLOCK {
            square[tokens..].fill([0.0; LANES]);
        }
        true
    }

    fn merge(&self, merged: &mut [Square], partial: &[Square]) {
        let (s, last) = (self.s, self.partial_len() - 1);
        s.enter(
            #[inline(always)]
            || {
                let (old, new) = (s.load(&merged[last][LARGEST]), s.load(&partial[last][LARGEST]));
                let largest = s.max(old, new);
                let (old_weight, new_weight) = (s.exp(s.sub(old, largest)), s.exp(s.sub(new, largest)));
                for (merged, partial) in merged.as_flattened_mut().iter_mut().zip(partial.as_flattened()) {
                    s.store(s.mul_add(s.load(partial), new_weight, s.mul(s.load(merged), old_weight)), merged);
                }
                s.store(largest, &mut merged[last][LARGEST]);
            },
        );
    }

    fn finish(&self, group: &Group<'_>, merged: &[Square]) {
        let (sums, inverses) = (merged.as_flattened(), merged[self.partial_len() - 1][TOTAL].map(f32::recip));
        for (features, place) in self.runs(0..self.rank) {
            for (lane, head) in group.heads.clone().enumerate() {
                // SAFETY: a head of a token is in one group, and a group is finished once.
                let out = unsafe { self.out.slice(head * self.rank + features.start, features.len()) };
                out.iter_mut().zip(&sums[place..]).for_each(|(out, sums)| *out = sums[lane] * inverses[lane]);
            }
        }
    }
}

/// Turns scores into weights, and notes their largest score and their sum.
#[inline(always)]
fn softmax<S: Simd>(s: S, scores: &mut [Lanes], summary: &mut Square) {
    let (mut largest, mut total) = (s.splat(f32::MIN), s.splat(0.0));
    for scores in scores.iter() {
        largest = s.max(s.load(scores), largest);
    }
    for scores in scores {
        let weights = s.exp(s.sub(s.load(scores), largest));
        s.store(weights, scores);
        total = s.add(total, weights);
    }
    s.store(largest, &mut summary[LARGEST]);
    s.store(total, &mut summary[TOTAL]);
}

/// `sums += square · by`, or the same with the square `transposed`.
#[inline(always)]
fn multiply<S: Simd>(s: S, square: &Square, transposed: bool, by: &Square, sums: &mut Square) {
    match (S::FLOAT_ROWS, transposed) {
        (12.., false) => multiply_rows::<S, 16, false>(s, square, by, sums),
        (12.., true) => multiply_rows::<S, 16, true>(s, square, by, sums),
        (_, false) => multiply_rows::<S, 4, false>(s, square, by, sums),
        (_, true) => multiply_rows::<S, 4, true>(s, square, by, sums),
    }
}

/// [`multiply`], with `ROWS` sums in registers at a time.
#[inline(always)]
fn multiply_rows<S: Simd, const ROWS: usize, const TRANSPOSED: bool>(
    s: S,
    square: &Square,
    by: &Square,
    sums: &mut Square,
) {
    for (band, sums) in sums.as_chunks_mut::<ROWS>().0.iter_mut().enumerate() {
        let mut held = [s.splat(0.0); ROWS];
        for row in 0..ROWS {
            held[row] = s.load(&sums[row]);
        }
        for (inner, by) in by.iter().enumerate() {
            let by = s.load(by);
            for (row, held) in (band * ROWS..).zip(&mut held) {
                *held = s.mul_add(s.splat(if TRANSPOSED { square[inner][row] } else { square[row][inner] }), by, *held);
            }
        }
        for row in 0..ROWS {
            s.store(held[row], &mut sums[row]);
        }
    }
}
