//! GGUF's names for tensors, and Hugging Face's.

use crate::checkpoint::tensors::StoredTensor;

const MODULES: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];
const LAYER_MODULES: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];
const MIXTRAL_EXPERT: [(&str, &str); 3] = [("ffn_gate", "w1"), ("ffn_up", "w3"), ("ffn_down", "w2")];
const QWEN_EXPERT: [(&str, &str); 3] = [("ffn_gate", "gate_proj"), ("ffn_up", "up_proj"), ("ffn_down", "down_proj")];

/// Real models have a few hundred experts in a layer at most.
const MAX_EXPERTS: usize = 1024;

pub(super) fn hugging_face(name: &str, is_mixtral: bool) -> Option<String> {
    let find = |table: &[(&str, &'static str)], ours| table.iter().find(|entry| entry.0 == ours).map(|entry| entry.1);
    let (mixture, expert) = if is_mixtral { ("block_sparse_moe", MIXTRAL_EXPERT) } else { ("mlp", QWEN_EXPERT) };
    Some(match name.split('.').collect::<Vec<_>>()[..] {
        [module, part] => format!("{}.{part}", find(&MODULES, module)?),
        ["blk", layer, "ffn_gate_inp", part] => format!("model.layers.{layer}.{mixture}.gate.{part}"),
        ["blk", layer, module, part] => format!("model.layers.{layer}.{}.{part}", find(&LAYER_MODULES, module)?),
        ["blk", layer, module, index, part] => {
            format!("model.layers.{layer}.{mixture}.experts.{index}.{}.{part}", find(&expert, module)?)
        }
        _ => return None,
    })
}

/// A stack of experts, `blk.0.ffn_up_exps.weight`, as the matrices `blk.0.ffn_up.N.weight` that older files hold. Any
/// other tensor stays as it is.
pub(super) fn unstack(name: String, tensor: StoredTensor) -> Vec<(String, StoredTensor)> {
    let (Some(module), &[count @ 1..=MAX_EXPERTS, rows, cols]) = (name.strip_suffix("_exps.weight"), &tensor.shape[..])
    else {
        return vec![(name, tensor)];
    };
    let len = tensor.bytes.len() / count;
    let expert = |index: usize| {
        let bytes = tensor.bytes.slice(index * len..(index + 1) * len).ok()?;
        Some((format!("{module}.{index}.weight"), StoredTensor { shape: vec![rows, cols], bytes, ..tensor }))
    };
    (0..count).filter_map(expert).collect()
}
