//! A small C interface to MLX, for opsel's providers. `shim/shim.h` has its rules.
//!
//! The crate is empty without the feature `mlx`.
#![cfg(feature = "mlx")]
#![allow(missing_docs, non_camel_case_types)]

include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
