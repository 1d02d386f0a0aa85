//! The flags of the engine that `run` and `serve` share.

use clap::Args;
use clap::builder::RangedU64ValueParser;
use opsel_models::{Capacity, EngineOptions};

use super::DeviceFlags;

#[derive(Args)]
pub(super) struct EngineFlags {
    /// The most prompt tokens in one forward pass
    #[arg(long, value_name = "N", default_value_t = EngineOptions::DEFAULT_PREFILL_CHUNK)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    prefill_chunk: usize,
    /// The tokens whose keys and values fit in the pool, over all sequences [default: from the work and the memory]
    #[arg(long, value_name = "N", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub(super) kv_tokens: Option<usize>,
    /// Compute every prompt in full, even where an earlier one starts alike
    #[arg(long)]
    no_prefix_cache: bool,
    /// Check up to N tokens, guessed from the sequence's own text, in one pass; 0 is off
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = RangedU64ValueParser::<usize>::new().range(..=256))]
    speculate: usize,
}

impl EngineFlags {
    pub(super) fn options(&self, flags: &DeviceFlags) -> EngineOptions {
        let options = flags.engine_options().prefill_chunk(self.prefill_chunk);
        options.prefix_cache(!self.no_prefix_cache).speculate(self.speculate)
    }

    pub(super) fn capacity<'a>(&self, need: impl Into<Capacity<'a>>) -> Capacity<'a> {
        self.kv_tokens.into_iter().fold(need.into(), Capacity::kv_tokens)
    }
}
