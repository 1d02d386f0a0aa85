//! OLMo 2, and OLMo 3, which is written under its name with a window.

use opsel_ops::Result;

use crate::{GgufTranslation, register_gguf};

register_gguf!("olmo2", olmo);

fn olmo(gguf: &mut GgufTranslation) -> Result<()> {
    if gguf.window()?.is_some() {
        gguf.decoder("Olmo3ForCausalLM", "olmo3")?;
        gguf.local_rope(gguf.positive("rope.freq_base")?.unwrap_or(1e4))?;
    } else {
        gguf.decoder("Olmo2ForCausalLM", "olmo2")?;
    }
    gguf.windows(4)?;
    gguf.rename_in_layers(&[
        ("post_attention_norm", "post_attention_layernorm"),
        ("post_ffw_norm", "post_feedforward_layernorm"),
    ]);
    gguf.separate_qkv()
}
