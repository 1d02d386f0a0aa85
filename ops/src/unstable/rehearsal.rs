//! A call that is about to run, which a profile may first run on any of its providers.

use std::any::Any;

use super::ShadowKv;
use crate::conformance::{Deviation, Expected};
use crate::observer::{AnyCall, TypedCall};
use crate::selector::{Declines, Spec};
use crate::{Context, Cost, Decline, HOST_PROVIDER, Op, Output, Result, Site, Tensor};

/// The name of the way to run a fused op that is its decomposition.
pub const PARTS: &str = "parts";

/// One way to run a call.
pub struct Way {
    /// A provider's name, [`PARTS`], or [`HOST_PROVIDER`] when no provider takes the call.
    pub name: &'static str,
    /// Why it does not take this call.
    pub refusal: Option<Decline>,
}

/// A call with valid arguments. No op changes anything but a cache, so it may run many times.
pub struct Rehearsal<'a> {
    context: &'a Context,
    op: &'static str,
    site: &'a str,
    call: &'a dyn AnyCall,
    ways: Vec<Way>,
    run: &'a dyn Fn(usize) -> Result<Vec<Tensor>>,
}

/// What a call should give and store.
pub struct Answer {
    expected: Expected,
    shadow: ShadowKv,
}

impl Answer {
    /// Whether it holds for a call that runs twice in a row, as it does unless the call advances a state.
    pub fn holds_when_repeated(&self) -> bool {
        self.shadow.state.journal.is_empty()
    }
}

impl<O: Op> Site<O> {
    /// Shows a call to the observers that ask for that. `otherwise` is what runs when no provider takes it.
    pub(crate) fn rehearse(
        &self,
        args: &O::Args<'_>,
        spec: &Spec<O>,
        otherwise: &dyn Fn(&Declines) -> Result<O::Output>,
    ) -> Result<()> {
        let context = &self.context;
        let mut observers = context.0.watch.observers.borrow().clone();
        observers.retain(|observer| observer.rehearser().is_some());
        if observers.is_empty() {
            return Ok(());
        }
        let device = context.device()? as &dyn Any;
        let ask = self.candidates.iter().map(|it| Way { name: it.name, refusal: (it.accepts)(device, args).err() });
        let mut ways: Vec<_> = ask.collect();
        match (O::IS_FUSED, ways.iter().any(|way| way.refusal.is_none())) {
            // Its parts will be shown one by one.
            (true, false) => return Ok(()),
            (true, true) => ways.push(Way { name: PARTS, refusal: None }),
            (false, false) => ways.push(Way { name: HOST_PROVIDER, refusal: None }),
            (false, true) => {}
        }
        let declined = self.candidates.iter().zip(&ways).filter(|(candidate, _)| !candidate.skips);
        let declines = declined.filter_map(|(_, way)| Some((way.name, way.refusal.clone()?))).collect();
        let run = &|way: usize| {
            let output = match self.candidates.get(way) {
                Some(it) => (it.run)(context, args, spec, &|cause| self.failed(Some(it.name), cause)),
                None => otherwise(&declines),
            };
            Ok(output?.tensors().into_iter().map(Tensor::share).collect())
        };
        let rehearsal = Rehearsal { context, op: self.op, site: &self.name, call: &TypedCall::<O> { args }, ways, run };
        observers.iter().filter_map(|observer| observer.rehearser()).try_for_each(|it| it.rehearse(&rehearsal))
    }
}

/// Sees each call before it runs, while its weights are as far from the caches as they are in any step.
pub trait Rehearser {
    /// Looks at one call. An error ends the call, and so the run.
    fn rehearse(&self, call: &Rehearsal<'_>) -> Result<()>;
}

impl Rehearsal<'_> {
    /// The op's name.
    pub fn op(&self) -> &'static str {
        self.op
    }

    /// The call site.
    pub fn site(&self) -> &str {
        self.site
    }

    /// The arguments with their types and shapes, on one line.
    pub fn arguments(&self) -> String {
        self.call.arguments()
    }

    /// What it reads, and the work that it takes.
    pub fn cost(&self) -> Result<Cost> {
        self.call.cost(self.context)
    }

    /// In the selector's order, so the first with no refusal is the one that will run.
    pub fn ways(&self) -> &[Way] {
        &self.ways
    }

    /// Issues the call in one of the ways that take it. Observers see the calls of [`PARTS`].
    pub fn run(&self, way: usize) -> Result<Vec<Tensor>> {
        (self.run)(way)
    }

    /// Runs the reference, on what the device's own tensors and caches hold now.
    pub fn answer(&self) -> Result<Answer> {
        let mut shadow = ShadowKv::default();
        shadow.starts_as_device = true;
        Ok(Answer { expected: self.call.expected(self.context, &mut shadow)?, shadow })
    }

    /// Takes back what the call has stored in caches, so that one way's write cannot stand in for the next one's.
    pub fn undo(&self, answer: &Answer) -> Result<()> {
        for (cache, slot, before) in answer.shadow.state.journal.iter().rev() {
            before.iter().try_for_each(|before| self.context.write_state_uncounted(cache, *slot, before))?;
        }
        answer.shadow.journal.iter().rev().try_for_each(|write| match &write.before {
            Some(before) => self.context.write_kv_uncounted(&write.cache, write.block, before),
            None => Ok(()),
        })
    }

    /// The element of `outputs`, or of a cache, that is furthest from the answer.
    pub fn compare(&self, answer: &Answer, outputs: &[Tensor]) -> Result<Deviation> {
        answer.expected.compare(self.context, &outputs.iter().collect::<Vec<_>>(), &answer.shadow)
    }
}
