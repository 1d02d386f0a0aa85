//! The engine's loop. It takes commands between steps, and never waits for a client.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use opsel_models::{Constraint, Engine, Event, FinishReason, Occupancy, PromptScore, Request, Token};
use opsel_ops::{Context, Error, Result, Stats};
use opsel_proof::BackendProof;
use tokio::sync::oneshot;

use crate::Shared;
use crate::error::ApiError;
use crate::grammar::Mask;

/// How long a step waits for masks. Most take less, and their sequences would otherwise run in every other step.
const MASK_WAIT: Duration = Duration::from_millis(2);

pub(crate) enum Command {
    Submit(Vec<(Request, Watcher)>),
    Inspect(oneshot::Sender<Arc<Snapshot>>),
    /// A mask is ready.
    Wake,
    Stop,
}

/// Who waits for a sequence.
pub(crate) struct Watcher {
    /// The sequence's number in its request.
    pub index: usize,
    pub reports: Sender<(usize, Report)>,
    /// The connection and the request's thread each keep one alive. When either lets go, the sequence is cancelled.
    pub holders: [Weak<()>; 2],
    pub top_logprobs: usize,
    pub mask: Option<Mask>,
    pub arrived: Instant,
}

pub(crate) enum Report {
    Started {
        reused_tokens: usize,
    },
    Scored(Vec<PromptScore>),
    Token(Chosen),
    /// The end of a sequence that was to generate nothing.
    Finished,
    Failed(ApiError),
}

/// A generated token, with only as much of its row of log-probs as was asked for.
pub(crate) struct Chosen {
    pub id: u32,
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
    pub finish_reason: Option<FinishReason>,
}

/// The engine and its context between two steps.
pub(crate) struct Snapshot {
    pub proof: BackendProof,
    pub stats: Stats,
    pub occupancy: Occupancy,
}

struct Live {
    watcher: Watcher,
    has_started: bool,
    last_token: Option<Instant>,
}

impl Live {
    fn is_wanted(&self) -> bool {
        self.watcher.holders.iter().all(|holder| holder.strong_count() > 0)
    }

    fn report(&self, report: Report) {
        // A request that has gone is noticed by its holders.
        let _ = self.watcher.reports.send((self.watcher.index, report));
    }
}

pub(crate) struct Worker<'a> {
    shared: &'a Shared,
    context: &'a Context,
    engine: &'a mut Engine,
    live: BTreeMap<usize, Live>,
    /// Kept until something changes, so that many scrapes cost the engine as little as one.
    snapshot: Option<Arc<Snapshot>>,
}

impl<'a> Worker<'a> {
    pub(crate) fn new(shared: &'a Shared, context: &'a Context, engine: &'a mut Engine) -> Self {
        Self { shared, context, engine, live: BTreeMap::new(), snapshot: None }
    }

    /// Runs until it is told to stop or the device fails. Requests that are then unfinished see their channels close.
    pub(crate) fn run(mut self, inbox: Receiver<Command>) -> Result<()> {
        let work = || {
            while self.take_commands(&inbox) {
                self.step()?;
            }
            Ok(())
        };
        // A kernel under development panics.
        let result: Result<()> =
            catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| Err(Error::device("a step ended in a panic")));
        result.map_err(|error| {
            let message = format!("the device failed: {error}");
            self.shared.failure.send_replace(Some(ApiError::internal(&message).with_code("device_failed")));
            Error::device(message)
        })
    }

    /// Returns when there is a step to take, or with false when it is time to stop.
    fn take_commands(&mut self, inbox: &Receiver<Command>) -> bool {
        let deadline = Instant::now() + MASK_WAIT;
        loop {
            let lacks_mask =
                |live: &Live| live.is_wanted() && live.watcher.mask.as_ref().is_some_and(|it| !it.is_ready());
            let command = if self.engine.is_idle() {
                inbox.recv().map_err(RecvTimeoutError::from)
            } else if self.live.values().any(lacks_mask) {
                inbox.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            } else {
                inbox.recv_timeout(Duration::ZERO)
            };
            match command {
                Ok(Command::Submit(sequences)) => {
                    sequences.into_iter().for_each(|(it, watcher)| self.submit(it, watcher))
                }
                Ok(Command::Inspect(answer)) => drop(answer.send(self.snapshot())),
                Ok(Command::Wake) => {}
                Err(RecvTimeoutError::Timeout) => return true,
                Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => return false,
            }
        }
    }

    fn submit(&mut self, request: Request, watcher: Watcher) {
        self.snapshot = None;
        let live = Live { watcher, has_started: false, last_token: None };
        match self.engine.submit(request) {
            Ok(id) => drop(self.live.insert(id, live)),
            Err(error) => live.report(Report::Failed(error.into())),
        }
    }

    fn snapshot(&mut self) -> Arc<Snapshot> {
        let take = || {
            let (stats, proof) = (self.context.stats(), BackendProof::of(self.engine, self.context));
            Arc::new(Snapshot { proof, stats, occupancy: self.engine.occupancy() })
        };
        self.snapshot.get_or_insert_with(take).clone()
    }

    fn step(&mut self) -> Result<()> {
        self.snapshot = None;
        for (id, _) in self.live.extract_if(.., |_, live| !live.is_wanted()) {
            self.engine.cancel(id);
        }
        if !self.engine.is_idle() {
            self.engine.step()?.into_iter().for_each(|event| self.deliver(event));
        }
        Ok(())
    }

    fn deliver(&mut self, event: Event) {
        let (id, is_last) = match &event {
            Event::Started { request, .. } | Event::Scored { request, .. } => (*request, false),
            Event::Token(token) => (token.request, token.finish_reason.is_some()),
            Event::Finished { request, .. } | Event::Failed { request, .. } => (*request, true),
            _ => return,
        };
        let Some(live) = self.live.get_mut(&id) else { return };
        let (metrics, arrived) = (&self.shared.metrics, live.watcher.arrived);
        let report = match event {
            Event::Started { reused_tokens, .. } if !live.has_started => {
                live.has_started = true;
                metrics.queue_time.observe(arrived.elapsed().as_secs_f64());
                Report::Started { reused_tokens }
            }
            Event::Scored { scores, .. } => Report::Scored(scores),
            Event::Token(token) => {
                let now = Instant::now();
                match live.last_token.replace(now) {
                    Some(last) => metrics.between_tokens.observe((now - last).as_secs_f64()),
                    None => metrics.first_token.observe((now - arrived).as_secs_f64()),
                }
                Report::Token(Chosen::new(&token, live.watcher.top_logprobs))
            }
            Event::Finished { .. } => Report::Finished,
            Event::Failed { error, .. } => Report::Failed(ApiError::internal(error)),
            _ => return,
        };
        live.report(report);
        if is_last {
            self.live.remove(&id);
        }
    }
}

impl Chosen {
    fn new(token: &Token, top: usize) -> Self {
        let logprob = token.logprobs.as_ref().and_then(|row| row.get(token.id as usize).copied());
        Self { id: token.id, logprob, top: token.top_logprobs(top), finish_reason: token.finish_reason }
    }
}
