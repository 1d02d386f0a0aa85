//! The flags of `run` that say how each token is chosen.

use std::hash::{BuildHasher, RandomState};

use clap::Args;
use opsel_models::{Checkpoint, Penalties, Sampling};
use opsel_ops::Result;

#[derive(Args)]
pub(super) struct SamplerFlags {
    /// Sample at this temperature; 0 is greedy [default: 0, or 1 with --top-k, --top-p or --min-p]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among the K likeliest tokens; 0 keeps all [default: 0]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens whose probabilities reach P [default: 1]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Sample among the tokens that are at least P times as likely as the likeliest [default: 0]
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Lower the logits of tokens that the text already has by this factor [default: the checkpoint's, or 1]
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// The seed of each prompt's sampling [default: a random one]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplerFlags {
    /// With its seed, unless decoding is greedy.
    pub(super) fn sampling(&self) -> Result<Option<(Sampling, u64)>> {
        let has_cut = self.top_k.is_some() || self.top_p.is_some() || self.min_p.is_some();
        let greedy = self.temperature.map_or(!has_cut, |temperature| temperature == 0.0);
        let (temperature, seed) =
            (self.temperature.filter(|_| !greedy).unwrap_or(1.0), self.seed.unwrap_or_else(random_seed));
        // Made for a greedy run too, so that a wrong value never passes unnoticed.
        let sampling = Sampling::new(temperature, self.top_p.unwrap_or(1.0), seed)?.with_top_k(self.top_k.unwrap_or(0));
        let sampling = sampling.with_min_p(self.min_p.unwrap_or(0.0))?;
        Ok((!greedy).then_some((sampling, seed)))
    }

    pub(super) fn penalties(&self, checkpoint: &Checkpoint) -> Result<Penalties> {
        let repetition = match self.repetition_penalty {
            Some(given) => given,
            None => checkpoint.generation_defaults()?.repetition_penalty.unwrap_or(1.0),
        };
        Penalties::default().repetition(repetition)
    }
}

/// 32 bits, so that it survives any JSON reader.
fn random_seed() -> u64 {
    RandomState::new().hash_one(()) >> 32
}
