//! The child's side: it keeps its position in the journal, and ends itself when its device hangs or its parent goes.

use std::collections::VecDeque;
use std::os::unix::process::parent_id;
use std::panic::RefUnwindSafe;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, thread};

use opsel_ops::unstable::{InspectContext, Monitor, OPENING, Span};
use opsel_ops::{Context, ContextOptions, Error, Result};
use opsel_proof::{Attempt, Extent, Runner, between_writes};
use parking_lot::Mutex;
use rustix::process::{Signal, getpid, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::PARENT;
use super::journal::{Entry, Journal, Position};
use super::patience::{Patience, Silence, TICKS_A_SECOND};

const CLOSING: &str = "the closing of the device";

/// This process, as the child of a supervisor.
pub(crate) struct Worker {
    state: Arc<Mutex<State>>,
    known: Mutex<VecDeque<Attempt>>,
    distrusted: Vec<String>,
}

impl RefUnwindSafe for Worker {}

struct State {
    journal: Journal,
    position: Position,
    patience: Patience,
    /// Whether the calls of the moment go unnoted.
    is_quiet: bool,
}

impl State {
    fn update(&mut self, change: impl FnOnce(&mut Position)) {
        change(&mut self.position);
        // The page is there already. Should this fail all the same, a crash gets an earlier name.
        let _ = self.journal.set_position(&self.position);
    }

    /// Whether the device has hung.
    fn tick(&mut self) -> bool {
        match self.patience.tick() {
            Some(Silence::Long { seconds, until }) => tracing::warn!(
                "the device has given no answer for {seconds} s, during {}; at {until} s it has hung (--timeout)",
                self.position.doing
            ),
            Some(Silence::Hung { seconds }) => self.update(|position| position.hung_for = Some(seconds)),
            None => {}
        }
        self.position.hung_for.is_some()
    }
}

impl Worker {
    /// `None` unless a supervisor started this process.
    pub(crate) fn attach(timeout: Option<u64>) -> io::Result<Option<Self>> {
        let Some((parent, journal)) = supervisor() else { return Ok(None) };
        if parent_id() != parent {
            die();
        }
        // These reach a whole group of processes. The parent's end is this one's, which then leaves no file half made.
        for signal in [SIGHUP, SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
        let (mut known, mut distrusted) = (VecDeque::new(), Vec::new());
        let position = Position { doing: "the set-up".to_owned(), ..Position::default() };
        journal.set_position(&position)?;
        for entry in journal.entries()? {
            match entry {
                Entry::Ended(attempt) => known.push_back(attempt),
                Entry::Distrusted(op) => distrusted.push(op),
            }
        }
        let state = State { journal, position, patience: Patience::new(timeout), is_quiet: false };
        let state = Arc::new(Mutex::new(state));
        let watched = state.clone();
        thread::Builder::new().name("watchdog".to_owned()).spawn(move || {
            while parent_id() == parent && !watched.lock().tick() {
                thread::sleep(Duration::from_millis(1000 / TICKS_A_SECOND));
            }
            die();
        })?;
        Ok(Some(Self { state, known: Mutex::new(known), distrusted }))
    }

    pub(crate) fn finish(&self, code: u8) {
        self.state.lock().update(|position| position.exit = Some(code));
    }

    fn during<T>(&self, what: &str, work: impl FnOnce() -> T) -> T {
        let span = Spans(self.state.clone());
        span.enter(Span::Work(format_args!("{what}")));
        let result = work();
        span.leave();
        result
    }
}

impl Runner for Worker {
    fn open(&self, options: &ContextOptions) -> Result<Context> {
        let context = self.during(OPENING, || Context::open(options))?;
        let mut state = self.state.lock();
        state.patience.platform = context.info().platform;
        state.update(|position| position.doing = "the loading of weights".to_owned());
        context.monitor(Rc::new(Spans(self.state.clone())));
        Ok(context)
    }

    fn close(&self, context: &Context) -> Result<()> {
        self.during(CLOSING, || context.close())
    }

    fn run(&self, extent: Extent, attempt: &mut dyn FnMut() -> Result<Attempt>) -> Result<Attempt> {
        if let Some(known) = self.known.lock().pop_front() {
            return Ok(known);
        }
        self.state.lock().patience.begin(extent);
        self.state.lock().update(|position| (position.in_case, position.doing) = (true, "its set-up".to_owned()));
        let result = attempt();
        let mut state = self.state.lock();
        state.patience.begin(Extent::Gate);
        state.update(|position| position.in_case = false);
        let saved = state.journal.append(&Entry::Ended(result.as_ref().cloned().unwrap_or_default()));
        saved.map_err(|error| Error::system(format!("cannot keep the check's journal: {error}"), error))?;
        if result.as_ref().is_ok_and(|attempt| attempt.has_broken_the_device) {
            state.update(|position| position.wants_a_successor = true);
            die();
        }
        result
    }

    fn as_one(&self, what: &str, work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
        self.state.lock().update(|position| position.doing = what.to_owned());
        let was_quiet = std::mem::replace(&mut self.state.lock().is_quiet, true);
        let result = work();
        self.state.lock().is_quiet = was_quiet;
        result
    }

    fn distrusted(&self) -> Vec<String> {
        self.distrusted.clone()
    }
}

/// The id and the journal of the process that started this one to run its check, if one did.
fn supervisor() -> Option<(u32, Journal)> {
    let (variable, journal) = (env::var(PARENT).ok()?, Journal::inherited().ok()?);
    let (parent, identity) = variable.split_once(' ')?;
    // A program that the child starts inherits both, but finds the child's position in the journal.
    let is_child = journal.identity().ok()? == identity && journal.position().ok()?.is_none();
    is_child.then_some((parent.parse().ok()?, journal))
}

/// An exit would run the vendor library's handlers, which may hang too.
fn die() {
    between_writes(|| _ = kill_process(getpid(), Signal::KILL));
}

struct Spans(Arc<Mutex<State>>);

impl Monitor for Spans {
    fn enter(&self, span: Span<'_>) {
        let mut state = self.0.lock();
        state.patience.enter(span);
        if let Span::Work(work) = span
            && !state.is_quiet
        {
            state.update(|position| position.doing = format!("{:.1000}", work.to_string()));
            state.patience.is_opening_or_closing = [OPENING, CLOSING].contains(&state.position.doing.as_str());
        }
    }

    fn leave(&self) {
        self.0.lock().patience.leave();
    }
}
