//! Log-probabilities, and the best of a row.

use std::cmp::Ordering;

/// Logits are taken in groups of this many, which the compiler keeps in vector registers.
const LANES: usize = 16;

/// The largest value that is not a NaN.
pub(super) fn maximum(row: &[f32]) -> f32 {
    let mut best = [f32::NEG_INFINITY; LANES];
    for group in row.chunks(LANES) {
        best.iter_mut().zip(group).for_each(|(best, &logit)| *best = if logit > *best { logit } else { *best });
    }
    best.into_iter().fold(f32::NEG_INFINITY, f32::max)
}

/// The function from a logit of `row` to its log-probability. With a NaN or +∞ in the row, all of those are NaN.
pub fn normaliser(row: &[f32]) -> impl Fn(f32) -> f32 + use<> {
    let best = maximum(row);
    let sum = |group: &[f32]| f64::from(group.iter().map(|logit| (logit - best).exp()).sum::<f32>());
    let log_total = row.chunks(LANES).map(sum).sum::<f64>().ln() as f32;
    move |logit| (logit - best) - log_total
}

/// The log-probabilities of a row of logits.
pub fn log_softmax(row: &[f32]) -> Vec<f32> {
    row.iter().copied().map(normaliser(row)).collect()
}

/// The `count` largest values with their indices, largest first, and the lower index first on a tie.
pub fn top(row: &[f32], count: usize) -> Vec<(u32, f32)> {
    if count == 0 {
        return Vec::new();
    }
    let mut entries: Vec<(u32, f32)> = (0..).zip(row.iter().copied()).collect();
    if count < entries.len() {
        entries.select_nth_unstable_by(count, best_first);
        entries.truncate(count);
        entries.shrink_to_fit();
    }
    entries.sort_unstable_by(best_first);
    entries
}

pub(super) fn best_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn log_softmax_survives_large_logits() {
        let probabilities = [0.1_f32, 0.4, 0.2, 0.3];
        let row = log_softmax(&probabilities.map(|probability| probability.ln() + 200.0));
        assert!(row.iter().zip(probabilities).all(|(logprob, expected)| (logprob.exp() - expected).abs() < 1e-4));
    }

    #[test]
    fn top_breaks_ties_by_the_lower_id() {
        assert_eq!(top(&[1.0, 3.0, 2.0, 3.0], 3), [(1, 3.0), (3, 3.0), (2, 2.0)]);
        assert_eq!(top(&[1.0], 5), [(0, 1.0)]);
    }
}
