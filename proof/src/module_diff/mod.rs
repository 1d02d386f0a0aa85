//! Names the first module of a model that differs from the oracle's.

mod activations;
mod distance;
mod pairing;
mod pass;
mod report;

use opsel_models::{Checkpoint, EngineOptions};
use opsel_ops::{Context, Result};

pub use self::activations::Activations;
use self::activations::Rounding;
use self::pairing::Comparison;
pub use self::report::{ComparedModule, ModuleDiffReport, Side};
use crate::Verdict;
use crate::verdict::require_real_numbers;

/// A mistake this large does not fade below the limits within its own layer.
const FAR_OFF: f32 = 0.25;

/// Runs the oracle's prompt, and compares what goes into and comes out of each module with the oracle's samples.
///
/// [`diff`](crate::diff()) checks a device, and shares the model's wiring. This checks the wiring, on any device whose
/// providers are right.
pub fn diff_modules(
    context: &Context,
    checkpoint: &Checkpoint,
    activations: &Activations,
    options: &EngineOptions,
) -> Result<ModuleDiffReport> {
    require_real_numbers(context)?;
    activations.check_source(checkpoint)?;
    let nodes = pass::record(context, checkpoint, activations, options)?;
    let compared = pairing::compare(activations, checkpoint, &nodes, Rounding::of(context));
    let folded = folded_samples(&compared);
    let modules: Vec<_> = compared.into_iter().filter(|it| !folded.contains(&it.sample)).map(|it| it.module).collect();
    let first_wrong = modules.iter().find(|module| module.differs()).cloned();
    Ok(ModuleDiffReport {
        verdict: Verdict::of(modules.len(), usize::from(first_wrong.is_some())),
        architecture: checkpoint.architecture(),
        device: context.device_name(),
        info: context.info(),
        oracle: activations.provenance.oracle.clone(),
        oracle_version: activations.provenance.oracle_version.clone(),
        precision: context.precision(),
        kv_dtype: context.widest_kv_dtype().to_string(),
        first_wrong,
        worst: report::worst_by_layer(&modules),
        modules,
    })
}

/// The samples that differ only because the model folded a factor into a weight that it rebuilt: they are far off,
/// and yet all that must be the same in the rest of their layer agrees.
fn folded_samples(compared: &[Comparison]) -> Vec<usize> {
    let is_folded = |&(index, first): &(usize, &Comparison)| {
        let rest = compared[index..].iter().filter(|it| it.module.layer == first.module.layer);
        let mut firm = rest.filter(|it| !it.is_rebuilt && it.sample != first.sample).peekable();
        let is_far_off = first.is_rebuilt && first.module.error > FAR_OFF;
        is_far_off && firm.peek().is_some() && firm.all(|it| !it.module.differs())
    };
    compared.iter().enumerate().filter(is_folded).map(|(_, it)| it.sample).collect()
}
