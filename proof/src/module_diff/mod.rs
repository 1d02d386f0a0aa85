//! Names the first module of a model that differs from the oracle's.

mod activations;
mod distance;
mod downstream;
mod hint;
mod pairing;
mod pass;
mod report;

use opsel_models::{Checkpoint, EngineOptions};
use opsel_ops::{Context, Result};

pub use self::activations::Activations;
use self::activations::Rounding;
use self::pass::{Pass, Work};
pub use self::report::{ComparedModule, ModuleDiffReport, Side};
use crate::Verdict;
use crate::routing::{self, NearTie};
use crate::verdict::require_real_numbers;

/// Runs the oracle's prompts, and compares what goes into and comes out of each module with the oracle's samples.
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
    let (mut modules, mut prompt_tokens, mut expert_near_ties) = (Vec::new(), Vec::new(), Vec::new());
    for traced in activations.prompts() {
        let (compared, ties) = compare(context, &Work { checkpoint, options, traced })?;
        modules.extend(compared);
        expert_near_ties.extend(ties);
        prompt_tokens.push(traced.prompt_ids.len());
        if modules.iter().any(ComparedModule::differs) {
            break;
        }
    }
    let first_wrong = modules.iter().find(|module| module.differs()).cloned();
    let passed = if modules.iter().any(|module| module.blind) { 0 } else { modules.len() };
    Ok(ModuleDiffReport {
        verdict: Verdict::of(passed, usize::from(first_wrong.is_some())),
        architecture: checkpoint.architecture(),
        device: context.device_name(),
        info: context.info(),
        oracle: activations.provenance.oracle.clone(),
        oracle_version: activations.provenance.oracle_version.clone(),
        precision: context.precision(),
        kv_dtype: context.widest_kv_dtype().to_string(),
        unreached: crate::blind_spots::unreached(checkpoint, prompt_tokens.iter().copied()),
        prompt_tokens,
        expert_near_ties,
        first_wrong,
        worst: report::worst_by_layer(&modules),
        modules,
    })
}

fn compare(context: &Context, work: &Work<'_>) -> Result<(Vec<ComparedModule>, Vec<NearTie>)> {
    let mut pass = Pass::record(context, work)?;
    let rounding = Rounding::of(context);
    let judge = |Pass { nodes, .. }: &Pass| {
        downstream::judge(pairing::compare(work.traced, work.checkpoint, nodes, rounding), nodes)
    };
    let modules = judge(&pass);
    if rounding == Rounding::F32 || !modules.iter().any(ComparedModule::differs) || !routing::has_routed(context) {
        return Ok((modules, Vec::new()));
    }
    let ties = pass.undo_near_ties(context.precision(), work)?;
    Ok((judge(&pass), ties))
}
