//! Runs the model from its very start with nothing waiting.
//!
//! The checked run waits during its set-up too, and every later run on its context inherits what that set-up made.

use std::rc::Rc;

use opsel_models::Engine;
use opsel_ops::unstable::InspectContext;
use opsel_ops::{Context, Result};

use super::FreeRun;
use super::free_run::Waits;
use super::work::{Order, Tokens, Work, distance};
use crate::fresh::on_fresh;

/// Adds to a `run` that has no problem so far what a fresh context gives.
pub(super) fn check(
    context: &Context,
    load: impl Fn(&Context) -> Result<Engine>,
    (work, expected): (&Work, &Tokens),
    run: FreeRun,
) -> Result<FreeRun> {
    let error = |load: &dyn Fn(&Context) -> Result<Engine>| {
        let error_on =
            |it: &Context| Ok(distance(expected, &work.run(&mut load(it)?, Order::AsGiven)?, it.precision()));
        on_fresh(context, |options| options, error_on).map(|worst| worst.error)
    };
    let error_nats = error(&load)?.max(run.error_nats);
    if error_nats <= run.limit_nats {
        return Ok(FreeRun { error_nats, ..run });
    }
    let load_with_waits = |context: &Context| {
        let engine = context.observing(vec![Rc::new(Waits::default())], || load(context))?;
        context.sync().map(|()| engine)
    };
    let problem = match error(&load_with_waits)? <= run.limit_nats {
        true => "the set-up is wrong unless the host waits during it: an upload or a call overtakes queued work",
        false => "only the first run on a fresh context is wrong: a kernel's first use, or new memory, needs a wait",
    };
    Ok(FreeRun { error_nats, problem: Some(problem.to_owned()), ..run })
}
