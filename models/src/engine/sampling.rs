//! Log-probabilities and seeded sampling, on the host.

use opsel_ops::{Error, Result};
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

/// Random sampling from the model's distribution. The same seed and logits give the same tokens, in any batch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    temperature: f32,
    top_p: f32,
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
        Ok(Self { temperature, top_p, seed })
    }
}

pub(super) struct Sampler {
    sampling: Sampling,
    rng: Xoshiro256PlusPlus,
}

impl Sampler {
    pub fn new(sampling: Sampling) -> Self {
        Self { sampling, rng: Xoshiro256PlusPlus::seed_from_u64(sampling.seed) }
    }

    /// `None` when the row is no distribution: it has a NaN.
    pub fn sample(&mut self, logprobs: &[f32]) -> Option<u32> {
        let Sampling { temperature, top_p, .. } = self.sampling;
        let best = maximum(logprobs);
        // Ids with their unnormalised probabilities.
        let mut candidates =
            Vec::from_iter((0..).zip(logprobs.iter().map(|logprob| ((logprob - best) / temperature).exp())));
        let mut total: f64 = candidates.iter().map(|&(_, weight)| f64::from(weight)).sum();
        if total.is_nan() {
            return None;
        }
        if top_p < 1.0 {
            total = keep_nucleus(&mut candidates, total, f64::from(top_p));
        }
        let mut remaining = self.rng.random::<f64>() * total;
        let mut chosen = None;
        for &(id, weight) in candidates.iter().filter(|(_, weight)| *weight > 0.0) {
            chosen = Some(id);
            remaining -= f64::from(weight);
            if remaining < 0.0 {
                break;
            }
        }
        chosen
    }
}

/// Returns the weight of what is kept.
fn keep_nucleus(candidates: &mut Vec<(u32, f32)>, total: f64, top_p: f64) -> f64 {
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
    kept
}

/// Turns a row of logits into log-probabilities.
pub(super) fn log_softmax(row: &mut [f32]) {
    let best = maximum(row);
    let log_total = row.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    row.iter_mut().for_each(|logit| *logit = (*logit - best) - log_total);
}

/// The `count` largest values with their indices, largest first, and the lower index first on a tie.
pub(super) fn top(row: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut entries: Vec<(u32, f32)> = (0..).zip(row.iter().copied()).collect();
    if count < entries.len() {
        entries.select_nth_unstable_by(count, best_first);
        entries.truncate(count);
        entries.shrink_to_fit();
    }
    entries.sort_unstable_by(best_first);
    entries
}

fn best_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

fn maximum(row: &[f32]) -> f32 {
    row.iter().copied().fold(f32::NEG_INFINITY, f32::max)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROBABILITIES: [f32; 4] = [0.1, 0.4, 0.2, 0.3];

    fn draws(temperature: f32, top_p: f32, seed: u64, count: usize) -> Vec<u32> {
        let mut sampler = Sampler::new(Sampling::new(temperature, top_p, seed).unwrap());
        (0..count).map(|_| sampler.sample(&PROBABILITIES.map(f32::ln)).unwrap()).collect()
    }

    fn assert_frequencies(temperature: f32, top_p: f32, expected: [f64; 4]) {
        let draws = draws(temperature, top_p, 1, 20_000);
        for (id, expected) in (0..).zip(expected) {
            let share = draws.iter().filter(|&&draw| draw == id).count() as f64 / draws.len() as f64;
            let allowed = if expected == 0.0 { 0.0 } else { 0.015 };
            assert!((share - expected).abs() <= allowed, "token {id}: {share}, expected {expected}");
        }
    }

    #[test]
    fn draws_follow_the_tempered_distribution() {
        assert_frequencies(1.0, 1.0, [0.1, 0.4, 0.2, 0.3]);
        assert_frequencies(0.5, 1.0, [1.0 / 30.0, 16.0 / 30.0, 4.0 / 30.0, 9.0 / 30.0]);
        assert_frequencies(1e-30, 1.0, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_keeps_the_token_that_crosses_it() {
        assert_frequencies(1.0, 0.5, [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0]);
        assert_frequencies(1.0, 0.75, [0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0]);
        assert_frequencies(1.0, 1e-9, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn top_p_applies_after_the_temperature() {
        assert_frequencies(0.5, 0.5, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn the_seed_decides_the_draws() {
        assert_eq!(draws(1.0, 0.9, 7, 50), draws(1.0, 0.9, 7, 50));
        assert_ne!(draws(1.0, 0.9, 7, 50), draws(1.0, 0.9, 8, 50));
    }

    #[test]
    fn a_nan_gives_no_token() {
        assert_eq!(Sampler::new(Sampling::new(1.0, 0.9, 0).unwrap()).sample(&[0.0, f32::NAN]), None);
    }

    #[test]
    fn log_softmax_survives_large_logits() {
        let mut row = PROBABILITIES.map(|probability| probability.ln() + 200.0);
        log_softmax(&mut row);
        assert!(row.iter().zip(PROBABILITIES).all(|(logprob, expected)| (logprob.exp() - expected).abs() < 1e-4));
    }

    #[test]
    fn top_breaks_ties_by_the_lower_id() {
        assert_eq!(top(&[1.0, 3.0, 2.0, 3.0], 3), [(1, 3.0), (3, 3.0), (2, 2.0)]);
        assert_eq!(top(&[1.0], 5), [(0, 1.0)]);
    }
}
