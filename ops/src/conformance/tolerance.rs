//! How far a provider may be from the reference.

use crate::Precision;

/// A named limit on an element's error, as a fraction of the largest magnitude in its row of the reference's result.
///
/// Rounding errors scale with the terms of a sum and not with the sum itself, so an element near zero cannot be held
/// to its own size. One `bf16` rounding is up to 0.004 on this scale.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tolerance {
    name: &'static str,
    full: f32,
    reduced: f32,
}

impl Tolerance {
    /// Moves or picks values, and computes none.
    pub const EXACT: Self = Self::new("exact", 0.0, 0.0);
    /// Converts stored values: a packed weight takes two roundings, of terms up to twice the result.
    pub const CONVERSION: Self = Self::new("conversion", 1e-6, 0.016);
    /// Rounds once to the cache's type, which is `f16` at the least for the full class.
    pub const KV_STORE: Self = Self::new("kv-store", 1e-3, 0.008);
    /// A few operations on each element.
    pub const ELEMENTWISE: Self = Self::new("elementwise", 2e-5, 0.025);
    /// A long sum of products.
    pub const ACCUMULATION: Self = Self::new("accumulation", 2e-4, 0.03);
    /// Two sums with an exponential between them, which turns the scores' absolute error into a relative one.
    pub const ATTENTION: Self = Self::new("attention", 2e-3, 0.06);

    /// A limit for each precision class.
    pub const fn new(name: &'static str, full: f32, reduced: f32) -> Self {
        Self { name, full, reduced }
    }

    /// Elementwise work on an angle of up to `radians`, which `f32` holds only to about one part in 2²².
    pub fn rotation(radians: f32) -> Self {
        let angle = radians / (1 << 22) as f32;
        Self::new("rotation", Self::ELEMENTWISE.full + angle, Self::ELEMENTWISE.reduced + angle)
    }

    /// The wider limit in each class.
    pub(crate) fn or(self, other: Self) -> Self {
        let name = if other.full > self.full { other.name } else { self.name };
        Self::new(name, self.full.max(other.full), self.reduced.max(other.reduced))
    }

    /// This error, made on a value that already has the error of `earlier`.
    pub(crate) fn after(self, earlier: Self) -> Self {
        Self::new(self.name, self.full + earlier.full, self.reduced + earlier.reduced)
    }

    /// Its name in reports.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The limit for a precision class.
    pub fn limit(&self, precision: Precision) -> f32 {
        match precision {
            Precision::Full => self.full,
            Precision::Reduced => self.reduced,
        }
    }
}
