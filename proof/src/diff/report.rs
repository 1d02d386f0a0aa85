//! What `diff` found.

use std::fmt;
use std::path::{Path, PathBuf};

use opsel_ops::conformance::Deviation;
use opsel_ops::{DeviceInfo, HOST_PROVIDER, Result};
use serde::Serialize;

use super::{FreeRun, LayerError};
use crate::export::WrongCall;
use crate::{Biased, Verdict};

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

/// The result of [`diff`](crate::diff()). Its `Display` is the report that `opsel diff` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiffReport {
    /// A pass needs a call on the device, none beyond tolerance, and a free run that agrees.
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
    /// The call that ended the run, or else the first that is wrong when nothing waits before it.
    pub first_wrong: Option<CheckedCall>,
    /// Whether that call is right when it runs by itself. An earlier call has then left or damaged something.
    pub passes_alone: bool,
    /// For each op and provider, the call within tolerance that came nearest to its limit.
    pub worst: Vec<CheckedCall>,
    /// Providers whose errors lean one way. They have not failed.
    pub biased: Vec<Biased>,
    /// How error adds up from layer to layer. Empty when a call is wrong.
    pub layers: Vec<LayerError>,
    /// A warning, when the log-probs are over half the gate's limit from the reference's though every call is right.
    pub drift: Option<String>,
    /// The runs with nothing waiting between calls, which are made when every call is right.
    pub free_run: Option<FreeRun>,
    /// The folder that holds the wrong call.
    pub exported: Option<PathBuf>,
    #[serde(skip)]
    pub(super) wrong_call: Option<WrongCall>,
}

impl DiffReport {
    /// Writes the first call beyond tolerance to `folder`, if there is one, for `conform` to run alone.
    pub fn export(&mut self, folder: &Path) -> Result<()> {
        if let Some(call) = &self.wrong_call {
            call.write(folder)?;
            self.exported = Some(folder.to_owned());
        }
        Ok(())
    }
}

impl fmt::Display for CheckedCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { op, provider, site, step, arguments, deviation } = self;
        writeln!(f, "  op         {op}\n  provider   {provider}\n  site       {site}\n  step       {step}")?;
        writeln!(f, "  arguments  {arguments}\n  worst      {deviation}")
    }
}

impl fmt::Display for DiffReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "diff of `{}`, on {} ({})", self.device, self.info.runs_on, self.info.platform)?;
        let (banner, calls, fallbacks) = (self.verdict.banner(), self.calls, self.fallbacks);
        let problem = self.free_run.as_ref().and_then(|run| run.problem.as_ref());
        if let (Some(call), None) = (&self.first_wrong, problem) {
            write!(f, "first call beyond tolerance, after {} within it:\n{call}", calls + fallbacks - 1)?;
            if call.provider == HOST_PROVIDER {
                writeln!(f, "  the host computed this call, so the fault is in the device's transfers")?;
            }
            if self.passes_alone {
                writeln!(f, "  it is right when it runs by itself, so it keeps something from an earlier call, or")?;
                writeln!(f, "  another op writes outside its output; `conform` names such an op")?;
            }
            return writeln!(f, "{banner}: {} at {}", call.op, call.site);
        }
        writeln!(f, "{:18} {:12} worst error    limit  where", "op", "provider")?;
        for CheckedCall { op, provider, site, step, deviation, .. } in &self.worst {
            let Deviation { error, limit, tolerance, precision, .. } = deviation;
            writeln!(
                f,
                "{op:18} {provider:12} {error:11.1e}  {limit:7.1e}  {site}, step {step} ({tolerance}, {precision})"
            )?;
        }
        if !self.layers.is_empty() {
            writeln!(f, "error of the residual stream, against a whole run of the reference:")?;
        }
        let largest = self.layers.iter().map(|layer| layer.error).fold(f32::MIN_POSITIVE, f32::max);
        for LayerError { layer, error } in &self.layers {
            writeln!(f, "  layer {layer:<3} {error:7.1e}  {}", "#".repeat((error / largest * 40.0).ceil() as usize))?;
        }
        self.free_run.iter().try_for_each(|run| writeln!(f, "{run}"))?;
        self.biased.iter().try_for_each(|biased| writeln!(f, "{biased}"))?;
        self.drift.iter().try_for_each(|drift| writeln!(f, "drift: {drift}"))?;
        problem.iter().try_for_each(|problem| writeln!(f, "{problem}"))?;
        match (&self.first_wrong, problem) {
            (Some(call), _) => {
                writeln!(f, "{call}{banner}: {} at {}, when nothing waits before it", call.op, call.site)
            }
            (None, Some(_)) => writeln!(f, "{banner}: each call alone is right, but a run that does not wait is wrong"),
            (None, None) => {
                let warning =
                    if self.biased.is_empty() && self.drift.is_none() { "" } else { "; see the warnings above" };
                writeln!(f, "{banner}: {calls} calls on the device within tolerance, {fallbacks} on the host{warning}")
            }
        }
    }
}
