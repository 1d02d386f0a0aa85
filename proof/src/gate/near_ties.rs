//! Holds a mixture's failing prompts to what the oracle would have said, had it settled near-ties as the device did.

use std::rc::Rc;
use std::slice;

use opsel_models::{Checkpoint, Engine, EngineOptions, Token};
use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, ContextOptions, Precision, REFERENCE_DEVICE, Result};

use super::PromptResult;
use super::goldens::GoldenPrompt;
use super::phase::forced;
use crate::routing::{self, Choices};

/// Gives the `results` of a phase a second look. `rerun` runs that phase again, to show the device's choices of experts.
///
/// A prompt's result is replaced only if the reference device passes it by itself, follows a near-tie in it, and then
/// agrees with the device's first run within the usual limits.
pub(super) fn reconsider(
    (context, checkpoint, options): (&Context, &Checkpoint, &EngineOptions),
    prompts: &[GoldenPrompt],
    results: &mut [PromptResult],
    rerun: impl FnOnce() -> Result<Vec<PromptResult>>,
) -> Result<()> {
    let precision = context.precision();
    let fails = |result: &PromptResult| result.failure(precision).is_some();
    if !results.iter().any(fails) || context.device_name() == REFERENCE_DEVICE || !routing::has_routed(context) {
        return Ok(());
    }
    tracing::info!("running what failed on the reference device, to look for near-ties between experts");
    let choices = Rc::new(Choices::default());
    context.observing(vec![choices.clone()], rerun)?;
    let reference = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
    for (golden, result) in prompts.iter().zip(results).filter(|(_, result)| fails(result)) {
        // Each run has an engine of its own, so that it reuses no keys of a run with other experts.
        let run = || {
            let (requests, mut steps) = (forced(slice::from_ref(golden)), Vec::<Token>::new());
            let mut engine = Engine::load(&reference, checkpoint, options, &requests)?;
            engine.generate(&requests, |token| steps.push(token.clone())).map(|_| steps)
        };
        let follower = choices.follower(precision);
        let (steps, ties) = (reference.observing(vec![follower.clone()], run)?, follower.near_ties());
        let followed = result.against(&golden.retold_by(&steps), ties.len());
        if ties.is_empty() || fails(&followed) || PromptResult::new(golden, &run()?).failure(Precision::Full).is_some()
        {
            // The gate fails whatever the others do, and the reference is slow.
            break;
        }
        *result = followed;
    }
    Ok(())
}
