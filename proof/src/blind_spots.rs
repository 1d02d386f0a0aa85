//! The mistakes that a gate cannot show on a given checkpoint. A freshly initialised model has most of them.

use std::collections::BTreeSet;

use opsel_models::Checkpoint;
use serde_json::Value;

use crate::prompts;

const TRAINED: &str = "original_max_position_embeddings";

/// Logs a warning for each kind of vector in which a gate cannot see a mistake, and returns them.
pub(crate) fn warn(checkpoint: &Checkpoint) -> Vec<String> {
    let warnings = [
        constant(checkpoint, ".weight", "norm weights", "a norm that is swapped, or that ignores its weight"),
        constant(checkpoint, ".bias", "biases", "a bias that is missing or swapped"),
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

/// The lengths at which the model changes and that a prompt could pass, but none of these lengths does.
pub(crate) fn unreached(checkpoint: &Checkpoint, prompt_lengths: impl Iterator<Item = usize>) -> Vec<String> {
    let beyond = prompt_lengths.max().unwrap_or(0)..prompts::room(checkpoint);
    let windows = checkpoint.spec().kv_layers.iter().filter_map(|layer| Some((layer.window?, "window of")));
    let windows = windows.chain(configured_window(checkpoint).map(|window| (window, "window of")));
    let keys = ["rope_parameters", "rope_scaling", "text_config", TRAINED];
    let config = Value::from_iter(keys.map(|key| (key, checkpoint.config().get::<Value>(key).ok().flatten())));
    let changes =
        BTreeSet::from_iter(windows.chain(rope_changes(&config)).filter(|(length, _)| beyond.contains(length)));
    changes.into_iter().map(|(length, what)| format!("its {what} {length} tokens")).collect()
}

/// A window that the config gives some layer, whether or not the model's code reads it.
fn configured_window(checkpoint: &Checkpoint) -> Option<usize> {
    let get = |key: &str| checkpoint.config().get::<Value>(key).ok().flatten();
    let has_sliding_layer = match get("layer_types") {
        Some(types) => types.as_array()?.contains(&"sliding_attention".into()),
        // Qwen's window depends on more fields, and is off in its published models.
        None => get("use_sliding_window").is_none(),
    };
    get("sliding_window")?.as_u64().filter(|_| has_sliding_layer).map(|window| window as usize)
}

/// They are read from the config, so that a model which ignores one is not taken to have none.
fn rope_changes(config: &Value) -> Vec<(usize, &'static str)> {
    let mut changes = Vec::new();
    for section in config.as_object().into_iter().flat_map(|fields| fields.values()) {
        let length = config[TRAINED].as_u64().or(section[TRAINED].as_u64()).map(|length| length as usize);
        let scales_queries = section["llama_4_scaling_beta"].as_f64().is_some_and(|beta| beta != 0.0);
        changes.extend(length.zip(section["long_factor"].is_array().then_some("RoPE switch at")));
        changes.extend(length.zip(scales_queries.then_some("scaling of queries from")));
        changes.extend(rope_changes(section));
    }
    changes
}

/// The end of a verdict's line.
pub(crate) fn not_reached(unreached: &[String]) -> String {
    if unreached.is_empty() { String::new() } else { format!("; no prompt reaches past {}", unreached.join(" or ")) }
}
