//! A rank other than 0.

use opsel_ops::{Context, Error, Ranks, Result};
use serde::{Deserialize, Serialize};

use super::order::{Order, decode};
use super::{Part, load_together, run_and_answer};
use crate::engine::plan::Plan;
use crate::engine::require_f32;
use crate::engine::runner::Runner;
use crate::{Checkpoint, EngineOptions, OpCounts, RopePath, Usage};

/// Runs this rank's part of each engine that rank 0 loads. `opsel_proof::follow` is a whole loop around it.
pub struct Follower {
    ranks: Ranks,
    engine: Option<(u64, Runner)>,
}

/// What rank 0 wants that a [`Follower`] cannot do by itself.
#[non_exhaustive]
pub enum Duty {
    /// Open a fresh context and the checkpoint, and pass them to [`Follower::load`].
    Load(Load),
    /// Do what [`Follower::ask`] was given.
    Asked(String),
}

/// Rank 0's order to load an engine.
#[derive(Serialize, Deserialize)]
pub struct Load {
    pub(super) engine: u64,
    pub(super) plan: Plan,
    pub(super) is_direct: bool,
    pub(super) fuses: bool,
}

impl Load {
    /// Whether the context should fuse ops, as rank 0's does.
    pub fn fuses(&self) -> bool {
        self.fuses
    }
}

impl Follower {
    /// One that has no engine yet.
    pub fn new(ranks: Ranks) -> Self {
        Self { ranks, engine: None }
    }

    /// On rank 0, gives every follower the duty [`Duty::Asked`].
    pub fn ask(ranks: &Ranks, question: String) -> Result<()> {
        Order::Ask(question).send(ranks)
    }

    /// On rank 0, tells every follower that there is no more to do.
    pub fn dismiss(ranks: &Ranks) -> Result<()> {
        Order::Finish.send(ranks)
    }

    /// Runs passes until rank 0 wants something else, or with `None` has dismissed it. After an error the job must end.
    pub fn next_duty(&mut self) -> Result<Option<Duty>> {
        loop {
            match decode(&self.ranks.next_order()?)? {
                Order::Pass(engine, pass) => run_and_answer(self.runner(engine)?, &pass.open()?).map(drop)?,
                Order::Clear(engine, place) => self.runner(engine)?.clear(place)?,
                Order::Ask(question) => return Ok(Some(Duty::Asked(question))),
                Order::Load(load) => return self.unload().map(|()| Some(Duty::Load(load))),
                Order::Finish => return self.unload().map(|()| None),
            }
        }
    }

    /// Loads its part of the model. Rank 0 reports a load that fails, unless the ranks can no longer reach each other.
    pub fn load(&mut self, load: Load, opened: Result<(Context, Checkpoint)>) -> Result<()> {
        let options = EngineOptions::default().rope(if load.is_direct { RopePath::Direct } else { RopePath::Cache });
        let mut kept = None;
        let with_part = opened.and_then(|opened| {
            let (context, checkpoint) = &*kept.insert(opened);
            require_f32(context, checkpoint)?;
            Ok((context, checkpoint, Part::new(context, checkpoint)?))
        });
        match load_together(&self.ranks, with_part, &options, &load.plan) {
            Ok(runner) => self.engine = Some((load.engine, runner)),
            Err(error) if self.ranks.is_out_of_step() => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    /// The context, the declared calls and the usage of its engine, for a backend proof.
    pub fn engine(&self) -> Option<(&Context, &OpCounts, Usage)> {
        self.engine.as_ref().map(|(_, runner)| (&runner.context, &runner.part.spec.op_counts, runner.usage))
    }

    fn runner(&mut self, engine: u64) -> Result<&mut Runner> {
        let held = self.engine.as_mut().filter(|(held, _)| *held == engine);
        held.map(|(_, runner)| runner)
            .ok_or_else(|| Error::input("ranks hold one engine, and rank 0 has run an earlier one"))
    }

    fn unload(&mut self) -> Result<()> {
        let context = self.engine.take().map(|(_, runner)| runner.context.clone());
        context.map_or(Ok(()), |context| context.close())
    }
}
