//! Checks whose verdicts can be trusted: conformance, the backend proof, the parity gate, diff and the matrix.
#![forbid(unsafe_code)]

mod conform;
mod file;
mod junit;
mod trace;
mod verdict;

pub use conform::{CaseResult, CaseStatus, ConformOptions, ConformReport, assert_conforms, conform};
pub use junit::{JunitCase, JunitFile};
pub use trace::Trace;
pub use verdict::Verdict;
