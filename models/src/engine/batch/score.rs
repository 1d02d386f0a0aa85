//! The log-probs of a prompt's own tokens, from one prefill.

use opsel_ops::{Result, Step};

use super::{Batch, Engine, Request};

/// Logits are taken in groups of this many, which the compiler keeps in vector registers.
const LANES: usize = 16;

impl Engine {
    /// The log-probability of each token of `prompt` after the first, given those before it.
    ///
    /// It is one prefill with logits for every row, so a pass holds a prefill chunk × the vocabulary of floats. The
    /// engine must have been loaded for a prompt at least this long.
    pub fn prompt_logprobs(&mut self, prompt: &[u32]) -> Result<Vec<f32>> {
        let request = [Request::new(prompt.to_vec(), 1)];
        let mut batch = Batch::new(self, &request)?;
        batch.admit();
        let (engine, running) = (batch.engine, &mut batch.running[0]);
        let mut logprobs = Vec::with_capacity(prompt.len());
        for chunk in prompt.chunks(engine.options.prefill_chunk) {
            let next = &prompt[running.fed + 1..];
            let sequence = running.feed(chunk, &mut engine.groups)?.with_last_logits(chunk.len());
            let logits = engine.pass(&Step::new(vec![sequence], engine.context.kv_block_size())?, true)?.logits;
            let logits = logits.as_ref().map(|logits| logits.floats()).unwrap_or_default();
            logprobs.extend(logits.chunks(engine.spec.vocab_size).zip(next).map(|(row, &id)| logprob(row, id)));
        }
        Ok(logprobs)
    }
}

/// One element of the log-softmax of `row`.
fn logprob(row: &[f32], id: u32) -> f32 {
    let mut best = [f32::NEG_INFINITY; LANES];
    for group in row.chunks(LANES) {
        best.iter_mut().zip(group).for_each(|(best, &logit)| *best = if logit > *best { logit } else { *best });
    }
    let best = best.into_iter().fold(f32::NEG_INFINITY, f32::max);
    let sum = |group: &[f32]| f64::from(group.iter().map(|logit| (logit - best).exp()).sum::<f32>());
    (row[id as usize] - best) - row.chunks(LANES).map(sum).sum::<f64>().ln() as f32
}
