//! What a backend with a queue and its own memory needs beside its kernels.
//!
//! | Part | Gives |
//! |---|---|
//! | [`Table`], [`Refill`] | the parts of a step as tensors that keep their addresses, for [replay](crate::replay) |
//! | [`decode_bucket`] | the [`Device::bucket`](crate::Device::bucket) that suits those tables |
//! | [`Pool`] | reuse of buffers, which keeps other work off those that a recording uses |
//! | [`SharedWeights`] | one copy of a tied table, for a device whose layout serves both roles |

mod pool;
mod tables;
mod weights;

pub use pool::{Lease, Pool, Reserved};
pub use tables::{NO_SLOT, Refill, Table, decode_bucket, table_width};
pub use weights::{Shared, SharedWeights};
