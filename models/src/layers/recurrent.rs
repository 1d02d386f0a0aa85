//! Layers that keep a fixed-size state for each sequence.

use std::cell::OnceCell;
use std::rc::Rc;

use opsel_ops::extended::{CausalConv, CausalConvArgs};
use opsel_ops::{Error, Result, Site, StateCache, Step, Tensor, Weight};

/// One of the states that a model [declares](crate::ModelSpec::with_state_layers). The engine makes its slots as it loads.
#[derive(Clone, Default)]
pub struct LayerState(Rc<OnceCell<StateCache>>);

impl LayerState {
    /// Its slots, for an op's arguments.
    pub fn cache(&self) -> Result<&StateCache> {
        self.0.get().ok_or_else(|| Error::input("a layer's state has no slots until the engine has loaded"))
    }

    pub(crate) fn fill(&self, cache: StateCache) {
        self.0.get_or_init(|| cache);
    }
}

/// A convolution of each channel over a sequence's last tokens.
pub struct CausalConvolution {
    pub(crate) site: Site<CausalConv>,
    pub(crate) weight: Weight,
    pub(crate) silu: bool,
    pub(crate) state: LayerState,
}

impl CausalConvolution {
    /// Convolves `x`, and moves each sequence's state on.
    pub fn forward(&self, x: &Tensor, step: &Step) -> Result<Tensor> {
        self.site.call(CausalConvArgs::new(x, &self.weight, self.state.cache()?, step).with_silu(self.silu))
    }
}
