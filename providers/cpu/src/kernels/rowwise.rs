//! The ops that work on one row at a time.

use crate::ThreadPool;
use crate::pool::Disjoint;
use crate::simd::{LANES, Simd};

/// Elements in a task: a microsecond or two, which pays for handing it to another thread.
const TASK: usize = 1 << 12;

/// Calls `kernel` on each row of `out` with the row's number, in parallel when there is enough to share. The kernel
/// is compiled for the tier only if it is `#[inline(always)]`.
#[inline(always)]
pub(crate) fn for_each_row<S: Simd>(
    s: S,
    pool: &ThreadPool,
    out: &mut [f32],
    cols: usize,
    kernel: impl Fn(usize, &mut [f32]) + Sync,
) {
    let rows = TASK.div_ceil(cols);
    pool.for_each_chunk(out, rows * cols, move |task, out| {
        s.enter(
            #[inline(always)]
            || {
                for (row, out) in (task * rows..).zip(out.chunks_mut(cols)) {
                    kernel(row, out);
                }
            },
        );
    });
}

/// [`for_each_row`], for two outputs of `rows` rows each.
#[inline(always)]
pub(crate) fn for_each_row_of_two<S: Simd>(
    s: S,
    pool: &ThreadPool,
    [first, second]: [&mut [f32]; 2],
    rows: usize,
    kernel: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
) {
    let (first_cols, cols, second) = (first.len() / rows, second.len() / rows, Disjoint::new(second));
    for_each_row(
        s,
        pool,
        first,
        first_cols,
        #[inline(always)]
        // SAFETY: each row's number comes once.
        move |row, first| kernel(row, first, unsafe { second.slice(row * cols, cols) }),
    );
}

/// `out[i] = combine(a[i], b[i])`.
#[inline(always)]
pub(crate) fn zip_with<S: Simd>(s: S, a: &[f32], b: &[f32], out: &mut [f32], combine: impl Fn(S::F, S::F) -> S::F) {
    let ((a, a_rest), (b, b_rest)) = (a[..out.len()].as_chunks(), b[..out.len()].as_chunks());
    let (out, out_rest) = out.as_chunks_mut();
    for ((out, a), b) in out.iter_mut().zip(a).zip(b) {
        s.store(combine(s.load(a), s.load(b)), out);
    }
    if !out_rest.is_empty() {
        s.store_some(combine(s.load_some(a_rest, 0.0), s.load_some(b_rest, 0.0)), out_rest);
    }
}

#[inline(always)]
pub(crate) fn add<S: Simd>(s: S, a: &[f32], b: &[f32], out: &mut [f32]) {
    zip_with(
        s,
        a,
        b,
        out,
        #[inline(always)]
        |a, b| s.add(a, b),
    );
}

#[inline(always)]
pub(crate) fn silu_and_mul<S: Simd>(s: S, gate: &[f32], up: &[f32], out: &mut [f32]) {
    zip_with(
        s,
        gate,
        up,
        out,
        #[inline(always)]
        |gate, up| self::gate(s, gate, up),
    );
}

/// `silu(gate) * up`.
#[inline(always)]
pub(crate) fn gate<S: Simd>(s: S, gate: S::F, up: S::F) -> S::F {
    s.mul(s.div(gate, s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), gate)))), up)
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, x: &[f32], epsilon: f32) -> S::F {
    let mut squares = s.splat(0.0);
    let (whole, rest) = x.as_chunks();
    for x in whole {
        squares = s.mul_add(s.load(x), s.load(x), squares);
    }
    if !rest.is_empty() {
        let x = s.load_some(rest, 0.0);
        squares = s.mul_add(x, x, squares);
    }
    s.splat(1.0 / (s.reduce_sum(squares) / x.len() as f32 + epsilon).sqrt())
}

#[inline(always)]
pub(crate) fn rms_norm<S: Simd>(s: S, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    let inverse_rms = inverse_rms(s, &x[..out.len()], epsilon);
    zip_with(
        s,
        x,
        weight,
        out,
        #[inline(always)]
        |x, weight| s.mul(s.mul(x, inverse_rms), weight),
    );
}

/// Turns every head of one token by a row of cosines and then sines.
#[inline(always)]
pub(crate) fn rotate<S: Simd>(s: S, x: &[f32], cos_sin: &[f32], out: &mut [f32]) {
    norm_and_rotate(s, x, None, cos_sin, out);
}

/// [`rotate`], after an optional [`rms_norm`] of each head with a weight and an epsilon.
#[inline(always)]
pub(crate) fn norm_and_rotate<S: Simd>(s: S, x: &[f32], norm: Option<(&[f32], f32)>, cos_sin: &[f32], out: &mut [f32]) {
    let half = cos_sin.len() / 2;
    for (x, out) in x.chunks(2 * half).zip(out.chunks_mut(2 * half)) {
        let gain = if let Some((_, epsilon)) = norm { inverse_rms(s, x, epsilon) } else { s.splat(1.0) };
        for start in (0..half).step_by(LANES) {
            let low = start..half.min(start + LANES);
            let high = low.start + half..low.end + half;
            let (cos, sin) = (s.load_some(&cos_sin[low.clone()], 0.0), s.load_some(&cos_sin[high.clone()], 0.0));
            let (mut a, mut b) = (s.load_some(&x[low.clone()], 0.0), s.load_some(&x[high.clone()], 0.0));
            if let Some((weight, _)) = norm {
                a = s.mul(s.mul(a, gain), s.load_some(&weight[low.clone()], 0.0));
                b = s.mul(s.mul(b, gain), s.load_some(&weight[high.clone()], 0.0));
            }
            s.store_some(s.sub(s.mul(a, cos), s.mul(b, sin)), &mut out[low]);
            s.store_some(s.add(s.mul(b, cos), s.mul(a, sin)), &mut out[high]);
        }
    }
}

/// The first column that holds the row's largest value, if that is finite and the row has no NaN.
#[inline(always)]
pub(crate) fn argmax<S: Simd>(s: S, row: &[f32]) -> Option<usize> {
    // With no early exit the loop is vectorised.
    if !row.iter().fold(true, |good, &value| good & (value < f32::INFINITY)) {
        return None;
    }
    // One vector pass finds the first stretch with the largest value; only that stretch is searched.
    const STRETCH: usize = 16 * LANES;
    let (mut best, mut start) = (f32::NEG_INFINITY, 0);
    for (index, stretch) in row.chunks(STRETCH).enumerate() {
        let mut largest = s.splat(f32::NEG_INFINITY);
        for values in stretch.chunks(LANES) {
            largest = s.max(s.load_some(values, f32::NEG_INFINITY), largest);
        }
        let largest = s.reduce_max(largest);
        if largest > best {
            (best, start) = (largest, index * STRETCH);
        }
    }
    row[start..].iter().position(|&value| value == best).filter(|_| best.is_finite()).map(|col| start + col)
}
