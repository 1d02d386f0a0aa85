//! GPT-OSS, whose gates and up projections the converter takes apart.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("gpt-oss", gpt_oss);

fn gpt_oss(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.set_sizes(&[("intermediate_size", "expert_feed_forward_length")])?;
    gguf.get::<u32>("feed_forward_length")?;
    gguf.decoder("GptOssForCausalLM", "gpt_oss")?;
    gguf.separate_qkv()?;
    gguf.window()?.ok_or_else(|| gguf.missing("attention.sliding_window"))?;
    gguf.windows(2)?;
    // The model was trained so, and most of its files are older than the key.
    gguf.set_in_rope("truncate", gguf.get("rope.scaling.yarn_truncate")?.unwrap_or(false));

    gguf.mixture()?;
    let experts = gguf.dimension("num_local_experts");
    for (layer, part) in (0..gguf.layers()?).flat_map(|layer| ["gate", "up", "down"].map(|part| (layer, part))) {
        let biases = gguf.require(&format!("blk.{layer}.ffn_{part}_exps.bias"))?;
        for expert in 0..experts {
            let bias = biases.rows(expert..expert + 1)?.reshaped(&biases.shape()[1..])?;
            gguf.put(&format!("blk.{layer}.ffn_{part}.{expert}.bias"), bias)?;
        }
    }
    gguf.rename_in_layers(&[
        ("attn_sinks.weight", "self_attn.sinks"),
        ("post_attention_norm", "post_attention_layernorm"),
        ("ffn_gate_inp", "mlp.router"),
    ]);
    Ok(())
}
