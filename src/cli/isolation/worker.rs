//! The child's side: it keeps its position in the journal, and ends itself when its device hangs or its parent goes.

use std::collections::VecDeque;
use std::os::unix::process::parent_id;
use std::panic::RefUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fmt, io, thread};

use opsel_ops::unstable::{InspectContext, Monitor};
use opsel_ops::{Context, ContextOptions, Error, Platform, Result};
use opsel_proof::{Attempt, Extent, Runner};
use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};

use super::PARENT;
use super::journal::{Entry, Journal, Position};

/// Time is counted in these, so a process that was stopped or a machine that slept has not hung.
const TICKS_A_SECOND: u64 = 10;
/// Seconds for one call. A first call may compile its kernel.
const ON_HARDWARE: u64 = 60;
/// Seconds for one call on a simulator, and for any device to open or close.
const SLOW: u64 = 900;

/// This process, as the child of a supervisor.
pub(crate) struct Worker {
    state: Arc<Mutex<State>>,
    timeout: Option<u64>,
    known: Mutex<VecDeque<Attempt>>,
    distrusted: Vec<String>,
}

impl RefUnwindSafe for Worker {}

struct State {
    journal: Journal,
    position: Position,
    /// Spans in which the device has control.
    depth: usize,
    /// Since a span last began or ended.
    ticks: u64,
    limit: u64,
    /// Whether the user chose the limit. Outside a case, the default one only gives a warning.
    is_asked: bool,
    /// That of the last attempt. A gate is timed as work outside a case is.
    extent: Extent,
}

impl State {
    fn update(&mut self, change: impl FnOnce(&mut Position)) {
        change(&mut self.position);
        self.ticks = 0;
        // The page is there already. Should this fail all the same, a crash gets an earlier name.
        let _ = self.journal.set_position(&self.position);
    }

    /// Whether the device has hung.
    fn tick(&mut self) -> bool {
        self.ticks += 1;
        // A case also computes references, which take long, and frees tensors, which may hang.
        let in_case = self.position.in_case && self.extent != Extent::Gate;
        let seconds = match (self.depth, in_case) {
            (0, false) => return false,
            (0, true) => self.limit.max(ON_HARDWARE).saturating_mul(10),
            (_, true) if self.extent == Extent::LargeCase && !self.is_asked => self.limit * 10,
            _ => self.limit,
        };
        if self.ticks != seconds.saturating_mul(TICKS_A_SECOND) {
            return false;
        }
        if in_case || self.is_asked {
            self.update(|position| position.hung_for = Some(seconds));
        } else {
            tracing::warn!("the device has given no answer for {seconds} s, during {}", self.position.doing);
        }
        self.position.hung_for.is_some()
    }
}

impl Worker {
    /// `None` unless a supervisor started this process.
    pub(crate) fn attach(timeout: Option<u64>) -> io::Result<Option<Self>> {
        let parent = parent_id();
        if env::var(PARENT).ok() != Some(parent.to_string()) {
            return Ok(None);
        }
        let (journal, mut known, mut distrusted) = (Journal::inherited()?, VecDeque::new(), Vec::new());
        let position = Position { doing: "the set-up".to_owned(), ..Position::default() };
        journal.set_position(&position)?;
        for entry in journal.entries()? {
            match entry {
                Entry::Ended(attempt) => known.push_back(attempt),
                Entry::Distrusted(op) => distrusted.push(op),
            }
        }
        let state = State {
            journal,
            position,
            depth: 0,
            ticks: 0,
            limit: SLOW,
            is_asked: timeout.is_some(),
            extent: Extent::Case,
        };
        let state = Arc::new(Mutex::new(state));
        let watched = state.clone();
        thread::Builder::new().name("watchdog".to_owned()).spawn(move || {
            while parent_id() == parent && !watched.lock().tick() {
                thread::sleep(Duration::from_millis(1000 / TICKS_A_SECOND));
            }
            die();
        })?;
        Ok(Some(Self { state, timeout, known: Mutex::new(known), distrusted }))
    }

    pub(crate) fn finish(&self, code: u8) {
        self.state.lock().update(|position| position.exit = Some(code));
    }

    fn slowly<T>(&self, what: &str, work: impl FnOnce() -> T) -> T {
        let span = Spans(self.state.clone());
        self.state.lock().limit = self.timeout.unwrap_or(0).max(SLOW);
        span.enter(Some(format_args!("{what}")));
        let result = work();
        span.leave();
        result
    }
}

impl Runner for Worker {
    fn open(&self, options: &ContextOptions) -> Result<Context> {
        let context = self.slowly("the opening of the device", || Context::open(options))?;
        let usual = if context.info().platform == Platform::Simulator { SLOW } else { ON_HARDWARE };
        let mut state = self.state.lock();
        state.limit = self.timeout.unwrap_or(usual);
        state.update(|position| position.doing = "the loading of weights".to_owned());
        context.monitor(Rc::new(Spans(self.state.clone())));
        Ok(context)
    }

    fn close(&self, context: &Context) -> Result<()> {
        self.slowly("the closing of the device", || context.close())
    }

    fn run(&self, extent: Extent, attempt: &mut dyn FnMut() -> Result<Attempt>) -> Result<Attempt> {
        if let Some(known) = self.known.lock().pop_front() {
            return Ok(known);
        }
        self.state.lock().extent = extent;
        self.state.lock().update(|position| (position.in_case, position.doing) = (true, "its set-up".to_owned()));
        let result = attempt();
        let mut state = self.state.lock();
        state.update(|position| position.in_case = false);
        let saved = state.journal.append(&Entry::Ended(result.as_ref().cloned().unwrap_or_default()));
        saved.map_err(|error| Error::system(format!("cannot keep the check's journal: {error}"), error))?;
        if result.as_ref().is_ok_and(|attempt| attempt.has_broken_the_device) {
            state.update(|position| position.wants_a_successor = true);
            die();
        }
        result
    }

    fn distrusted(&self) -> Vec<String> {
        self.distrusted.clone()
    }
}

/// An exit would run the vendor library's handlers, which may hang too.
fn die() {
    let _ = kill_process(getpid(), Signal::KILL);
}

struct Spans(Arc<Mutex<State>>);

impl Monitor for Spans {
    fn enter(&self, work: Option<fmt::Arguments<'_>>) {
        let mut state = self.0.lock();
        (state.depth, state.ticks) = (state.depth + 1, 0);
        if let Some(work) = work {
            state.update(|position| position.doing = format!("{:.1000}", work.to_string()));
        }
    }

    fn leave(&self) {
        let mut state = self.0.lock();
        (state.depth, state.ticks) = (state.depth - 1, 0);
    }
}
