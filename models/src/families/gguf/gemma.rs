//! Gemma-3's text model.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("gemma3", gemma3);

const NORMS: [(&str, &str); 3] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];

fn gemma3(gguf: &mut GgufTranslation) -> Result<()> {
    gemma(gguf, "Gemma3ForCausalLM", "gemma3_text", 62)?;
    // Ollama's own converter spells RoPE another way, and leaves out its scaling.
    gguf.positive("rope.freq_base")?.ok_or_else(|| gguf.missing("rope.freq_base"))?;
    if !gguf.windows(6)?.contains(&true) {
        gguf.set("sliding_window_pattern", 1);
    }
    gguf.set("rope_local_base_freq", gguf.positive("rope.freq_base_swa")?);
    Ok(())
}

/// No key gives the scale of attention. It follows from the head's size, except in the model of 27B, which llama.cpp
/// knows by its number of layers.
fn gemma(gguf: &mut GgufTranslation, architecture: &str, model_type: &str, layers_of_27b: usize) -> Result<()> {
    gguf.decoder(architecture, model_type)?;
    gguf.separate_qkv()?;
    let scalar = match gguf.layers()? == layers_of_27b {
        true => gguf.dimension("hidden_size") / gguf.dimension("num_attention_heads"),
        false => gguf.dimension("head_dim"),
    };
    gguf.set("query_pre_attn_scalar", scalar);
    gguf.set("final_logit_softcapping", gguf.get::<f64>("final_logit_softcapping")?.filter(|&cap| cap != 0.0));
    gguf.rename_in_layers(&NORMS);
    gguf.change(|name| name.ends_with("norm.weight"), |norm| norm.map(|value| value - 1.0))
}
