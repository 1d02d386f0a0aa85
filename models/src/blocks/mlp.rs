use opsel_ops::extended::{Gelu, GeluArgs, GeluForm};
use opsel_ops::fused::{FusedSite, GatedProjection, GatedProjectionArgs};
use opsel_ops::{Result, SiluAndMul, SiluAndMulArgs, Site, Tensor};

use super::Linears;
use crate::{Linear, OpCounts};

/// `down(silu(gate(x)) * up(x))`.
pub struct GatedMlp {
    gated: Gated,
    down: Linear,
}

enum Gated {
    Whole([Linear; 2], FusedSite<GatedProjection>),
    /// Biases come between the products and the activation.
    Biased(Linears<2>, Site<SiluAndMul>),
}

impl GatedMlp {
    /// The calls of a block whose three projections all have a `bias`, or none.
    pub fn op_counts(bias: bool) -> OpCounts {
        Linear::op_counts(bias).times(3).per_pass::<SiluAndMul>(1)
    }

    /// A block of these layers.
    pub fn new(gate: Linear, up: Linear, activation: Site<SiluAndMul>, down: Linear) -> Result<Self> {
        if gate.has_bias() || up.has_bias() {
            return Ok(Self { gated: Gated::Biased(Linears::new([gate, up])?, activation), down });
        }
        let site = FusedSite::new(&[&gate.site, &up.site, &activation])?;
        Ok(Self { gated: Gated::Whole([gate, up], site), down })
    }

    /// The block's output for `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down.forward(&match &self.gated {
            Gated::Whole([gate, up], site) => site.call(GatedProjectionArgs::new(x, &gate.weight, &up.weight))?,
            Gated::Biased(linears, activation) => {
                let [gate, up] = linears.forward(x)?;
                activation.call(SiluAndMulArgs::new(&gate, &up))?
            }
        })
    }
}

/// `down(gelu(gate(x)) * up(x))`, or with no gate `down(gelu(up(x)))`.
pub struct GeluMlp {
    input: GeluInput,
    activation: Site<Gelu>,
    form: GeluForm,
    down: Linear,
}

enum GeluInput {
    Gated(Box<Linears<2>>),
    Plain(Box<Linear>),
}

impl GeluMlp {
    /// The calls of a block that is `gated` or not, and whose projections all have a `bias`, or none.
    pub fn op_counts(gated: bool, bias: bool) -> OpCounts {
        Linear::op_counts(bias).times(2 + usize::from(gated)).per_pass::<Gelu>(1)
    }

    /// A block of these layers.
    pub fn new(gate: Option<Linear>, up: Linear, activation: Site<Gelu>, form: GeluForm, down: Linear) -> Result<Self> {
        let input = match gate {
            Some(gate) => GeluInput::Gated(Box::new(Linears::new([gate, up])?)),
            None => GeluInput::Plain(Box::new(up)),
        };
        Ok(Self { input, activation, form, down })
    }

    /// The block's output for `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.down.forward(&match &self.input {
            GeluInput::Gated(linears) => {
                let [gate, up] = linears.forward(x)?;
                self.activation.call(GeluArgs::new(&gate, self.form).times(&up))?
            }
            GeluInput::Plain(up) => self.activation.call(GeluArgs::new(&up.forward(x)?, self.form))?,
        })
    }
}
