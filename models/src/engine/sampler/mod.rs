//! Chooses a token from one row of logits, on the host.
//!
//! The row passes a chain of filters: the logit bias, the penalties and the constraint change it, and then top-k, top-p
//! and min-p cut its distribution down. That is the order of `transformers`.

mod logprobs;
mod penalties;
mod random;

use std::fmt;
use std::sync::Arc;

use opsel_ops::{Error, Result};

pub(super) use logprobs::{log_softmax, normaliser, top};
use penalties::History;
pub use penalties::Penalties;
use random::Dice;
pub use random::Sampling;

/// Limits a sequence to the tokens that something outside the engine allows, such as a grammar.
pub trait Constraint: Send + Sync {
    /// Whether [`Constraint::apply`] would answer at once. Until then the sequence sits steps out, so a constraint that
    /// works on another thread holds up nobody else.
    fn is_ready(&self) -> bool;

    /// Sets the logit of each token that may not come next to −∞. An error ends the request.
    fn apply(&self, logits: &mut [f32]) -> Result<()>;

    /// Learns the token that was chosen. An error ends the request.
    fn accept(&self, id: u32) -> Result<()>;
}

impl fmt::Debug for dyn Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Constraint")
    }
}

/// A request's settings of the chain.
#[derive(Clone, Debug, Default)]
pub(super) struct Filters {
    pub logit_bias: Vec<(u32, f32)>,
    pub penalties: Penalties,
    pub constraint: Option<Arc<dyn Constraint>>,
    pub sampling: Option<Sampling>,
}

/// One sequence's chain, with what it remembers. It outlasts a preemption.
pub(super) struct Sampler {
    logit_bias: Vec<(u32, f32)>,
    history: Option<History>,
    constraint: Option<Arc<dyn Constraint>>,
    dice: Option<Dice>,
}

impl Sampler {
    pub fn new(Filters { logit_bias, penalties, constraint, sampling }: Filters, prompt: &[u32]) -> Self {
        Self { logit_bias, history: History::new(penalties, prompt), constraint, dice: sampling.map(Dice::new) }
    }

    /// Whether its choice is always the device's own `GreedyArgmax`, so that it needs no logits.
    pub fn is_plain(&self) -> bool {
        self.logit_bias.is_empty() && self.history.is_none() && self.constraint.is_none() && self.dice.is_none()
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    pub fn is_ready(&self) -> bool {
        self.constraint.as_ref().is_none_or(|constraint| constraint.is_ready())
    }

    pub fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        let mut row = logits.to_vec();
        self.logit_bias.iter().for_each(|&(id, bias)| row[id as usize] += bias);
        self.history.iter().for_each(|history| history.apply(&mut row));
        self.constraint.iter().try_for_each(|constraint| constraint.apply(&mut row))?;
        let best = logprobs::maximum(&row);
        let chosen = match &mut self.dice {
            _ if !best.is_finite() => None,
            Some(dice) => dice.sample(&row, best),
            None => row.iter().position(|&logit| logit == best).map(|id| id as u32),
        };
        let id =
            chosen.ok_or_else(|| Error::input("the logit bias, penalties and constraint leave no token to choose"))?;
        self.history.iter_mut().for_each(|history| history.push(id));
        self.constraint.iter().try_for_each(|constraint| constraint.accept(id))?;
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn greedy(filters: Filters, prompt: &[u32], logits: &[f32], count: usize) -> Vec<u32> {
        let mut sampler = Sampler::new(filters, prompt);
        (0..count).map(|_| sampler.choose(logits).unwrap()).collect()
    }

    fn penalised(penalties: Result<Penalties>) -> Filters {
        Filters { penalties: penalties.unwrap(), ..Filters::default() }
    }

    #[test]
    fn the_repetition_penalty_counts_the_prompt_once_and_lowers_either_sign() {
        let filters = || penalised(Penalties::default().repetition(2.0));
        assert_eq!(greedy(filters(), &[0, 0, 0], &[4.0, 3.0, 1.8], 3), [1, 0, 0]);
        assert_eq!(greedy(filters(), &[0], &[-1.0, -1.5, -2.5], 2), [1, 0]);
    }

    #[test]
    fn presence_and_frequency_count_only_what_was_generated() {
        assert_eq!(greedy(penalised(Penalties::default().presence(1.0)), &[0], &[2.0, 1.5, 0.0], 4), [0, 1, 0, 0]);
        assert_eq!(greedy(penalised(Penalties::default().frequency(1.0)), &[0], &[2.0, 1.5, 0.2], 5), [0, 1, 0, 1, 2]);
    }

    #[test]
    fn the_bias_comes_before_the_penalties() {
        let filters = Filters { logit_bias: vec![(0, 3.0)], ..penalised(Penalties::default().repetition(2.0)) };
        assert_eq!(greedy(filters, &[0], &[1.0, 2.5], 2), [1, 0]);
    }

    #[test]
    fn a_row_with_no_token_left_is_an_error() {
        let filters = Filters { logit_bias: vec![(0, f32::NEG_INFINITY)], ..Filters::default() };
        assert!(Sampler::new(filters, &[]).choose(&[1.0]).unwrap_err().to_string().contains("no token"));
    }
}
