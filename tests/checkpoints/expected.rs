//! What `transformers` gave, and how an output is held against it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use crate::command::{Logprob, Output, Run};

/// The largest error of the full precision class, in nats.
pub const FULL: f64 = 0.05;
/// The reduced class's limit on a prompt's mean error, applied here to every single log-prob.
pub const REDUCED: f64 = 0.25;

#[derive(Deserialize)]
pub struct Case {
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    top_ids: Vec<Vec<u32>>,
    top_logprobs: Vec<Vec<f64>>,
    #[serde(default)]
    pub prompt: String,
    #[serde(default)]
    pub text: String,
    #[serde(default)]
    pub rope_scaling: Value,
}

pub fn case(name: &str) -> &'static Case {
    #[derive(Deserialize)]
    struct Expected {
        cases: BTreeMap<String, Case>,
    }
    static EXPECTED: LazyLock<Expected> =
        LazyLock::new(|| serde_json::from_str(include_str!("expected.json")).unwrap());
    EXPECTED.cases.get(name).unwrap_or_else(|| panic!("expected.json has no case {name}"))
}

impl Case {
    /// Gives `run` this case's prompt and checks what comes back.
    #[track_caller]
    pub fn check(&self, run: Run, limit: f64) {
        self.check_output(&run.prompt_ids(&self.prompt_ids).steps(self.token_ids.len()).output(), limit);
    }

    /// A near-tie may go either way, and the steps after it cannot be compared.
    #[track_caller]
    pub fn check_output(&self, output: &Output, limit: f64) {
        assert_eq!(output.prompt_ids, self.prompt_ids);
        assert_eq!(output.token_ids.len(), self.token_ids.len());
        for (step, &token) in output.token_ids.iter().enumerate() {
            self.check_step(step, &output.logprobs[step], limit);
            if token != self.token_ids[step] {
                let rank = self.top_ids[step].iter().position(|&id| id == token);
                let gap = rank.map(|rank| self.top_logprobs[step][0] - self.top_logprobs[step][rank]);
                assert!(gap.is_some_and(|gap| gap <= limit), "step {step}: token {token} trails by {gap:?}");
                break;
            }
        }
    }

    #[track_caller]
    pub fn check_step(&self, step: usize, ours: &[Logprob], limit: f64) {
        for (&id, &expected) in self.top_ids[step].iter().zip(&self.top_logprobs[step]) {
            let found = ours.iter().find(|entry| entry.id == id).map(|entry| entry.logprob);
            let close = found.is_some_and(|found| (found - expected).abs() <= limit);
            assert!(close, "step {step}: token {id} has log-prob {found:?}, and {expected} in transformers");
        }
    }
}
