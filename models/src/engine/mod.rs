//! The engine owns the step boundary: it turns requests, as they come and go, into forward passes.

mod batch;
mod draft;
mod event;
mod memory;
mod options;
mod plan;
mod ranks;
mod request;
mod runner;
mod sampler;
mod scheduler;
mod stop_strings;

use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::{mem, slice, thread};

use opsel_ops::{Context, Error, Result};

use crate::{Checkpoint, OpCounts};
pub use batch::{Batch, Completion};
pub use event::{Event, FinishReason, Occupancy, PromptScore, Token, Usage};
use memory::Layout;
pub use options::EngineOptions;
pub use plan::Capacity;
use plan::Plan;
pub use ranks::{Duty, Follower, Load, agree};
use ranks::{Leader, Part};
pub use request::Request;
use runner::{Loaded, PassOutput, Runner};
pub use sampler::{Constraint, Penalties, Sampling};
use scheduler::{Live, Policy, Row, Scheduler};
pub use stop_strings::StopStrings;

/// A model on a device, with pools of KV blocks and state that its requests share and reuse.
///
/// A program [submits](Engine::submit) and [cancels](Engine::cancel) requests at any time, and [steps](Engine::step) the
/// engine while it is not idle. [`Engine::generate`] does that for a closed set of requests.
pub struct Engine {
    scheduler: Scheduler,
    runner: Runner,
    /// When the model is split over ranks.
    leader: Option<Leader>,
    /// What it was loaded with, and for.
    options: EngineOptions,
    plan: Plan,
    /// The pools that the scheduler has, which are the plan's unless it was given less.
    layout: Layout,
    next_id: usize,
    /// The ids of the last [`Batch`], which may have been dropped before its end.
    batch: Range<usize>,
}

