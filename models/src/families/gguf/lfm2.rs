//! LFM2, whose layers of convolution are those without heads of keys.

use opsel_ops::Result;

use crate::{GgufTensor, GgufTranslation, register_gguf};

register_gguf!("lfm2", lfm2);

const NAMES: [(&str, &str); 11] = [
    ("attn_norm", "operator_norm"),
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
];

fn lfm2(gguf: &mut GgufTranslation) -> Result<()> {
    const HEADS: &str = "attention.head_count_kv";
    let kv_heads = gguf.per_layer(HEADS)?.ok_or_else(|| gguf.missing(HEADS))?;
    let kind = |&heads: &usize| if heads == 0 { "conv" } else { "full_attention" };
    gguf.set("layer_types", Vec::from_iter(kv_heads.iter().map(kind)));
    gguf.set("num_key_value_heads", kv_heads.into_iter().fold(1, usize::max));
    gguf.decoder("Lfm2ForCausalLM", "lfm2")?;
    gguf.separate_qkv()?;
    gguf.set("norm_eps", gguf.field("rms_norm_eps").cloned());
    gguf.set("block_auto_adjust_ff_dim", false);
    gguf.set_sizes(&[("conv_L_cache", "shortconv.l_cache")])?;
    gguf.rename(&[("token_embd_norm", "model.embedding_norm")]);
    gguf.rename_in_layers(&NAMES);
    gguf.change(|name| name.ends_with(".shortconv.conv.weight"), depthwise)
}

/// The converter drops the middle dimension of a convolution's `[channels, 1, width]`.
pub(super) fn depthwise(weight: &GgufTensor) -> Result<GgufTensor> {
    weight.reshaped(&[&[weight.shape()[0], 1], &weight.shape()[1..]].concat())
}
