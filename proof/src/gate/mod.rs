//! The parity gate: a model's choices and log-probs against an oracle's, with the backend proof.

mod diagnosis;
mod goldens;
mod near_ties;
mod pair;
mod phase;
mod report;
mod score;
mod served;

use std::path::Path;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, Error, Precision, REFERENCE_DEVICE, Ranks, Result};

pub use self::diagnosis::Diagnosis;
use self::diagnosis::Failure;
use self::goldens::GoldenPrompt;
pub use self::goldens::Goldens;
use self::near_ties::reconsider;
use self::pair::Pair;
pub use self::pair::PairResult;
pub use self::phase::BatchedPhase;
pub(crate) use self::phase::plain;
use self::phase::{Phase, forced, one_at_a_time};
pub use self::report::{Bootstrap, GateReport};
pub use self::score::{Agreement, PromptResult};
pub(crate) use self::score::{COMPARED, logprob_limit, nats};
pub use self::served::{ServedPhase, Traffic};
use crate::file::error_in;
use crate::prompts::{self, BATCH, PROMPTS, STEPS};
use crate::verdict::{require_own_providers, require_real_numbers};
use crate::{BackendProof, Verdict, blind_spots, lane_name};

/// Runs the prompts, one at a time on one pool of blocks, for 16 tokens each, then as one ragged batch, and then as a
/// server's traffic. At each step it notes the device's own choice and log-probs, and then feeds the oracle's token, so
/// that every position can be compared. Observers see the first phase, which then runs again without them.
///
/// Without `goldens` the oracle is the `reference` device, which checks the providers but not the model's wiring.
/// Nothing else may have run on `context`, since the proof reads all of its stats. A failure is run again on fresh
/// contexts, for which `context` is closed if its device can be open only once.
pub fn gate(
    context: &Context,
    checkpoint: &Checkpoint,
    goldens: Option<&Goldens>,
    options: &EngineOptions,
) -> Result<GateReport> {
    let lane = lane_name(context);
    let (prompts, (oracle, oracle_version)) = match goldens {
        Some(goldens) => {
            require_real_numbers(context)?;
            (goldens.prompts_for(checkpoint)?, goldens.oracle())
        }
        None => {
            require_own_providers(context)?;
            // Found now, a model that the device refuses costs no run of the reference.
            options.check(context, checkpoint.architecture())?;
            (GoldenPrompt::from_reference(checkpoint, options)?, (REFERENCE_DEVICE, env!("CARGO_PKG_VERSION")))
        }
    };
    let warnings = blind_spots::warn(checkpoint);
    let unreached = blind_spots::unreached(checkpoint, prompts.iter().map(|golden| golden.prompt_ids.len()));
    let pair = goldens.and_then(Goldens::folder).map(|folder| Pair::open(folder, &lane)).transpose()?.flatten();

    let options = &options.clone().max_batch(BATCH);
    let mut engine = Engine::load(context, checkpoint, options, &forced(&prompts))?;
    let mut results = Phase::OneAtATime.run(&mut engine, &prompts)?;
    let (stats, precision, info) = (context.stats(), context.precision(), context.info());
    let prove = |engine: &Engine| BackendProof::of(engine, context);
    let mut proof = prove(&engine);
    let settle = |phase: Phase, engine: &mut Engine, results: &mut [PromptResult]| {
        reconsider((context, checkpoint, options), &prompts, results, || phase.run(engine, &prompts))
    };
    settle(Phase::OneAtATime, &mut engine, &mut results)?;

    // What an observer waits for cannot go wrong in the ways that it does in a plain run.
    let observed_passes = context.is_observed().then(|| count_passes(&results, precision) == results.len());
    let (pair, batched, served, diagnosis) = context.observing(Vec::new(), || {
        if observed_passes == Some(true) {
            results = Phase::OneAtATime.run(&mut engine, &prompts)?;
            settle(Phase::OneAtATime, &mut engine, &mut results)?;
        }
        let greedy = greedy(prompts.iter().map(|golden| golden.prompt_ids.clone()));
        let pair = pair.map(|pair| free_run(&mut engine, &greedy).map(|tokens| pair.compare(&tokens))).transpose()?;
        // The report keeps the counts of the gate proper, unless only a later run breaks the proof.
        if proof.holds && !prove(&engine).holds {
            proof = prove(&engine);
        }
        let mut together = Phase::Batched.run(&mut engine, &prompts)?;
        settle(Phase::Batched, &mut engine, &mut together)?;
        let batched =
            BatchedPhase { passed: count_passes(&together, precision), results: together, proof: prove(&engine) };
        let (mut in_traffic, traffic) = served::run(&mut engine, &prompts)?;
        settle(Phase::Served, &mut engine, &mut in_traffic)?;
        let passed = count_passes(&in_traffic, precision);
        let served = ServedPhase { passed, results: in_traffic, proof: prove(&engine), traffic };
        drop(engine);

        let shortest_failing = |(phase, results): (Phase, &[PromptResult])| {
            let failing = prompts.iter().zip(results).filter(|(_, result)| result.failure(precision).is_some());
            Some((phase, failing.min_by_key(|(golden, _)| golden.prompt_ids.len())?.0))
        };
        let phases =
            [(Phase::OneAtATime, &results[..]), (Phase::Batched, &batched.results), (Phase::Served, &served.results)];
        let Some((phase, shortest_failing)) = phases.into_iter().find_map(shortest_failing) else {
            return Ok((pair, batched, served, None));
        };
        let failure = Failure { checkpoint, options, phase, prompts: &prompts, shortest_failing };
        let diagnosis = failure.diagnose(context, oracle != REFERENCE_DEVICE)?;
        let observed_passes = observed_passes.filter(|_| matches!(phase, Phase::OneAtATime));
        Result::<_>::Ok((pair, batched, served, Some(Diagnosis { observed_passes, ..diagnosis })))
    })?;

    let with = |agreement| results.iter().filter(|result| result.agreement == agreement).count();
    let passed = count_passes(&results, precision);
    let is_proved = proof.holds && batched.proof.holds && served.proof.holds && served.traffic.problems().count() == 0;
    let holds = diagnosis.is_none() && is_proved && pair.as_ref().is_none_or(|pair| pair.holds);
    Ok(GateReport {
        verdict: if holds { Verdict::Pass } else { Verdict::Fail },
        architecture: checkpoint.architecture(),
        device: context.device_name(),
        info,
        ranks: context.ranks().map_or(1, Ranks::size),
        oracle: oracle.to_owned(),
        oracle_version: oracle_version.to_owned(),
        prompts: results.len(),
        strict: with(Agreement::Strict),
        near_tie: with(Agreement::NearTie),
        divergent: with(Agreement::Divergent),
        max_gap_nats: results.iter().map(|result| result.max_gap_nats).fold(0.0, f32::max),
        logprob_error_nats: results.iter().map(|result| result.logprob_error(precision)).fold(0.0, f32::max),
        logprob_limit_nats: score::logprob_limit(precision).0,
        lane,
        precision,
        passed,
        results,
        pair,
        proof,
        stats,
        warnings,
        unreached,
        batched,
        served,
        diagnosis,
    })
}

