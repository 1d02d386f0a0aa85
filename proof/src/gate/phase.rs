//! The ways in which the gate feeds its prompts.

use std::slice;
use std::time::{Duration, Instant};

use opsel_models::{Engine, EngineOptions, Request, Token};
use opsel_ops::Result;
use serde::Serialize;

use super::goldens::GoldenPrompt;
use super::{PromptResult, served};
use crate::BackendProof;

/// A gate that has run this long says where it is after each prompt.
const QUIET_FOR: Duration = Duration::from_secs(10);
/// The prefill chunk of the batched and the served phase. It is no multiple of a block, so chunks start inside blocks.
pub(super) const CHUNK: usize = 41;

/// The gate's prompts as one ragged batch, in which they are cut into chunks, join and leave.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BatchedPhase {
    /// Prompts that are not divergent and whose log-probs are within the limit.
    pub passed: usize,
    /// Each prompt.
    pub results: Vec<PromptResult>,
    /// Whether the device did the work of this phase, and all that came before it.
    pub proof: BackendProof,
}

#[derive(Clone, Copy)]
pub(super) enum Phase {
    OneAtATime,
    Batched,
    Served,
}

impl Phase {
    pub(super) fn run(self, engine: &mut Engine, prompts: &[GoldenPrompt]) -> Result<Vec<PromptResult>> {
        match self {
            Self::OneAtATime => {
                one_at_a_time(engine, &forced(prompts), |index, steps| PromptResult::new(&prompts[index], steps))
            }
            Self::Batched => batched(engine, prompts),
            Self::Served => served::run(engine, prompts).map(|(results, _)| results),
        }
    }
}

fn batched(engine: &mut Engine, prompts: &[GoldenPrompt]) -> Result<Vec<PromptResult>> {
    let (order, requests) = (long_prompt_third(prompts.len()), forced(prompts));
    let requests: Vec<_> = order.iter().map(|&index| requests[index].clone()).collect();
    let (mut steps, mut results) = (vec![Vec::new(); prompts.len()], vec![None; prompts.len()]);
    let note = |token: &Token| {
        let index = order[token.request];
        steps[index].push(token.clone());
        if token.finish_reason.is_some() {
            results[index] = Some(PromptResult::new(&prompts[index], &std::mem::take(&mut steps[index])));
        }
    };
    engine.reschedule(|options| plain(options).prefill_chunk(CHUNK), None)?;
    engine.generate(&requests, note)?;
    Ok(or_unfinished(results, prompts))
}

/// The order in which prompts start. The long one, which is the last, comes third: others decode while it is fed.
pub(super) fn long_prompt_third(prompts: usize) -> Vec<usize> {
    let mut order = Vec::from_iter(0..prompts);
    order[2.min(prompts - 1)..].rotate_right(1);
    order
}

/// A prompt that never reached its end fails.
pub(super) fn or_unfinished(results: Vec<Option<PromptResult>>, prompts: &[GoldenPrompt]) -> Vec<PromptResult> {
    let finished = |(result, golden): (Option<_>, _)| result.unwrap_or_else(|| PromptResult::new(golden, &[]));
    results.into_iter().zip(prompts).map(finished).collect()
}

/// With every token computed, and fed once.
pub(crate) fn plain(options: EngineOptions) -> EngineOptions {
    options.prefix_cache(false).speculate(0)
}

pub(super) fn forced(prompts: &[GoldenPrompt]) -> Vec<Request> {
    let forced = |golden: &GoldenPrompt| Request::forced(golden.prompt_ids.clone(), golden.token_ids.clone());
    prompts.iter().map(|golden| forced(golden).with_logprobs(true)).collect()
}

pub(super) fn one_at_a_time<T>(
    engine: &mut Engine,
    requests: &[Request],
    digest: impl Fn(usize, &[Token]) -> T,
) -> Result<Vec<T>> {
    engine.reschedule(plain, None)?;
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
