//! Runs the binary and reads its answer.

use std::ffi::OsStr;
use std::process::Command;

use serde::Deserialize;

/// One entry of `outputs` in `opsel run --json`.
#[derive(Debug, Deserialize)]
pub struct Output {
    pub prompt_ids: Vec<u32>,
    pub token_ids: Vec<u32>,
    pub text: Option<String>,
    pub finish_reason: String,
    #[serde(default)]
    pub logprobs: Vec<Vec<Logprob>>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
pub struct Logprob {
    pub id: u32,
    pub logprob: f64,
}

pub struct Run(Command);

impl Run {
    /// `opsel run MODEL`, kept off the network.
    pub fn new(model: impl AsRef<OsStr>) -> Self {
        Self::online(model).env("HF_HUB_OFFLINE", "1")
    }

    /// `opsel run MODEL`, which may download it.
    pub fn online(model: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
        command.arg("run").arg(model);
        Self(command)
    }

    pub fn args(mut self, args: &[&str]) -> Self {
        self.0.args(args);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn stdin(mut self, file: std::fs::File) -> Self {
        self.0.stdin(file);
        self
    }

    pub fn prompt_ids(self, ids: &[u32]) -> Self {
        let ids: Vec<String> = ids.iter().map(u32::to_string).collect();
        self.args(&["--prompt-ids", &ids.join(",")])
    }

    /// Asks for exactly `count` tokens, with enough log-probs to hold the oracle's five best.
    pub fn steps(self, count: usize) -> Self {
        self.args(&["--max-tokens", &count.to_string(), "--ignore-eos", "--logprobs", "20"])
    }

    #[track_caller]
    pub fn stdout(mut self) -> String {
        let output = self.0.output().unwrap();
        assert!(output.status.success(), "{}: {}", output.status, String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    pub fn warnings(mut self) -> String {
        let output = self.0.output().unwrap();
        assert!(output.status.success(), "{}", output.status);
        String::from_utf8(output.stderr).unwrap()
    }

    #[track_caller]
    pub fn outputs(self) -> Vec<Output> {
        #[derive(Deserialize)]
        struct Document {
            outputs: Vec<Output>,
        }
        serde_json::from_str::<Document>(&self.args(&["--json"]).stdout()).unwrap().outputs
    }

    #[track_caller]
    pub fn output(self) -> Output {
        let [output] = self.outputs().try_into().unwrap();
        output
    }

    /// Checks for exit code 1, and a message that holds `cause`.
    #[track_caller]
    pub fn assert_fails(mut self, cause: &str) {
        let output = self.0.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains(cause), "{}: {message}", output.status);
    }

    /// Checks for exit code 2, no result, and a message that holds each of `causes`.
    #[track_caller]
    pub fn assert_refused(mut self, causes: &[&str]) {
        let output = self.0.output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(2), "expected a refusal that names {causes:?}: {message}");
        assert_eq!(String::from_utf8_lossy(&output.stdout), "");
        for cause in causes {
            assert!(message.contains(cause), "{cause:?} is not in: {message}");
        }
    }
}
