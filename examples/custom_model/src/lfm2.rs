//! LFM2 with a token mixer of this crate. Attention, the MLPs, the norms and the head are the decoder's.

use opsel::models::blocks::Linears;
use opsel::models::decoder::{Branch, Decoder, Family, Forward, Layer, Needs, Scope, Up};
use opsel::models::{Config, Linear};
use opsel::ops::{Result, Shape, WeightRole};

use crate::gated_conv::{GatedConv, GatedConvArgs};

opsel::models::register_architecture!("Lfm2ForCausalLM", "lfm2", lfm2);

#[derive(Clone, Copy, Debug, PartialEq)]
struct ConvMixer {
    channels: usize,
    width: usize,
}

impl Branch for ConvMixer {
    fn needs(&self) -> Needs {
        let op_counts = Linear::op_counts(false).times(4).per_pass::<GatedConv>(1);
        Needs::new(op_counts).with_state(Shape::new(self.width - 1, self.channels))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (loader, Self { channels, width }) = (scope.loader(), *self);
        let [b, c, x] = scope.projection("conv.in_proj", channels, 3 * channels, false)?.split([channels; 3])?;
        let inputs = Linears::new([scope.linear_of("b", &b)?, scope.linear_of("c", &c)?, scope.linear_of("x", &x)?])?;
        let taps = loader.stored(&scope.module("conv.conv.weight"), &[channels, 1, width])?;
        let taps = loader.weight(&taps.reshaped(Shape::new(1, channels * width))?, WeightRole::Vector)?;
        let (conv, state) = (scope.site::<GatedConv>("conv")?, scope.state(0)?);
        let output = scope.output("out_proj", "conv.out_proj", channels, false)?;
        Ok(Box::new(move |x, pass| {
            let inputs = inputs.forward(x)?;
            let args = GatedConvArgs { inputs: inputs.each_ref(), taps: &taps, state: state.cache()?, step: pass.step };
            output.forward(&conv.call(args)?)
        }))
    }
}

/// It reads a config as `save_pretrained` writes it. The built-in family also knows the defaults and older spellings.
fn lfm2(config: &Config) -> Result<Decoder> {
    config.refuse(&["conv_bias", "block_ff_dim", "tie_embedding"])?;
    config.require("block_auto_adjust_ff_dim", true)?;
    config.require("block_ffn_dim_multiplier", 1.0)?;
    let inner = (2 * config.size("intermediate_size")? / 3).next_multiple_of(config.size("block_multiple_of")?);
    let conv = ConvMixer { channels: config.size("hidden_size")?, width: config.size("conv_L_cache")? };

    let mut family = Family::default();
    family.qk_norm = true;
    family.names.attention_norm = "operator_norm";
    family.names.qk_norm = ["self_attn.q_layernorm", "self_attn.k_layernorm"];
    family.names.output = "self_attn.out_proj";
    family.names.mlp_norm = "ffn_norm";
    family.names.up = Up::Gated(["feed_forward.w1", "feed_forward.w3"]);
    family.names.down = "feed_forward.w2";
    family.names.final_norm = "embedding_norm";
    Decoder::parse_with(&config.with_aliases(&[("rms_norm_eps", "norm_eps")]), family, |layer| match layer.kind {
        "conv" => Ok(Layer::new(conv, layer.dense(inner)?)),
        _ => Ok(Layer::new(layer.attention()?, layer.dense(inner)?)),
    })
}
