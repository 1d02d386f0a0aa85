//! The keys that an architecture's form has not read.

use opsel_ops::Result;
use serde_json::{Value, json};

use super::GgufTranslation;

/// The starts of keys that change nothing in a text's logits, or nothing unless a key that is checked asks for them.
const HARMLESS: [&str; 17] = [
    "attention.layer_norm_epsilon",
    "audio.",
    "classifier.",
    "deepstack_mapping",
    "expert_group_used_count",
    "mm.",
    "pooling_type",
    // All sections turn alike for text.
    "rope.dimension_sections",
    "rope.scaling.factor",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_beta_",
    "rope.scaling.yarn_truncate",
    "rope.section_order",
    "tensor_data_layout",
    "vision.",
    "vocab_size",
];

/// A key with one of these in its name changes the model.
const TELLING: [&str; 10] =
    ["activation", "attention.", "clamp", "expert", "guidance", "residual", "rope.", "scale", "softcapping", "ssm."];

impl GgufTranslation<'_> {
    pub(super) fn check_unread(&self) -> Result<()> {
        let field = |name| self.field(name).cloned().unwrap_or_default();
        for key in self.unread().into_iter().filter(|key| !HARMLESS.iter().any(|start| key.starts_with(start))) {
            let neutral = match key {
                "attention.causal" | "expert_weights_norm" => json!(true),
                "attention.value_length" | "attention.key_length_swa" | "attention.value_length_swa" => {
                    field("head_dim")
                }
                "rope.dimension_count" | "rope.dimension_count_swa" => field("head_dim"),
                "rope.freq_base_swa" => field("rope_theta"),
                "embedding_length_out" => field("hidden_size"),
                "rope.scaling.attn_factor" | "rope.scaling.yarn_ext_factor" => json!(1),
                // llama.cpp does not read it either. Most files have it from a field that `transformers` ignores.
                "rope.scaling.yarn_attn_factor" => {
                    let doubt = "is left out, as in llama.cpp. If the model's config.json calls it `attention_factor`, \
                                 the results are not the trained model's: see docs/gguf.md";
                    tracing::warn!("{}", self.error(key, doubt));
                    continue;
                }
                // Zero stands for a setting that is not in use.
                _ if self.get::<Value>(key).is_ok_and(|value| value.is_some_and(is_zero)) => continue,
                // One group holds all experts, and the first way to score them is the softmax.
                "expert_group_count" | "expert_gating_func" | "expert_weights_scale" => json!(1),
                _ if TELLING.iter().any(|part| key.contains(part)) => {
                    return Err(self.error(key, "is set, but is not supported for this architecture"));
                }
                _ => {
                    tracing::warn!("{}", self.error(key, "is not known, and is left out"));
                    continue;
                }
            };
            self.expect(key, neutral)?;
        }
        Ok(())
    }
}

fn is_zero(value: Value) -> bool {
    value == false || value.as_f64() == Some(0.0)
}
