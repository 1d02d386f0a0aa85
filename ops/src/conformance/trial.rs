//! Runs one case on every available provider of a device.

use std::any::Any;
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::SeedableRng;
use rand_xoshiro::Xoshiro256PlusPlus;

use super::{Deviation, Expected, ShadowKv};
use crate::observer::{AnyCall, TypedCall};
use crate::selector::Candidate;
use crate::{Context, Error, Op, Output, Result, registry};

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
        let providers = context.providers().into_iter().filter(|status| status.op == op && status.available);
        let outcomes: Vec<_> = providers.map(|status| (status.provider, None)).collect();
        if outcomes.is_empty() {
            return Vec::new();
        }
        // FNV-1a, since the standard hasher may change between Rust releases.
        let seed = self.id.bytes().fold(0xcbf2_9ce4_8422_2325, |h, b| (h ^ u64::from(b)).wrapping_mul(0x100_0000_01b3));
        let rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut trial = Trial { context, op, rng, shadow: ShadowKv::default(), outcomes };
        let ended = without_panic(|| (self.body)(&mut trial));
        let settle = |outcome: Option<Outcome>| match (outcome, &ended) {
            (Some(outcome @ (Outcome::Wrong { .. } | Outcome::Error(_))), _) | (Some(outcome), Ok(())) => outcome,
            (_, Err(error)) => Outcome::Error(error.to_string()),
            (None, Ok(())) => Outcome::Error("the case checked no call".into()),
        };
        trial.outcomes.into_iter().map(|(provider, outcome)| (provider, settle(outcome))).collect()
    }
}

/// A kernel under development panics, and the other cases should still run.
fn without_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::device(format!("panicked: {}", message.unwrap_or("no message"))))
    })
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

impl Outcome {
    fn replaces(&self, earlier: &Self) -> bool {
        match (earlier, self) {
            (_, Self::Skipped) => false,
            (Self::Skipped, _) => true,
            (Self::Passed(earlier), Self::Passed(later)) => later.is_worse_than(earlier),
            (Self::Passed(_), _) | (Self::Declined(_), Self::Wrong { .. } | Self::Error(_)) => true,
            _ => false,
        }
    }
}

/// A running case: it makes seeded inputs on the device, and checks calls on them.
pub struct Trial<'a> {
    pub(super) context: &'a Context,
    op: &'a str,
    pub(super) rng: Xoshiro256PlusPlus,
    pub(super) shadow: ShadowKv,
    outcomes: Vec<(&'static str, Option<Outcome>)>,
}

impl Trial<'_> {
    /// Runs the call on every available provider, and holds each result to the reference's.
    pub fn check<O: Op>(&mut self, args: O::Args<'_>) -> Result<()> {
        if registry::name_of::<O>() != self.op {
            return Err(Error::input(format!("a case of {} checks a call of {}", self.op, O::NAME)));
        }
        let context = self.context;
        let spec = O::validate(&args)?;
        let expected = Expected::of::<O>(context, &args, &mut self.shadow)?;
        let mut spoiled_by = None;
        for (index, candidate) in Candidate::<O>::all(context)?.iter().enumerate() {
            if index > 0 {
                self.undo_cache_writes()?;
            }
            let attempt = || {
                if let Some(culprit) = spoiled_by {
                    return Err(Error::device(format!(
                        "it could not be checked, since `{culprit}` changed the inputs"
                    )));
                }
                if let Err(decline) = (candidate.accepts)(context.device()? as &dyn Any, &args) {
                    return Ok(if candidate.skips { Outcome::Skipped } else { Outcome::Declined(decline.to_string()) });
                }
                let downloaded = context.bytes_to_host();
                let output = (candidate.run)(context, &args, &spec, &|cause| cause)?;
                context.finish_step(&output.tensors())?;
                if context.bytes_to_host() > downloaded {
                    return Err(Error::device("it downloaded a tensor: work on the device, or decline"));
                }
                if !expected.inputs_are_intact(context)? {
                    spoiled_by = Some(candidate.name);
                    return Err(Error::device("it changed an input tensor, which the model may still need"));
                }
                let deviation = expected.compare(context, &output.tensors(), &self.shadow)?;
                Ok(match deviation.is_within() {
                    true => Outcome::Passed(deviation),
                    false => Outcome::Wrong { arguments: TypedCall::<O> { args: &args }.arguments(), deviation },
                })
            };
            let outcome = without_panic(attempt).unwrap_or_else(|error| Outcome::Error(error.to_string()));
            let worst = &mut self.outcomes[index].1;
            if worst.as_ref().is_none_or(|earlier| outcome.replaces(earlier)) {
                *worst = Some(outcome);
            }
        }
        Ok(())
    }

    /// Puts the device's caches back as they were before the call, so no provider passes on another's work.
    fn undo_cache_writes(&self) -> Result<()> {
        let mut restored = BTreeSet::new();
        for cache in self.shadow.journal.iter().map(|write| &write.cache).filter(|cache| restored.insert(cache.0.id)) {
            for block in 0..cache.layout().blocks {
                let first_write = self.shadow.journal.iter().find(|w| w.cache.0.id == cache.0.id && w.block == block);
                let before = first_write.map_or(self.shadow.get(cache, block), |write| write.before.as_ref());
                before.map_or(Ok(()), |data| self.context.write_kv_uncounted(cache, block, data))?;
            }
        }
        Ok(())
    }
}
