//! Two architectures on opsel's public API alone: StableLM, which data describe, and Arcee, which needs an op of its own.
//!
//! Linking the crate registers them, so it exports nothing.
#![forbid(unsafe_code)]

mod arcee;
mod cpu;
mod squared_relu;
mod stablelm;
