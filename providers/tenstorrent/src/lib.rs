//! The device `tenstorrent`, with a provider named `ttnn` for its ops.
//!
//! Linking the crate with its feature `tenstorrent` registers them; without the feature it is empty. The same calls
//! run on a card, on the simulator and on the mock cluster: TT-Metal picks among those from the environment.
//!
//! Another crate provides its own op with [`Tenstorrent`] as the provider's `Device`, and the arithmetic of [`Matrix`].
#![cfg(feature = "tenstorrent")]
#![deny(unsafe_code)]

mod device;
mod inputs;
mod kv;
mod matrix;
mod ops;
mod programs;
mod tally;
mod tiles;
#[allow(unsafe_code)]
mod ttnn;
mod weight;

pub use device::Tenstorrent;
pub use matrix::Matrix;
pub use programs::Function;
pub use weight::ChipWeight;
