//! Checks whose verdicts can be trusted: conformance, the backend proof, the parity gate, diff and the matrix.
#![forbid(unsafe_code)]

mod backend_proof;
mod bias;
mod blind_spots;
mod conform;
mod diff;
mod export;
mod file;
mod gate;
mod junit;
mod known;
mod lane;
mod matrix;
mod module_diff;
mod prompts;
mod quote;
mod trace;
mod verdict;

pub use backend_proof::{BackendProof, OpTally};
pub use bias::Biased;
pub use conform::{
    Attempt, CaseResult, CaseStatus, ConformOptions, ConformReport, Extent, InProcess, Runner, assert_conforms,
    conform, conform_with,
};
pub use diff::{CheckedCall, DiffReport, FreeRun, LayerError, diff, diff_and_export, long_prompt, short_prompts};
pub use gate::{
    Agreement, BatchedPhase, Bootstrap, Diagnosis, GateReport, Goldens, PairResult, PromptResult, bootstrap, gate,
};
pub use junit::{JunitCase, write_junit};
pub use known::{ConformWithKnown, KnownFailures};
pub use lane::lane_name;
pub use matrix::{Matrix, MatrixReport};
pub use module_diff::{Activations, ComparedModule, ModuleDiffReport, Side, diff_modules};
pub use quote::shell_word;
pub use trace::Trace;
pub use verdict::Verdict;
