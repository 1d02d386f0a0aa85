//! Phi-3 and Phi-4, whose projections stay stacked.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("phi3", phi3);

fn phi3(gguf: &mut GgufTranslation) -> Result<()> {
    gguf.decoder("Phi3ForCausalLM", "phi3")?;
    gguf.partial_rope()?;
    gguf.set("sliding_window", gguf.window()?);
    // Phi-3's default for this field would otherwise overrule the scaling's own.
    let original = gguf.optional_size("rope.scaling.original_context_length")?;
    gguf.set("original_max_position_embeddings", original.unwrap_or(gguf.dimension("max_position_embeddings")));
    gguf.rename_in_layers(&[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")]);
    Ok(())
}
