//! Checks whose verdicts can be trusted.
