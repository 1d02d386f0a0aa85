//! Tells errors that lean one way from those that cancel. The first kind adds up over a model's layers.

use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// Truncating to `bf16` shrinks values by 0.0028 on average, and rounding by nothing.
const NOTICEABLE: f64 = 1e-3;
/// How many standard errors from 0 the mean must be.
const SIGMAS: f64 = 6.0;
const FEWEST_ROWS: f64 = 30.0;

/// By what fraction rows of results are larger than the reference's.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Bias {
    rows: f64,
    sum: f64,
    squares: f64,
}

impl Bias {
    /// Each element votes with its own relative error, so that one outlier does not speak for its row. Those near zero
    /// hold mostly the error of larger terms, and are left out.
    pub(super) fn add_row(&mut self, expected: &[f32], found: &[f32], largest: f32) {
        let votes = expected.iter().zip(found).filter(|(expected, _)| expected.abs() > largest / 16.0);
        let (count, sum) = votes
            .fold((0.0, 0.0), |(count, sum), (expected, found)| (count + 1.0, sum + f64::from(found / expected - 1.0)));
        let growth: f64 = sum / count;
        if growth.is_finite() {
            *self += Self { rows: 1.0, sum: growth, squares: growth * growth };
        }
    }

    /// The mean growth, if it is both large enough to matter and beyond chance.
    pub fn lean(&self) -> Option<f32> {
        let mean = self.sum / self.rows;
        let standard_error = ((self.squares / self.rows - mean * mean).max(0.0) / self.rows).sqrt();
        (self.rows >= FEWEST_ROWS && mean.abs() > NOTICEABLE.max(SIGMAS * standard_error)).then_some(mean as f32)
    }
}

impl AddAssign for Bias {
    fn add_assign(&mut self, other: Self) {
        *self = Self { rows: self.rows + other.rows, sum: self.sum + other.sum, squares: self.squares + other.squares };
    }
}
