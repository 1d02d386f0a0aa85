//! One round of a case on one provider.

use std::any::Any;
use std::rc::Rc;

use rand::SeedableRng;
use rand_xoshiro::Xoshiro256PlusPlus;

use super::archive::Bounds;
use super::case::without_panic;
use super::feed::{Feed, Feeder};
use super::memory::Fence;
use super::{Archive, Expected, Finding, Outcome, Settings, ShadowKv};
use crate::observer::{AnyCall, TypedCall};
use crate::selector::Candidate;
use crate::{Context, Error, HostTensor, HostWeight, Op, Output, Result, Tensor, TensorSpec, output, registry};

/// A running case: it makes seeded inputs on the device, and checks calls on them.
pub struct Trial<'a> {
    pub(super) context: &'a Context,
    op: &'a str,
    provider: &'a str,
    round: usize,
    settings: &'a Settings,
    pub(super) feeder: Feeder<'a>,
    pub(super) rng: Xoshiro256PlusPlus,
    /// Seeds the weights that all rounds and providers of the case share.
    pub(super) shared_seed: u64,
    pub(super) shared_weights: &'a mut Vec<(String, HostWeight)>,
    pub(super) shared_weights_used: usize,
    pub(super) shadow: ShadowKv,
    /// Each staged tensor of the case, with its upload.
    inputs: Vec<(Tensor, Tensor)>,
    pub(super) checks: usize,
    /// Whether another op's kernel has written over this round's tensors.
    is_spoiled: bool,
    finding: &'a mut Finding,
    /// What the call must keep to, if it comes from a file and not from an op's own case.
    pub(super) bounds: Option<Bounds>,
}

impl<'a> Trial<'a> {
    pub(super) fn new(
        context: &'a Context,
        [op, provider]: [&'a str; 2],
        (round, feed): (usize, Feed),
        [seed, shared_seed]: [u64; 2],
        settings: &'a Settings,
        shared_weights: &'a mut Vec<(String, HostWeight)>,
        finding: &'a mut Finding,
    ) -> Self {
        let (feeder, shadow, inputs) =
            (Feeder::new(context, feed, &settings.distrusted), ShadowKv::default(), Vec::new());
        Self {
            context,
            op,
            provider,
            round,
            settings,
            feeder,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            shared_seed,
            shared_weights,
            shared_weights_used: 0,
            shadow,
            inputs,
            checks: 0,
            is_spoiled: false,
            finding,
            bounds: None,
        }
    }
}

impl Trial<'_> {
    /// How often the case has run already on this provider. A case moves its positions and indices by this much, which
    /// shows a provider that keeps them by shape.
    pub fn round(&self) -> usize {
        self.round
    }

    /// An input with the values that the device makes of `values`.
    pub(super) fn stage(&mut self, values: &HostTensor) -> Result<Tensor> {
        let upload = self.context.upload(values)?;
        let staged = Tensor::staged(self.context, self.context.download_uncounted(&upload)?);
        self.inputs.push((staged.share(), upload));
        Ok(staged)
    }

    /// Runs the call on the provider, and holds its result to the reference's.
    pub fn check<O: Op>(&mut self, args: O::Args<'_>) -> Result<()> {
        if registry::name_of::<O>() != self.op {
            return Err(Error::input(format!("a case of {} checks a call of {}", self.op, O::NAME)));
        }
        self.checks += 1;
        let spec = O::validate(&args)?;
        let specs = output::specs::<O::Output>(spec)?;
        self.bounds.map_or(Ok(()), |bounds| bounds.check_outputs(&specs))?;
        if self.finding.has_failed() || self.is_spoiled {
            return Ok(());
        }
        let (context, candidates) = (self.context, Candidate::<O>::all(self.context)?);
        let candidate = candidates.iter().find(|candidate| candidate.name == self.provider);
        let candidate =
            candidate.ok_or_else(|| Error::input(format!("{} has no provider `{}`", self.op, self.provider)))?;
        if let Err(decline) = (candidate.accepts)(context.device()? as &dyn Any, &args) {
            self.finding.note(if candidate.skips { Outcome::Skipped } else { Outcome::Declined(decline.to_string()) });
            return Ok(());
        }
        let run = || {
            let output = (candidate.run)(context, &args, &spec, &|cause| cause)?;
            Ok(output.tensors().into_iter().map(Tensor::share).collect())
        };
        self.judge(&TypedCall::<O> { args: &args }, &specs, &run)
    }

