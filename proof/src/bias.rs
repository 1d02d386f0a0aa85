//! Providers whose errors lean one way.

use std::collections::BTreeMap;
use std::fmt;

use opsel_ops::unstable::Bias;
use serde::Serialize;

/// A provider whose results are within tolerance, but larger or smaller than the reference's on average.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Biased {
    /// The op's name.
    pub op: &'static str,
    /// The provider's name.
    pub provider: &'static str,
    /// The mean fraction by which its magnitudes exceed the reference's. Truncating to `bf16` gives about -0.003.
    pub growth: f32,
}

impl fmt::Display for Biased {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, provider, growth } = self;
        let way = if *growth < 0.0 { "small, as from truncating where it should round" } else { "large" };
        write!(f, "biased: {op} {provider}: on average {:.2}% too {way}; such errors add up", growth.abs() * 100.0)
    }
}

#[derive(Default)]
pub(crate) struct Biases(BTreeMap<(&'static str, &'static str), Bias>);

impl Biases {
    pub(crate) fn add(&mut self, op: &'static str, provider: &'static str, bias: Bias) {
        *self.0.entry((op, provider)).or_default() += bias;
    }

    pub(crate) fn leaning(&self) -> Vec<Biased> {
        self.0
            .iter()
            .filter_map(|(&(op, provider), bias)| Some(Biased { op, provider, growth: bias.lean()? }))
            .collect()
    }
}
