//! From GGUF's metadata to the `config.json` that means the same model.

use std::collections::BTreeMap;

use opsel_ops::{Error, Result};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::{Gguf, ROPE_FACTORS};
use crate::checkpoint::tensors::{Element, StoredTensor};
use crate::files::Config;

const TABLE: &str = "token_embd.weight";

type Stored = BTreeMap<String, StoredTensor>;

/// The config, once the tensors whose rows llama.cpp reorders are marked.
pub(super) fn translate(gguf: &Gguf, tensors: &mut Stored) -> Result<Config> {
    const ARCHITECTURE: &str = "general.architecture";
    let meta = &gguf.scalars;
    if let Some(kind) = meta.get::<String>("general.type")?.filter(|kind| kind != "model") {
        return Err(meta.error("general.type", format!("is {kind:?}, but only a whole model can run")));
    }
    let family: String = meta.get(ARCHITECTURE)?.ok_or_else(|| meta.missing(ARCHITECTURE))?;
    let key = |name: &str| format!("{family}.{name}");
    let window = meta.get::<u32>(&key("attention.sliding_window"))?.filter(|&window| window > 0);
    let experts = meta.get::<u32>(&key("expert_count"))?.filter(|&experts| experts > 0);
    let (architecture, model_type) = match family.as_str() {
        "llama" if experts.is_some() => ("MixtralForCausalLM", "mixtral"),
        "llama" if window.is_some() => ("MistralForCausalLM", "mistral"),
        "llama" => ("LlamaForCausalLM", "llama"),
        "qwen2" => ("Qwen2ForCausalLM", "qwen2"),
        "qwen3" => ("Qwen3ForCausalLM", "qwen3"),
        "qwen3moe" => ("Qwen3MoeForCausalLM", "qwen3_moe"),
        _ => {
            let supported = "llama (which Mistral's files name too), qwen2, qwen3 and qwen3moe";
            return Err(meta.error(ARCHITECTURE, format!("is {family:?}; the supported ones in GGUF are {supported}")));
        }
    };

    let (hidden, heads) = (meta.size(&key("embedding_length"))?, meta.size(&key("attention.head_count"))?);
    let head_dim = meta.optional_size(&key("attention.key_length"))?.unwrap_or(hidden / heads);
    // Each of these changes the model, unless it has this value.
    let neutral = [
        ("attention.value_length", json!(head_dim)),
        ("rope.dimension_count", json!(head_dim)),
        ("attention.causal", json!(true)),
        ("attention.sliding_window", json!(window.filter(|_| family == "llama").unwrap_or(0))),
        ("rope.scaling.alpha", json!(0.0)),
        ("rope.scaling.attn_factor", json!(1.0)),
        ("rope.scaling.yarn_ext_factor", json!(1.0)),
        ("rope.scaling.yarn_log_multiplier", json!(0.0)),
    ];
    for (name, neutral) in neutral {
        if let Some(value) = meta.value(&key(name)).filter(|&value| *value != neutral) {
            return Err(meta.error(&key(name), format!("is {value}, but only {neutral} is supported")));
        }
    }
    if family == "llama" {
        let rotated = |name: &str| name.contains(".attn_q.") || name.contains(".attn_k.");
        tensors.iter_mut().filter(|(name, _)| rotated(name)).for_each(|(_, t)| t.interleaved_heads = Some(head_dim));
    }

    let table = tensors.get(TABLE).ok_or_else(|| Error::input(format!("{}: tensor {TABLE} is missing", gguf.label)))?;
    let (epsilon, context) = (key("attention.layer_norm_rms_epsilon"), key("context_length"));
    let mut config = json!({
        "architectures": [architecture],
        "model_type": model_type,
        "vocab_size": table.shape[0],
        "hidden_size": hidden,
        "intermediate_size": meta.size(&key("feed_forward_length"))?,
        "num_hidden_layers": meta.layers(&key("block_count"))?,
        "num_attention_heads": heads,
        "num_key_value_heads": meta.optional_size(&key("attention.head_count_kv"))?.unwrap_or(heads),
        "head_dim": head_dim,
        "max_position_embeddings": meta.length(&context)?.ok_or_else(|| meta.missing(&context))?,
        "rms_norm_eps": meta.positive(&epsilon)?.ok_or_else(|| meta.missing(&epsilon))?,
        "rope_theta": meta.positive(&key("rope.freq_base"))?.unwrap_or(10_000.0),
        "rope_scaling": rope_scaling(gguf, &key, tensors.get(ROPE_FACTORS))?,
        "sliding_window": window,
        "tie_word_embeddings": !tensors.contains_key("output.weight"),
        "eos_token_id": gguf.stop_tokens()?,
    });
    if family == "llama" && tensors.contains_key("blk.0.attn_q.bias") {
        config["attention_bias"] = json!(true);
    }
    if matches!(model_type, "mixtral" | "qwen3_moe") {
        config["num_local_experts"] = json!(meta.size(&key("expert_count"))?);
        config["num_experts_per_tok"] = json!(meta.size(&key("expert_used_count"))?);
    }
    if model_type == "qwen3_moe" {
        config["moe_intermediate_size"] = json!(meta.size(&key("expert_feed_forward_length"))?);
        let is_dense = |layer: &usize| tensors.contains_key(&format!("blk.{layer}.ffn_gate.weight"));
        config["mlp_only_layers"] = json!(Vec::from_iter((0..meta.layers(&key("block_count"))?).filter(is_dense)));
        // No key says so: llama.cpp always does it for this architecture.
        config["norm_topk_prob"] = json!(true);
    }
    Config::from_value(&gguf.label, config)
}

fn rope_scaling(gguf: &Gguf, key: &impl Fn(&str) -> String, factors: Option<&StoredTensor>) -> Result<Value> {
    let meta = &gguf.scalars;
    let scaling = |name: &str| key(&format!("rope.scaling.{name}"));
    // The second is the older name. A factor of 0 stands for none.
    let factor = meta.get::<f64>(&scaling("factor"))?.or(meta.get(&key("rope.scale_linear"))?).filter(|&f| f != 0.0);
    let stated = match (meta.get::<String>(&scaling("type"))?.as_deref(), factor) {
        (Some("none"), _) | (None | Some("linear" | "yarn"), None) => Value::Null,
        (None | Some("linear"), Some(factor)) => json!({"rope_type": "linear", "factor": factor}),
        (Some("yarn"), Some(factor)) => json!({
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": meta.length(&scaling("original_context_length"))?,
            "attention_factor": meta.positive(&scaling("yarn_attn_factor"))?,
            "beta_fast": meta.positive(&scaling("yarn_beta_fast"))?,
            "beta_slow": meta.positive(&scaling("yarn_beta_slow"))?,
            "truncate": meta.get::<bool>(&scaling("yarn_truncate"))?,
        }),
        (Some(other), _) => {
            return Err(meta.error(&scaling("type"), format!("is {other:?}; none, linear and yarn are supported")));
        }
    };
    let Some(tensor) = factors else { return Ok(stated) };
    if !stated.is_null() || tensor.element != Element::Plain(Dtype::F32) || tensor.bytes.len() > 1 << 20 {
        let expected = "an F32 factor for each frequency, with no other scaling";
        return Err(Error::input(format!("{}: tensor {ROPE_FACTORS} is supported only as {expected}", gguf.label)));
    }
    // Llama 3's scaling is stored as its result, and this type of RoPE takes any such list.
    let factors: Vec<f32> = tensor.bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    Ok(json!({"rope_type": "longrope", "short_factor": factors, "long_factor": factors, "factor": 1.0}))
}
