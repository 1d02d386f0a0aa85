//! What opsel's own checks and engine need from this crate.
//!
//! **Nothing here is stable.** Any release may change it without a note, and no backend or model needs it.

mod call;
mod context;
mod rehearsal;

pub use call::{InspectCall, TensorId};
pub use context::{InspectContext, OPENING};
pub use rehearsal::{Answer, PARTS, Rehearsal, Rehearser, Way};

pub use crate::conformance::archive::{Archive, Array, Restorer, Saver, exported_case};
pub use crate::conformance::bias::Bias;
pub use crate::conformance::case::{Finding, Settings, run_case};
pub use crate::conformance::compare::{bias_of, no_deviation};
pub use crate::conformance::feed::MAKING_INPUTS;
pub use crate::conformance::shadow::ShadowKv;
pub use crate::monitor::{Monitor, Span};
pub use crate::replay::replayer::Replayer;
pub use crate::selector::LACKS_FEATURE;
