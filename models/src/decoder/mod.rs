//! The dense decoder of Llama, Mistral and Qwen3. The families differ only in what their configs resolve to.

mod config;

use opsel_ops::{
    Add, AddArgs, Embedding, GatherRows, GatherRowsArgs, KvCache, Matmul, PagedAttention, ReshapeAndCache, Result,
    RmsNorm, SiluAndMul, SiluAndMulArgs, Site, Step, Tensor,
};

use crate::{
    Architecture, Attention, KvSpec, Linear, Loader, Model, ModelSpec, Norm, OpCounts, Rope, Rotary, TokenEmbedding,
    register_architecture,
};
use config::{DecoderConfig, Family};

register_architecture!("LlamaForCausalLM", "llama", |config| DecoderConfig::parse(config, Family::Llama));
register_architecture!("MistralForCausalLM", "mistral", |config| DecoderConfig::parse(config, Family::Mistral));
register_architecture!("Qwen3ForCausalLM", "qwen3", |config| DecoderConfig::parse(config, Family::Qwen3));

struct Decoder {
    embed_tokens: TokenEmbedding,
    layers: Vec<Layer>,
    logit_rows: Site<GatherRows>,
    norm: Norm,
    lm_head: Linear,
}

struct Layer {
    input_norm: Norm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    qk_norm: Option<(Norm, Norm)>,
    q_rope: Rotary,
    k_rope: Rotary,
    attention: Attention,
    o_proj: Linear,
    attention_residual: Site<Add>,
    mlp_norm: Norm,
    gate_proj: Linear,
    up_proj: Linear,
    activation: Site<SiluAndMul>,
    down_proj: Linear,
    mlp_residual: Site<Add>,
}

impl Model for Decoder {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let mut x = self.embed_tokens.forward(step)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = layer.attention_residual.call(AddArgs::new(&x, &layer.attend(&x, cache, step)?))?;
            x = layer.mlp_residual.call(AddArgs::new(&x, &layer.mlp(&x)?))?;
        }
        if step.logit_rows().is_empty() {
            return Ok(None);
        }
        let x = self.logit_rows.call(GatherRowsArgs::new(&x, step.logit_rows()))?;
        self.lm_head.forward(&self.norm.forward(&x)?).map(Some)
    }
}

impl Layer {
    fn attend(&self, x: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let x = self.input_norm.forward(x)?;
        let (mut q, mut k, v) = (self.q_proj.forward(&x)?, self.k_proj.forward(&x)?, self.v_proj.forward(&x)?);
        if let Some((q_norm, k_norm)) = &self.qk_norm {
            (q, k) = (q_norm.forward(&q)?, k_norm.forward(&k)?);
        }
        (q, k) = (self.q_rope.forward(&q, step)?, self.k_rope.forward(&k, step)?);
        self.o_proj.forward(&self.attention.forward(&q, &k, &v, cache, step)?)
    }

    fn mlp(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.mlp_norm.forward(x)?;
        let (gate, up) = (self.gate_proj.forward(&x)?, self.up_proj.forward(&x)?);
        self.down_proj.forward(&self.activation.call(SiluAndMulArgs::new(&gate, &up))?)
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
        Ok(Layer {
            input_norm: norm("input_layernorm", hidden)?,
            q_proj: linear("self_attn.q_proj", hidden, queries)?,
            k_proj: linear("self_attn.k_proj", hidden, keys)?,
            v_proj: linear("self_attn.v_proj", hidden, keys)?,
            qk_norm: match self.qk_norm {
                true => Some((norm("self_attn.q_norm", self.head_dim)?, norm("self_attn.k_norm", self.head_dim)?)),
                false => None,
            },
            q_rope: rope.site(&site("q_rope"))?,
            k_rope: rope.site(&site("k_rope"))?,
            attention: loader.attention(&prefix, index)?,
            o_proj: linear("self_attn.o_proj", queries, hidden)?,
            attention_residual: loader.site(site("attention_residual"))?,
            mlp_norm: norm("post_attention_layernorm", hidden)?,
            gate_proj: linear("mlp.gate_proj", hidden, inner)?,
            up_proj: linear("mlp.up_proj", hidden, inner)?,
            activation: loader.site(site("activation"))?,
            down_proj: linear("mlp.down_proj", inner, hidden)?,
            mlp_residual: loader.site(site("mlp_residual"))?,
        })
    }
}
