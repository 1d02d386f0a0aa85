//! What `opsel-proof` needs to see inside a call. This is no part of the crate's stable interface.

mod operands;
mod rehearsal;

pub use operands::{Operands, TensorId};
pub use rehearsal::{Answer, PARTS, Rehearsal, Rehearser, Way};
