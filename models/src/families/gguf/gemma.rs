//! The text models of Gemma-2, 3 and 4.

use opsel_ops::Result;
use serde_json::{Value, json};

use crate::{GgufTranslation, register_gguf};

register_gguf!("gemma2", gemma2);
register_gguf!("gemma3", gemma3);
register_gguf!("gemma4", gemma4);

const NORMS: [(&str, &str); 3] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
const LAYER_INPUTS: [(&str, &str); 7] = [
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("blk.*.inp_gate", "model.layers.*.per_layer_input_gate"),
    ("blk.*.proj", "model.layers.*.per_layer_projection"),
    ("blk.*.post_norm", "model.layers.*.post_per_layer_input_norm"),
    ("blk.*.layer_output_scale.weight", "model.layers.*.layer_scalar"),
];
const MIXTURE: [(&str, &str); 9] = [
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate.*", "experts.*.gate_proj"),
    ("ffn_up.*", "experts.*.up_proj"),
    ("ffn_down.*", "experts.*.down_proj"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
];

fn gemma2(gguf: &mut GgufTranslation) -> Result<()> {
    gemma(gguf, "Gemma2ForCausalLM", "gemma2", 46)?;
    gguf.window()?.ok_or_else(|| gguf.missing("attention.sliding_window"))?;
    gguf.windows(2)?;
    set_cap(gguf, "attn_logit_softcapping")
}

fn gemma3(gguf: &mut GgufTranslation) -> Result<()> {
    gemma(gguf, "Gemma3ForCausalLM", "gemma3_text", 62)?;
    let cause = "is missing, as in files from Ollama's own converter, which leave out RoPE's scaling; use one that \
                 llama.cpp converted";
    gguf.positive("rope.freq_base")?.ok_or_else(|| gguf.error("rope.freq_base", cause))?;
    if !gguf.windows(6)?.contains(&true) {
        gguf.set("sliding_window_pattern", 1);
    }
    gguf.local_rope(1e4)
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
    set_cap(gguf, "final_logit_softcapping")?;
    gguf.rename_in_layers(&NORMS);
    gguf.change(|name| name.ends_with("norm.weight"), |norm| norm.map(|value| value - 1.0))
}

/// Without the key the family's default holds, which is llama.cpp's too.
fn set_cap(gguf: &mut GgufTranslation, key: &str) -> Result<()> {
    if let Some(cap) = gguf.get::<f64>(key)? {
        gguf.set(key, (cap != 0.0).then_some(cap));
    }
    Ok(())
}

fn gemma4(gguf: &mut GgufTranslation) -> Result<()> {
    let per_layer = |key| gguf.per_layer(key)?.ok_or_else(|| gguf.missing(key));
    let (kv_heads, inner) = (per_layer("attention.head_count_kv")?, per_layer("feed_forward_length")?);
    let (local, global) = (gguf.size("attention.key_length_swa")?, gguf.size("attention.key_length")?);
    ["attention.value_length", "rope.dimension_count"].into_iter().try_for_each(|key| gguf.expect(key, global))?;
    gguf.set("head_dim", local);
    gguf.set("num_key_value_heads", kv_heads[0]);
    gguf.set("intermediate_size", inner[0]);
    gguf.set("use_double_wide_mlp", inner.iter().any(|&size| size != inner[0]));
    let share = turning_share(gguf)?;
    gguf.decoder("Gemma4ForCausalLM", "gemma4_text")?;

    let slides = gguf.windows(6)?;
    let (Some(first_global), Some(false)) = (slides.iter().position(|slides| !slides), slides.last()) else {
        return Err(gguf.error("attention.sliding_window_pattern", "gives the last layer a window"));
    };
    let heads = |(layer, &slides): (usize, &bool)| {
        let own = json!({"head_dim": if slides { local } else { global }, "num_key_value_heads": kv_heads[layer]});
        (layer.to_string(), own)
    };
    gguf.set("per_layer_config", Value::from_iter(slides.iter().enumerate().map(heads)));
    gguf.set("attention_k_eq_v", gguf.tensor(&format!("blk.{first_global}.attn_v.weight")).is_none());
    gguf.set("num_kv_shared_layers", gguf.get::<u32>("attention.shared_kv_layers")?);
    gguf.set("hidden_size_per_layer_input", gguf.get::<u32>("embedding_length_per_layer_input")?);
    gguf.set("vocab_size_per_layer_input", gguf.dimension("vocab_size"));
    set_cap(gguf, "final_logit_softcapping")?;

    gguf.expect("rope.scaling.type", "none")?;
    gguf.expect("rope.scaling.factor", 1)?;
    gguf.set_in_rope("rope_type", "proportional");
    gguf.set_in_rope("partial_rotary_factor", share);
    gguf.local_rope(1e4)?;

    if gguf.get::<u32>("expert_count")?.is_some_and(|experts| experts > 0) {
        gguf.set("enable_moe_block", true);
        gguf.mixture()?;
        gguf.rename_in_layers(&MIXTURE);
    }
    gguf.rename(&LAYER_INPUTS);
    gguf.rename_in_layers(&NORMS);
    Ok(())
}

/// The share of a global head's pairs that turn. The converter stops the others by a huge divisor of their frequencies.
fn turning_share(gguf: &mut GgufTranslation) -> Result<f64> {
    let tensor = gguf.require("rope_freqs.weight")?;
    let divisors = tensor.values()?;
    let turning = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    if !divisors[turning..].iter().all(|&divisor| divisor > 1e20) {
        return Err(tensor.error("does more than to stop the slow pairs of RoPE"));
    }
    // The product is rounded down when it is read.
    Ok((turning as f64 / divisors.len() as f64).next_up().min(1.0))
}
