//! Names the first call of a model that is wrong: by itself, or when nothing waits for the calls before it.

mod checker;
mod free_run;
mod layers;
mod report;
mod set_up;
mod work;

use std::rc::Rc;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::conformance::Outcome;
use opsel_ops::unstable::{InspectContext, Settings, exported_case, run_case};
use opsel_ops::{Context, ContextOptions, REFERENCE_DEVICE, Result, registry};

pub(crate) use self::checker::Checker;
pub use self::free_run::FreeRun;
use self::free_run::FreeRunner;
pub use self::layers::LayerError;
use self::layers::Residuals;
pub use self::report::{CheckedCall, DiffReport};
use self::work::{Order, Work};
use crate::export::WrongCall;
use crate::ranks::Errand;
use crate::verdict::require_own_providers;
use crate::{Verdict, prompts};

/// Holds each call of `work` to the reference, and ends it at the first that is beyond tolerance.
pub(crate) fn first_wrong_call<T>(context: &Context, work: impl FnOnce() -> T) -> Option<CheckedCall> {
    let checker = Rc::new(Checker::default());
    context.observing(vec![checker.clone()], work);
    checker.first_wrong()
}

/// The gate's long prompt for this checkpoint, which has up to 320 tokens.
pub fn long_prompt(checkpoint: &Checkpoint) -> Result<Vec<u32>> {
    Ok(prompts::for_checkpoint(checkpoint)?.pop().unwrap_or_default())
}

/// The starts of some other prompts of the gate, each of another length, to make a batch as large as the gate's.
#[doc(hidden)]
pub fn short_prompts(checkpoint: &Checkpoint) -> Result<Vec<Vec<u32>>> {
    let prompts = prompts::for_checkpoint(checkpoint)?.into_iter().zip(1..prompts::BATCH);
    Ok(prompts.map(|(prompt, len)| prompt.into_iter().take(len).collect()).collect())
}

/// Runs `requests` on the device and replays each call on the reference, until one is beyond its tolerance.
///
/// The reference gets the device's own input tensors, so an error does not spread to later calls and the first wrong
/// call is the culprit. Weights come from the checkpoint and keys and values from a cache of its own, so that a bad
/// upload or a bad write shows too. It takes the context's observer hook.
///
/// When every call is right, it runs the same tokens on the reference device, to see how error adds up, and on the
/// device again with nothing waiting between calls. The last of those runs is on a fresh context, for which `context` is
/// closed if its device can be open only once.
pub fn diff(
    context: &Context,
    checkpoint: &Checkpoint,
    requests: &[Request],
    options: &EngineOptions,
) -> Result<DiffReport> {
    require_own_providers(context)?;
    context.observe(Vec::new())?;
    let (checker, residuals) = (Rc::new(Checker::default()), Rc::new(Residuals::default()));
    let run = context.observing(vec![checker.clone(), residuals.clone()], || {
        Errand::CheckCalls(true).send(context)?;
        let mut engine = Engine::load(context, checkpoint, options, requests)?;
        checker.end_set_up();
        let (work, tokens) = Work::first_run(&mut engine, requests)?;
        Errand::CheckCalls(false).send(context)?;
        Result::<_>::Ok((engine, work, tokens))
    });
    let found = checker.take();
    let mut report = DiffReport {
        verdict: Verdict::of(found.calls, usize::from(found.first_wrong.is_some())),
        device: context.device_name(),
        info: context.info(),
        calls: found.calls,
        fallbacks: found.fallbacks,
        first_wrong: found.first_wrong,
        worst: found.worst.into_values().collect(),
        passes_alone: false,
        biased: found.biases.leaning(),
        layers: Vec::new(),
        drift: None,
        free_run: None,
        exported: None,
        wrong_call: None,
    };
    if let (Some(CheckedCall { op, provider, site, deviation, .. }), Some(call)) = (&report.first_wrong, found.archive)
    {
        let (device, place, reason) = (report.device, site.clone(), deviation.to_string());
        report.wrong_call = Some(WrongCall { op, device, provider, place, reason, call: call.clone() });
        let alone = run_case(
            &exported_case(registry::op(op)?, site, call),
            op,
            provider,
            context,
            &Settings::default(),
            &mut Vec::new(),
        );
        report.passes_alone = matches!(alone.outcome, Outcome::Passed(_));
        return Ok(report);
    }
    let (mut engine, work, waited) = run?;
    if report.verdict == Verdict::NotGated {
        return Ok(report);
    }

    let (reference, comparer) = (Context::open(&ContextOptions::new(REFERENCE_DEVICE))?, Rc::new(residuals.comparer()));
    let mut exact = Engine::load(&reference, checkpoint, options, requests)?;
    let expected = reference.observing(vec![comparer.clone()], || work.run(&mut exact, Order::AsGiven))?;
    drop(exact);
    report.layers = comparer.errors();

    let waited = work::distance(&expected, &waited, context.precision());
    report.drift = layers::drift(&report.layers, &waited);
    let runner =
        FreeRunner::new(context, &mut engine, (&work, checkpoint.vocab_size()), &expected, &found.sequence, &waited);
    let (mut free_run, first_wrong) = runner.check()?;
    drop(engine);
    if free_run.problem.is_none() {
        let load = |context: &Context| Engine::load(context, checkpoint, options, requests);
        free_run = set_up::check(context, load, (&work, &expected), free_run)?;
    }
    let verdict = Verdict::of(report.calls, usize::from(free_run.problem.is_some()));
    Ok(DiffReport { verdict, first_wrong, free_run: Some(free_run), ..report })
}
