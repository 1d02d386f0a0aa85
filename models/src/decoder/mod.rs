//! The dense decoder of Llama, Mistral and Qwen3. The families differ only in what their configs resolve to.

mod config;

use opsel_ops::{
    Add, AddArgs, Embedding, GatherRows, GatherRowsArgs, KvCache, Matmul, PagedAttention, ReshapeAndCache, Result,
    RmsNorm, SiluAndMul, Site, Step, Tensor,
};

use crate::blocks::{GatedMlp, ResidualNorm, SelfAttention};
use crate::{
    Architecture, KvSpec, Linear, Loader, Model, ModelSpec, Norm, OpCounts, Rope, TokenEmbedding, register_architecture,
};
use config::{DecoderConfig, Family};

register_architecture!("LlamaForCausalLM", "llama", |config| DecoderConfig::parse(config, Family::Llama));
register_architecture!("MistralForCausalLM", "mistral", |config| DecoderConfig::parse(config, Family::Mistral));
register_architecture!("Qwen3ForCausalLM", "qwen3", |config| DecoderConfig::parse(config, Family::Qwen3));

struct Decoder {
    embed_tokens: TokenEmbedding,
    layers: Vec<Layer>,
    last_residual: Site<Add>,
    logit_rows: Site<GatherRows>,
    norm: Norm,
    lm_head: Linear,
}

struct Layer {
    input_norm: ResidualNorm,
    attention: SelfAttention,
    mlp_norm: ResidualNorm,
    mlp: GatedMlp,
}

impl Model for Decoder {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let (mut x, mut branch) = (self.embed_tokens.forward(step)?, None);
        for (layer, cache) in self.layers.iter().zip(caches) {
            let attended = layer.attention.forward(&layer.input_norm.forward(&mut x, branch)?, cache, step)?;
            branch = Some(layer.mlp.forward(&layer.mlp_norm.forward(&mut x, Some(attended))?)?);
        }
        if let Some(branch) = branch {
            x = self.last_residual.call(AddArgs::new(&x, &branch))?;
        }
        if step.logit_rows().is_empty() {
            return Ok(None);
        }
        let x = self.logit_rows.call(GatherRowsArgs::logit_rows(&x, step))?;
        self.lm_head.forward(&self.norm.forward(&x)?).map(Some)
    }

    fn replay_key(&self, _: &Step) -> Option<u64> {
        Some(0)
    }
}

impl Architecture for DecoderConfig {
    fn spec(&self) -> ModelSpec {
        let layers = self.layers;
        let op_counts = OpCounts::default()
            .per_pass::<Embedding>(1)
            .per_pass::<RmsNorm>(layers * if self.qk_norm { 4 } else { 2 })
            .per_pass::<Matmul>(layers * 7)
            .and(Rope::op_counts(layers * 2))
            .per_pass::<ReshapeAndCache>(layers)
            .per_pass::<PagedAttention>(layers)
            .per_pass::<SiluAndMul>(layers)
            .per_pass::<Add>(layers * 2)
            .per_logits_pass::<GatherRows>(1)
            .per_logits_pass::<RmsNorm>(1)
            .per_logits_pass::<Matmul>(1);
        let kv = KvSpec::new(self.kv_heads, self.head_dim).with_window(self.window);
        ModelSpec::new(self.vocab_size, self.max_positions, vec![kv; layers], op_counts)
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        // A tied pair may be stored under either name, or under both, and then each is used as it is stored.
        let (table, head) = ("model.embed_tokens", "lm_head");
        let (table, head) = match [table, head].map(|module| loader.has_tensor(&format!("{module}.weight"))) {
            [_, false] if self.tied_head => (table, table),
            [false, true] if self.tied_head => (head, head),
            _ => (table, head),
        };
        let rope = loader.rope(&self.rope)?;
        Ok(Box::new(Decoder {
            embed_tokens: loader.embedding("embed_tokens", table, self.hidden_size)?,
            layers: (0..self.layers).map(|index| self.load_layer(loader, &rope, index)).collect::<Result<_>>()?,
            last_residual: residual_before(loader, self.layers)?,
            logit_rows: loader.site("logit_rows")?,
            norm: loader.norm("norm", "model.norm", self.hidden_size, self.rms_norm_eps)?,
            lm_head: loader.linear("lm_head", head, self.hidden_size, self.vocab_size)?,
        }))
    }
}

impl DecoderConfig {
    fn load_layer(&self, loader: &Loader<'_>, rope: &Rope, index: usize) -> Result<Layer> {
        let prefix = format!("layers.{index}");
        let site = |module: &str| format!("{prefix}.{}", module.rsplit('.').next().unwrap_or(module));
        let stored = |module: &str| format!("model.{prefix}.{module}");
        let linear = |module, inputs, outputs| loader.linear(&site(module), &stored(module), inputs, outputs);
        let norm = |module, len| loader.norm(&site(module), &stored(module), len, self.rms_norm_eps);
        let (hidden, inner) = (self.hidden_size, self.intermediate_size);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        let qkv = [
            linear("self_attn.q_proj", hidden, queries)?,
            linear("self_attn.k_proj", hidden, keys)?,
            linear("self_attn.v_proj", hidden, keys)?,
        ];
        let qk_norm = match self.qk_norm {
            true => Some([norm("self_attn.q_norm", self.head_dim)?, norm("self_attn.k_norm", self.head_dim)?]),
            false => None,
        };
        let ropes = [rope.site(&site("q_rope"))?, rope.site(&site("k_rope"))?];
        let (attention, o_proj) = (loader.attention(&prefix, index)?, linear("self_attn.o_proj", queries, hidden)?);
        let (gate, up) = (linear("mlp.gate_proj", hidden, inner)?, linear("mlp.up_proj", hidden, inner)?);
        Ok(Layer {
            input_norm: ResidualNorm::new(&residual_before(loader, index)?, norm("input_layernorm", hidden)?)?,
            attention: SelfAttention::new(qkv, qk_norm, ropes, attention, o_proj)?,
            mlp_norm: ResidualNorm::new(
                &loader.site(site("attention_residual"))?,
                norm("post_attention_layernorm", hidden)?,
            )?,
            mlp: GatedMlp::new(gate, up, &loader.site(site("activation"))?, linear("mlp.down_proj", inner, hidden)?)?,
        })
    }
}

/// The site that adds the MLP of the layer before `layer` to the stream. The first layer never calls its own.
fn residual_before(loader: &Loader<'_>, layer: usize) -> Result<Site<Add>> {
    loader.site(format!("layers.{}.mlp_residual", layer.saturating_sub(1)))
}
