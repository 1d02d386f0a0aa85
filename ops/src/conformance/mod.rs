//! Holds a provider to its op's reference: seeded cases, named tolerances, and the comparison.

mod archive;
mod bias;
mod case;
mod compare;
mod feed;
mod ggml;
mod inputs;
mod memory;
mod paging;
mod shadow;
mod tolerance;
mod trial;

pub use archive::{Archive, Argument, Array, Restorer, Saver};
pub(crate) use archive::{not_exportable, restore};
pub use bias::Bias;
pub use case::{Case, Finding, Outcome, Settings};
pub use compare::Deviation;
pub(crate) use compare::Expected;
pub use feed::MAKING_INPUTS;
pub use inputs::WeightFormat;
pub(crate) use memory::soil;
pub use paging::{PagedCache, Paging};
pub use shadow::ShadowKv;
pub use tolerance::Tolerance;
pub use trial::Trial;
