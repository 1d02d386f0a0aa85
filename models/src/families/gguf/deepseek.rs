//! DeepSeek-V3, which is written under the name of the second, and GLM-4.5, which has its mixture.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("deepseek2", deepseek);
register_gguf!("glm4moe", glm4_moe);

const GATING: &str = "expert_gating_func";
const SIGMOID: u32 = 2;

/// Newer files hold `kv_b_proj` as the two stacks that attention uses, as MLX does.
const LATENT: [(&str, &str); 8] = [
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
];
const MIXTURE: [(&str, &str); 4] = [
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

fn deepseek(gguf: &mut GgufTranslation) -> Result<()> {
    // A config that `transformers` saved gives the converter no such key, but only the sigmoid has a bias.
    let has_bias = gguf.tensor(&format!("blk.{}.exp_probs_b.bias", gguf.layers()? - 1)).is_some();
    if gguf.get(GATING)?.or(has_bias.then_some(SIGMOID)) != Some(SIGMOID) {
        return Err(gguf.error(GATING, "does not ask for the sigmoid; DeepSeek-V3 is supported, but V2 is not"));
    }
    gguf.decoder("DeepseekV3ForCausalLM", "deepseek_v3")?;
    // With the two stacks, the usual keys give the sizes in the latent space.
    let length = |key: &str| Ok(gguf.optional_size(&format!("{key}_mla"))?.unwrap_or(gguf.size(key)?));
    let lengths: [Result<usize>; 2] = ["attention.key_length", "attention.value_length"].map(length);
    let ([key_dim, value_dim], rope_dim) = (lengths, gguf.size("rope.dimension_count")?);
    gguf.set("qk_nope_head_dim", key_dim?.saturating_sub(rope_dim));
    gguf.set("qk_rope_head_dim", rope_dim);
    gguf.set("v_head_dim", value_dim?);
    gguf.set_sizes(&[("kv_lora_rank", "attention.kv_lora_rank")])?;
    gguf.set("q_lora_rank", gguf.get::<u32>("attention.q_lora_rank")?.filter(|&rank| rank > 0));
    // It is a tenth of both weights.
    if let Some(tenth) = gguf.get::<f64>("rope.scaling.yarn_log_multiplier")? {
        gguf.expect("rope.scaling.attn_factor", 1)?;
        ["mscale", "mscale_all_dim"].into_iter().for_each(|field| gguf.set_in_rope(field, 10.0 * tenth));
    }
    gguf.rename_in_layers(&LATENT);
    mixture(gguf)
}

fn glm4_moe(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.expect(GATING, SIGMOID)?;
    gguf.decoder("Glm4MoeForCausalLM", "glm4_moe")?;
    gguf.separate_qkv()?;
    gguf.find_biases();
    gguf.partial_rope()?;
    gguf.set("use_qk_norm", gguf.tensor("blk.0.attn_q_norm.weight").is_some());
    gguf.rename_in_layers(&[("post_attention_norm", "post_attention_layernorm")]);
    mixture(gguf)
}

fn mixture(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.mixture()?;
    gguf.set_sizes(&[("n_shared_experts", "expert_shared_count")])?;
    gguf.set("first_k_dense_replace", gguf.get::<u32>("leading_dense_block_count")?.unwrap_or(0));
    gguf.set("norm_topk_prob", gguf.get("expert_weights_norm")?.unwrap_or(false));
    let scale = gguf.get::<f64>("expert_weights_scale")?;
    gguf.set("routed_scaling_factor", scale.filter(|&scale| scale != 0.0).unwrap_or(1.0));
    for (field, key) in [("n_group", "expert_group_count"), ("topk_group", "expert_group_used_count")] {
        gguf.set(field, gguf.get::<u32>(key)?.unwrap_or(1).max(1));
    }
    gguf.rename_in_layers(&MIXTURE);
    Ok(())
}
