//! How an engine loads and schedules.

use opsel_ops::{Context, Error, Result};

use super::scheduler::Policy;
use crate::{ModelSpec, RopePath};

/// How an [`Engine`](crate::Engine) loads and schedules.
#[derive(Clone, Debug)]
pub struct EngineOptions {
    pub(super) rope: RopePath,
    prefill_chunk: usize,
    max_batch: Option<usize>,
    prefill_first: bool,
    share_chunks: bool,
    prefix_cache: bool,
    speculate: usize,
    allow_unlisted: bool,
    pub(super) f32_kv: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            rope: RopePath::default(),
            prefill_chunk: Self::DEFAULT_PREFILL_CHUNK,
            max_batch: None,
            prefill_first: false,
            share_chunks: false,
            prefix_cache: true,
            speculate: 0,
            allow_unlisted: false,
            f32_kv: false,
        }
    }
}

impl EngineOptions {
    /// The prefill chunk unless another is set.
    pub const DEFAULT_PREFILL_CHUNK: usize = 512;

    /// Sets where RoPE's angles come from.
    pub fn rope(self, rope: RopePath) -> Self {
        Self { rope, ..self }
    }

    /// Sets the most prompt tokens in one pass, over all sequences.
    pub fn prefill_chunk(self, prefill_chunk: usize) -> Self {
        Self { prefill_chunk, ..self }
    }

    /// Sets the most sequences that run at once. The others queue. By default it is as many as have 64 MiB of logits
    /// and 512 MiB of state, and at least 16.
    pub fn max_batch(self, max_batch: usize) -> Self {
        Self { max_batch: Some(max_batch), ..self }
    }

    /// Makes decoding wait while any prompt is being fed. By default one pass does both.
    pub fn prefill_first(self, prefill_first: bool) -> Self {
        Self { prefill_first, ..self }
    }

    /// Has a long prompt leave half of each chunk to those that came after it, so that it does not hold them up. By
    /// default prompts are read one after another.
    pub fn share_chunks(self, share_chunks: bool) -> Self {
        Self { share_chunks, ..self }
    }

    /// Says whether a prompt reuses what earlier ones with the same start have computed. By default it does.
    pub fn prefix_cache(self, prefix_cache: bool) -> Self {
        Self { prefix_cache, ..self }
    }

    /// Lets a pass check up to this many tokens that are guessed from a sequence's own text. That changes no output. By
    /// default it is 0, which is off.
    pub fn speculate(self, speculate: usize) -> Self {
        Self { speculate, ..self }
    }

    /// Loads an architecture even if the device lists others and not this one.
    pub fn allow_unlisted(self, allow_unlisted: bool) -> Self {
        Self { allow_unlisted, ..self }
    }

    /// Keeps every layer's keys and values in `f32` if the device offers that, though the model does not ask.
    #[doc(hidden)]
    pub fn f32_kv(self) -> Self {
        Self { f32_kv: true, ..self }
    }

    /// Refuses settings that cannot run, and an architecture that the device does not list. Loading checks this first.
    pub fn check(&self, context: &Context, architecture: &str) -> Result<()> {
        self.check_sizes()?;
        match context.architectures() {
            Some(listed) if !self.allow_unlisted && !listed.contains(&architecture) => Err(Error::input(format!(
                "device `{}` supports {}, and not {architecture}; pass --allow-unlisted to try it anyway",
                context.device_name(),
                listed.join(", ")
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn check_sizes(&self) -> Result<()> {
        if self.prefill_chunk == 0 || self.max_batch == Some(0) {
            return Err(Error::input("the prefill chunk and the batch must each be at least 1"));
        }
        Ok(())
    }

    pub(super) fn policy(&self, spec: &ModelSpec) -> Policy {
        let state: usize = spec.state_layers.iter().map(|shape| shape.elements()).sum();
        let floats = |mebibytes: usize| (mebibytes << 20) / size_of::<f32>();
        let default_batch = (floats(64) / spec.vocab_size).min(floats(512) / state.max(1)).max(16);
        let Self { prefill_chunk, prefill_first, share_chunks, prefix_cache, speculate, .. } = *self;
        Policy {
            prefill_chunk,
            max_batch: self.max_batch.unwrap_or(default_batch),
            prefill_first,
            share_chunks,
            prefix_cache,
            speculate,
        }
    }
}
