//! OLMo 2: norms only after each branch, and over all heads of queries and keys. OLMo 3 adds windows.

use opsel_ops::Result;

use crate::decoder::mixers::QkNorm;
use crate::decoder::{Decoder, Family, Layer, Residual, Windows};
use crate::{Config, register_architecture};

register_architecture!("Olmo2ForCausalLM", "olmo2", |config| olmo2(config, Family::default()));
register_architecture!("Olmo3ForCausalLM", "olmo3", olmo3);

fn olmo2(config: &Config, mut family: Family) -> Result<Decoder> {
    family.residual = Residual::NormsAfter(["post_attention_layernorm", "post_feedforward_layernorm"]);
    family.qkv_bias = config.flag("attention_bias")?;
    family.output_bias = family.qkv_bias;
    Decoder::parse_with(&config.with_defaults(&[("rms_norm_eps", 1e-5)]), family, |layer| {
        let mut attention = layer.attention()?;
        attention.qk_norm = Some(QkNorm::Whole);
        Ok(Layer::new(attention, layer.mlp()?))
    })
}

fn olmo3(config: &Config) -> Result<Decoder> {
    const THETA: f64 = 500_000.0;
    // `transformers` 4 gives another base to the layers with a window too, and 5 does not.
    if config.positive("rope_theta")?.is_some_and(|theta| theta != THETA) {
        return Err(config.error("rope_theta", "is ambiguous; give each type of layer its own in `rope_parameters`"));
    }
    let mut family = Family::default();
    (family.windows, family.sliding_rope_theta) = (Windows::AllButEvery(4), Some(THETA));
    olmo2(&config.with_defaults(&[("rope_theta", THETA)]).with_defaults(&[("sliding_window", 4096)]), family)
}
