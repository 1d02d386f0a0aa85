//! How a checkpoint's authors mean it to be sampled.

use opsel_ops::Result;
use serde_json::Value;

use super::{Checkpoint, GENERATION_CONFIG, Source};
use crate::Config;

/// Settings that change what `transformers` generates unless they are 0 or empty.
const UNSUPPORTED: [&str; 7] = [
    "bad_words_ids",
    "begin_suppress_tokens",
    "epsilon_cutoff",
    "eta_cutoff",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
];

/// The sampler's settings in `generation_config.json`. One that the file leaves out is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct GenerationDefaults {
    /// Whether to sample at all.
    pub do_sample: Option<bool>,
    /// The temperature.
    pub temperature: Option<f32>,
    /// Top-k.
    pub top_k: Option<usize>,
    /// Top-p.
    pub top_p: Option<f32>,
    /// Min-p.
    pub min_p: Option<f32>,
    /// The repetition penalty, which holds for greedy decoding too.
    pub repetition_penalty: Option<f32>,
    /// The presence penalty.
    pub presence_penalty: Option<f32>,
    /// The frequency penalty.
    pub frequency_penalty: Option<f32>,
    /// The most tokens to generate.
    pub max_new_tokens: Option<usize>,
}

impl Checkpoint {
    /// The sampler's settings in `generation_config.json`, or in `config.json` if there is no such file.
    pub fn generation_defaults(&self) -> Result<GenerationDefaults> {
        let config = self.generation_config()?;
        let is_off = |value: &Value| value.as_f64() == Some(0.0) || value.as_array().is_some_and(Vec::is_empty);
        for key in UNSUPPORTED.into_iter().filter(|key| config.value(key).is_some_and(|value| !is_off(value))) {
            tracing::warn!("{}", config.error(key, "is not supported, so answers are as if it were not set"));
        }
        Ok(GenerationDefaults {
            do_sample: config.get("do_sample")?,
            temperature: config.get("temperature")?,
            // vLLM spells "all" as -1, and some checkpoints follow it.
            top_k: config.get::<isize>("top_k")?.map(|top_k| top_k.max(0).unsigned_abs()),
            top_p: config.get("top_p")?,
            min_p: config.get("min_p")?,
            repetition_penalty: config.positive("repetition_penalty")?.map(|penalty| penalty as f32),
            presence_penalty: config.get("presence_penalty")?,
            frequency_penalty: config.get("frequency_penalty")?,
            max_new_tokens: config.get("max_new_tokens")?,
        })
    }

    /// The [logit bias](crate::Request::with_logit_bias) that keeps a model from the `suppress_tokens` in the same file,
    /// such as Gemma-4's markers of images.
    pub fn suppression(&self) -> Result<Vec<(u32, f32)>> {
        let ids = self.generation_config()?.token_ids("suppress_tokens")?.into_iter();
        Ok(ids.filter(|&id| (id as usize) < self.vocab_size()).map(|id| (id, f32::NEG_INFINITY)).collect())
    }

    fn generation_config(&self) -> Result<Config> {
        let own = if let Source::Files(files) = &self.source { files.json(GENERATION_CONFIG)? } else { None };
        Ok(own.unwrap_or_else(|| self.config.clone()))
    }
}
