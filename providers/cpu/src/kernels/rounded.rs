//! Activations in 8 bits, as the kernels of quantised weights read them.

use bytemuck::{Pod, Zeroable};

use crate::simd::{LANES, Lanes, Simd};

/// Activations that share a step size. With 64, one outlier would coarsen too many of its neighbours.
pub(super) const RUN: usize = 32;

/// A run of activations, each `step` times a signed byte.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Rounded {
    pub(super) words: [u32; RUN / 4],
    pub(super) step: f32,
    /// Sums of the activations, for the weights' centres and biases.
    extras: [u32; 2],
}

impl Rounded {
    /// Sets the bytes and the step. Returns the bytes as floats, which are NaN where an activation is not finite.
    #[inline(always)]
    pub(super) fn round<S: Simd>(&mut self, s: S, [low, high]: &[Lanes; 2]) -> [S::F; 2] {
        let (low, high, zero) = (s.load(low), s.load(high), s.splat(0.0));
        let largest = s.reduce_max(s.max(s.max(low, high), s.sub(zero, s.min(low, high))));
        // A run too small to invert counts as zeros.
        let inverse = s.splat(if largest > 1e-30 { 127.0 / largest } else { 0.0 });
        let (low, high) = (s.round(s.mul(low, inverse)), s.round(s.mul(high, inverse)));
        let [low_bytes, high_bytes] = bytemuck::must_cast_mut::<_, [[i8; LANES]; 2]>(&mut self.words);
        s.store_i8(low, low_bytes);
        s.store_i8(high, high_bytes);
        self.step = largest * (1.0 / 127.0);
        [low, high]
    }

    /// The [`Simd::dot_from`] of one part of the run.
    #[inline(always)]
    pub(super) fn start(&self, part: usize) -> u32 {
        self.extras[part]
    }

    #[inline(always)]
    pub(super) fn set_start(&mut self, part: usize, start: u32) {
        self.extras[part] = start;
    }

    /// What one part's bias multiplies. Totals take the places of starts from the end, so two parts cannot have both.
    #[inline(always)]
    pub(super) fn total(&self, part: usize) -> f32 {
        f32::from_bits(self.extras[1 - part])
    }

    #[inline(always)]
    pub(super) fn set_total(&mut self, part: usize, total: f32) {
        self.extras[1 - part] = total.to_bits();
    }
}
