use opsel_ops::fused::{FusedSite, Part, Projections, ProjectionsArgs};
use opsel_ops::{Error, Result, Tensor};

use crate::Linear;

/// Up to four layers that read one input. A device may run them as one call.
pub struct Linears<const N: usize> {
    linears: [Linear; N],
    products: FusedSite<Projections>,
}

impl<const N: usize> Linears<N> {
    /// A block of these layers, with their calls.
    pub fn new(linears: [Linear; N]) -> Result<Self> {
        Ok(Self { products: FusedSite::new(&linears.each_ref().map(|linear| &linear.site as &dyn Part))?, linears })
    }

    /// Each layer's output for `x`.
    pub fn forward(&self, x: &Tensor) -> Result<[Tensor; N]> {
        let weights = self.linears.each_ref().map(|linear| &linear.weight);
        let mut outputs = <[Tensor; N]>::try_from(self.products.call(ProjectionsArgs::new(x, &weights))?)
            .map_err(|found| Error::device(format!("Projections gave {} tensors for {N} weights", found.len())))?;
        outputs.iter_mut().zip(&self.linears).try_for_each(|(output, linear)| linear.add_bias(output))?;
        Ok(outputs)
    }
}
