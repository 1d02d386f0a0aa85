//! The kernels of the ops that families beyond Llama need.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use opsel_ops::extended::GeluForm;

use crate::simd::{LANES, Simd};

#[inline(always)]
pub(crate) fn scale<S: Simd>(s: S, x: &[f32], factor: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
        s.store_some(s.mul(s.load_some(x, 0.0), s.splat(factor)), out);
    }
}

/// `out += x * factor`.
#[inline(always)]
pub(crate) fn add_scaled<S: Simd>(s: S, x: &[f32], factor: f32, out: &mut [f32]) {
    for (x, out) in x.chunks(LANES).zip(out.chunks_mut(LANES)) {
        s.store_some(s.mul_add(s.load_some(x, 0.0), s.splat(factor), s.load_some(out, 0.0)), out);
    }
}

#[inline(always)]
pub(crate) fn layer_norm<S: Simd>(s: S, x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32, out: &mut [f32]) {
    let mut sums = s.splat(0.0);
    for x in x.chunks(LANES) {
        sums = s.add(sums, s.load_some(x, 0.0));
    }
    // A second pass, since the mean of the squares less the square of the mean cancels in a row far from zero.
    let (mean, mut squares) = (s.reduce_sum(sums) / x.len() as f32, s.splat(0.0));
    for x in x.chunks(LANES) {
        let centred = s.sub(s.load_some(x, mean), s.splat(mean));
        squares = s.mul_add(centred, centred, squares);
    }
    let gain = s.splat(1.0 / (s.reduce_sum(squares) / x.len() as f32 + epsilon).sqrt());
    for (at, out) in (0..).step_by(LANES).zip(out.chunks_mut(LANES)) {
        let normed = s.mul(s.sub(s.load_some(&x[at..], 0.0), s.splat(mean)), gain);
        s.store_some(s.mul_add(normed, s.load_some(&weight[at..], 0.0), s.load_some(&bias[at..], 0.0)), out);
    }
}

#[inline(always)]
pub(crate) fn gelu<S: Simd>(s: S, form: GeluForm, x: &[f32], up: Option<&[f32]>, out: &mut [f32]) {
    for (at, out) in (0..).step_by(LANES).zip(out.chunks_mut(LANES)) {
        let x = s.load_some(&x[at..], 0.0);
        let mut value = match form {
            GeluForm::Exact => exact_gelu(s, x),
            GeluForm::Tanh => tanh_gelu(s, x),
        };
        if let Some(up) = up {
            value = s.mul(value, s.load_some(&up[at..], 0.0));
        }
        s.store_some(value, out);
    }
}

/// `(1 + tanh(u)) / 2` is the sigmoid of `2u`.
#[inline(always)]
fn tanh_gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let slope = -2.0 * FRAC_2_PI.sqrt();
    let exponent = s.mul(x, s.mul_add(s.mul(x, x), s.splat(slope * 0.044715), s.splat(slope)));
    s.div(x, s.add(s.splat(1.0), s.exp(exponent)))
}

/// `max(x, 0) - |x| * erfc(|x| / √2) / 2`, by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
#[inline(always)]
fn exact_gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let (zero, one) = (s.splat(0.0), s.splat(1.0));
    let magnitude = s.max(s.sub(zero, x), x);
    let t = s.div(one, s.mul_add(magnitude, s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let mut series = zero;
    for coefficient in [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6] {
        series = s.mul(s.add(series, s.splat(coefficient)), t);
    }
    let erfc = s.mul(series, s.exp(s.mul(s.mul(x, x), s.splat(-0.5))));
    s.mul_add(s.mul(magnitude, s.splat(-0.5)), erfc, s.max(zero, x))
}

#[inline(always)]
pub(crate) fn sigmoid<S: Simd>(s: S, x: S::F) -> S::F {
    s.div(s.splat(1.0), s.add(s.splat(1.0), s.exp(s.sub(s.splat(0.0), x))))
}

/// The sigmoid of one value, to the last bit.
#[inline]
pub(crate) fn exact_sigmoid(x: f32) -> f32 {
    (1.0 / (1.0 + f64::from(-x).exp())) as f32
}

#[inline(always)]
fn clamp<S: Simd>(s: S, x: S::F, limit: f32) -> S::F {
    s.min(s.splat(limit), s.max(s.splat(-limit), x))
}

#[inline(always)]
pub(crate) fn clamped_swiglu<S: Simd>(s: S, gate: S::F, up: S::F, alpha: f32, limit: f32) -> S::F {
    let gate = s.min(s.splat(limit), gate);
    s.mul(s.mul(gate, sigmoid(s, s.mul(gate, s.splat(alpha)))), s.add(clamp(s, up, limit), s.splat(1.0)))
}

/// `cap * tanh(x / cap)`. A tanh made of exponentials would cancel near zero, which is where most scores are. This
/// takes five terms of Lambert's continued fraction at a quarter of the argument, and doubles that twice.
#[inline(always)]
pub(crate) fn soft_cap<S: Simd>(s: S, x: S::F, cap: f32) -> S::F {
    // From 10 on, a tanh is 1 in f32.
    let (y, one) = (clamp(s, s.mul(x, s.splat(0.25 / cap)), 2.5), s.splat(1.0));
    let square = s.mul(y, y);
    let mut above = s.mul(y, s.mul_add(s.mul_add(square, s.splat(1.0 / 945.0), s.splat(1.0 / 9.0)), square, one));
    let mut below = s.mul_add(s.mul_add(square, s.splat(1.0 / 63.0), s.splat(4.0 / 9.0)), square, one);
    for _ in 0..2 {
        (above, below) = (s.mul(s.add(above, above), below), s.mul_add(above, above, s.mul(below, below)));
    }
    s.mul(s.div(above, below), s.splat(cap))
}
