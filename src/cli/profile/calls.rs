//! Sorts a step's calls into kinds, and checks and times each kind in every way that the device can run it.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use opsel_ops::conformance::Deviation;
use opsel_ops::unstable::{InspectContext, PARTS, Rehearsal, Rehearser};
use opsel_ops::{CallEvent, Context, Cost, HostWeight, Observer, Result, Tensor};
use opsel_proof::Runner;

use super::clock::{self, Issue, Repeated, least, median};

/// The samples of a call in its place in a step that count, and the most that are taken.
const FEWEST_SAMPLES: usize = 3;
const MOST_SAMPLES: usize = 9;
/// Steps are sampled until there are enough samples, or for this long.
const SAMPLING: Duration = Duration::from_secs(3);
/// A call this slow has long since pushed its own first bytes out of the caches.
const SLOW_CALL: f64 = 5e-3;
/// A survey that has taken this long says where it is after each kind.
const QUIET_FOR: Duration = Duration::from_secs(10);

/// The calls of a step that have one op and the same arguments.
pub(super) struct Kind {
    pub(super) op: &'static str,
    pub(super) arguments: String,
    pub(super) shape: String,
    /// Those of its calls. It has none if it only runs inside a fused op.
    pub(super) sites: Vec<String>,
    pub(super) part_of: Option<&'static str>,
    pub(super) bytes: u64,
    pub(super) flops: u64,
    pub(super) weight: Option<HostWeight>,
    /// In the selector's order, so the first is the one that runs.
    pub(super) ways: Vec<Timed>,
    /// The providers that do not take it, with their reasons.
    pub(super) refusals: Vec<(&'static str, String)>,
}

pub(super) struct Timed {
    pub(super) name: &'static str,
    pub(super) deviation: Deviation,
    pub(super) repeated: Repeated,
    /// The seconds of single calls, each with a wait, where the step has them.
    in_place: Vec<f64>,
}

impl Kind {
    /// Whether every way has been timed in its place in a step. Only then do those times count, for any of them.
    pub(super) fn is_in_place(&self) -> bool {
        self.has(FEWEST_SAMPLES)
    }

    fn has(&self, samples: usize) -> bool {
        self.ways.iter().all(|way| way.in_place.len() >= samples)
    }

    /// A repeated call hides the wait, but finds its weights in the caches. A call in place is the other way round. So
    /// this is the time when repeated, plus what a single call in place takes over a single repeated one.
    pub(super) fn seconds(&self, way: &Timed) -> f64 {
        way.repeated.batched + self.cold(way, median)
    }

    /// The same from its fastest samples. A busy machine only ever adds time.
    pub(super) fn least_seconds(&self, way: &Timed) -> f64 {
        way.repeated.least + self.cold(way, |samples| least(samples.iter().copied()))
    }

    fn cold(&self, way: &Timed, summary: fn(&[f64]) -> f64) -> f64 {
        if self.is_in_place() { (summary(&way.in_place) - way.repeated.alone).max(0.0) } else { 0.0 }
    }

    fn is_sampled(&self) -> bool {
        !self.sites.is_empty() && self.ways[0].repeated.batched < SLOW_CALL
    }
}

/// The first step that it sees is surveyed. In later ones, which must make the same calls, it samples.
pub(super) struct Profiler {
    context: Context,
    runner: &'static dyn Runner,
    start: Instant,
    kinds: RefCell<Vec<Kind>>,
    /// The kind of each call of a step.
    order: RefCell<Vec<usize>>,
    /// The place in that order, once the survey is over.
    next: Cell<Option<usize>>,
    /// The fused op whose parts are being surveyed.
    inside: Cell<Option<&'static str>>,
}

impl Profiler {
    pub(super) fn new(context: &Context, runner: &'static dyn Runner) -> Self {
        let (kinds, order, next, inside) = Default::default();
        Self { context: context.clone(), runner, start: Instant::now(), kinds, order, next, inside }
    }

    /// Takes steps, which this must be observing, until it has seen enough or `step` says that there are no more.
    pub(super) fn watch(&self, mut step: impl FnMut() -> Result<bool>) -> Result<Vec<Kind>> {
        let (mut has_more, start) = (step()?, Instant::now());
        let is_short = || self.kinds.borrow().iter().any(|kind| kind.is_sampled() && !kind.has(MOST_SAMPLES));
        while has_more && is_short() && start.elapsed() < SAMPLING {
            self.next.set(Some(0));
            has_more = step()?;
        }
        Ok(self.kinds.take())
    }

    fn survey(&self, call: &Rehearsal<'_>) -> Result<()> {
        let arguments = call.arguments();
        let known = self.kinds.borrow().iter().position(|kind| kind.op == call.op() && kind.arguments == arguments);
        let index = match known {
            Some(index) => index,
            None => {
                let kind = self.context.observing(Vec::new(), || self.measure(call, arguments))?;
                if self.start.elapsed() > QUIET_FOR {
                    tracing::info!("{} {} is checked and timed", kind.op, kind.shape);
                }
                self.kinds.borrow_mut().push(kind);
                self.kinds.borrow().len() - 1
            }
        };
        if self.inside.get().is_some() {
            return Ok(());
        }
        self.order.borrow_mut().push(index);
        let mut kinds = self.kinds.borrow_mut();
        kinds[index].sites.push(call.site().to_owned());
        kinds[index].part_of = None;
        drop(kinds);
        if let (None, Some(parts)) = (known, call.ways().iter().position(|way| way.name == PARTS)) {
            self.inside.set(Some(call.op()));
            call.run(parts)?;
            self.inside.set(None);
        }
        Ok(())
    }

