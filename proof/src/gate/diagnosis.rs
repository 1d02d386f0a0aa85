//! Runs failing prompts again in other ways, to say where to look.

use std::fmt;

use opsel_models::{Checkpoint, Engine, EngineOptions};
use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, ContextOptions, REFERENCE_DEVICE, Result};
use serde::Serialize;

use super::goldens::GoldenPrompt;
use super::phase::{Phase, forced};

/// Whether prompts that failed pass when they are run another way. A way that would tell nothing new is `None`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// With a wait after each call, under `--trace`.
    pub observed_passes: Option<bool>,
    /// With no step replayed.
    pub eager_passes: Option<bool>,
    /// With each fused op run as its parts.
    pub unfused_passes: Option<bool>,
    /// On the `reference` device. If they fail there too, the model is miswired.
    pub reference_passes: Option<bool>,
}

/// Prompts that failed in a phase.
pub(super) struct Failure<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) options: &'a EngineOptions,
    pub(super) phase: Phase,
    /// The shortest is first, unless they are a batch.
    pub(super) prompts: Vec<GoldenPrompt>,
}

impl Failure<'_> {
    /// `engine` goes before another loads, since the device may have no room for two.
    pub(super) fn diagnose(&self, context: &Context, mut engine: Engine, has_oracle: bool) -> Result<Diagnosis> {
        let (mut found, stats) = (Diagnosis::default(), context.stats());
        if stats.replayed_steps > 0 {
            found.eager_passes = Some(context.without_replay(|| self.passes(context, &mut engine, &self.prompts))?);
        }
        drop(engine);
        if stats.ops.iter().any(|row| row.fused > 0) {
            found.unfused_passes = Some(context.without_fusion(|| self.passes_on(context, &self.prompts))?);
        }
        let is_explained = [found.eager_passes, found.unfused_passes].contains(&Some(true));
        if has_oracle && !is_explained {
            tracing::info!("running what failed on the reference device");
            let reference = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
            let prompts = if matches!(self.phase, Phase::Batched) { &self.prompts[..] } else { &self.prompts[..1] };
            found.reference_passes = Some(self.passes_on(&reference, prompts)?);
        }
        Ok(found)
    }

    fn passes_on(&self, context: &Context, prompts: &[GoldenPrompt]) -> Result<bool> {
        self.passes(context, &mut Engine::load(context, self.checkpoint, self.options, &forced(prompts))?, prompts)
    }

    fn passes(&self, context: &Context, engine: &mut Engine, prompts: &[GoldenPrompt]) -> Result<bool> {
        Ok(self.phase.run(engine, prompts)?.iter().all(|result| result.failure(context.precision()).is_none()))
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ways = [
            (self.observed_passes, "traced calls pass, since a trace waits after each", "traced calls fail too"),
            (
                self.eager_passes,
                "eager steps pass: a recording reads a stale input, or serves a step outside its bucket",
                "eager steps fail too",
            ),
            (self.unfused_passes, "the unfused run passes: a fused provider is wrong", "the unfused run fails too"),
            (
                self.reference_passes,
                "the reference device passes: the fault is in this device",
                "the reference device fails too: the model is miswired",
            ),
        ];
        for (passes, if_so, if_not) in ways {
            passes.iter().try_for_each(|&passes| writeln!(f, "diagnosis: {}", if passes { if_so } else { if_not }))?;
        }
        Ok(())
    }
}
