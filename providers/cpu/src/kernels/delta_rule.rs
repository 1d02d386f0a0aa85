//! The gated delta rule, a chunk of tokens and a strip of the state at a time.
//!
//! The columns of a head's state never mix, so a strip of them stays in the first-level cache while a chunk of tokens
//! passes by. One pass over the strip corrects it for a token, reads that token's output, and recalls what the next
//! token's key finds. Every sum runs over the rows in order, so a token's result has the same bits however its sequence
//! is cut into chunks and steps. The form that solves a chunk with matrix products could not promise that.

use std::ops::Range;

use opsel_ops::extended::GatedDeltaRuleArgs;

use crate::Cpu;
use crate::pool::Disjoint;
use crate::scratch::with_scratch;
use crate::simd::{LANES, Lanes, Simd, prefetch};

/// Tokens in a chunk: enough to pay for copying each strip in and out.
const CHUNK: usize = 64;

/// Up to this many tokens do not pay for the copying.
const FEW_TOKENS: usize = 4;

/// How many tokens ahead the inputs are asked for. A head's inputs lie too far apart for the hardware to foresee.
const AHEAD: usize = 4;

/// The arguments, on the CPU.
pub(crate) struct Inputs<'a> {
    pub(crate) qkv: &'a [f32],
    pub(crate) a: &'a [f32],
    pub(crate) b: &'a [f32],
    pub(crate) a_log: &'a [f32],
    pub(crate) dt_bias: &'a [f32],
}

struct Rule<'a> {
    inputs: Inputs<'a>,
    out: Disjoint<'a, f32>,
    key_heads: usize,
    heads: usize,
    key_dim: usize,
    value_dim: usize,
}

/// One head's chunk of tokens, ready for the recurrence.
struct Chunk<'a> {
    head: usize,
    rows: Range<usize>,
    /// Each token's query and key, at their final lengths and padded to whole vectors.
    queries: &'a mut [Lanes],
    keys: &'a mut [Lanes],
    /// What each token multiplies the state by, and its correction.
    gates: [[f32; 2]; CHUNK],
}

/// Runs each sequence through its own one of `states`, with a task for each head.
pub(crate) fn run<S: Simd>(
    s: S,
    cpu: &Cpu,
    args: &GatedDeltaRuleArgs<'_>,
    inputs: Inputs<'_>,
    states: Vec<&mut [f32]>,
    out: &mut [f32],
) {
    let (heads, key_dim, value_dim) = (args.value_heads(), args.key_dim(), args.value_dim());
    let rule = Rule { inputs, out: Disjoint::new(out), key_heads: args.key_heads, heads, key_dim, value_dim };
    let mut tasks = Vec::with_capacity(heads * states.len());
    for (sequence, state) in args.step.sequences().iter().zip(states) {
        tasks.extend(state.chunks_mut(key_dim * value_dim).enumerate().map(|(head, it)| (head, sequence.rows(), it)));
    }
    cpu.pool().for_each_chunk(&mut tasks, 1, |_, task| {
        let (head, rows, state) = &mut task[0];
        // A strip takes three registers for each of its vectors.
        match S::FLOAT_ROWS {
            12.. => rule.head::<S, 4>(s, *head, rows.clone(), state),
            _ => rule.head::<S, 1>(s, *head, rows.clone(), state),
        }
    });
}

