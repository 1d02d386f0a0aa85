//! What a lane's results mean: against its list of known failures, and against its earlier evidence.

use std::collections::{BTreeMap, BTreeSet};

use opsel_ops::registry;

use super::evidence::{Case, Evidence, ModelResult, OpResult, Status};
use super::plan::Lane;
use crate::known::check_case;

/// A lane's results, held to its list.
#[derive(Default)]
pub(super) struct Findings {
    pub(super) passed: usize,
    pub(super) known: Vec<String>,
    /// Failures that are not listed, and listed ones that no longer fail.
    pub(super) unexpected: Vec<String>,
    /// Ops that decline a real shape, which no list can name.
    pub(super) declined: Vec<String>,
}

impl Findings {
    pub(super) fn of(lane: &Lane, evidence: &Evidence) -> Self {
        let mut found = Self::default();
        for (op, result) in &evidence.ops {
            found.passed += usize::from(result.status() == Status::Passed);
            found.declined.extend((result.status() == Status::Declined).then(|| op.clone()));
            for Case { case, provider, .. } in result.failing() {
                match lane.known_case(op, case, provider) {
                    Some(reason) => found.known.push(format!("op {op}, case {case} on {provider}: {reason}")),
                    None => found.unexpected.push(format!("op {op} is Failed, in case {case} on {provider}")),
                }
            }
            // Evidence of version 1 counts failures without naming their cases.
            found.unexpected.extend((result.failed > result.failing().count()).then(|| format!("op {op} is Failed")));
            let results: Vec<_> = result
                .cases
                .iter()
                .map(|it| ([op, &it.case, &it.provider].map(String::as_str), it.status == Status::Failed))
                .collect();
            for (index, _) in lane.known_failures.not_failing(&results) {
                found.unexpected.push(no_longer_fails(&format!("op {op}, case {}", result.cases[index].case)));
            }
        }
        for (model, result) in &evidence.models {
            match (result.status, lane.known_model(model)) {
                (Status::Passed, None) => found.passed += 1,
                (Status::Passed, Some(_)) => found.unexpected.push(no_longer_fails(&format!("model {model}"))),
                (_, Some(reason)) => found.known.push(format!("model {model}: {reason}")),
                (status, None) => found.unexpected.push(format!("model {model} is {status:?}")),
            }
        }
        found
    }
}

/// Refuses a known failure whose op, case or provider neither this program nor the lane's `evidence` has. Where the
/// program lacks the device and there is no evidence, nothing can tell.
pub(super) fn check_names(lane: &Lane, evidence: Option<&Evidence>) -> Result<(), String> {
    let has_device = registry::devices().iter().any(|device| device.name() == lane.device);
    let evidence = evidence.filter(|evidence| !evidence.ops.is_empty());
    for (op, case, provider) in lane.known_failures.cases().filter(|_| has_device || evidence.is_some()) {
        let stored = evidence.and_then(|evidence| evidence.ops.get(op));
        let mut ids = stored.iter().flat_map(|it| it.cases.iter().map(|case| &case.case).chain(&it.cases_not_run));
        // A program that has the device has its cases as they are now.
        if has_device || !ids.any(|id| id == case) {
            check_case(op, case)?;
        }
        let linked = registry::providers(&lane.device).into_iter().filter(|it| it.op() == op).map(|it| it.name());
        let recorded = stored.iter().flat_map(|it| it.providers.iter().chain(&it.unreached));
        let known: BTreeSet<&str> = recorded.map(String::as_str).chain(linked.map(|name| name as &str)).collect();
        if let Some(provider) = provider.filter(|provider| !known.contains(provider)) {
            return Err(format!("{op} has no provider `{provider}`; it has: {}", Vec::from_iter(known).join(", ")));
        }
    }
    Ok(())
}

fn no_longer_fails(what: &str) -> String {
    format!("{what} no longer fails, so take it off the known failures")
}

/// How `fresh` differs from the `stored` evidence of the same lane.
pub(super) fn differences(stored: &Evidence, fresh: &Evidence) -> Vec<String> {
    let mut found = Vec::new();
    for (name, before, now) in side_by_side(&stored.ops, &fresh.ops) {
        let what = format!("op {name}");
        let statuses = [before, now].map(|result| result.map_or(Status::NotRun, OpResult::status));
        let (Some(before), Some(now)) = (before, now) else {
            found.extend(changed(&what, statuses));
            continue;
        };
        // Another machine has other providers, and a failure belongs to the one that has it.
        if before.providers == now.providers || !statuses.contains(&Status::Failed) {
            found.extend(changed(&what, statuses));
        }
        for result @ Case { case, provider, status, .. } in &now.cases {
            let earlier = before.cases.iter().find(|it| (&it.case, &it.provider) == (case, provider));
            if earlier.is_some() || *status == Status::Failed {
                let statuses = [earlier.map_or(Status::NotRun, |it| it.status), *status];
                let what = format!("{what}, case {case} on {provider},");
                let other_end = || {
                    let [before, now] = [earlier?, result].map(|it| it.ending().unwrap_or("failed"));
                    (before != now).then(|| format!("{what} {before} in the evidence, and {now} here"))
                };
                found.extend(changed(&what, statuses).or_else(other_end));
            }
        }
    }
    for (name, before, now) in side_by_side(&stored.models, &fresh.models) {
        let statuses = [before, now].map(|result| result.map_or(Status::NotRun, |result| result.status));
        let other_faults = || {
            let [before, now] = [before?, now?].map(faults);
            (before != now).then(|| format!("model {name} has {before} in the evidence, and {now} here"))
        };
        found.extend(changed(&format!("model {name}"), statuses).or_else(other_faults));
    }
    found
}

fn changed(what: &str, [before, now]: [Status; 2]) -> Option<String> {
    (before != now).then(|| format!("{what} is {before:?} in the evidence, and {now:?} here"))
}

/// What is wrong with a gate, without the figures that vary between machines.
fn faults(result: &ModelResult) -> String {
    let Some(gate) = &result.gate else {
        return format!("a gate that {}", result.ending().unwrap_or("did not finish"));
    };
    let failing = Vec::from_iter(result.failing.keys().map(String::as_str)).join(", ");
    format!("[{failing}] failing with {} declines and {} fallbacks", gate.declines, gate.fallbacks)
}

fn side_by_side<'a, T>(
    before: &'a BTreeMap<String, T>,
    now: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a String, Option<&'a T>, Option<&'a T>)> {
    BTreeSet::from_iter(before.keys().chain(now.keys())).into_iter().map(|name| (name, before.get(name), now.get(name)))
}
