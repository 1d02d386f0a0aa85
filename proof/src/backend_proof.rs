//! Proof, from a context's stats, that the device did all of a model's work.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use opsel_models::{Engine, OpCount, OpCounts, Usage};
use opsel_ops::{Context, Stats};
use serde::Serialize;

use crate::ranks::{Errand, problems_of_others};

const SPECIALIST: &str = " (if it is meant for some calls only, say `const SPECIALIST: bool = true`)";

/// One op's calls, as declared and as counted.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OpTally {
    /// The op's name.
    pub op: &'static str,
    /// The calls that the model declares for this many passes.
    pub expected: u64,
    /// Calls that a provider on the device took.
    pub selections: u64,
    /// Times that a provider declined.
    pub declines: u64,
    /// Calls that ran on the host.
    pub fallbacks: u64,
}

/// Whether the device's selections equal the model's declared counts, with no decline, no fallback, and no byte sent
/// to the host that the engine did not ask for.
///
/// A provider that copies data to the host without going through its context cannot be seen.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct BackendProof {
    /// Whether there are no problems.
    pub holds: bool,
    /// Why it does not hold.
    pub problems: Vec<String>,
    /// The ops that fell back to the host: what the device still lacks.
    pub missing: Vec<&'static str>,
    /// Each op that was declared or called.
    pub ops: Vec<OpTally>,
    /// What the engine did.
    #[serde(flatten)]
    pub usage: Usage,
    /// Bytes that reached the host.
    pub bytes_to_host: u64,
}

impl BackendProof {
    /// The proof of `engine`, the one that has run on `context`. A split model's needs that of every rank too.
    pub fn of(engine: &Engine, context: &Context) -> Self {
        let mut proof = Self::new(engine.op_counts(), engine.usage(), &context.stats());
        proof.problems.extend(
            Errand::Prove.send(context).map_or_else(|error| vec![error.to_string()], |()| problems_of_others(context)),
        );
        Self { holds: proof.problems.is_empty(), ..proof }
    }

    /// Holds the `stats` of a context to the `declared` counts and `usage` of the one engine that has run on it.
    pub fn new(declared: &OpCounts, usage: Usage, stats: &Stats) -> Self {
        let mismatches =
            |ops: &Vec<OpTally>| ops.iter().filter(|op| op.selections + op.fallbacks != op.expected).count();
        let alternatives = declared.alternatives().map(|counts| tally(counts, &usage, stats));
        let ops = alternatives.min_by_key(mismatches).unwrap_or_default();

        let mut problems = Vec::new();
        if usage.forward_passes == 0 {
            problems.push("no forward pass ran, which proves nothing".to_owned());
        }
        for row in stats.ops.iter() {
            let what =
                if row.fallbacks > 0 { "fell back".to_owned() } else { format!("was declined by {}", row.provider) };
            let was_served = row.declines > ops.iter().find(|op| op.op == row.op).map_or(0, |op| op.fallbacks);
            let advice = if was_served { SPECIALIST } else { "" };
            problems
                .extend(row.reasons.iter().map(|(why, count)| format!("{} {what} {count}×: {why}{advice}", row.op)));
        }
        for OpTally { op, expected, selections, fallbacks, .. } in &ops {
            if selections + fallbacks != *expected {
                problems.push(format!("{op} ran {} times, but the model declares {expected}", selections + fallbacks));
            }
        }
        if stats.bytes_to_host != usage.bytes_requested {
            let (sent, asked) = (stats.bytes_to_host, usage.bytes_requested);
            problems.push(format!("{sent} bytes went to the host, but the engine asked for {asked}"));
        }
        if stats.bytes_to_peers != usage.bytes_for_peers {
            let (sent, declared) = (stats.bytes_to_peers, usage.bytes_for_peers);
            problems.push(format!("{sent} bytes went to the other ranks, but the model declares {declared}"));
        }
        let missing = ops.iter().filter(|op| op.fallbacks > 0).map(|op| op.op).collect();
        Self { holds: problems.is_empty(), problems, missing, ops, usage, bytes_to_host: stats.bytes_to_host }
    }
}

fn tally(counts: &BTreeMap<&'static str, OpCount>, usage: &Usage, stats: &Stats) -> Vec<OpTally> {
    let names: BTreeSet<_> = counts.keys().copied().chain(stats.ops.iter().map(|row| row.op)).collect();
    let of_op = |op: &'static str| {
        let rows = || stats.ops.iter().filter(|row| row.op == op);
        OpTally {
            op,
            expected: counts.get(op).map_or(0, |count| count.total(usage)),
            selections: stats.selections(op),
            declines: rows().map(|row| row.declines).sum(),
            fallbacks: rows().map(|row| row.fallbacks).sum(),
        }
    };
    names.into_iter().map(of_op).collect()
}

impl fmt::Display for BackendProof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if self.holds { "holds" } else { "does not hold" };
        writeln!(f, "backend proof: {state}, over {} forward passes", self.usage.forward_passes)?;
        writeln!(f, "  {:18} declared  selections  declines  fallbacks", "op")?;
        for OpTally { op, expected, selections, declines, fallbacks } in &self.ops {
            writeln!(f, "  {op:18} {expected:8}  {selections:10}  {declines:8}  {fallbacks:9}")?;
        }
        writeln!(
            f,
            "  bytes to the host: {}, of which the engine asked for {}",
            self.bytes_to_host, self.usage.bytes_requested
        )?;
        if self.usage.bytes_for_peers > 0 {
            writeln!(
                f,
                "  bytes declared for the other ranks: {}; each of those has its own proof",
                self.usage.bytes_for_peers
            )?;
        }
        self.problems.iter().try_for_each(|problem| writeln!(f, "  problem: {problem}"))?;
        if !self.missing.is_empty() {
            writeln!(f, "  missing on the device: {}", self.missing.join(", "))?;
        }
        Ok(())
    }
}
