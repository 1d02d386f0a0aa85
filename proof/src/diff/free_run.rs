//! Runs the model with nothing waiting between calls, and finds the first call that needs a wait.
//!
//! Checking a call waits for it, which hides an op that overtakes the queue, a fusion inside the device, and a replay.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;

use opsel_models::Engine;
use opsel_ops::conformance::Deviation;
use opsel_ops::unstable::{InspectContext, no_deviation};
use opsel_ops::{CallEvent, Context, Observer, Platform, Result};
use serde::Serialize;

use super::CheckedCall;
use super::work::{Order, Tokens, Work, distance};
use crate::gate::nats;

/// How far the device's log-probs are from the reference's, as the gate measures that.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FreeRun {
    /// With a wait after each call.
    pub waited_error_nats: f32,
    /// With none.
    pub error_nats: f32,
    /// The most that rounding alone can make of the second.
    pub limit_nats: f32,
    /// What is wrong, if it is beyond that.
    pub problem: Option<String>,
}

impl fmt::Display for FreeRun {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [waited, free, limit] = [self.waited_error_nats, self.error_nats, self.limit_nats].map(nats);
        write!(f, "log-prob error: {waited} with a wait after each call, and {free} with none (limit {limit})")
    }
}

/// Waits before each call but those marked.
#[derive(Default)]
pub(super) struct Waits {
    is_unwaited: Vec<bool>,
    next: Cell<usize>,
}

impl Observer for Waits {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        self.next.update(|next| next + 1);
        match self.is_unwaited.get(self.next.get()) {
            Some(true) => Ok(()),
            _ => call.wait().and_then(|()| call.outputs()).map(drop),
        }
    }
}

pub(super) struct FreeRunner<'a> {
    context: &'a Context,
    engine: &'a mut Engine,
    work: &'a Work,
    scrambled: Work,
    expected: &'a Tokens,
    calls: &'a [CheckedCall],
    waited: f32,
    limit: f32,
}

impl<'a> FreeRunner<'a> {
    pub(super) fn new(
        context: &'a Context,
        engine: &'a mut Engine,
        (work, vocabulary): (&'a Work, usize),
        expected: &'a Tokens,
        calls: &'a [CheckedCall],
        &Deviation { error: waited, limit: gate, .. }: &Deviation,
    ) -> Self {
        // A lazy device may round otherwise when it sees more of the graph. Short of drift, the gate's limit caps that.
        let limit = (3.0 * waited + gate / 5.0).min(gate.max(2.0 * waited));
        Self { context, engine, work, scrambled: work.scrambled(vocabulary), expected, calls, waited, limit }
    }

    pub(super) fn check(mut self) -> Result<(FreeRun, Option<CheckedCall>)> {
        let (context, replayed) = (self.context, self.context.stats().replayed_steps);
        // Short requests come first by default, and a recording of theirs is the likeliest to be used past its bucket.
        let (mut order, mut found) = (Order::OneAtATime, self.worst_of_tries(Order::OneAtATime, None)?);
        for other in [Order::AsGiven, Order::Reversed] {
            if found.is_within() {
                let again = self.worst_of_tries(other, None)?;
                (order, found) = if again.error > found.error { (other, again) } else { (order, found) };
            }
        }
        let (waited_error_nats, limit_nats) = (self.waited, self.limit);
        let report = |problem| FreeRun { waited_error_nats, error_nats: found.error, limit_nats, problem };
        if found.is_within() {
            return Ok((report(None), None));
        }
        if context.stats().replayed_steps > replayed
            && context.without_replay(|| self.worst_of_tries(order, None))?.is_within()
        {
            let problem = "eager steps pass and replayed ones do not: a recording reads a stale input, or serves a \
                           step outside its bucket";
            return Ok((report(Some(problem.to_owned())), None));
        }
        let Some(index) = self.first_that_matters()? else {
            let problem = "no one call is the cause: the result changes from run to run, or with the order of requests";
            return Ok((report(Some(problem.to_owned())), None));
        };
        let (before, call) = (&self.calls[index - 1], &self.calls[index]);
        let problem = format!(
            "this call is wrong unless the host waits after the one before it, {} at {}: it overtakes the queue, or \
             the device fuses the two wrongly",
            before.op, before.site
        );
        Ok((report(Some(problem)), Some(CheckedCall { deviation: found.clone(), ..call.clone() })))
    }

    /// Narrows down the ops first. A race that one call loses only now and then is sure to show in all calls of its op,
    /// so chance can move the site that this names but not the op.
    fn first_that_matters(&mut self) -> Result<Option<usize>> {
        let calls = self.calls;
        let mut fails = |ops: &BTreeSet<&str>, last: usize| {
            let is_unwaited = calls.iter().enumerate().map(|(index, call)| index <= last && ops.contains(call.op));
            Result::<_>::Ok(!self.worst_of_tries(Order::AsGiven, Some(is_unwaited.collect()))?.is_within())
        };
        let mut ops: BTreeSet<_> = calls.iter().map(|call| call.op).collect();
        if !fails(&ops, calls.len())? {
            return Ok(None);
        }
        for op in ops.clone() {
            ops.remove(op);
            if !fails(&ops, calls.len())? {
                ops.insert(op);
            }
        }
        let suspects: Vec<_> = (1..calls.len()).filter(|&index| ops.contains(calls[index].op)).collect();
        let (mut low, mut high) = (0, suspects.len().saturating_sub(1));
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if fails(&ops, suspects[middle])? { (low, middle) } else { (middle + 1, high) };
        }
        Ok(suspects.get(low).copied())
    }

    /// Runs until a run is wrong, a few times. With no marks nothing watches, so steps are replayed too.
    fn worst_of_tries(&mut self, order: Order, is_unwaited: Option<Vec<bool>>) -> Result<Deviation> {
        let tries = if self.context.info().platform == Platform::Simulator || order != Order::AsGiven { 1 } else { 3 };
        let mut worst = no_deviation("log-probs", self.limit, self.context.precision());
        for _ in 0..tries {
            if order == Order::AsGiven {
                self.scrambled.run(self.engine, order)?;
            }
            let waits = is_unwaited.clone().map(|is_unwaited| Rc::new(Waits { is_unwaited, next: Cell::new(0) }) as _);
            let tokens = self.context.observing(waits.into_iter().collect(), || self.work.run(self.engine, order))?;
            let found = distance(self.expected, &tokens, worst.precision);
            if found.error > worst.error {
                worst = found;
                worst.limit = self.limit;
            }
            if !worst.is_within() {
                break;
            }
        }
        Ok(worst)
    }
}
