//! Run language models through named ops, and prove which device did the work.
//!
//! This crate links the built-in devices and gathers the others under one name. A crate that adds an op, a device or
//! an architecture gets the whole command line for it from [`cli::main`].
#![forbid(unsafe_code)]

pub mod cli;

#[cfg(feature = "gpu")]
pub use opsel_gpu as gpu;
#[cfg(feature = "metal")]
pub use opsel_metal as metal;
#[cfg(feature = "mpi")]
pub use opsel_mpi as mpi;
#[cfg(feature = "serve")]
pub use opsel_serve as serve;
#[cfg(feature = "tenstorrent")]
pub use opsel_tenstorrent as tenstorrent;

pub use opsel_cpu as cpu;
pub use opsel_models as models;
pub use opsel_ops as ops;
pub use opsel_proof as proof;

/// Runs the examples of these pages as tests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/library.md")]
struct Pages;
