//! The gate's prompts, for a checkpoint that has no goldens to take them from.

use opsel_models::Checkpoint;
use opsel_ops::{Error, Result};
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

/// Prompts in a gate.
pub(crate) const PROMPTS: usize = 16;
/// Tokens generated for each.
pub(crate) const STEPS: usize = 16;
/// The most sequences in a pass of the batched phase.
pub(crate) const BATCH: usize = 6;
/// The last prompt is cut to this many tokens: far enough for angles in `bf16` to show, and within one prefill chunk.
pub(crate) const LONG_PROMPT: usize = 320;

const TEXTS: &str = include_str!("../prompts.json");
/// Without a tokenizer: lengths on each side of blocks of 16, 32 and 64.
const SEEDED_LENGTHS: [usize; PROMPTS] = [5, 1, 2, 8, 9, 15, 16, 17, 24, 31, 32, 33, 50, 64, 70, LONG_PROMPT];

/// The longest prompt that leaves the model positions for the gate's tokens.
pub(crate) fn room(checkpoint: &Checkpoint) -> usize {
    checkpoint.max_positions().saturating_sub(STEPS - 1)
}

/// The texts as the checkpoint's tokenizer reads them, or seeded ids without one. The last is the long one.
pub(crate) fn for_checkpoint(checkpoint: &Checkpoint) -> Result<Vec<Vec<u32>>> {
    let mut prompts: Vec<Vec<u32>> = match checkpoint.tokenizer()? {
        Some(tokenizer) => {
            let texts: Vec<String> = serde_json::from_str(TEXTS).map_err(|error| Error::input(error.to_string()))?;
            texts.iter().map(|text| tokenizer.encode(text)).collect::<Result<_>>()?
        }
        None => {
            let (mut rng, vocabulary) = (Xoshiro256PlusPlus::seed_from_u64(0), checkpoint.vocab_size() as u32);
            SEEDED_LENGTHS.iter().map(|&len| (0..len).map(|_| rng.random_range(0..vocabulary)).collect()).collect()
        }
    };
    let room = room(checkpoint);
    if room == 0 {
        let positions = checkpoint.max_positions();
        return Err(Error::input(format!("the model has {positions} positions, and the gate needs {STEPS}")));
    }
    prompts.iter_mut().for_each(|prompt| prompt.truncate(LONG_PROMPT.min(room)));
    Ok(prompts)
}
