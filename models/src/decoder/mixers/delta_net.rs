use opsel_ops::extended::{CausalConv, GatedDeltaRule, GatedDeltaRuleArgs};
use opsel_ops::{Result, RmsNorm, Shape, SiluAndMul, SiluAndMulArgs};

use super::convolution_width;
use crate::blocks::Linears;
use crate::decoder::{Branch, Forward, Needs, Projection, Scope};
use crate::{Config, Linear};

/// No real layer's state comes near this many values.
const MAX_STATE: usize = 1 << 30;

/// The linear attention of Qwen3.5 and Qwen3-Next, in the module `linear_attn`: a convolution, the gated delta rule, and
/// a gated norm. What it remembers of a sequence has one size at any length.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeltaNet {
    key_heads: usize,
    key_dim: usize,
    value_heads: usize,
    value_dim: usize,
    width: usize,
}

impl DeltaNet {
    /// Reads the five keys that start with `linear_`.
    pub fn parse(config: &Config) -> Result<Self> {
        const HEADS: &str = "linear_num_value_heads";
        let (key_heads, key_dim) = (config.size("linear_num_key_heads")?, config.size("linear_key_head_dim")?);
        let (value_heads, value_dim) = (config.size(HEADS)?, config.size("linear_value_head_dim")?);
        if !value_heads.is_multiple_of(key_heads) {
            return Err(config.error(HEADS, format!("is {value_heads}, no multiple of the {key_heads} heads of keys")));
        }
        if (value_heads * key_dim).saturating_mul(value_dim) > MAX_STATE {
            return Err(
                config.error(HEADS, format!("is {value_heads}, which gives a state of over {MAX_STATE} values"))
            );
        }
        let width = convolution_width(config, "linear_conv_kernel_dim")?;
        Ok(Self { key_heads, key_dim, value_heads, value_dim, width })
    }

    fn values(&self) -> usize {
        self.value_heads * self.value_dim
    }

    /// Queries, keys and values, which pass the convolution together.
    fn channels(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.values()
    }

    /// Those of the convolution's channels, of the output's gate `z`, and of the rule's `b` and `a`.
    fn projections(&self, scope: &Scope<'_>) -> Result<[Projection; 4]> {
        let (values, heads) = (self.values(), self.value_heads);
        let read = |module, outputs| scope.projection(module, scope.hidden_size(), outputs, false);
        if !scope.loader().has_matrix(&scope.module("in_proj_qkvz")) {
            let qkv = read("in_proj_qkv", self.channels())?;
            return Ok([qkv, read("in_proj_z", values)?, read("in_proj_b", heads)?, read("in_proj_a", heads)?]);
        }
        // Qwen3-Next stores two, whose outputs are those of each head of keys in turn.
        let (all, dim, served) = (self.channels() + values, self.key_dim, values / self.key_heads);
        let part = |start, len| (start..all).step_by(all / self.key_heads).flat_map(move |first| first..first + len);
        let qkvz = read("in_proj_qkvz", all)?;
        let qkv = qkvz.outputs(part(0, dim).chain(part(dim, dim)).chain(part(2 * dim, served)))?;
        let [b, a] = read("in_proj_ba", 2 * heads)?.split([heads / self.key_heads; 2])?;
        Ok([qkv, qkvz.outputs(part(2 * dim + served, served))?, b, a])
    }
}

impl Branch for DeltaNet {
    fn needs(&self) -> Needs {
        let counts = Linear::op_counts(false).times(5).per_pass::<CausalConv>(1).per_pass::<GatedDeltaRule>(1);
        Needs::new(counts.per_pass::<RmsNorm>(1).per_pass::<SiluAndMul>(1))
            .with_state(Shape::new(self.width - 1, self.channels()))
            .with_state(Shape::new(self.value_heads * self.key_dim, self.value_dim))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (scope, key_heads) = (scope.within("", "linear_attn"), self.key_heads);
        let [qkv, z, b, a] = self.projections(&scope)?;
        let linear = |name: &str, projection| scope.linear_of(&format!("in_proj_{name}"), projection);
        let inputs = Linears::new([linear("qkv", &qkv)?, linear("z", &z)?, linear("b", &b)?, linear("a", &a)?])?;
        let convolution = scope.convolution("conv1d", 0, true)?;
        let (rule, state) = (scope.site::<GatedDeltaRule>("delta_rule")?, scope.state(1)?);
        let (a_log, dt_bias) = (scope.vector("A_log", self.value_heads)?, scope.vector("dt_bias", self.value_heads)?);
        let norm = scope.plain_norm("norm", self.value_dim, scope.epsilon())?;
        let gate = scope.site::<SiluAndMul>("norm_gate")?;
        let output = scope.output("out_proj", "out_proj", self.values(), false)?;
        Ok(Box::new(move |x, pass| {
            let [qkv, z, b, a] = inputs.forward(x)?;
            let qkv = convolution.forward(&qkv, pass.step)?;
            let args =
                GatedDeltaRuleArgs::new(&qkv, [&a, &b], [&a_log, &dt_bias], key_heads, state.cache()?, pass.step);
            output.forward(&gate.call(SiluAndMulArgs::new(&z, &norm.forward(&rule.call(args)?)?))?)
        }))
    }
}
