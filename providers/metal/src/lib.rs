//! Providers for every op, on MLX.
//!
//! Linking this crate registers two devices that share all their code: `metal`, on MLX's GPU stream, and `mlx-cpu`, on
//! its CPU stream. The crate is empty without the feature `metal`.
//!
//! Another crate provides an op of its own for [`Mlx`], with the operations of its [`Stream`].
#![cfg(feature = "metal")]
#![deny(unsafe_code)]

mod device;
mod form;
mod joined;
mod kv;
#[allow(unsafe_code)]
mod mlx;
mod providers;
mod state;
mod weight;

pub use device::Mlx;
pub use mlx::{Array, Binary, Reduction, Stream, Unary};
pub use weight::Weight;
