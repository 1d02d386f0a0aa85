//! The built-in MLPs: the branches that work on each token alone.

mod dense;
mod experts;
mod sparse;

use opsel_ops::Result;

use super::{Branch, Forward, Needs, Scope};
use crate::OpCounts;
pub use dense::Dense;
pub use sparse::{Routing, SharedExpert, Sparse};

/// What [`LayerConfig::mlp`](super::LayerConfig::mlp) gives.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Mlp {
    /// One MLP for every token.
    Dense(Dense),
    /// A mixture of experts.
    Sparse(Box<Sparse>),
}

impl Mlp {
    fn branch(&self) -> &dyn Branch {
        match self {
            Self::Dense(dense) => dense,
            Self::Sparse(sparse) => &**sparse,
        }
    }
}

impl Branch for Mlp {
    fn needs(&self) -> Needs {
        self.branch().needs()
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        self.branch().calls_when_split()
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        self.branch().load(scope)
    }
}