    fn measure(&self, call: &Rehearsal<'_>, arguments: String) -> Result<Kind> {
        let (answer, cost) = (call.answer()?, call.cost()?);
        let issues: Vec<_> = takers(call).map(|way| move || call.run(way)).collect();
        let issues: Vec<Issue<'_>> = issues.iter().map(|issue| issue as _).collect();
        let mut outputs = Vec::new();
        let mut check = |issue: &Issue<'_>, calls| {
            call.undo(&answer)?;
            let calls = if answer.holds_when_repeated() { calls } else { 1 };
            outputs = clock::batch(&self.context, calls, *issue)?.1;
            call.compare(&answer, &outputs)
        };
        // The first call may compile a kernel or pack a weight. A later one may reuse what an earlier left behind.
        let first = takers(call).zip(&issues).map(|(way, issue)| self.as_way(call, way, || check(issue, 1)));
        let first = first.collect::<Result<Vec<_>>>()?;
        let timing = format!("the timing of {} at {}", call.op(), call.site());
        let times = clock::unnoted(self.runner, &timing, || clock::repeat(&self.context, &issues))?;
        let mut ways = Vec::new();
        for (((way, issue), first), repeated) in takers(call).zip(&issues).zip(first).zip(times) {
            let later = check(issue, if repeated.batched < SLOW_CALL { 2 } else { 1 })?;
            let deviation = if later.is_worse_than(&first) { later } else { first };
            ways.push(Timed { name: call.ways()[way].name, deviation, repeated, in_place: Vec::new() });
        }
        let refusals = call.ways().iter().filter_map(|way| Some((way.name, way.refusal.as_ref()?.to_string())));
        Ok(Kind {
            op: call.op(),
            arguments,
            shape: shape(&cost),
            sites: Vec::new(),
            part_of: self.inside.get(),
            bytes: bytes(&cost, &outputs),
            flops: cost.flops,
            weight: cost.weights.first().cloned(),
            ways,
            refusals: refusals.collect(),
        })
    }

    /// Runs `work`, in which a crash is put down to one way of running `call`.
    fn as_way<T>(&self, call: &Rehearsal<'_>, way: usize, work: impl FnMut() -> Result<T>) -> Result<T> {
        clock::unnoted(self.runner, &format!("{} at {}, on {}", call.op(), call.site(), call.ways()[way].name), work)
    }

    /// Times the way with the fewest samples. Only one can meet the weights cold.
    fn sample(&self, call: &Rehearsal<'_>, place: usize) -> Result<()> {
        self.next.set(Some(place + 1));
        let (order, mut kinds) = (self.order.borrow(), self.kinds.borrow_mut());
        let kind = order.get(place).map(|&index| &mut kinds[index]);
        let Some(kind) = kind.filter(|kind| kind.op == call.op() && kind.is_sampled()) else { return Ok(()) };
        let timed = kind.ways.iter_mut().min_by_key(|way| way.in_place.len());
        if let Some(timed) = timed.filter(|timed| timed.in_place.len() < MOST_SAMPLES)
            && let Some(way) = takers(call).find(|&way| call.ways()[way].name == timed.name)
        {
            let once = || clock::batch(&self.context, 1, &|| call.run(way));
            timed.in_place.push(self.context.observing(Vec::new(), || self.as_way(call, way, once))?.0);
        }
        Ok(())
    }
}

impl Observer for Profiler {
    /// A lazy device would otherwise do this call in the time of the next.
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        call.wait()
    }

    fn rehearser(&self) -> Option<&dyn Rehearser> {
        Some(self)
    }
}

impl Rehearser for Profiler {
    fn rehearse(&self, call: &Rehearsal<'_>) -> Result<()> {
        self.next.get().map_or_else(|| self.survey(call), |place| self.sample(call, place))
    }
}

fn takers(call: &Rehearsal<'_>) -> impl Iterator<Item = usize> {
    (0..call.ways().len()).filter(|&way| call.ways()[way].refusal.is_none())
}

/// Such as `[1, 576] 2×bf16[1536, 576]`.
fn shape(cost: &Cost) -> String {
    let tensors = cost.tensors.iter().map(|tensor| tensor.shape().to_string());
    let all: Vec<_> = tensors.chain(cost.weights.iter().map(|weight| format!("{weight:?}"))).collect();
    let run = |same: &[String]| if same.len() > 1 { format!("{}×{}", same.len(), same[0]) } else { same[0].clone() };
    all.chunk_by(String::eq).map(run).collect::<Vec<_>>().join(" ").replace(", ", ",")
}

/// The least that a call must move. Of a table, whether tensor or weight, that is a row for each of the output's.
fn bytes(cost: &Cost, outputs: &[Tensor]) -> u64 {
    let rows = outputs.first().map_or(usize::MAX, Tensor::rows);
    let part = |bytes: u64, of: usize| bytes / of as u64 * of.min(rows) as u64;
    let tensors = cost.tensors.iter().chain(outputs).map(|tensor| part(tensor.size_in_bytes(), tensor.rows()));
    let weights = cost.weights.iter().map(|weight| match cost.tensors.is_empty() {
        true => part(weight.size_in_bytes(), weight.shape().rows()),
        false => weight.size_in_bytes(),
    });
    tensors.chain(weights).sum::<u64>() + cost.cache_bytes
}
