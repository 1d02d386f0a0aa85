//! Names the first module of a model that differs from the oracle's.

mod activations;
mod distance;
mod pairing;
mod pass;
mod report;

use opsel_models::{Checkpoint, EngineOptions};
use opsel_ops::{Context, Result};

pub use self::activations::Activations;
use self::pairing::Comparison;
pub use self::report::{ComparedModule, ModuleDiffReport, Side};
use crate::Verdict;
use crate::verdict::require_real_numbers;

/// Runs the oracle's prompt, and compares what goes into and comes out of each module with the oracle's samples.
///
/// [`diff`](crate::diff()) checks a device, and shares the model's wiring. This checks the wiring, on any device whose
/// providers are right. It takes the context's observer hook.
pub fn diff_modules(
    context: &Context,
    checkpoint: &Checkpoint,
    activations: &Activations,
    options: &EngineOptions,
) -> Result<ModuleDiffReport> {
    require_real_numbers(context)?;
    activations.check_source(checkpoint)?;
    let nodes = pass::record(context, checkpoint, activations, options)?;
    let compared = pairing::compare(activations, checkpoint, &nodes, context.precision());
    let stands = |(index, _): &(usize, &Comparison)| !is_made_good(&compared[*index..]);
    let modules: Vec<_> = compared.iter().enumerate().filter(stands).map(|(_, it)| it.module.clone()).collect();
    let first_wrong = modules.iter().find(|module| module.differs()).cloned();
    Ok(ModuleDiffReport {
        verdict: Verdict::of(modules.len(), usize::from(first_wrong.is_some())),
        architecture: checkpoint.architecture(),
        device: context.device_name(),
        info: context.info(),
        oracle: activations.provenance.oracle.clone(),
        oracle_version: activations.provenance.oracle_version.clone(),
        precision: context.precision(),
        first_wrong,
        worst: report::worst_by_layer(&modules),
        modules,
    })
}

/// Whether the first of `from` differs only because the model computes the same thing another way: its weight was
/// rebuilt, and the next value that both must have agrees.
fn is_made_good(from: &[Comparison]) -> bool {
    let [first, later @ ..] = from else { return false };
    let mut firm = later.iter().filter(|it| !it.is_provisional && it.module.side == Side::Input);
    let is_new = |it: &&Comparison| it.sample > first.sample;
    let next = firm.find(is_new).or(later.last());
    first.is_provisional && first.module.differs() && next.is_some_and(|next| !next.module.differs())
}