impl Rule<'_> {
    fn head<S: Simd, const COLS: usize>(&self, s: S, head: usize, rows: Range<usize>, state: &mut [f32]) {
        let chunk_len = CHUNK * self.key_dim.div_ceil(LANES);
        with_scratch(self.key_dim * COLS + 2 * chunk_len, |scratch: &mut [Lanes]| {
            let (strip, rest) = scratch.split_at_mut(self.key_dim * COLS);
            let (strip, (queries, keys)) = (strip.as_chunks_mut::<COLS>().0, rest.split_at_mut(chunk_len));
            let mut chunk = Chunk { head, rows: 0..0, queries, keys, gates: [[0.0; 2]; CHUNK] };
            for first in rows.clone().step_by(CHUNK) {
                chunk.rows = first..rows.end.min(first + CHUNK);
                s.enter(
                    #[inline(always)]
                    || self.prepare(s, &mut chunk),
                );
                for column in (0..self.value_dim).step_by(COLS * LANES) {
                    s.enter(
                        #[inline(always)]
                        || self.columns(s, &chunk, column, strip, state),
                    );
                }
            }
        });
    }

    /// Where a head's query, key and value start in `qkv`.
    #[inline(always)]
    fn starts(&self, row: usize, head: usize) -> [usize; 3] {
        let keys = self.key_heads * self.key_dim;
        let start = row * (2 * keys + self.heads * self.value_dim);
        let query = start + head / (self.heads / self.key_heads) * self.key_dim;
        [query, query + keys, start + 2 * keys + head * self.value_dim]
    }

    #[inline(always)]
    fn prepare<S: Simd>(&self, s: S, chunk: &mut Chunk<'_>) {
        let (Inputs { qkv, a, b, a_log, dt_bias }, head) = (&self.inputs, chunk.head);
        let (vectors, rate) = (self.key_dim.div_ceil(LANES), a_log[head].exp());
        for (token, row) in chunk.rows.clone().enumerate() {
            let lens = [self.key_dim, self.key_dim, self.value_dim];
            for (start, len) in self.starts(row + AHEAD, head).into_iter().zip(lens) {
                (start..start + len).step_by(LANES).for_each(|at| prefetch(qkv.as_ptr().wrapping_add(at)));
            }
            let ([query, key, _], length) = (self.starts(row, head), (self.key_dim as f32).sqrt().recip());
            rescale(s, &qkv[query..][..self.key_dim], length, &mut chunk.queries[token * vectors..]);
            rescale(s, &qkv[key..][..self.key_dim], 1.0, &mut chunk.keys[token * vectors..]);

            let (x, b) = (a[row * self.heads + head] + dt_bias[head], b[row * self.heads + head]);
            let softplus = x.max(0.0) + (-x.abs()).exp().ln_1p();
            chunk.gates[token] = [(-rate * softplus).exp(), 1.0 / (1.0 + (-b).exp())];
        }
    }

    /// Runs the chunk through the columns of `state` from `column` on. For more than a few tokens they are copied to
    /// `strip`, since in place their rows compete for a few of the cache's sets.
    #[inline(always)]
    fn columns<S: Simd, const COLS: usize>(
        &self,
        s: S,
        chunk: &Chunk<'_>,
        column: usize,
        strip: &mut [[Lanes; COLS]],
        state: &mut [f32],
    ) {
        // The next head's state follows this one's, and each strip asks for its own share of that.
        let later = state.as_ptr().wrapping_add(state.len() + column * self.key_dim).cast();
        let in_place = chunk.rows.len() <= FEW_TOKENS && self.value_dim.is_multiple_of(COLS * LANES);
        let columns = column..self.value_dim.min(column + COLS * LANES);
        let (rows, stride) = if in_place {
            (state[column..].as_chunks_mut().0.as_chunks_mut().0, self.value_dim / (COLS * LANES))
        } else {
            for (row, held) in strip.iter_mut().zip(state.chunks(self.value_dim)) {
                store(s, load::<S, COLS>(s, &held[columns.clone()]), row.as_flattened_mut());
            }
            (&mut *strip, 1)
        };
        self.recur(s, chunk, columns.clone(), rows, stride, later);
        if !in_place {
            for (row, held) in strip.iter().zip(state.chunks_mut(self.value_dim)) {
                store(s, load::<S, COLS>(s, row.as_flattened()), &mut held[columns.clone()]);
            }
        }
    }

    /// The recurrence itself, on a strip whose rows lie `stride` apart.
    #[inline(always)]
    fn recur<S: Simd, const COLS: usize>(
        &self,
        s: S,
        chunk: &Chunk<'_>,
        columns: Range<usize>,
        strip: &mut [[Lanes; COLS]],
        stride: usize,
        later: *const Lanes,
    ) {
        let (zeros, column, width) = ([s.splat(0.0); COLS], columns.start, columns.len());
        let (len, padded) = (self.key_dim, self.key_dim.next_multiple_of(LANES));
        let (queries, keys) = (chunk.queries.as_flattened(), chunk.keys.as_flattened());
        let mut recalled = zeros;
        assert!((len - 1) * stride < strip.len());
        for (at, &key) in keys[..len].iter().enumerate() {
            for col in 0..COLS {
                prefetch(later.wrapping_add(at * COLS + col));
                recalled[col] = s.mul_add(s.splat(key), s.load(&strip[at * stride][col]), recalled[col]);
            }
        }
        for (token, row) in chunk.rows.clone().enumerate() {
            let [fade, strength] = chunk.gates[token];
            let mut misses = load::<S, COLS>(s, &self.inputs.qkv[self.starts(row, chunk.head)[2] + column..][..width]);
            for col in 0..COLS {
                misses[col] = s.mul(s.mul_add(recalled[col], s.splat(-fade), misses[col]), s.splat(strength));
            }
            // The last token has no next one, and recalls with its own key to no effect.
            let (query, key) = (&queries[token * padded..][..len], &keys[token * padded..][..len]);
            let next_key = &keys[(token + 1).min(chunk.rows.len() - 1) * padded..][..len];
            let (fade, mut read) = (s.splat(fade), zeros);
            recalled = zeros;
            for at in 0..len {
                let (query, key, next_key) = (s.splat(query[at]), s.splat(key[at]), s.splat(next_key[at]));
                // SAFETY: the last row was checked above.
                let row = unsafe { strip.get_unchecked_mut(at * stride) };
                for col in 0..COLS {
                    let held = s.mul_add(key, misses[col], s.mul(s.load(&row[col]), fade));
                    s.store(held, &mut row[col]);
                    read[col] = s.mul_add(query, held, read[col]);
                    recalled[col] = s.mul_add(next_key, held, recalled[col]);
                }
            }
            // SAFETY: each head of each row belongs to one task.
            store(s, read, unsafe { self.out.slice((row * self.heads + chunk.head) * self.value_dim + column, width) });
        }
    }
}

