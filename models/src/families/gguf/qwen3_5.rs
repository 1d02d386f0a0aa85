//! Qwen3.5, its mixture and Qwen3-Next.

use opsel_ops::Result;

use super::{lfm2, qwen};
use crate::{GgufTensor, GgufTranslation, register_gguf};

register_gguf!("qwen35", |gguf| hybrid(gguf, "Qwen3_5ForCausalLM", "qwen3_5_text", Order::Tiled));
register_gguf!("qwen35moe", |gguf| mixture(gguf, "Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", Order::Tiled));
register_gguf!("qwen3next", |gguf| mixture(gguf, "Qwen3NextForCausalLM", "qwen3_next", Order::Grouped));

const NAMES: [(&str, &str); 12] = [
    ("post_attention_norm", "post_attention_layernorm"),
    ("ssm_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    // Qwen3-Next's first files have these two as `transformers` does.
    ("ssm_in", "linear_attn.in_proj_qkvz"),
    ("ssm_ba", "linear_attn.in_proj_ba"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];
const SHARED_EXPERT: [(&str, &str); 4] = [
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// How the heads of values are ordered where each head of keys serves several.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// Those of one head of keys lie together, as in `transformers`.
    Grouped,
    /// They go through the heads of keys in turn, and then start over.
    Tiled,
}

fn mixture(gguf: &mut GgufTranslation, architecture: &str, model_type: &str, order: Order) -> Result<()> {
    hybrid(gguf, architecture, model_type, order)?;
    qwen::experts(gguf)?;
    gguf.set_sizes(&[("shared_expert_intermediate_size", "expert_shared_feed_forward_length")])?;
    gguf.rename_in_layers(&SHARED_EXPERT);
    let row = [1, gguf.dimension("hidden_size")];
    gguf.change(|name| name.ends_with(".ffn_gate_inp_shexp.weight"), |gate| gate.reshaped(&row))
}

fn hybrid(gguf: &mut GgufTranslation, architecture: &str, model_type: &str, order: Order) -> Result<()> {
    gguf.decoder(architecture, model_type)?;
    gguf.partial_rope()?;
    let interval = gguf.optional_size("full_attention_interval")?.unwrap_or(4);
    let is_linear: Vec<bool> = match gguf.per_layer("attention.recurrent_layers")? {
        Some(flags) => flags.into_iter().map(|flag| flag != 0).collect(),
        None => (1..=gguf.layers()?).map(|count| !count.is_multiple_of(interval)).collect(),
    };
    let kind = |&is_linear: &bool| if is_linear { "linear_attention" } else { "full_attention" };
    gguf.set("layer_types", Vec::from_iter(is_linear.iter().map(kind)));
    linear_attention(gguf, &is_linear, order)?;

    let [queries, keys] =
        ["num_attention_heads", "num_key_value_heads"].map(|heads| gguf.dimension(heads) * gguf.dimension("head_dim"));
    gguf.split("attn_qkv", &[("attn_q", 2 * queries), ("attn_k", keys), ("attn_v", keys)])?;
    gguf.rename_in_layers(&NAMES);
    let has_one_added = |name: &str| name.ends_with("norm.weight") && !name.ends_with(".ssm_norm.weight");
    gguf.change(has_one_added, |norm| norm.map(|value| value - 1.0))
}

fn linear_attention(gguf: &mut GgufTranslation, is_linear: &[bool], order: Order) -> Result<()> {
    const HEADS: &str = "ssm.time_step_rank";
    let (key_heads, key_dim) = (gguf.size("ssm.group_count")?, gguf.size("ssm.state_size")?);
    let (heads, values) = (gguf.size(HEADS)?, gguf.size("ssm.inner_size")?);
    if !heads.is_multiple_of(key_heads) || !values.is_multiple_of(heads) || heads / key_heads > 8 {
        return Err(
            gguf.error(HEADS, format!("is {heads}, which does not fit {key_heads} heads of keys and {values} values"))
        );
    }
    // Undoing the tiled order would cut the blocks of `ssm_out`, whose columns have it too. So each head of values gets
    // its own copy of its queries and keys, and then any order is right.
    let (served, keys) = (heads / key_heads, key_heads * key_dim);
    let copies = if order == Order::Tiled { served } else { 1 };
    let repeated = |channels: &GgufTensor| match &channels.split(&[keys, keys, values])?[..] {
        [q, k, v] if copies > 1 => {
            GgufTensor::join(&[vec![q.clone(); copies], vec![k.clone(); copies], vec![v.clone()]].concat())
        }
        _ => Ok(channels.clone()),
    };
    gguf.set("linear_num_key_heads", key_heads * copies);
    gguf.set("linear_key_head_dim", key_dim);
    gguf.set("linear_num_value_heads", heads);
    gguf.set("linear_value_head_dim", values / heads);
    gguf.set_sizes(&[("linear_conv_kernel_dim", "ssm.conv_kernel")])?;

    gguf.split("attn_qkv_gate", &[("attn_qkv", 2 * keys + values), ("attn_gate", values)])?;
    gguf.split("ssm_beta_alpha", &[("ssm_beta", heads), ("ssm_alpha", heads)])?;
    for layer in (0..is_linear.len()).filter(|&layer| is_linear[layer]) {
        let name = |module: &str| format!("blk.{layer}.{module}.weight");
        let Some(qkv) = gguf.take(&name("attn_qkv")) else { continue };
        gguf.put(&name("ssm_qkv"), repeated(&qkv)?)?;
        // Qwen3-Next has the `b` and then the `a` of each head of keys in turn.
        let Some(both) = gguf.take(&name("ssm_ba")) else { continue };
        let runs = both.split(&vec![served; 2 * key_heads])?;
        for (first, module) in ["ssm_beta", "ssm_alpha"].into_iter().enumerate() {
            gguf.put(&name(module), GgufTensor::join(&Vec::from_iter(runs[first..].iter().step_by(2).cloned()))?)?;
        }
    }
    gguf.change(|name| name.ends_with(".ssm_conv1d.weight"), |weight| lfm2::depthwise(&repeated(weight)?))?;
    gguf.change(|name| name.ends_with(".ssm_a"), |decay| decay.map(|value| (-value).ln()))
}
