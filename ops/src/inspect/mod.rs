//! What `opsel-proof` needs to see inside a call. This is no part of the crate's stable interface.

mod operands;

pub use operands::{Operands, TensorId};
