//! What a gate or a bootstrap found.

use std::fmt;
use std::path::PathBuf;

use opsel_ops::{DeviceInfo, Precision, REFERENCE_DEVICE, Stats};
use serde::Serialize;

use super::goldens::LONG;
use super::phase::CHUNK;
use super::score::{COMPARED, logprob_limit, nats};
use super::{BatchedPhase, Diagnosis, PairResult, PromptResult, ServedPhase};
use crate::blind_spots::not_reached;
use crate::prompts::{BATCH, STEPS};
use crate::quote::shell_option;
use crate::{BackendProof, CheckedCall, JunitCase, Verdict};

/// The result of [`gate`](crate::gate()). Its `Display` is the report that `opsel gate` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GateReport {
    /// A pass needs every prompt and the backend proof in all three phases, and the golden pair if there is one.
    pub verdict: Verdict,
    /// The model's architecture.
    pub architecture: &'static str,
    /// The device's name.
    pub device: &'static str,
    /// The lane's name.
    pub lane: String,
    /// What really ran the work.
    #[serde(flatten)]
    pub info: DeviceInfo,
    /// The ranks that the model was split over.
    pub ranks: usize,
    /// Who made the goldens: `transformers`, or `reference` when none were given.
    pub oracle: String,
    /// The oracle's version.
    pub oracle_version: String,
    /// The class that set the limit on log-probs.
    pub precision: Precision,
    /// Prompts run.
    pub prompts: usize,
    /// Prompts that are not divergent and whose log-probs are within the limit.
    pub passed: usize,
    /// Prompts whose every choice is the oracle's.
    pub strict: usize,
    /// Prompts whose other choices are all near-ties.
    pub near_tie: usize,
    /// The rest.
    pub divergent: usize,
    /// How far the worst choice is below the oracle's best.
    pub max_gap_nats: f32,
    /// The worst prompt's log-prob error: its largest in the full class, its mean in the reduced.
    pub logprob_error_nats: f32,
    /// The limit on that error.
    pub logprob_limit_nats: f32,
    /// Each prompt.
    pub results: Vec<PromptResult>,
    /// The check of the lane's golden pair, if it has one.
    pub pair: Option<PairResult>,
    /// Whether the device did the work.
    pub proof: BackendProof,
    /// The counts of the prompts, run once and one at a time.
    pub stats: Stats,
    /// The mistakes that this checkpoint cannot show, each of which was also logged.
    pub warnings: Vec<String>,
    /// The lengths at which the model changes that no prompt passes, such as `its window of 4096 tokens`.
    pub unreached: Vec<String>,
    /// The second phase. The fields above describe the first.
    pub batched: BatchedPhase,
    /// The third phase.
    pub served: ServedPhase,
    /// Where to look, when a prompt failed in any.
    pub diagnosis: Option<Diagnosis>,
}

impl GateReport {
    /// A JUnit case for each prompt, for the proof, for the pair and for each later phase.
    pub fn junit(&self) -> Vec<JunitCase> {
        let class = format!("gate.{}", self.lane);
        let case = |name: &str, failure: Option<String>| JunitCase::checked(&class, name, failure.as_deref());
        let joined = |problems: &[String]| (!problems.is_empty()).then(|| problems.join("; "));
        let prompts = self
            .results
            .iter()
            .zip(1..)
            .map(|(result, n)| case(&format!("prompt {n}"), result.failure(self.precision)));
        let pair = self.pair.as_ref().map(|pair| case("golden pair", joined(&pair.problems)));
        let later = [
            case("batched phase", joined(&self.batched_problems())),
            case("served phase", joined(&self.served_problems())),
        ];
        prompts.chain([case("backend proof", joined(&self.proof.problems))]).chain(pair).chain(later).collect()
    }

    fn batched_problems(&self) -> Vec<String> {
        self.problems_of(&self.batched.results, [&self.proof, &self.batched.proof])
    }

