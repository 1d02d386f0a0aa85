//! The device `tenstorrent`, with a provider named `ttnn` for every op.
//!
//! Linking the crate with its feature `tenstorrent` registers them; without the feature it is empty. The same calls
//! run on a card, on the simulator and on the mock cluster: TT-Metal picks among those from the environment.
#![cfg(feature = "tenstorrent")]
#![deny(unsafe_code)]

mod device;
mod kv;
mod ops;
mod tiles;
#[allow(unsafe_code)]
mod ttnn;
