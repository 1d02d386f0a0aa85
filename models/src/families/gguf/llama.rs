//! Llama, under whose name Mistral and Mixtral are written too, and the families that are converted as it is.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("llama", llama);
register_gguf!("granite", granite);
register_gguf!("mistral3", mistral3);
register_gguf!("smollm3", smollm3);

const MIXTRAL: [(&str, &str); 4] = [
    ("ffn_gate_inp", "block_sparse_moe.gate"),
    ("ffn_gate.*", "block_sparse_moe.experts.*.w1"),
    ("ffn_up.*", "block_sparse_moe.experts.*.w3"),
    ("ffn_down.*", "block_sparse_moe.experts.*.w2"),
];

fn llama(gguf: &mut GgufTranslation) -> Result<()> {
    let window = gguf.window()?;
    if gguf.get::<u32>("expert_count")?.is_some_and(|experts| experts > 0) {
        like_llama(gguf, "MixtralForCausalLM", "mixtral")?;
        gguf.mixture()?;
        gguf.rename_in_layers(&MIXTRAL);
    } else if window.is_some() {
        like_llama(gguf, "MistralForCausalLM", "mistral")?;
    } else {
        like_llama(gguf, "LlamaForCausalLM", "llama")?;
    }
    gguf.set("sliding_window", window);
    Ok(())
}

fn granite(gguf: &mut GgufTranslation) -> Result<()> {
    like_llama(gguf, "GraniteForCausalLM", "granite")?;
    // In this architecture it turns RoPE off.
    gguf.expect("rope.scaling.finetuned", true)?;
    for (field, key, default) in [
        ("attention_multiplier", "attention.scale", (gguf.dimension("head_dim") as f64).powf(-0.5)),
        ("embedding_multiplier", "embedding_scale", 1.0),
        ("logits_scaling", "logit_scale", 1.0),
        ("residual_multiplier", "residual_scale", 1.0),
    ] {
        gguf.set(field, gguf.get::<f64>(key)?.filter(|&factor| factor != 0.0).unwrap_or(default));
    }
    Ok(())
}

fn mistral3(gguf: &mut GgufTranslation) -> Result<()> {
    let beta = gguf.get::<f64>("attention.temperature_scale")?.filter(|&beta| beta != 0.0);
    if beta.is_some() {
        like_llama(gguf, "Ministral3ForCausalLM", "ministral3")?;
        let period = gguf.optional_size("rope.scaling.original_context_length")?;
        gguf.set_in_rope(
            "original_max_position_embeddings",
            period.unwrap_or(gguf.dimension("max_position_embeddings")),
        );
        gguf.set_in_rope("llama_4_scaling_beta", beta);
    } else {
        like_llama(gguf, "MistralForCausalLM", "mistral")?;
    }
    if let Some(weight) = gguf.get::<f64>("rope.scaling.yarn_log_multiplier")? {
        gguf.expect("rope.scaling.attn_factor", 1)?;
        gguf.set_in_rope("mscale", 1);
        gguf.set_in_rope("mscale_all_dim", weight);
    }
    Ok(())
}

fn smollm3(gguf: &mut GgufTranslation) -> Result<()> {
    like_llama(gguf, "SmolLM3ForCausalLM", "smollm3")?;
    gguf.set("no_rope_layers", gguf.per_layer("attention.rope_pattern")?);
    Ok(())
}

fn like_llama(gguf: &mut GgufTranslation, architecture: &str, model_type: &str) -> Result<()> {
    gguf.decoder(architecture, model_type)?;
    gguf.separate_qkv()?;
    gguf.find_biases();
    gguf.separate_pairs()
}
