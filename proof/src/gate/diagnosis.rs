//! Runs a failing phase again in other ways, to say where to look.

use std::fmt;

use opsel_models::{Checkpoint, Engine, EngineOptions};
use opsel_ops::{Context, ContextOptions, REFERENCE_DEVICE, Result};
use serde::Serialize;

use super::goldens::GoldenPrompt;
use super::near_ties::reconsider;
use super::phase::{Phase, forced};
use crate::diff::{CheckedCall, first_wrong_call};
use crate::fresh::on_fresh;

/// Whether a phase that failed passes when it is run another way. A way that would tell nothing new is `None`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diagnosis {
    /// With a wait after each call, under `--trace`.
    pub observed_passes: Option<bool>,
    /// On a fresh context, with nothing changed. If that passes, a pass with some change would prove nothing.
    pub control_passes: Option<bool>,
    /// On a fresh context, with no step replayed.
    pub eager_passes: Option<bool>,
    /// On a fresh context, with each fused op run as its parts.
    pub unfused_passes: Option<bool>,
    /// On the `reference` device. If it fails there too, the model is miswired.
    pub reference_passes: Option<bool>,
    /// For the served phase, whose traffic `diff` does not have: its first call that is beyond tolerance.
    pub first_wrong: Option<CheckedCall>,
}

/// A phase that failed.
pub(super) struct Failure<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) options: &'a EngineOptions,
    pub(super) phase: Phase,
    /// All of the gate's, since an earlier one may have set the scene.
    pub(super) prompts: &'a [GoldenPrompt],
    pub(super) shortest_failing: &'a GoldenPrompt,
}

impl Failure<'_> {
    /// No engine may be left on `context`, since the device may have no room for two.
    pub(super) fn diagnose(&self, context: &Context, has_oracle: bool) -> Result<Diagnosis> {
        let (mut found, stats) = (Diagnosis::default(), context.stats());
        let (replayed, fused) = (stats.replayed_steps > 0, stats.ops.iter().any(|row| row.fused > 0));
        let passes = |change: fn(ContextOptions) -> _| on_fresh(context, change, |it| self.passes(it, self.prompts));
        if replayed || fused {
            tracing::info!("running what failed again, as it was and with less of the device's own work");
            found.control_passes = Some(passes(|options| options)?);
        }
        if found.control_passes == Some(false) {
            found.eager_passes = replayed.then(|| passes(|options| options.replay(false))).transpose()?;
            // Fusion changes what is recorded, so it can hide a fault of replay.
            let is_open = fused && found.eager_passes != Some(true);
            found.unfused_passes = is_open.then(|| passes(|options| options.fuse(false))).transpose()?;
        }
        let is_explained = [found.eager_passes, found.unfused_passes].contains(&Some(true));
        if matches!(self.phase, Phase::Served) && !is_explained {
            tracing::info!("running what failed again, with each call held to the reference");
            found.first_wrong = on_fresh(
                context,
                |options| options,
                |fresh| Ok(first_wrong_call(fresh, || self.passes(fresh, self.prompts))),
            )?;
        }
        if has_oracle && !is_explained && found.first_wrong.is_none() {
            tracing::info!("running what failed on the reference device");
            let reference = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
            let is_alone = matches!(self.phase, Phase::OneAtATime);
            let prompts = if is_alone { std::slice::from_ref(self.shortest_failing) } else { self.prompts };
            found.reference_passes = Some(self.passes(&reference, prompts)?);
        }
        Ok(found)
    }

    fn passes(&self, context: &Context, prompts: &[GoldenPrompt]) -> Result<bool> {
        let mut engine = Engine::load(context, self.checkpoint, self.options, &forced(prompts))?;
        // One prompt that fails alone settles it.
        for part in prompts.chunks(if matches!(self.phase, Phase::OneAtATime) { 1 } else { prompts.len() }) {
            let mut results = self.phase.run(&mut engine, part)?;
            let model = (context, self.checkpoint, self.options);
            reconsider(model, part, &mut results, || self.phase.run(&mut engine, part))?;
            if results.iter().any(|result| result.failure(context.precision()).is_some()) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ways = [
            (self.observed_passes, "traced calls pass, since a trace waits after each", "traced calls fail too"),
            (
                self.control_passes,
                "an unchanged run on a fresh context passes: the fault depends on timing, or on earlier work",
                "an unchanged run on a fresh context fails too",
            ),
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
        self.first_wrong.iter().try_for_each(|call| write!(f, "diagnosis: the first wrong call is\n{call}"))
    }
}
