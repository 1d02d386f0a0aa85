//! The forward pass, the calls that it declares, and its weights.

use opsel::models::{
    Architecture, Attention, KvSpec, Linear, Loader, Model, ModelSpec, OpCounts, Rope, Rotary, TokenEmbedding,
};
use opsel::ops::{
    Add, AddArgs, Embedding, GatherRows, GatherRowsArgs, KvCache, Matmul, PagedAttention, ReshapeAndCache, Result,
    SiluAndMul, SiluAndMulArgs, Site, Step, Tensor, Weight,
};

use crate::config::StableLmConfig;
use crate::layer_norm::{LayerNorm, LayerNormArgs};

struct StableLm {
    embed_tokens: TokenEmbedding,
    layers: Vec<Layer>,
    logit_rows: Site<GatherRows>,
    norm: CentredNorm,
    lm_head: Linear,
}

struct Layer {
    norm: CentredNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    rope: Rotary,
    attention: Attention,
    o_proj: Linear,
    gate_proj: Linear,
    up_proj: Linear,
    activation: Site<SiluAndMul>,
    down_proj: Linear,
    residual: Site<Add>,
}

struct CentredNorm {
    site: Site<LayerNorm>,
    scale: Weight,
    bias: Weight,
    epsilon: f32,
}

impl Model for StableLm {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let mut x = self.embed_tokens.forward(step)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = layer.forward(&x, cache, step)?;
        }
        if step.logit_rows().is_empty() {
            return Ok(None);
        }
        let x = self.logit_rows.call(GatherRowsArgs::new(&x, step.logit_rows()))?;
        self.lm_head.forward(&self.norm.forward(&x)?).map(Some)
    }
}

impl Layer {
    /// `x + attention(norm(x)) + mlp(norm(x))`.
    fn forward(&self, x: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let h = self.norm.forward(x)?;

        let q = self.rope.forward(&self.q_proj.forward(&h)?, step)?;
        let k = self.rope.forward(&self.k_proj.forward(&h)?, step)?;
        let v = self.v_proj.forward(&h)?;
        let attended = self.o_proj.forward(&self.attention.forward(&q, &k, &v, cache, step)?)?;

        let (gate, up) = (self.gate_proj.forward(&h)?, self.up_proj.forward(&h)?);
        let mlp = self.down_proj.forward(&self.activation.call(SiluAndMulArgs::new(&gate, &up))?)?;

        let x = self.residual.call(AddArgs::new(x, &attended))?;
        self.residual.call(AddArgs::new(&x, &mlp))
    }
}

impl CentredNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.site.call(LayerNormArgs { x, scale: &self.scale, bias: &self.bias, epsilon: self.epsilon })
    }
}

impl Architecture for StableLmConfig {
    fn spec(&self) -> ModelSpec {
        let layers = self.layers;
        let op_counts = OpCounts::default()
            .per_pass::<Embedding>(1)
            .per_pass::<LayerNorm>(layers)
            .per_pass::<Matmul>(7 * layers)
            .and(Rope::op_counts(2 * layers))
            .per_pass::<ReshapeAndCache>(layers)
            .per_pass::<PagedAttention>(layers)
            .per_pass::<SiluAndMul>(layers)
            .per_pass::<Add>(2 * layers)
            .per_logits_pass::<GatherRows>(1)
            .per_logits_pass::<LayerNorm>(1)
            .per_logits_pass::<Matmul>(1);
        let kv_layers = vec![KvSpec::new(self.kv_heads, self.head_dim); layers];
        ModelSpec::new(self.vocab_size, self.max_positions, kv_layers, op_counts)
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        let rope = loader.rope(&self.rope)?;
        Ok(Box::new(StableLm {
            embed_tokens: loader.embedding("embed_tokens", "model.embed_tokens", self.hidden_size)?,
            layers: (0..self.layers).map(|index| self.load_layer(loader, &rope, index)).collect::<Result<_>>()?,
            logit_rows: loader.site("logit_rows")?,
            norm: self.load_norm(loader, "norm")?,
            lm_head: loader.linear("lm_head", "lm_head", self.hidden_size, self.vocab_size)?,
        }))
    }
}

impl StableLmConfig {
    fn load_layer(&self, loader: &Loader<'_>, rope: &Rope, index: usize) -> Result<Layer> {
        let layer = format!("layers.{index}");
        let linear = |block, name, inputs, outputs| {
            loader.linear(&format!("{layer}.{name}"), &format!("model.{layer}.{block}.{name}"), inputs, outputs)
        };
        let (hidden, inner) = (self.hidden_size, self.intermediate_size);
        let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
        Ok(Layer {
            norm: self.load_norm(loader, &format!("{layer}.input_layernorm"))?,
            q_proj: linear("self_attn", "q_proj", hidden, queries)?,
            k_proj: linear("self_attn", "k_proj", hidden, keys)?,
            v_proj: linear("self_attn", "v_proj", hidden, keys)?,
            rope: rope.site(&format!("{layer}.rope"))?,
            attention: loader.attention(&layer, index)?,
            o_proj: linear("self_attn", "o_proj", queries, hidden)?,
            gate_proj: linear("mlp", "gate_proj", hidden, inner)?,
            up_proj: linear("mlp", "up_proj", hidden, inner)?,
            activation: loader.site(format!("{layer}.activation"))?,
            down_proj: linear("mlp", "down_proj", inner, hidden)?,
            residual: loader.site(format!("{layer}.residual"))?,
        })
    }

    fn load_norm(&self, loader: &Loader<'_>, name: &str) -> Result<CentredNorm> {
        Ok(CentredNorm {
            site: loader.site(name)?,
            scale: loader.vector(&format!("model.{name}.weight"), self.hidden_size)?,
            bias: loader.vector(&format!("model.{name}.bias"), self.hidden_size)?,
            epsilon: self.epsilon,
        })
    }
}
