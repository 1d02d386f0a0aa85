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
