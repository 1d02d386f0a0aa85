//! Seeded sampling, and the filters that cut its distribution down.

use opsel_ops::{Error, Result};
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::logprobs::{best_first, top};

/// Random sampling from the model's distribution. The same seed and logits give the same tokens, in any batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    seed: u64,
}

impl Sampling {
    /// Divides the logits by `temperature`, then draws among the fewest likeliest tokens whose probabilities reach
    /// `top_p`.
    pub fn new(temperature: f32, top_p: f32, seed: u64) -> Result<Self> {
        if !(temperature > 0.0 && temperature.is_finite()) {
            return Err(Error::input(format!("the temperature is {temperature}; sampling needs a number above 0")));
        }
        if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(Error::input(format!("top-p is {top_p}; expected a number above 0 and at most 1")));
        }
        Ok(Self { temperature, top_k: 0, top_p, min_p: 0.0, seed })
    }

    /// Before top-p, keeps only the `top_k` likeliest tokens. 0 keeps all.
    pub fn with_top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// After top-p, keeps only the tokens that are at least `min_p` times as likely as the likeliest.
    pub fn with_min_p(self, min_p: f32) -> Result<Self> {
        if !(0.0..=1.0).contains(&min_p) {
            return Err(Error::input(format!("min-p is {min_p}; expected a number from 0 to 1")));
        }
        Ok(Self { min_p, ..self })
    }
}

pub(super) struct Dice {
    sampling: Sampling,
    rng: Xoshiro256PlusPlus,
}

/// Ids with their probabilities over that of the likeliest.
type Candidates = Vec<(u32, f32)>;

impl Dice {
    pub fn new(sampling: Sampling) -> Self {
        Self { sampling, rng: Xoshiro256PlusPlus::seed_from_u64(sampling.seed) }
    }

    /// Draws from `logits`, of which `best` is the largest.
    pub fn sample(&mut self, logits: &[f32], best: f32) -> Option<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let mut candidates = if top_k > 0 { top(logits, top_k) } else { (0..).zip(logits.iter().copied()).collect() };
        candidates.iter_mut().for_each(|(_, logit)| *logit = ((*logit - best) / temperature).exp());
        keep_nucleus(&mut candidates, f64::from(top_p));
        candidates.retain(|&(_, weight)| weight > 0.0 && weight >= min_p);

        let mut remaining = self.rng.random::<f64>() * total(&candidates);
        let reached = candidates.iter().find(|&&(_, weight)| {
            remaining -= f64::from(weight);
            remaining < 0.0
        });
        reached.or(candidates.last()).map(|&(id, _)| id)
    }
}

fn total(candidates: &Candidates) -> f64 {
    candidates.iter().map(|&(_, weight)| f64::from(weight)).sum()
}

fn keep_nucleus(candidates: &mut Candidates, top_p: f64) {
    if top_p >= 1.0 {
        return;
    }
    let total = total(candidates);
    // All the tokens below this floor together weigh less than what top-p cuts, so they need no sorting.
    let floor = (1.0 - top_p) * total / candidates.len() as f64;
    candidates.retain(|&(_, weight)| f64::from(weight) >= floor);
    candidates.sort_unstable_by(best_first);
    let (mut count, mut kept) = (0, 0.0);
    while count < candidates.len() && kept < top_p * total {
        kept += f64::from(candidates[count].1);
        count += 1;
    }
    candidates.truncate(count);
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn sampling(temperature: f32, top_p: f32) -> Sampling {
        Sampling::new(temperature, top_p, 1).unwrap()
    }

    fn draws(sampling: Sampling, count: usize) -> Vec<u32> {
        let mut dice = Dice::new(sampling);
        (0..count).map(|_| dice.sample(&PROBABILITIES.map(f32::ln), 0.4_f32.ln()).unwrap()).collect()
    }

    fn assert_frequencies(sampling: Sampling, expected: [f64; 4]) {
        let draws = draws(sampling, 20_000);
        for (id, expected) in (0..).zip(expected) {
            let share = draws.iter().filter(|&&draw| draw == id).count() as f64 / draws.len() as f64;
            let allowed = if expected == 0.0 { 0.0 } else { 0.015 };
            assert!((share - expected).abs() <= allowed, "token {id}: {share}, expected {expected}");
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution() {
        assert_frequencies(sampling(1.0, 1.0), [0.1, 0.4, 0.2, 0.3]);
        assert_frequencies(sampling(0.5, 1.0), [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]);
        assert_frequencies(sampling(1e-30, 1.0), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_keeps_the_token_that_crosses_it() {
        assert_frequencies(sampling(1.0, 0.5), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_frequencies(sampling(1.0, 0.75), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_frequencies(sampling(1.0, 1e-9), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_applies_after_the_temperature() {
        assert_frequencies(sampling(0.5, 0.5), [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_applies_to_what_top_k_leaves() {
        assert_frequencies(sampling(1.0, 1.0).with_top_k(3), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_frequencies(sampling(1.0, 0.75).with_top_k(3), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
    }

    #[test]
    fn min_p_is_a_share_of_the_likeliest_after_the_temperature() {
        assert_frequencies(sampling(1.0, 1.0).with_min_p(0.4).unwrap(), [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_frequencies(sampling(0.5, 1.0).with_min_p(0.4).unwrap(), [0.0, 16.0 / 25.0, 0.0, 9.0 / 25.0]);
    }

    #[test]
    fn the_seed_decides_the_draws() {
        let seeded = |seed| draws(Sampling::new(1.0, 0.9, seed).unwrap(), 50);
        assert_eq!(seeded(7), seeded(7));
        assert_ne!(seeded(7), seeded(8));
    }
}