    fn judge(&mut self, call: &dyn AnyCall, specs: &[TensorSpec], run: Run<'_>) -> Result<()> {
        let (expected, mut output) = (call.expected(self.context, &mut self.shadow)?, None);
        self.bounds.map_or(Ok(()), |_| Bounds::check_result(&expected, &self.shadow))?;
        let outcome = without_panic(|| self.attempt(call, specs, run, &expected, &mut output));
        let outcome = outcome.unwrap_or_else(|error| Outcome::Error(error.to_string()));
        if !matches!(outcome, Outcome::Passed(_)) && !self.feeder.is_innocent() {
            self.is_spoiled = true;
            return Ok(());
        }
        self.finding.note(outcome);
        if self.settings.keep_call && self.finding.has_failed() {
            let outputs = output.as_ref().map(Vec::from_iter);
            self.finding.call = Some(Archive::of(self.context, call, &expected, outputs.as_deref(), &self.shadow)?);
        }
        Ok(())
    }

    fn attempt(
        &mut self,
        call: &dyn AnyCall,
        outputs: &[TensorSpec],
        run: Run<'_>,
        expected: &Expected,
        output: &mut Option<Vec<Tensor>>,
    ) -> Result<Outcome> {
        let context = self.context;
        self.inputs.retain(|(staged, _)| Rc::strong_count(&staged.storage) > 1);
        let waiting = self.inputs.iter().filter_map(|(staged, upload)| Some((staged.as_staged()?, upload)));
        let waiting: Vec<_> = waiting.filter(|(staged, _)| staged.placed.get().is_none()).collect();
        let in_flight = self.feeder.feed(&waiting, outputs)?;
        let fence = in_flight.is_none().then(|| Fence::around(context, outputs)).transpose()?;

        let downloaded = context.bytes_to_host();
        let tensors = Vec::from_iter(&*output.insert(context.doing(format_args!("{}", self.op), run)?));
        context.finish_step(&tensors)?;
        if context.bytes_to_host() > downloaded {
            return Err(Error::device("it downloaded a tensor: work on the device, or decline"));
        }
        let (deviation, arguments) = (expected.compare(context, &tensors, &self.shadow)?, call.arguments());
        if !fence.map_or(Ok(true), |fence| fence.is_intact(context))? {
            return Err(Error::device(format!("it wrote outside its output, into another tensor; with {arguments}")));
        }
        for (input, _) in &self.inputs {
            if input.as_staged().map(|staged| staged.is_held_by(context, input)).transpose()? == Some(false) {
                return Err(Error::device(format!(
                    "it changed an input tensor, which the model may still need; with {arguments}"
                )));
            }
        }
        Ok(match (deviation.is_within(), &in_flight) {
            (true, _) => Outcome::Passed(deviation),
            (false, _) if self.round == 0 => Outcome::Wrong { arguments, deviation },
            (false, None) => Outcome::Wrong { arguments: arguments + REPEATED, deviation },
            (false, Some(_)) => Outcome::Wrong { arguments: arguments + REPEATED + FED, deviation },
        })
    }
}

/// Runs the call on the provider that is being checked.
type Run<'a> = &'a dyn Fn() -> Result<Vec<Tensor>>;

const REPEATED: &str = "; the same shapes passed before with other values";
const FED: &str = ", and this time kernels had just made the inputs, in dirty memory, with no wait";
