//! One seeded check of an op, and how often it repeats.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::feed::Feed;
use super::{Archive, Bias, Deviation, Trial};
use crate::{Context, Error, ErrorKind, HostWeight, Platform, Result};

type Body = Box<dyn Fn(&mut Trial<'_>) -> Result<()>>;

/// One seeded check of an op.
pub struct Case {
    id: String,
    real_shape: bool,
    large: bool,
    body: Body,
}

impl Case {
    /// A case whose `body` makes inputs and calls [`Trial::check`]. The id is unique in its op, and seeds the inputs.
    /// The body runs up to three times for each provider, with new values each time.
    pub fn new(id: impl Into<String>, body: impl Fn(&mut Trial<'_>) -> Result<()> + 'static) -> Self {
        Self { id: id.into(), real_shape: false, large: false, body: Box::new(body) }
    }

    /// Marks it as a shape that a real model calls.
    pub fn real_shape(self) -> Self {
        Self { real_shape: true, ..self }
    }

    /// Marks it as too large for a simulator to run by default.
    pub fn large(self) -> Self {
        Self { large: true, ..self }
    }

    /// Its id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether a real model calls this shape.
    pub fn is_real_shape(&self) -> bool {
        self.real_shape
    }

    /// Whether it is too large for a simulator to run by default.
    pub fn is_large(&self) -> bool {
        self.large
    }

    /// Runs it on each available provider of `op`, and returns each one's name and worst outcome.
    ///
    /// When the device cannot even hold the inputs, every provider has failed.
    pub fn run(&self, op: &str, context: &Context) -> Vec<(&'static str, Outcome)> {
        let (settings, mut weights) = (Settings::default(), Vec::new());
        let providers = context.providers().into_iter().filter(|status| status.op == op && status.available);
        providers
            .map(|it| (it.provider, run_case(self, op, it.provider, context, &settings, &mut weights).outcome))
            .collect()
    }
}

/// Runs `case` on one provider. `weights` keeps those that are slow to make, for the case's other providers.
pub fn run_case(
    case: &Case,
    op: &str,
    provider: &str,
    context: &Context,
    settings: &Settings,
    weights: &mut Vec<(String, HostWeight)>,
) -> Finding {
    let slowness = if case.large { 2 } else { usize::from(case.real_shape) };
    let slowness = slowness + usize::from(context.info().platform == Platform::Simulator);
    let rounds = if settings.thorough { 3 } else { 3 - slowness.min(2) };
    let mut finding = Finding { outcome: Outcome::Skipped, bias: Bias::default(), call: None, bad_input: None };
    for (round, feed) in Feed::order(op).into_iter().take(rounds).enumerate() {
        let seeds = [hash(settings.seed, &[&case.id, provider, &round.to_string()]), hash(settings.seed, &[&case.id])];
        let mut trial = Trial::new(context, [op, provider], (round, feed), seeds, settings, weights, &mut finding);
        let ended = without_panic(|| (case.body)(&mut trial));
        let unchecked = (trial.checks == 0).then(|| "the case checked no call".to_owned());
        drop(trial);
        context.0.peers.known.take();
        if let Some(error) = ended.as_ref().err().map(Error::to_string).or(unchecked) {
            finding.note(Outcome::Error(error));
        }
        finding.bad_input = ended.err().filter(|error| error.kind() == ErrorKind::Input);
        if finding.has_failed() {
            break;
        }
    }
    finding
}

/// FNV-1a, since the standard hasher may change between Rust releases.
fn hash(seed: Option<u64>, names: &[&str]) -> u64 {
    let bytes = names.join("\0").into_bytes().into_iter().chain(seed.into_iter().flat_map(u64::to_le_bytes));
    bytes.fold(0xcbf2_9ce4_8422_2325, |h, b| (h ^ u64::from(b)).wrapping_mul(0x100_0000_01b3))
}

/// A kernel under development panics, and the other cases should still run.
pub(super) fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::device(format!("panicked: {}", message.unwrap_or("no message"))))
    })
}

/// How to run a case.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Draws other data.
    pub seed: Option<u64>,
    /// Runs every round, however slow the case or the device.
    pub thorough: bool,
    /// Keeps a call that fails.
    pub keep_call: bool,
    /// Ops whose kernels must not make the inputs of others, since that has ended a process.
    pub distrusted: Vec<String>,
}

/// All that a case found of one provider.
pub struct Finding {
    /// How the provider did.
    pub outcome: Outcome,
    /// How its errors lean.
    pub bias: Bias,
    /// The call that failed.
    pub call: Option<Archive>,
    /// Why the case could not make its call.
    pub bad_input: Option<Error>,
}

impl Finding {
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.outcome, Outcome::Wrong { .. } | Outcome::Error(_))
    }

    /// Keeps the first failure, or else the first decline, or else the worst pass.
    pub(super) fn note(&mut self, outcome: Outcome) {
        let replaces = match (&self.outcome, &outcome) {
            (_, Outcome::Skipped) => false,
            (Outcome::Passed(earlier), Outcome::Passed(later)) => later.is_worse_than(earlier),
            (Outcome::Skipped | Outcome::Passed(_), _) => true,
            (Outcome::Declined(_), Outcome::Wrong { .. } | Outcome::Error(_)) => true,
            _ => false,
        };
        if let Outcome::Passed(deviation) = &outcome {
            self.bias += deviation.bias;
        }
        if replaces {
            self.outcome = outcome;
        }
    }
}

/// How one provider did on one case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// Every call was within tolerance; this was the worst element.
    Passed(Deviation),
    /// It declined a call, for this reason. That is no pass.
    Declined(String),
    /// It is a specialist or fused, and left every call to others.
    Skipped,
    /// A call was beyond tolerance.
    #[non_exhaustive]
    Wrong {
        /// The call's arguments.
        arguments: String,
        /// Its worst element.
        deviation: Deviation,
    },
    /// The provider or its device returned an error, or panicked.
    Error(String),
}
