use opsel_ops::fused::{AddNorm, AddNormArgs, FusedSite};
use opsel_ops::{Add, AddArgs, Result, Site, Tensor};

use crate::decoder::NormKind;
use crate::{Norm, OpCounts};

/// Adds a branch to the residual stream, and normalises the sum for the next branch.
pub struct ResidualNorm {
    norm: Norm,
    sum: Sum,
}

enum Sum {
    WithNorm(FusedSite<AddNorm>),
    Alone(Site<Add>),
}

impl ResidualNorm {
    /// The calls of a block that is given a branch. The first of a model is given none, and calls only its norm.
    pub fn op_counts(norm: NormKind) -> OpCounts {
        Norm::op_counts(norm).per_pass::<Add>(1)
    }

    /// One call of `add`, then one of `norm`.
    pub fn new(add: Site<Add>, norm: Norm) -> Result<Self> {
        let sum = match norm.rms_site() {
            Some(site) => Sum::WithNorm(FusedSite::new(&[&add, site])?),
            None => Sum::Alone(add),
        };
        Ok(Self { norm, sum })
    }

    /// Adds `branch`, if there is one yet, to `x`. Returns the norm of `x`.
    pub fn forward(&self, x: &mut Tensor, branch: Option<Tensor>) -> Result<Tensor> {
        match (&self.sum, branch) {
            (Sum::WithNorm(site), Some(branch)) => {
                let (sum, normed) = site.call(AddNormArgs::new(x, &branch, &self.norm.weight, self.norm.epsilon))?;
                *x = sum;
                return Ok(normed);
            }
            (Sum::Alone(add), Some(branch)) => *x = add.call(AddArgs::new(x, &branch))?,
            (_, None) => {}
        }
        self.norm.forward(x)
    }
}
