//! StableLM with attention and MLP in parallel, and the `LayerNorm` op that it needs, on opsel's public API alone.
//!
//! Linking the crate registers both, so it exports nothing.
#![forbid(unsafe_code)]

mod config;
mod cpu;
mod layer_norm;
mod model;
