//! Holds a provider to its op's reference: seeded cases, named tolerances, and the comparison.

mod compare;
mod ggml;
mod inputs;
mod paging;
mod shadow;
mod tolerance;
mod trial;

pub use compare::Deviation;
pub(crate) use compare::Expected;
pub use inputs::WeightFormat;
pub use paging::{PagedCache, Paging};
pub use shadow::ShadowKv;
pub use tolerance::Tolerance;
pub use trial::{Case, Outcome, Trial};
