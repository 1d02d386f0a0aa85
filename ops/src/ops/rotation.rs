//! What the three RoPE ops share.

use std::fmt;
use std::sync::Arc;

use super::{PREFILL_TOKENS, check_positive};
use crate::conformance::{Case, Tolerance, Trial};
use crate::{Error, Result, Shape, Step, Tensor};

/// A model's rotary frequencies, with any scaling already applied. It is cheap to clone.
///
/// At `position`, pair `i` of a head turns by `position * inverse_frequencies[i]`, computed in `f32` or better. Both
/// the cosine and the sine are multiplied by the attention factor.
#[derive(Clone, PartialEq)]
pub struct RopeFrequencies {
    inverse_frequencies: Arc<[f32]>,
    attention_factor: f32,
}

impl RopeFrequencies {
    /// One frequency for each pair of a head's features. A pair whose frequency is 0 does not turn.
    pub fn new(inverse_frequencies: Vec<f32>, attention_factor: f32) -> Result<Self> {
        let is_valid = |frequency: &f32| frequency.is_finite() && *frequency >= 0.0;
        if inverse_frequencies.is_empty() || !inverse_frequencies.iter().all(is_valid) {
            return Err(Error::input("RoPE needs frequencies that are finite, and 0 or more"));
        }
        check_positive("attention_factor", attention_factor)?;
        Ok(Self { inverse_frequencies: inverse_frequencies.into(), attention_factor })
    }

    /// Radians for each position, for each pair.
    #[inline]
    pub fn inverse_frequencies(&self) -> &[f32] {
        &self.inverse_frequencies
    }

    /// What cosines and sines are multiplied by: 1, but for YaRN.
    #[inline]
    pub fn attention_factor(&self) -> f32 {
        self.attention_factor
    }

    /// Features in a head.
    #[inline]
    pub fn head_dim(&self) -> usize {
        2 * self.inverse_frequencies.len()
    }

    /// A row of `head_dim` values for each position: its cosines, then its sines. They depend on no activation, so a
    /// provider may make them here and upload them.
    pub fn cos_sin(&self, positions: impl IntoIterator<Item = u32>) -> Vec<f32> {
        let mut table = Vec::new();
        for position in positions {
            let angles = self.inverse_frequencies.iter().map(|frequency| f64::from(position as f32 * frequency));
            let values = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
            table.extend(values.map(|value| value as f32 * self.attention_factor));
        }
        table
    }

    pub(super) fn tolerance(&self, position: usize) -> Tolerance {
        Tolerance::rotation(position as f32 * self.inverse_frequencies.iter().copied().fold(0.0, f32::max))
    }

    /// Frequencies for a case. `scaled` ones follow no single base, and have an attention factor.
    pub(crate) fn for_case(head_dim: usize, scaled: bool) -> Result<Self> {
        let slowed = |pair: usize| if scaled && pair >= head_dim / 8 { 8.0 } else { 1.0 };
        let frequency = |pair: usize| 1e5f32.powf(-2.0 * pair as f32 / head_dim as f32) / slowed(pair);
        Self::new((0..head_dim / 2).map(frequency).collect(), if scaled { 1.2 } else { 1.0 })
    }
}

impl fmt::Debug for RopeFrequencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "head_dim {} × {}", self.head_dim(), self.attention_factor)
    }
}

/// Checks that `x` has whole heads and a row for each of the step's tokens.
#[inline]
pub(super) fn check_heads(x: &Tensor, head_dim: usize, step: &Step) -> Result<Shape> {
    let shape = x.float_shape("x")?;
    if shape.rows() != step.rows() || !shape.cols().is_multiple_of(head_dim) {
        return Err(Error::shape("x", shape, format!("{} rows of whole heads of {head_dim}", step.rows())));
    }
    Ok(shape)
}

/// Turns every head of one token by a row of cosines and sines. Feature `i` pairs with feature `i + head_dim / 2`.
pub(super) fn rotate(row: &[f32], cos_sin: &[f32], out: &mut Vec<f32>) {
    let half = cos_sin.len() / 2;
    let (cos, sin) = cos_sin.split_at(half);
    for head in row.chunks(2 * half) {
        let (low, high) = head.split_at(half);
        out.extend((0..half).map(|i| low[i] * cos[i] - high[i] * sin[i]));
        out.extend((0..half).map(|i| high[i] * cos[i] + low[i] * sin[i]));
    }
}

/// The cases of both ops that rotate. `check` makes the call.
pub(super) fn cases(check: fn(&mut Trial<'_>, &Tensor, &RopeFrequencies, &Step) -> Result<()>) -> Vec<Case> {
    let case = |name: &str, heads: usize, head_dim: usize, spans: &'static [(usize, usize)]| {
        let scaled = name == "scaled";
        Case::new(format!("h{heads}-d{head_dim}-{name}"), move |trial| {
            let step = trial.step(&trial.moved(spans))?;
            let x = trial.tensor(step.rows(), heads * head_dim, 1.0)?;
            check(trial, &x, &RopeFrequencies::for_case(head_dim, scaled)?, &step)
        })
    };
    vec![
        case("one-pair", 1, 2, &[(1, 1)]),
        case("prefill-31", 3, 24, &[(0, 31)]),
        case("prefill-32", 2, 32, &[(0, 32)]),
        case("chunk-33", 1, 96, &[(31, 33)]).real_shape(),
        case("wide-head", 2, 256, &[(40, 3)]).real_shape(),
        case("scaled", 2, 64, &[(500, 5)]),
        Case::new("h2-d64-still-pairs", move |trial| {
            let mut frequencies = RopeFrequencies::for_case(64, false)?.inverse_frequencies().to_vec();
            frequencies[8..].fill(0.0);
            let step = trial.step(&trial.moved(&[(500, 5)]))?;
            let x = trial.tensor(step.rows(), 128, 1.0)?;
            check(trial, &x, &RopeFrequencies::new(frequencies, 1.0)?, &step)
        }),
        case("position-131071", 1, 32, &[(131_070, 2)]),
        case("decode", 9, 64, &[(301, 1)]).real_shape(),
        case("ragged", 3, 64, &[(0, 40), (257, 1), (4095, 3), (7, 1)]).real_shape(),
        case("batch", 8, 128, &[(5, 1), (900, 1), (33, 1)]).real_shape(),
        case("position-32767", 32, 128, &[(32765, 3)]).real_shape(),
        case("prefill-512", 64, 128, &[(0, PREFILL_TOKENS)]).real_shape().large(),
    ]
}
