//! Raw bindings to `shim/shim.h`, a small C interface to TT-NN. That header states the rules.
//!
//! The crate is empty without its feature `ttnn`. With it, the build finds the SDK through `TT_METAL_PREFIX` or
//! `TT_METAL_HOME`, and gives dependents the folder of its libraries as `DEP_TT_METAL_LIB`.
#![cfg(feature = "ttnn")]
#![allow(non_camel_case_types, missing_docs)]

include!(concat!(env!("OUT_DIR"), "/shim.rs"));

/// What the build could tell of the SDK's version.
pub const SDK: &str = env!("TT_METAL_SYS_SDK");
