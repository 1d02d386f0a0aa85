//! Holds one prompt's steps to the oracle's.

use opsel_models::Token;
use opsel_ops::Precision;
use serde::Serialize;

use super::goldens::GoldenPrompt;

/// A choice this close to the oracle's best is a near-tie.
pub(super) const NEAR_TIE_NATS: f32 = 0.5;
/// How many of the oracle's best tokens have their log-probs compared.
pub(crate) const COMPARED: usize = 5;

/// How a prompt's choices agree with the oracle's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Agreement {
    /// Every choice is the oracle's.
    Strict,
    /// Each other choice is within 0.5 nats of the oracle's best.
    NearTie,
    /// Some choice is further away, or is not among the oracle's 20 best.
    Divergent,
}

/// One prompt of a gate. Steps count from 1.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PromptResult {
    /// Tokens in the prompt.
    pub prompt_tokens: usize,
    /// How its choices agree.
    pub agreement: Agreement,
    /// The device's own choice at each step.
    pub token_ids: Vec<u32>,
    /// How far its worst choice is below the oracle's best. For one outside the oracle's 20 best, at least this far.
    pub max_gap_nats: f32,
    /// The step of that choice, if any differs.
    pub max_gap_step: Option<usize>,
    /// The largest error in the log-probs of the oracle's five best tokens. A NaN counts as `f32::MAX`.
    pub max_logprob_error_nats: f32,
    /// The mean of those errors.
    pub mean_logprob_error_nats: f32,
    /// The first step at which `GreedyArgmax` passed over a larger one of the device's own logits.
    pub wrong_argmax_step: Option<usize>,
    /// The near-ties between experts that the device settled otherwise than the oracle. Where this is not 0, the
    /// figures above are against the `reference` device with the same experts. It is counted only if the prompt needs it.
    pub expert_near_ties: usize,
    /// The device's log-probs of the compared tokens, step by step.
    #[serde(skip)]
    logprobs: Vec<Vec<f32>>,
}

/// The limit on a prompt's log-prob error, and which error it limits.
pub(crate) fn logprob_limit(precision: Precision) -> (f32, &'static str) {
    if precision == Precision::Full { (0.05, "largest") } else { (0.25, "mean") }
}

impl PromptResult {
    pub(super) fn new(golden: &GoldenPrompt, steps: &[Token]) -> Self {
        let compared =
            |(token, ids): (_, &Vec<u32>)| ids.iter().take(COMPARED).map(|&id| logprob_of(token, id)).collect();
        let logprobs = steps.iter().zip(&golden.top_ids).map(compared).collect();
        let wrong_argmax_step = steps.iter().position(passes_over_its_best).map(|index| index + 1);
        Self { wrong_argmax_step, ..Self::score(golden, steps.iter().map(|token| token.argmax).collect(), logprobs) }
    }

    /// The same run against `golden`, which took the device's side in so many near-ties between experts.
    pub(super) fn against(&self, golden: &GoldenPrompt, expert_near_ties: usize) -> Self {
        let scored = Self::score(golden, self.token_ids.clone(), self.logprobs.clone());
        Self { wrong_argmax_step: self.wrong_argmax_step, expert_near_ties, ..scored }
    }

    fn score(golden: &GoldenPrompt, token_ids: Vec<u32>, logprobs: Vec<Vec<f32>>) -> Self {
        let (mut agreement, mut worst, mut errors) = (Agreement::Strict, None::<(f32, usize)>, Vec::new());
        let steps = token_ids.iter().zip(&logprobs).zip(golden.top_ids.iter().zip(&golden.top_logprobs));
        for (((&choice, ours), (ids, theirs)), step) in steps.zip(1..) {
            // `min` also turns a NaN into the largest error.
            errors.extend(ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs).abs().min(f32::MAX)));
            let best = (0..ids.len()).fold(0, |best, rank| if theirs[rank] > theirs[best] { rank } else { best });
            if choice != ids[best] {
                let rank = ids.iter().position(|&id| id == choice);
                let gap = theirs[best] - theirs[rank.unwrap_or(ids.len() - 1)];
                let is_near = rank.is_some() && gap <= NEAR_TIE_NATS;
                agreement = agreement.max(if is_near { Agreement::NearTie } else { Agreement::Divergent });
                worst = worst.filter(|&(earlier, _)| earlier >= gap).or(Some((gap, step)));
            }
        }
        let mean = errors.iter().map(|&error| f64::from(error)).sum::<f64>() / errors.len() as f64;
        Self {
            prompt_tokens: golden.prompt_ids.len(),
            agreement: if token_ids.len() == golden.token_ids.len() { agreement } else { Agreement::Divergent },
            token_ids,
            max_gap_nats: worst.map_or(0.0, |(gap, _)| gap),
            max_gap_step: worst.map(|(_, step)| step),
            max_logprob_error_nats: errors.iter().copied().fold(0.0, f32::max),
            mean_logprob_error_nats: (mean as f32).min(f32::MAX),
            wrong_argmax_step: None,
            expert_near_ties: 0,
            logprobs,
        }
    }

    /// The error that the class limits.
    pub(super) fn logprob_error(&self, precision: Precision) -> f32 {
        if precision == Precision::Full { self.max_logprob_error_nats } else { self.mean_logprob_error_nats }
    }

    /// Why the prompt fails, if it does.
    pub(super) fn failure(&self, precision: Precision) -> Option<String> {
        let ((limit, kind), error) = (logprob_limit(precision), self.logprob_error(precision));
        let (gap, step) = (self.max_gap_nats, self.max_gap_step.unwrap_or(0));
        let reasons = [
            (self.agreement == Agreement::Divergent)
                .then(|| format!("divergent, by {gap:.3} nats or more at step {step}")),
            (error > limit).then(|| format!("{kind} log-prob error {}, limit {limit}", nats(error))),
            self.wrong_argmax_step.map(|step| format!("GreedyArgmax missed the device's own best at step {step}")),
        ];
        reasons.into_iter().flatten().reduce(|first, second| format!("{first}; {second}"))
    }
}

pub(super) fn logprob_of(token: &Token, id: u32) -> f32 {
    token.logprobs.as_ref().and_then(|row| row.get(id as usize).copied()).unwrap_or(f32::NAN)
}

/// A near-tie excuses rounding in the logits, and not an argmax that misreads them.
fn passes_over_its_best(token: &Token) -> bool {
    let row = token.logprobs.as_deref().unwrap_or_default();
    row.get(token.argmax as usize).is_some_and(|chosen| row.iter().any(|other| other > chosen))
}

pub(crate) fn nats(error: f32) -> String {
    if error < 1e30 { format!("{error:.4} nats") } else { "not a number".to_owned() }
}
