//! Checks whose verdicts can be trusted: conformance, the backend proof, the parity gate, diff and the matrix.
#![forbid(unsafe_code)]

mod file;
mod trace;

pub use trace::Trace;
