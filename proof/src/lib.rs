//! Checks whose verdicts can be trusted: conformance, the backend proof, the parity gate, diff and the matrix.
#![forbid(unsafe_code)]

mod backend_proof;
mod bias;
mod blind_spots;
mod conform;
mod diff;
mod export;
mod file;
mod fresh;
mod gate;
mod junit;
mod known;
mod lane;
mod matrix;
mod module_diff;
mod prompts;
mod quote;
mod ranks;
mod routing;
mod trace;
mod verdict;

pub use backend_proof::{BackendProof, OpTally};
pub use bias::Biased;
pub use conform::{
    Attempt, CaseResult, CaseStatus, ConformOptions, ConformReport, Extent, InProcess, Runner, assert_conforms, conform,
};
pub use diff::{CheckedCall, DiffReport, FreeRun, LayerError, diff, long_prompt, short_prompts};
pub use file::{between_writes, require_writable};
pub use gate::{
    Agreement, BatchedPhase, Bootstrap, Diagnosis, GateReport, Goldens, PairResult, PromptResult, ServedPhase, Traffic,
    bootstrap, gate,
};
pub use junit::{JunitCase, write_junit};
pub use known::{KnownCase, KnownFailures};
pub use lane::lane_name;
pub use matrix::{Matrix, MatrixReport};
pub use module_diff::{Activations, ComparedModule, ModuleDiffReport, Side, diff_modules};
pub use quote::{shell_option, shell_word};
pub use ranks::follow;
pub use routing::NearTie;
pub use trace::Trace;
pub use verdict::Verdict;
