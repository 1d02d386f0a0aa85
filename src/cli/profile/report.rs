//! A profile as JSON and as tables.

use std::collections::BTreeMap;
use std::iter::repeat;
use std::path::Path;

use opsel_ops::conformance::Deviation;
use opsel_ops::{Context, DeviceInfo, Precision};
use serde::Serialize;

use super::Measured;
use super::calls::{Kind, Timed};
use super::ceilings::Ceilings;
use crate::cli::table;

/// Another provider is named as faster when the pick, at its very best, takes this many times its usual time.
const CLEARLY_FASTER: f64 = 1.15;
/// The characters of a bar that stands for a whole step.
const BAR: usize = 20;

#[derive(Serialize)]
pub(super) struct Report {
    model: String,
    device: &'static str,
    #[serde(flatten)]
    pub(super) info: DeviceInfo,
    precision: Precision,
    ceilings: Ceilings,
    prefill: Option<Phase>,
    decode: Option<Phase>,
    /// Where priority picks a slower provider.
    slower_picks: Vec<String>,
    /// The results beyond tolerance.
    pub(super) wrong: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Phase {
    /// The rows of the step.
    tokens: usize,
    /// The position of each sequence's first.
    position: usize,
    /// A whole step with nothing observing it, replayed where the device replays.
    step_seconds: f64,
    /// The sum over its calls, which the shares are of.
    calls_seconds: f64,
    /// The longest first.
    calls: Vec<Call>,
}

#[derive(Serialize)]
struct Call {
    op: &'static str,
    shape: String,
    arguments: String,
    /// In a step. It is 0 for a call that would run only if `part_of` were not fused.
    count: usize,
    part_of: Option<&'static str>,
    sites: Vec<String>,
    bytes: u64,
    flops: u64,
    /// Whether the times include fetching what a real step finds in no cache.
    in_place: bool,
    /// The first is the selector's pick.
    providers: Vec<Provider>,
    /// The fastest right provider, if it is clearly faster than the pick.
    faster: Option<&'static str>,
    /// The providers that do not take the call, with their reasons.
    refusals: BTreeMap<&'static str, String>,
}

#[derive(Serialize)]
struct Provider {
    provider: &'static str,
    seconds: f64,
    /// Of the step, for all `count` calls.
    share: f64,
    gb_per_second: f64,
    gflop_per_second: f64,
    /// The larger of the two rates' shares of their ceilings, if those bound it.
    of_ceiling: Option<f64>,
    /// Whether a rate is above its ceiling, which then says nothing of how fast the call could be.
    unbounded: bool,
    correct: bool,
    worst: Deviation,
}

impl Phase {
    pub(super) fn new(tokens: usize, position: usize, step: &Measured, ceilings: Ceilings) -> Self {
        let calls_seconds = step.kinds.iter().map(|kind| kind.sites.len() as f64 * kind.seconds(&kind.ways[0])).sum();
        let mut calls: Vec<_> = step.kinds.iter().map(|kind| Call::new(kind, calls_seconds, ceilings)).collect();
        calls.sort_by(|a, b| b.providers[0].share.total_cmp(&a.providers[0].share));
        Self { tokens, position, step_seconds: step.seconds, calls_seconds, calls }
    }

    fn text(&self, title: &str) -> String {
        let (step, sum) = (1e3 * self.step_seconds, 1e3 * self.calls_seconds);
        let count: usize = self.calls.iter().map(|call| call.count).sum();
        let header = ["op", "shape", "calls", "provider", "µs", "GB/s", "GFLOP/s", "% ceiling", "% step", ""];
        let rows = self.calls.iter().flat_map(|call| (0..call.providers.len()).map(|index| call.row(index)));
        format!("\n{title}: a step takes {step:.3} ms, and its {count} calls sum to {sum:.3} ms\n")
            + &table::render(header, rows)
    }
}

impl Call {
    fn new(kind: &Kind, calls_seconds: f64, ceilings: Ceilings) -> Self {
        let provider = |way: &Timed| {
            let seconds = kind.seconds(way);
            let [gb_per_second, gflop_per_second] = [kind.bytes, kind.flops].map(|work| work as f64 / 1e9 / seconds);
            let rates = [(gb_per_second, ceilings.gb_per_second), (gflop_per_second, ceilings.gflop_per_second)];
            let of_ceiling = rates.into_iter().filter_map(|(rate, most)| Some(rate / most?)).reduce(f64::max);
            // A call of the model's may itself have set a measured ceiling, which rounding must not put it over.
            let unbounded = of_ceiling > Some(1.0 + 1e-9);
            Provider {
                provider: way.name,
                seconds,
                share: kind.sites.len() as f64 * seconds / calls_seconds,
                gb_per_second,
                gflop_per_second,
                of_ceiling: of_ceiling.filter(|_| !unbounded).map(|share| share.min(1.0)),
                unbounded,
                correct: way.deviation.is_within(),
                worst: way.deviation.clone(),
            }
        };
        let providers: Vec<_> = kind.ways.iter().map(provider).collect();
        let at_best = kind.least_seconds(&kind.ways[0]);
        let fastest = providers.iter().filter(|it| it.correct).min_by(|a, b| a.seconds.total_cmp(&b.seconds));
        Self {
            op: kind.op,
            shape: kind.shape.clone(),
            arguments: kind.arguments.clone(),
            count: kind.sites.len(),
            part_of: kind.part_of,
            sites: kind.sites.clone(),
            bytes: kind.bytes,
            flops: kind.flops,
            in_place: kind.is_in_place(),
            faster: fastest.filter(|it| it.seconds * CLEARLY_FASTER < at_best).map(|it| it.provider),
            providers,
            refusals: kind.refusals.iter().cloned().collect(),
        }
    }

