//! The parity gate: a model's choices and log-probs against an oracle's, with the backend proof.

mod goldens;
mod pair;
mod report;
mod score;

use std::path::Path;
use std::slice;
use std::time::{Duration, Instant};

use opsel_models::{Checkpoint, Engine, EngineOptions, Request, Token};
use opsel_ops::{Context, Error, REFERENCE_DEVICE, Result};

use self::goldens::GoldenPrompt;
pub use self::goldens::Goldens;
use self::pair::Pair;
pub use self::pair::PairResult;
pub use self::report::{Bootstrap, GateReport};
pub use self::score::{Agreement, PromptResult};
use crate::file::error_in;
use crate::prompts::{self, STEPS};
use crate::verdict::{require_own_providers, require_real_numbers};
use crate::{BackendProof, Verdict, lane_name};

/// A gate that has run this long says where it is after each prompt.
const QUIET_FOR: Duration = Duration::from_secs(10);

/// Runs 16 prompts, one at a time on one pool of blocks, for 16 tokens each. At each step it notes the device's own
/// choice and log-probs, and then feeds the oracle's token, so that every position can be compared.
///
/// Without `goldens` the oracle is the `reference` device, which checks the providers but not the model's wiring.
/// Nothing else may have run on `context`, since the proof reads all of its stats.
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
            (goldens.prompts_for(checkpoint)?.to_vec(), goldens.oracle())
        }
        None => {
            require_own_providers(context)?;
            // Found now, a model that the device refuses costs no run of the reference.
            options.check(context, checkpoint.architecture())?;
            (GoldenPrompt::from_reference(checkpoint, options)?, (REFERENCE_DEVICE, env!("CARGO_PKG_VERSION")))
        }
    };
    let warnings = crate::blind_spots::warn(checkpoint, prompts.iter().map(|golden| golden.prompt_ids.len()));
    let pair = goldens.and_then(Goldens::folder).map(|folder| Pair::open(folder, &lane)).transpose()?.flatten();

    let forced = |golden: &GoldenPrompt| Request::forced(golden.prompt_ids.clone(), golden.token_ids.clone());
    let requests: Vec<_> = prompts.iter().map(|golden| forced(golden).with_logprobs(true)).collect();
    let mut engine = Engine::load(context, checkpoint, &options.clone().max_batch(1), &requests)?;
    let results = one_at_a_time(&mut engine, &requests, |index, steps| PromptResult::new(&prompts[index], steps))?;
    let (stats, precision) = (context.stats(), context.precision());
    let mut proof = BackendProof::new(engine.op_counts(), engine.usage(), &stats);

    let pair = match pair {
        None => None,
        Some(pair) => {
            let tokens = free_run(&mut engine, &greedy(prompts.iter().map(|golden| golden.prompt_ids.clone())))?;
            // The report keeps the counts of the gate proper, unless only the free run breaks the proof.
            let with_free_run = BackendProof::new(engine.op_counts(), engine.usage(), &context.stats());
            if proof.holds && !with_free_run.holds {
                proof = with_free_run;
            }
            Some(pair.compare(&tokens))
        }
    };

    let with = |agreement| results.iter().filter(|result| result.agreement == agreement).count();
    let passed = results.iter().filter(|result| result.failure(precision).is_none()).count();
    let holds = passed == results.len() && proof.holds && pair.as_ref().is_none_or(|pair| pair.holds);
    Ok(GateReport {
        verdict: if holds { Verdict::Pass } else { Verdict::Fail },
        architecture: checkpoint.architecture(),
        device: context.device_name(),
        info: context.info(),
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
    })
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
        Some(goldens) => greedy(goldens.prompts_for(checkpoint)?.iter().map(|golden| golden.prompt_ids.clone())),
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
    let proof = BackendProof::new(engine.op_counts(), engine.usage(), &stats);
    Ok(Bootstrap { verdict: Verdict::NotGated, lane, file, proof, stats })
}

fn greedy(prompts: impl IntoIterator<Item = Vec<u32>>) -> Vec<Request> {
    prompts.into_iter().map(|prompt| Request::new(prompt, STEPS)).collect()
}

fn free_run(engine: &mut Engine, requests: &[Request]) -> Result<Vec<Vec<u32>>> {
    one_at_a_time(engine, requests, |_, steps| steps.iter().map(|token| token.id).collect())
}

fn one_at_a_time<T>(
    engine: &mut Engine,
    requests: &[Request],
    digest: impl Fn(usize, &[Token]) -> T,
) -> Result<Vec<T>> {
    let start = Instant::now();
    let run = |(index, request)| {
        let mut steps = Vec::new();
        engine.generate(slice::from_ref(request), |token| steps.push(token.clone()))?;
        if start.elapsed() > QUIET_FOR {
            tracing::info!("prompt {} of {} is done", index + 1, requests.len());
        }
        Ok(digest(index, &steps))
    };
    requests.iter().enumerate().map(run).collect()
}
