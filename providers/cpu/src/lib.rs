//! Tuned CPU providers for every op.