    fn served_problems(&self) -> Vec<String> {
        let ServedPhase { results, proof, traffic, .. } = &self.served;
        self.problems_of(results, [&self.batched.proof, proof]).into_iter().chain(traffic.problems()).collect()
    }

    /// The prompts that failed in a later phase, and what broke the proof there if it held before.
    fn problems_of(&self, results: &[PromptResult], [before, after]: [&BackendProof; 2]) -> Vec<String> {
        let failed = |(result, n): (&PromptResult, usize)| {
            Some(format!("prompt {n} ({} tokens): {}", result.prompt_tokens, result.failure(self.precision)?))
        };
        let unproved = after.problems.iter().filter(|_| before.holds).cloned();
        results.iter().zip(1..).filter_map(failed).chain(unproved).collect()
    }

    /// The kind of `diff` that can show this failure, with the work of the worst prompt.
    fn hint(&self) -> String {
        let Some(diagnosis) = &self.diagnosis else { return String::new() };
        let is_batch = self.passed == self.prompts;
        if is_batch && self.batched.passed == self.prompts {
            let at = |call: &CheckedCall| format!("; the first wrong call is {} at {}", call.op, call.site);
            return diagnosis.first_wrong.as_ref().map(at).unwrap_or_default();
        }
        let results = if is_batch { &self.batched.results } else { &self.results };
        let failing = results.iter().filter(|result| result.failure(self.precision).is_some());
        let worst = failing.max_by(|a, b| a.logprob_error(self.precision).total_cmp(&b.logprob_error(self.precision)));
        let len = worst.map_or(1, |result| result.prompt_tokens);
        let work = match (diagnosis.reference_passes, is_batch) {
            (Some(false), false) => {
                return "; `diff --goldens` on `--device reference` names the first wrong module".to_owned();
            }
            (Some(false), true) => return "; the model mishandles batches or chunks, which no `diff` shows".to_owned(),
            (_, false) => format!("--prompt-len {len}"),
            (_, true) => format!("--prompt-len {} --prefill-chunk {CHUNK}", len.max(3 * CHUNK)),
        };
        let what = if diagnosis.eager_passes == Some(true) { "repeats it" } else { "says where to look" };
        format!("; `diff {work} --max-tokens {STEPS}` {what}")
    }
}

