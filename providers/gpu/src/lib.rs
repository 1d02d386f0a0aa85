//! Providers for every op, on any GPU with a Vulkan, Metal or DX12 driver.
//!
//! Linking this crate registers the device `gpu`. The crate is empty without the feature `gpu`. Its kernels are the
//! WGSL templates in `kernels/`, and docs/gpu.md says how they are put together.
#![cfg(feature = "gpu")]
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod adapter;
mod cache;
mod device;
mod format;
mod kernels;
mod launch;
mod matrix;
mod providers;
mod receipts;
mod stream;
mod validation;
mod weight;

pub use device::Gpu;
