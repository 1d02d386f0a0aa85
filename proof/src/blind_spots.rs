//! The mistakes that a gate cannot show on a given checkpoint. A freshly initialised model has most of them.

use opsel_models::Checkpoint;

use crate::prompts::STEPS;

/// Logs a warning for each blind spot of a gate with prompts of these lengths, and returns them.
pub(crate) fn warn(checkpoint: &Checkpoint, prompt_lengths: impl Iterator<Item = usize>) -> Vec<String> {
    let positions = prompt_lengths.max().unwrap_or(0) + STEPS - 1;
    let warnings = [
        constant(checkpoint, ".weight", "norm weights", "a norm that is swapped, or that ignores its weight"),
        constant(checkpoint, ".bias", "biases", "a bias that is missing or swapped"),
        wide_window(checkpoint, positions),
    ];
    warnings.into_iter().flatten().inspect(|warning| tracing::warn!("{warning}")).collect()
}

/// Vectors that are all ones or all zeros. Gemma's norms add one to their weights, so zeros are as blind as ones.
fn constant(checkpoint: &Checkpoint, suffix: &str, kind: &str, mistake: &str) -> Option<String> {
    let vectors: Vec<_> = checkpoint.vectors().filter(|(name, _)| name.ends_with(suffix)).collect();
    let mut blind = vectors.iter().filter_map(|(name, vector)| {
        let values = vector.floats();
        let is_all = |value: f32| values.iter().all(|&found| found == value);
        [(0.0, "zeros"), (1.0, "ones")].into_iter().find(|&(value, _)| is_all(value)).map(|(_, all)| (name, all))
    });
    let ((name, all), count, total) = (blind.next()?, 1 + blind.count(), vectors.len());
    Some(format!(
        "{count} of the {total} {kind}, such as {name}, are all {all}, so the gate cannot show {mistake}; give a test \
         checkpoint random values"
    ))
}

fn wide_window(checkpoint: &Checkpoint, positions: usize) -> Option<String> {
    let windows = checkpoint.spec().kv_layers.iter().filter_map(|layer| layer.window);
    let window = windows.filter(|&window| window >= positions && window < checkpoint.max_positions()).min()?;
    Some(format!(
        "the sliding window of {window} tokens covers the longest sequence, of {positions}, so the gate cannot show a \
         window that is missing or wrong; give a test checkpoint a short one"
    ))
}