/// Writes `x` to the start of `out`, scaled to this `length`.
#[inline(always)]
fn rescale<S: Simd>(s: S, x: &[f32], length: f32, out: &mut [Lanes]) {
    let mut squares = s.splat(0.0);
    for x in x.chunks(LANES) {
        let x = s.load_some(x, 0.0);
        squares = s.mul_add(x, x, squares);
    }
    let factor = s.splat(length / (s.reduce_sum(squares) + GatedDeltaRuleArgs::EPSILON).sqrt());
    for (x, out) in x.chunks(LANES).zip(out) {
        s.store(s.mul(s.load_some(x, 0.0), factor), out);
    }
}

/// Up to `COLS` vectors, padded with zeros.
#[inline(always)]
fn load<S: Simd, const COLS: usize>(s: S, from: &[f32]) -> [S::F; COLS] {
    let mut vectors = [s.splat(0.0); COLS];
    for (col, vector) in vectors.iter_mut().enumerate() {
        *vector = s.load_some(&from[from.len().min(col * LANES)..], 0.0);
    }
    vectors
}

/// As many elements as `to` has room for.
#[inline(always)]
fn store<S: Simd, const COLS: usize>(s: S, vectors: [S::F; COLS], to: &mut [f32]) {
    for (col, vector) in vectors.into_iter().enumerate() {
        let start = to.len().min(col * LANES);
        s.store_some(vector, &mut to[start..]);
    }
}
