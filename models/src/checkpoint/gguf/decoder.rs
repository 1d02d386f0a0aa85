//! What the GGUF forms of decoders have in common.

use opsel_ops::{Error, Result};
use serde_json::{Value, json};

use super::GgufTranslation;

const TABLE: &str = "token_embd.weight";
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
const MIXTURE_MODULES: [(&str, &str); 4] = [
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate.*", "mlp.experts.*.gate_proj"),
    ("ffn_up.*", "mlp.experts.*.up_proj"),
    ("ffn_down.*", "mlp.experts.*.down_proj"),
];
const WINDOW: &str = "attention.sliding_window";

impl GgufTranslation<'_> {
    /// Translates what a Llama has: its sizes, its norms' epsilon, its RoPE, a tied head and its tensors' names. A size
    /// that has been set already stays, and its key is not read.
    pub fn decoder(&mut self, architecture: &str, model_type: &str) -> Result<()> {
        let (hidden, heads) = (self.size("embedding_length")?, self.size("attention.head_count")?);
        for (field, key, default) in [
            ("num_key_value_heads", "attention.head_count_kv", Some(heads)),
            ("head_dim", "attention.key_length", Some(hidden / heads)),
            (
                "intermediate_size",
                "feed_forward_length",
                self.optional_size("expert_feed_forward_length").ok().flatten(),
            ),
        ] {
            if self.field(field).is_none() {
                self.set(field, self.optional_size(key)?.or(default).ok_or_else(|| self.missing(key))?);
            }
        }
        let absent = |name| Error::input(format!("{}: tensor {name} is missing", self.label()));
        let vocabulary = self.tensor(TABLE).ok_or_else(|| absent(TABLE))?.shape()[0];
        let is_tied = self.tensor("output.weight").is_none();
        if is_tied && self.tensor("output.bias").is_some() {
            return Err(Error::input(format!("{}: tensor output.bias is stored, but is not supported", self.label())));
        }
        let (epsilon, context) = ("attention.layer_norm_rms_epsilon", "context_length");
        let fields = json!({
            "architectures": [architecture],
            "model_type": model_type,
            "vocab_size": vocabulary,
            "hidden_size": hidden,
            "num_hidden_layers": self.layers()?,
            "num_attention_heads": heads,
            "max_position_embeddings": self.length(context)?.ok_or_else(|| self.missing(context))?,
            "rms_norm_eps": self.positive(epsilon)?.ok_or_else(|| self.missing(epsilon))?,
            "rope_theta": self.positive("rope.freq_base")?.unwrap_or(10_000.0),
            "rope_scaling": self.rope_scaling()?,
            "sliding_window": null,
            "tie_word_embeddings": is_tied,
        });
        self.fields.extend(fields.as_object().cloned().unwrap_or_default());
        self.rename(&MODULES);
        self.rename_in_layers(&LAYER_MODULES);
        Ok(())
    }

    /// Cuts `attn_qkv`, which the converter writes on request, into the three projections.
    pub fn separate_qkv(&mut self) -> Result<()> {
        let rows = |heads| self.dimension(heads) * self.dimension("head_dim");
        let (queries, keys) = (rows("num_attention_heads"), rows("num_key_value_heads"));
        self.split("attn_qkv", &[("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])
    }

    /// Undoes the order that the converter gives the rows of q and k for Llama and its kin, in which each pair that RoPE
    /// turns lies together.
    pub fn separate_pairs(&mut self) -> Result<()> {
        let head_dim = self.dimension("head_dim");
        let turns = |name: &str| name.contains(".attn_q.") || name.contains(".attn_k.");
        self.change(turns, |tensor| Ok(tensor.with_interleaved_heads(head_dim)))
    }

    /// Sets `attention_bias` and `mlp_bias` where the first layer has such tensors.
    pub fn find_biases(&mut self) {
        for (field, tensor) in [("attention_bias", "blk.0.attn_q.bias"), ("mlp_bias", "blk.0.ffn_up.bias")] {
            if self.tensor(tensor).is_some() {
                self.set(field, true);
            }
        }
    }

    /// Translates a mixture's sizes, and gives its router and experts the names that Qwen's have.
    pub fn mixture(&mut self) -> Result<()> {
        self.set_sizes(&[("num_local_experts", "expert_count"), ("num_experts_per_tok", "expert_used_count")])?;
        let inner = self.optional_size("expert_feed_forward_length")?;
        if let Some(inner) = inner {
            self.set("moe_intermediate_size", inner);
        }
        let inner = inner.unwrap_or(self.dimension("intermediate_size"));
        self.rename_in_layers(&MIXTURE_MODULES);
        self.split("ffn_gate_up", &[("ffn_gate", inner), ("ffn_up", inner)])
    }

    /// The sliding window, if the file has one.
    pub fn window(&self) -> Result<Option<usize>> {
        Ok(self.get(WINDOW)?.filter(|&window| window > 0))
    }

    /// Sets `sliding_window` and `layer_types`, and tells which layers have the window. Unless the file says otherwise,
    /// all but the last of each run of `period` layers do.
    pub fn windows(&mut self, period: usize) -> Result<Vec<bool>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.window()?;
        let by_period = |period: usize| (1..=self.layers()?).map(|count| Ok(!count.is_multiple_of(period))).collect();
        let slides: Result<Vec<bool>> = match self.get::<Value>(PATTERN)? {
            _ if window.is_none() => by_period(1),
            Some(Value::Array(_)) => Ok(self.per_layer(PATTERN)?.into_iter().flatten().map(|flag| flag != 0).collect()),
            _ => by_period(self.get(PATTERN)?.unwrap_or(period)),
        };
        let (slides, kind) = (slides?, |&slides: &bool| if slides { "sliding_attention" } else { "full_attention" });
        self.set("sliding_window", window);
        self.set("layer_types", Value::from_iter(slides.iter().map(kind)));
        Ok(slides)
    }

    /// A field that holds a size, or 0.
    pub fn dimension(&self, field: &str) -> usize {
        self.field(field).and_then(Value::as_u64).unwrap_or(0) as usize
    }

    pub(super) fn length(&self, key: &str) -> Result<Option<usize>> {
        match self.get(key)? {
            Some(0) => Err(self.error(key, "is 0; expected a whole number of at least 1")),
            length => Ok(length),
        }
    }
}
