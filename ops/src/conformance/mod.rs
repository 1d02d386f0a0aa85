//! Holds a provider to its op's reference: seeded cases, named tolerances, and the comparison.

pub(crate) mod archive;
pub(crate) mod bias;
pub(crate) mod case;
pub(crate) mod compare;
pub(crate) mod feed;
mod ggml;
mod inputs;
mod memory;
mod paging;
mod ranks;
pub(crate) mod shadow;
mod state;
mod tolerance;
mod trial;

use archive::Archive;
pub use archive::Argument;
pub(crate) use archive::{not_exportable, restore};
use bias::Bias;
pub use case::{Case, Outcome};
use case::{Finding, Settings};
pub use compare::Deviation;
pub(crate) use compare::Expected;
pub use inputs::WeightFormat;
pub(crate) use memory::soil;
pub use paging::{PagedCache, Paging};
use shadow::ShadowKv;
pub use tolerance::Tolerance;
pub use trial::Trial;
