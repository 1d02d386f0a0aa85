//! Qwen2, Qwen3 and its mixture.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("qwen2", qwen2);
register_gguf!("qwen3", |gguf| qwen3(gguf, "Qwen3ForCausalLM", "qwen3"));
register_gguf!("qwen3moe", mixture);

fn qwen2(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.decoder("Qwen2ForCausalLM", "qwen2")?;
    gguf.separate_qkv()
}

fn qwen3(gguf: &mut GgufTranslation, architecture: &str, model_type: &str) -> Result<()> {
    gguf.decoder(architecture, model_type)?;
    gguf.separate_qkv()?;
    gguf.find_biases();
    Ok(())
}

fn mixture(gguf: &mut GgufTranslation) -> Result<()> {
    qwen3(gguf, "Qwen3MoeForCausalLM", "qwen3_moe")?;
    // It has no shared expert, but the converter writes that size too.
    gguf.get::<u32>("expert_shared_feed_forward_length")?;
    experts(gguf)
}

pub(super) fn experts(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.mixture()?;
    gguf.set_sizes(&[("num_experts", "expert_count"), ("moe_intermediate_size", "expert_feed_forward_length")])?;
    let is_dense = |layer: &usize| gguf.tensor(&format!("blk.{layer}.ffn_gate.weight")).is_some();
    gguf.set("mlp_only_layers", Vec::from_iter((0..gguf.layers()?).filter(is_dense)));
    // No key says so: llama.cpp always does it for these architectures.
    gguf.set("norm_topk_prob", true);
    Ok(())
}