impl Engine {
    /// Loads the model, with pools and RoPE tables of the given `capacity`.
    ///
    /// A slice of requests is a capacity just large enough for them. They are checked, not run. The engine then takes
    /// any requests that are no longer, any number of times.
    pub fn load<'a>(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        capacity: impl Into<Capacity<'a>>,
    ) -> Result<Self> {
        prepare_device(context, checkpoint, options)?;
        let part = Part::new(context, checkpoint)?;
        let plan = Plan::new(context, checkpoint, options, &part, capacity.into())?;
        let (leader, runner) = match context.ranks() {
            Some(ranks) => Leader::load(ranks, (context, checkpoint, options), part, &plan)
                .map(|(it, runner)| (Some(it), runner))?,
            None => (None, Runner::load(context, checkpoint, options, part, &plan)?),
        };
        Ok(Self::assemble(options, plan, runner, leader))
    }

    /// Like [`Engine::load`], with the work made by `prepare` on another thread while the weights load: parsing a
    /// tokenizer can take as long as they do. Work that is refused ends the load at once.
    pub fn load_while(
        context: &Context,
        checkpoint: &Checkpoint,
        options: &EngineOptions,
        prepare: impl FnOnce() -> Result<Vec<Request>> + Send,
    ) -> Result<(Self, Vec<Request>)> {
        if context.ranks().is_some() {
            // The other ranks need the plan before they load.
            return prepare().and_then(|work| Ok((Self::load(context, checkpoint, options, &work)?, work)));
        }
        prepare_device(context, checkpoint, options)?;
        let part = Part::new(context, checkpoint)?;
        thread::scope(|scope| {
            let worker = RefCell::new(Some(scope.spawn(prepare)));
            let planned = OnceCell::new();
            let collect = |wait: bool| {
                if let Some(worker) = worker.borrow_mut().take_if(|worker| wait || worker.is_finished()) {
                    let work = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                    let plan = Plan::new(context, checkpoint, options, &part, Capacity::from(&work))?;
                    planned.get_or_init(|| (plan, work));
                }
                Ok(())
            };
            let loaded = Loaded::new(context, checkpoint, options, part.share, &|| collect(false))?;
            collect(true)?;
            let (plan, work) = planned.into_inner().ok_or_else(|| Error::input("the work was refused"))?;
            let runner = Runner::new(context, options, part, &plan, loaded)?;
            Ok((Self::assemble(options, plan, runner, None), work))
        })
    }

    fn assemble(options: &EngineOptions, plan: Plan, runner: Runner, leader: Option<Leader>) -> Self {
        let scheduler = Scheduler::new(plan.policy, &plan.layout, &runner.rope_switches(), Usage::default());
        let (options, layout) = (options.clone(), plan.layout.clone());
        Self { scheduler, runner, leader, options, layout, plan, next_id: 0, batch: 0..0 }
    }

    /// Queues a request, and returns the id that its events will have. An error refuses this request alone.
    pub fn submit(&mut self, request: Request) -> Result<usize> {
        self.abandon_batch();
        Request::check_all(slice::from_ref(&request), &self.runner.part.spec, self.positions())?;
        self.enqueue(request);
        Ok(self.next_id - 1)
    }

    /// Ends a request and frees its memory at once. It has no further event. False if it had ended already.
    pub fn cancel(&mut self, request: usize) -> bool {
        self.scheduler.cancel(request)
    }

    /// Runs one forward pass, unless no request can run, and returns what came of it.
    ///
    /// A request's own error is one of the events. An error of the device is returned, and ends all requests.
    pub fn step(&mut self) -> Result<Vec<Event>> {
        self.abandon_batch();
        self.advance()
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    /// The most positions that a request may use: those of its prompt, and of all its tokens but the last.
    pub fn positions(&self) -> usize {
        self.layout.longest(self.plan.positions)
    }

    /// Tokens in a KV block. Requests share whole blocks only.
    pub fn block_size(&self) -> usize {
        self.layout.block_size
    }

    /// The model's declared calls, on the RoPE path that was asked for, with the engine's own.
    pub fn op_counts(&self) -> &OpCounts {
        &self.runner.part.spec.op_counts
    }

    /// What it has done so far.
    pub fn usage(&self) -> Usage {
        let Usage { forward_passes, logits_passes, bytes_requested, bytes_for_peers, .. } = self.runner.usage;
        Usage { forward_passes, logits_passes, bytes_requested, bytes_for_peers, ..self.scheduler.usage() }
    }

    /// What it holds now.
    pub fn occupancy(&self) -> Occupancy {
        self.scheduler.occupancy()
    }

    /// Drops every request and all that was kept for reuse, and schedules from now on by the options that it loaded with,
    /// after `change`, in pools of at most `kv_tokens`. Nothing on the device moves, so a pool can only shrink.
    pub fn reschedule(
        &mut self,
        change: impl FnOnce(EngineOptions) -> EngineOptions,
        kv_tokens: Option<usize>,
    ) -> Result<()> {
        let options = change(self.options.clone());
        options.check_sizes()?;
        let (mut policy, mut layout) = (options.policy(&self.runner.part.spec), self.plan.layout.clone());
        if layout.state_slots > 0 {
            policy.max_batch = policy.max_batch.min(layout.state_slots / 2);
        }
        let most = kv_tokens.map_or(usize::MAX, |tokens| tokens.div_ceil(layout.block_size));
        layout.groups.iter_mut().for_each(|(_, blocks)| *blocks = most.min(*blocks));
        self.layout = layout;
        self.restart(policy);
        Ok(())
    }

    /// Preempts the youngest running request, as a dry pool does. It is for testing a device with such traffic.
    pub fn preempt(&mut self) {
        self.scheduler.preempt();
    }

    fn enqueue(&mut self, request: Request) {
        self.scheduler.submit(Live::new(self.next_id, request, &self.runner.part.spec));
        self.next_id += 1;
    }

    fn abandon_batch(&mut self) {
        for request in mem::take(&mut self.batch) {
            self.scheduler.cancel(request);
        }
    }

    fn advance(&mut self) -> Result<Vec<Event>> {
        // After a pass that failed, nothing in the caches can be trusted.
        self.run_pass().inspect_err(|_| self.restart(self.scheduler.policy()))?;
        Ok(self.scheduler.take_events())
    }

    fn run_pass(&mut self) -> Result<()> {
        let Some(pass) = self.scheduler.plan()? else { return Ok(()) };
        let PassOutput { argmax, logits } = match &self.leader {
            Some(leader) => leader.run(&mut self.runner, &pass)?,
            None => self.runner.run(&pass, pass.needs_logits)?,
        };
        let (logits, len) =
            (logits.as_ref().map(|logits| logits.floats()).unwrap_or_default(), self.runner.part.spec.vocab_size);
        let row = |row: usize| Row {
            argmax: argmax[row],
            logits: logits.get(row * len..(row + 1) * len).unwrap_or_default(),
        };
        for place in self.scheduler.absorb(row) {
            self.leader.iter().try_for_each(|leader| leader.clear(place))?;
            self.runner.clear(place)?;
        }
        Ok(())
    }

    fn restart(&mut self, policy: Policy) {
        self.scheduler = Scheduler::new(policy, &self.layout, &self.runner.rope_switches(), self.scheduler.usage());
    }
}

fn prepare_device(context: &Context, checkpoint: &Checkpoint, options: &EngineOptions) -> Result<()> {
    options.check(context, checkpoint.architecture())?;
    require_f32(context, checkpoint)
}

fn require_f32(context: &Context, checkpoint: &Checkpoint) -> Result<()> {
    let needs_f32 = checkpoint.spec().kv_layers.iter().any(|layer| layer.f32);
    if needs_f32 { context.require_f32(checkpoint.architecture()) } else { Ok(()) }
}
