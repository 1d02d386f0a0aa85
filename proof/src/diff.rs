//! Names the first call of a model that is beyond its tolerance.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::rc::Rc;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::conformance::{Deviation, ShadowKv};
use opsel_ops::{CallEvent, Context, DeviceInfo, Error, HOST_PROVIDER, Observer, Result};
use serde::Serialize;

use crate::verdict::require_own_providers;
use crate::{Verdict, prompts};

/// One call, and its worst element.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckedCall {
    /// The op's name.
    pub op: &'static str,
    /// The provider's name. For a fallback it is `host`, and then only the device's transfers can be wrong.
    pub provider: &'static str,
    /// The call site.
    pub site: String,
    /// The forward pass, from 0. Set-up counts to the first.
    pub step: u64,
    /// The arguments, with their types and shapes.
    pub arguments: String,
    /// The worst element.
    #[serde(flatten)]
    pub deviation: Deviation,
}

/// The result of [`diff`]. Its `Display` is the report that `opsel diff` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiffReport {
    /// A pass needs a call on the device, and none beyond tolerance.
    pub verdict: Verdict,
    /// The device's name.
    pub device: &'static str,
    /// What really ran the work.
    #[serde(flatten)]
    pub info: DeviceInfo,
    /// Calls that a provider ran.
    pub calls: usize,
    /// Calls that fell back to the host.
    pub fallbacks: usize,
    /// The call that ended the run.
    pub first_wrong: Option<CheckedCall>,
    /// For each op and provider, the call within tolerance that came nearest to its limit.
    pub worst: Vec<CheckedCall>,
}

#[derive(Default)]
struct Findings {
    shadow: ShadowKv,
    calls: usize,
    fallbacks: usize,
    first_wrong: Option<CheckedCall>,
    worst: BTreeMap<(&'static str, &'static str), CheckedCall>,
}

#[derive(Default)]
struct Checker(RefCell<Findings>);

impl Observer for Checker {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        let findings = &mut *self.0.borrow_mut();
        *if call.provider() == HOST_PROVIDER { &mut findings.fallbacks } else { &mut findings.calls } += 1;
        let (deviation, op, provider) = (call.compare(&mut findings.shadow)?, call.op(), call.provider());
        let checked = |deviation| CheckedCall {
            op,
            provider,
            site: call.site().to_owned(),
            step: call.step(),
            arguments: call.arguments(),
            deviation,
        };
        if !deviation.is_within() && !deviation.expected.is_finite() {
            let (site, value) = (call.site(), deviation.expected);
            return Err(Error::input(format!(
                "the reference itself gives {value} for {op} at {site}: check the weights"
            )));
        }
        if !deviation.is_within() {
            findings.first_wrong = Some(checked(deviation));
            return Err(Error::device("the call is beyond its tolerance"));
        }
        if findings.worst.get(&(op, provider)).is_none_or(|worst| deviation.is_worse_than(&worst.deviation)) {
            findings.worst.insert((op, provider), checked(deviation));
        }
        Ok(())
    }
}

/// The gate's long prompt for this checkpoint, which has up to 320 tokens.
pub fn long_prompt(checkpoint: &Checkpoint) -> Result<Vec<u32>> {
    Ok(prompts::for_checkpoint(checkpoint)?.pop().unwrap_or_default())
}

/// Runs `requests` on the device and replays each call on the reference, until one is beyond its tolerance.
///
/// The reference gets the device's own input tensors, so an error does not spread to later calls and the first wrong
/// call is the culprit. Weights come from the checkpoint and keys and values from a cache of its own, so that a bad
/// upload or a bad write shows too. It takes the context's observer hook.
pub fn diff(
    context: &Context,
    checkpoint: &Checkpoint,
    requests: &[Request],
    options: &EngineOptions,
) -> Result<DiffReport> {
    require_own_providers(context)?;
    let checker = Rc::new(Checker::default());
    context.observe(vec![checker.clone()])?;
    let run =
        Engine::load(context, checkpoint, options, requests).and_then(|mut engine| engine.generate(requests, |_| {}));
    let Findings { calls, fallbacks, first_wrong, worst, .. } = checker.0.take();
    if first_wrong.is_none() {
        run?;
    }
    Ok(DiffReport {
        verdict: Verdict::of(calls, usize::from(first_wrong.is_some())),
        device: context.device_name(),
        info: context.info(),
        calls,
        fallbacks,
        first_wrong,
        worst: worst.into_values().collect(),
    })
}

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "diff of `{}`, on {} ({})", self.device, self.info.runs_on, self.info.platform)?;
        let (banner, calls, fallbacks) = (self.verdict.banner(), self.calls, self.fallbacks);
        if let Some(CheckedCall { op, provider, site, step, arguments, deviation }) = &self.first_wrong {
            writeln!(f, "first call beyond tolerance, after {} within it:", calls + fallbacks - 1)?;
            writeln!(f, "  op         {op}\n  provider   {provider}\n  site       {site}\n  step       {step}")?;
            writeln!(f, "  arguments  {arguments}\n  worst      {deviation}")?;
            if *provider == HOST_PROVIDER {
                writeln!(f, "  the host computed this call, so the fault is in the device's transfers")?;
            }
            return writeln!(f, "{banner}: {op} at {site}");
        }
        writeln!(f, "{:18} {:12} worst error    limit  where", "op", "provider")?;
        for CheckedCall { op, provider, site, step, deviation, .. } in &self.worst {
            let Deviation { error, limit, tolerance, precision, .. } = deviation;
            writeln!(
                f,
                "{op:18} {provider:12} {error:11.1e}  {limit:7.1e}  {site}, step {step} ({tolerance}, {precision})"
            )?;
        }
        writeln!(f, "{banner}: {calls} calls on the device within tolerance, {fallbacks} on the host")
    }
}