fn count_passes(results: &[PromptResult], precision: Precision) -> usize {
    results.iter().filter(|result| result.failure(precision).is_none()).count()
}

/// Writes the device's free-running tokens to `folder`, for the oracle script to make the lane's golden pair from.
/// It checks nothing.
pub fn bootstrap(
    context: &Context,
    checkpoint: &Checkpoint,
    goldens: Option<&Goldens>,
    folder: &Path,
    options: &EngineOptions,
) -> Result<Bootstrap> {
    require_real_numbers(context)?;
    let requests = match goldens {
        Some(goldens) => greedy(goldens.prompts_for(checkpoint)?.into_iter().map(|golden| golden.prompt_ids)),
        None if checkpoint.tokenizer()?.is_some() => greedy(prompts::for_checkpoint(checkpoint)?),
        None => {
            return Err(Error::input(
                "a checkpoint with no tokenizer takes its prompts from goldens: write them first",
            ));
        }
    };
    std::fs::create_dir_all(folder).map_err(|error| error_in(folder, error))?;
    let mut engine = Engine::load(context, checkpoint, &options.clone().max_batch(1), &requests)?;
    let lane = lane_name(context);
    let file = pair::write_free_run(folder, &lane, &free_run(&mut engine, &requests)?)?;
    let stats = context.stats();
    let proof = BackendProof::of(&engine, context);
    Ok(Bootstrap { verdict: Verdict::NotGated, lane, file, proof, stats })
}

/// A golden pair has the 16 prompts that all goldens have, and no far ones.
fn greedy(prompts: impl IntoIterator<Item = Vec<u32>>) -> Vec<Request> {
    prompts.into_iter().take(PROMPTS).map(|prompt| Request::new(prompt, STEPS)).collect()
}

fn free_run(engine: &mut Engine, requests: &[Request]) -> Result<Vec<Vec<u32>>> {
    one_at_a_time(engine, requests, |_, steps| steps.iter().map(|token| token.id).collect())
}
