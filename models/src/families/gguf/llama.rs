//! Llama, under whose name Mistral and Mixtral are written too.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("llama", llama);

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

fn like_llama(gguf: &mut GgufTranslation, architecture: &str, model_type: &str) -> Result<()> {
    gguf.decoder(architecture, model_type)?;
    gguf.separate_qkv()?;
    gguf.find_biases();
    gguf.separate_pairs()
}