    /// The pick's row has the call and its share. The others' have their times against its.
    fn row(&self, index: usize) -> [String; 10] {
        let (pick, it) = (&self.providers[0], &self.providers[index]);
        let of_pick = |text: String| if index == 0 { text } else { String::new() };
        let remark = match (index, self.part_of) {
            _ if !it.correct => "WRONG".to_owned(),
            (0, None) => bar(it.share),
            (0, Some(fused)) => format!("inside {fused}"),
            _ if self.faster == Some(it.provider) => format!("{:.2}×, faster", it.seconds / pick.seconds),
            _ => format!("{:.2}×", it.seconds / pick.seconds),
        };
        [
            of_pick(self.op.to_owned()),
            of_pick(self.shape.clone()),
            of_pick(self.count.to_string()),
            it.provider.to_owned(),
            format!("{:.2}", 1e6 * it.seconds),
            format!("{:.1}", it.gb_per_second),
            if self.flops > 0 { format!("{:.1}", it.gflop_per_second) } else { String::new() },
            it.of_ceiling
                .map_or((if it.unbounded { "n/a" } else { "" }).into(), |share| format!("{:.0}", 100.0 * share)),
            of_pick(format!("{:.1}", 100.0 * it.share)),
            remark,
        ]
    }

    fn slower_pick(&self, phase: &str) -> Option<String> {
        let (pick, best) = (&self.providers[0], self.providers.iter().find(|it| Some(it.provider) == self.faster)?);
        let (ratio, cost) = (pick.seconds / best.seconds, 100.0 * (pick.share - best.share));
        let (op, shape, pick, best) = (self.op, &self.shape, pick.provider, best.provider);
        Some(format!("{phase}, {op} {shape}: {pick} takes {ratio:.2}× the time of {best}, {cost:.1}% of the step"))
    }

    fn wrong(&self, phase: &str) -> impl Iterator<Item = String> {
        let wrong = self.providers.iter().filter(|it| !it.correct);
        wrong.map(move |it| format!("{phase}, {} {}, provider {}: {}", self.op, self.shape, it.provider, it.worst))
    }
}

impl Report {
    pub(super) fn new(
        model: &Path,
        context: &Context,
        ceilings: Ceilings,
        prefill: Option<Phase>,
        decode: Option<Phase>,
    ) -> Self {
        let phases = [("prefill", &prefill), ("decode", &decode)];
        let calls = phases.iter().flat_map(|&(name, phase)| phase.iter().flat_map(|it| &it.calls).zip(repeat(name)));
        Self {
            model: model.display().to_string(),
            device: context.device_name(),
            info: context.info(),
            precision: context.precision(),
            ceilings,
            slower_picks: calls.clone().filter_map(|(call, phase)| call.slower_pick(phase)).collect(),
            wrong: calls.flat_map(|(call, phase)| call.wrong(phase)).collect(),
            prefill,
            decode,
        }
    }

    pub(super) fn text(&self) -> String {
        let Self { model, device, info, ceilings, .. } = self;
        let [bytes, flops] = [ceilings.gb_per_second, ceilings.gflop_per_second]
            .map(|rate| rate.map_or("unknown".to_owned(), |rate| format!("{rate:.1}")));
        let source = if ceilings.measured { "as its providers reach them" } else { "as given" };
        let mut text = format!("profile of {model} on `{device}`, on {} ({})\n", info.runs_on, info.platform);
        text += &format!("ceilings, {source}: {bytes} GB/s, {flops} GFLOP/s\n");
        text.extend(self.prefill.as_ref().map(|it| it.text(&format!("prefill of {} tokens", it.tokens))));
        let title = |it: &Phase| format!("decoding, batch of {} at position {}", it.tokens, it.position);
        text.extend(self.decode.as_ref().map(|it| it.text(&title(it))));
        let list = |lines: &[String], some: &str, none: &str| match lines {
            [] => format!("{none}\n"),
            _ => format!("{some}:\n  {}\n", lines.join("\n  ")),
        };
        text += "\n";
        let calls = self.prefill.iter().chain(&self.decode).flat_map(|phase| &phase.calls);
        if calls.flat_map(|call| &call.providers).any(|it| it.unbounded) {
            text += "n/a: no ceiling bounds this call, as when its data are in a cache or smaller than as stored\n";
        }
        text +=
            &list(&self.slower_picks, "priority picks a slower provider", "no provider is clearly faster than a pick");
        text + &list(&self.wrong, "FAIL: results beyond tolerance", "every result is within tolerance")
    }
}

fn bar(share: f64) -> String {
    let eighths = (share * (8 * BAR) as f64).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}
