//! The device `queue`, which behaves as a real runtime does: kernels run later, on another thread, in pooled memory
//! that nobody clears, on `bf16` rows padded to 32. It has fused kernels and a specialist, and replays decoding steps.
//!
//! Its logits are `f32`. With `--device-opt f32=true`, or for a model that needs it, so is everything else.
//!
//! `--device-opt fault=MISTAKE:OP` plants one of the mistakes in [`Mistake`], which is how opsel tests its checks.

mod device;
mod faults;
mod fused;
mod kernels;
mod memory;
mod providers;
mod queue;
mod state;
mod tables;
mod traffic;

pub use faults::Mistake;