impl fmt::Display for GateReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { architecture, device, info, precision, prompts, passed, strict, near_tie, divergent, .. } = self;
        writeln!(f, "gate of {architecture} on `{device}`, on {} ({})", info.runs_on, info.platform)?;
        if self.ranks > 1 {
            writeln!(f, "split over {} ranks", self.ranks)?;
        }
        if self.oracle == REFERENCE_DEVICE {
            writeln!(f, "oracle: the reference device, which checks the providers but not the model's wiring")?;
        } else {
            writeln!(f, "oracle: {} {} in f32", self.oracle, self.oracle_version)?;
        }
        writeln!(
            f,
            "prompts passed: {passed} of {prompts} ({strict} strict, {near_tie} near-tie, {divergent} divergent)"
        )?;
        let numbered = || self.results.iter().zip(1..);
        let gaps = numbered().filter_map(|(result, n)| Some((result.max_gap_nats, n, result.max_gap_step?)));
        match gaps.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((gap, n, step)) => writeln!(f, "largest gap: {gap:.3} nats, at prompt {n}, step {step}")?,
            None => writeln!(f, "largest gap: 0.000 nats, nowhere: every choice is the oracle's")?,
        }
        let worst = numbered().find(|(result, _)| result.logprob_error(*precision) == self.logprob_error_nats);
        let ((limit, kind), worst) = (logprob_limit(*precision), worst.map_or(0, |(_, n)| n));
        let error = nats(self.logprob_error_nats);
        writeln!(
            f,
            "{COMPARED} best log-probs: {kind} error {error}, at prompt {worst}; limit {limit} ({precision} class)"
        )?;
        for (result, n) in numbered() {
            if let Some(failure) = result.failure(*precision) {
                writeln!(f, "  prompt {n} ({} tokens): {failure}", result.prompt_tokens)?;
            }
        }
        for (result, n) in numbered().filter(|(result, _)| result.expert_near_ties > 0) {
            let ties = result.expert_near_ties;
            writeln!(f, "  prompt {n}: held to the reference device, which followed {ties} near-ties between experts")?;
        }
        if !self.unreached.is_empty() {
            writeln!(f, "goldens from `scripts/oracle.py goldens` reach past each length at which the model changes")?;
        }
        let longest = self.results.iter().map(|result| result.prompt_tokens).max().unwrap_or(0);
        if longest < LONG {
            writeln!(f, "the longest prompt has only {longest} tokens, so a fault at far positions cannot show")?;
        }
        if let Some(pair) = &self.pair {
            let state = if pair.holds { "holds" } else { "does not hold" };
            writeln!(f, "golden pair of `{}`: {state}, largest gap {} millinats", self.lane, pair.max_gap_mnats)?;
            pair.problems.iter().try_for_each(|problem| writeln!(f, "  {problem}"))?;
        } else {
            writeln!(f, "golden pair of `{}`: none, so no free run was checked", self.lane)?;
        }
        write!(f, "{}", self.proof)?;
        let Self { batched, served, .. } = self;
        let later = [
            (
                "batched",
                format!("in batches of up to {BATCH} and chunks of {CHUNK}"),
                batched.passed,
                &batched.proof,
                self.batched_problems(),
            ),
            ("served", format!("served with {}", served.traffic), served.passed, &served.proof, self.served_problems()),
        ];
        // What fails in one phase mostly fails in the next, and is told once.
        let (mut is_told, mut failing) = (passed != prompts, String::new());
        for (name, how, passed, proof, problems) in later {
            let state = if proof.holds { "holds" } else { "does not hold" };
            writeln!(f, "{how}: {passed} of {prompts} passed, the proof {state}")?;
            problems.iter().filter(|_| !is_told).try_for_each(|problem| writeln!(f, "  {problem}"))?;
            is_told |= passed != *prompts;
            failing.extend((!problems.is_empty()).then(|| format!(", the {name} phase fails")));
        }
        self.diagnosis.iter().try_for_each(|diagnosis| write!(f, "{diagnosis}"))?;
        let hint = self.hint();
        let (proof, banner) = (if self.proof.holds { "holds" } else { "does not hold" }, self.verdict.banner());
        let pair =
            if self.pair.as_ref().is_some_and(|pair| !pair.holds) { ", the golden pair does not hold" } else { "" };
        let beyond = not_reached(&self.unreached);
        writeln!(f, "{banner}: {passed} of {prompts} prompts, the backend proof {proof}{pair}{failing}{beyond}{hint}")
    }
}

/// The result of [`bootstrap`](crate::bootstrap). Its `Display` is what `opsel gate --bootstrap` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Bootstrap {
    /// Always [`Verdict::NotGated`].
    pub verdict: Verdict,
    /// The lane's name.
    pub lane: String,
    /// The file of tokens.
    pub file: PathBuf,
    /// Whether the device did the free run's work.
    pub proof: BackendProof,
    /// The counts of the free run.
    pub stats: Stats,
}

impl fmt::Display for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let goldens = shell_option("--goldens", self.file.parent().unwrap_or(&self.file));
        writeln!(f, "BOOTSTRAP: nothing was checked")?;
        writeln!(f, "wrote the device's free-running tokens to {}", self.file.display())?;
        self.proof.problems.iter().try_for_each(|problem| writeln!(f, "  problem: {problem}"))?;
        writeln!(f, "next: scripts/oracle.py pair MODEL {goldens} {}", shell_option("--lane", &self.lane))
    }
}
