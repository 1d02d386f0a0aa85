use opsel_ops::extended::{CausalConv, Multiply, MultiplyArgs};
use opsel_ops::{Add, Result, Shape};

use super::convolution_width;
use crate::blocks::Linears;
use crate::decoder::{Branch, Forward, Needs, Scope};
use crate::{Config, Linear};

/// LFM2's gated convolution, in the module `conv`: `out_proj(C * conv(B * x))`, where `in_proj` gives `B`, `C` and `x`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShortConv {
    channels: usize,
    width: usize,
    bias: bool,
}

impl ShortConv {
    /// Reads `conv_L_cache` and `conv_bias`.
    pub fn parse(config: &Config) -> Result<Self> {
        let (channels, width) = (config.size("hidden_size")?, convolution_width(config, "conv_L_cache")?);
        Ok(Self { channels, width, bias: config.flag("conv_bias")? })
    }
}

impl Branch for ShortConv {
    fn needs(&self) -> Needs {
        let counts = Linear::op_counts(self.bias).times(4).per_pass::<Multiply>(2).per_pass::<CausalConv>(1);
        Needs::new(counts.per_pass::<Add>(self.bias.into())).with_state(Shape::new(self.width - 1, self.channels))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (scope, channels) = (scope.within("", "conv"), self.channels);
        let [b, c, x] = scope.projection("in_proj", channels, 3 * channels, self.bias)?.split([channels; 3])?;
        let inputs = [scope.linear_of("b_proj", &b)?, scope.linear_of("c_proj", &c)?, scope.linear_of("x_proj", &x)?];
        let (inputs, convolution) = (Linears::new(inputs)?, scope.convolution("conv", 0, false)?);
        let bias = self.bias.then(|| {
            let stored = scope.loader().stored(&scope.module("conv.bias"), &[channels])?;
            scope.loader().bias(&format!("{}.bias", scope.site_name("conv")), &stored)
        });
        let bias = bias.transpose()?;
        let (before, after) = (scope.site::<Multiply>("b_gate")?, scope.site::<Multiply>("c_gate")?);
        let output = scope.output("out_proj", "out_proj", channels, self.bias)?;
        Ok(Box::new(move |x, pass| {
            let [b, c, x] = inputs.forward(x)?;
            let mut mixed = convolution.forward(&before.call(MultiplyArgs::new(&b, &x))?, pass.step)?;
            if let Some(bias) = &bias {
                mixed = bias.forward(&mixed)?;
            }
            output.forward(&after.call(MultiplyArgs::new(&c, &mixed))?)
        }))
    }
}
