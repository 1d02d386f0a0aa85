//! Three architectures on opsel's public API alone: StableLM, which data describe; LFM2, with a token mixer and a
//! stateful op of its own; and Arcee, with a forward pass of its own.
//!
//! Linking the crate registers them, so it exports nothing.
#![forbid(unsafe_code)]

mod arcee;
mod cpu;
mod gated_conv;
mod lfm2;
mod squared_relu;
mod stablelm;
