//! Providers for every op, on MLX.
//!
//! Linking this crate registers two devices that share all their code: `metal`, on MLX's GPU stream, and `mlx-cpu`, on
//! its CPU stream. The crate is empty without the feature `metal`.
#![cfg(feature = "metal")]
#![deny(unsafe_code)]

mod device;
mod kv;
#[allow(unsafe_code)]
mod mlx;
mod providers;
mod weight;
