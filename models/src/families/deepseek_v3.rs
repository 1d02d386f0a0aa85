//! DeepSeek-V3 and Kimi-K2: latent attention, and a mixture that is routed by sigmoid and has a shared expert. GLM-4.5
//! has that mixture beside plain attention.

use opsel_ops::Result;

use crate::decoder::mixers::Latent;
use crate::decoder::mlps::{Mlp, Routing, SharedExpert};
use crate::decoder::{Decoder, Experts, Family, Layer, LayerConfig, Positions, text_config};
use crate::{Config, register_architecture};

register_architecture!("DeepseekV3ForCausalLM", "deepseek_v3", deepseek_v3);
register_architecture!("KimiK25ForConditionalGeneration", "kimi_k25", |config| deepseek_v3(&text_config(
    config, true
)?));
register_architecture!("Glm4MoeForCausalLM", "glm4_moe", glm4_moe);

fn deepseek_v3(stated: &Config) -> Result<Decoder> {
    let mut config = stated
        .with_defaults(&[("kv_lora_rank", 512), ("qk_nope_head_dim", 128), ("qk_rope_head_dim", 64)])
        .with_defaults(&[("v_head_dim", 128), ("max_position_embeddings", 4096), ("first_k_dense_replace", 3)])
        .with_defaults(&[("moe_intermediate_size", 2048), ("n_group", 8), ("topk_group", 4)])
        .with_defaults(&[("routed_scaling_factor", 2.5)]);
    // Here `null` means that queries have no latent, and that pairs are not interleaved.
    if !stated.has("q_lora_rank") {
        config = config.with_defaults(&[("q_lora_rank", 1536)]);
    }
    let config = config.with_defaults(&[("rope_interleave", !stated.has("rope_interleave"))]);
    let (config, family) = with_mixture(&config, 256)?;
    Decoder::parse_with(&config, family, |layer| Ok(Layer::new(Latent::parse(layer)?, mlp(layer)?)))
}

fn glm4_moe(config: &Config) -> Result<Decoder> {
    let config = config
        .with_defaults(&[("num_key_value_heads", 8), ("max_position_embeddings", 131_072)])
        .with_defaults(&[
            ("moe_intermediate_size", 1408),
            ("first_k_dense_replace", 1),
            ("n_group", 1),
            ("topk_group", 1),
        ])
        .with_defaults(&[("partial_rotary_factor", 0.5), ("rms_norm_eps", 1e-5)]);
    let (config, mut family) = with_mixture(&config, 128)?;
    (family.positions, family.qk_norm) = (Positions::PartialRope, config.flag("use_qk_norm")?);
    Decoder::parse_with(&config, family, |layer| Ok(Layer::new(layer.attention()?, mlp(layer)?)))
}

fn with_mixture(config: &Config, experts: usize) -> Result<(Config, Family)> {
    // DeepSeek's own code reads these, and `transformers` assumes them.
    config.require("scoring_func", "sigmoid")?;
    config.require("topk_method", "noaux_tc")?;
    config.require("moe_layer_freq", 1)?;
    let mut layout = Experts::default();
    layout.normalise = !config.has("norm_topk_prob") || config.flag("norm_topk_prob")?;
    let dense: usize = config.get("first_k_dense_replace")?.unwrap_or(0);
    layout.dense_layers = (0..dense.min(config.layers("num_hidden_layers")?)).collect();
    let mut family = Family::default();
    (family.experts, family.qkv_bias) = (Some(layout), config.flag("attention_bias")?);
    let config = config.with_aliases(&[("num_local_experts", "n_routed_experts")]);
    Ok((config.with_defaults(&[("num_local_experts", experts), ("num_experts_per_tok", 8)]), family))
}

fn mlp(layer: &LayerConfig<'_>) -> Result<Mlp> {
    let mut mlp = layer.mlp()?;
    if let Mlp::Sparse(mixture) = &mut mlp {
        let shared = layer.config.optional_size("n_shared_experts")?.unwrap_or(1);
        mixture.routing = Routing::sigmoid(layer.config, mixture)?;
        mixture.shared = Some(SharedExpert::new("shared_experts", shared * mixture.inner, None));
    }
    Ok(mlp)
}
