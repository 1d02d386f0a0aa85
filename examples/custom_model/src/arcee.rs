//! Arcee, from blocks: Llama's attention, and an MLP around an op of this crate.

use opsel::models::blocks::{ResidualNorm, SelfAttention};
use opsel::models::decoder::NormKind;
use opsel::models::{
    Architecture, Config, KvSpec, Linear, Loader, Model, ModelSpec, Norm, Rope, RopeConfig, TokenEmbedding,
};
use opsel::ops::{Embedding, GatherRows, GatherRowsArgs, KvCache, Matmul, Result, Site, Step, Tensor};

use crate::squared_relu::SquaredRelu;

opsel::models::register_architecture!("ArceeForCausalLM", "arcee", ArceeConfig::parse);

#[derive(PartialEq)]
struct ArceeConfig {
    vocab_size: usize,
    hidden: usize,
    inner: usize,
    layers: usize,
    heads: usize,
    kv: KvSpec,
    epsilon: f32,
    rope: RopeConfig,
}

struct Arcee {
    embed_tokens: TokenEmbedding,
    layers: Vec<Layer>,
    norm: ResidualNorm,
    logit_rows: Site<GatherRows>,
    lm_head: Linear,
}

struct Layer {
    input_norm: ResidualNorm,
    attention: SelfAttention,
    mlp_norm: ResidualNorm,
    up_proj: Linear,
    activation: Site<SquaredRelu>,
    down_proj: Linear,
}

impl Model for Arcee {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let (mut x, mut branch) = (self.embed_tokens.forward(step)?, None);
        for (layer, cache) in self.layers.iter().zip(caches) {
            let attended = layer.attention.forward(&layer.input_norm.forward(&mut x, branch)?, cache, step)?;
            let up = layer.up_proj.forward(&layer.mlp_norm.forward(&mut x, Some(attended))?)?;
            branch = Some(layer.down_proj.forward(&layer.activation.call(&up)?)?);
        }
        let x = self.norm.forward(&mut x, branch)?;
        if step.logit_rows().is_empty() {
            return Ok(None);
        }
        self.lm_head.forward(&self.logit_rows.call(GatherRowsArgs::logit_rows(&x, step))?).map(Some)
    }

    fn replay_key(&self, _: &Step) -> Option<u64> {
        Some(0)
    }
}

impl Architecture for ArceeConfig {
    fn spec(&self) -> ModelSpec {
        let layers = self.layers;
        let layer = SelfAttention::op_counts(false, false, false)
            .and(ResidualNorm::op_counts(NormKind::Rms).times(2))
            .and(Linear::op_counts(false).times(2))
            .per_pass::<SquaredRelu>(1);
        let op_counts = (layer.times(layers).and(self.rope.op_counts(2 * layers)))
            .per_pass::<Embedding>(1)
            // The last norm adds a branch, and the first has none to add.
            .and(Norm::op_counts(NormKind::Rms))
            .per_logits_pass::<GatherRows>(1)
            .per_logits_pass::<Matmul>(1);
        ModelSpec::new(self.vocab_size, self.rope.max_positions(), vec![self.kv; layers], op_counts)
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        let rope = loader.rope(&self.rope)?;
        Ok(Box::new(Arcee {
            embed_tokens: loader.embedding("embed_tokens", "model.embed_tokens", self.hidden)?,
            layers: (0..self.layers).map(|index| self.load_layer(loader, &rope, index)).collect::<Result<_>>()?,
            norm: self.load_norm(loader, "norm")?,
            logit_rows: loader.site("logit_rows")?,
            lm_head: loader.linear("lm_head", "lm_head", self.hidden, self.vocab_size)?.for_logits(),
        }))
    }
}

impl ArceeConfig {
    fn parse(config: &Config) -> Result<Self> {
        config.refuse(&["attention_bias", "mlp_bias", "tie_word_embeddings"])?;
        if config.get::<String>("hidden_act")?.is_some_and(|activation| activation != "relu2") {
            return Err(config.error("hidden_act", "must be \"relu2\""));
        }
        let (hidden, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
        let head_dim = config.optional_size("head_dim")?.unwrap_or(hidden / heads);
        Ok(Self {
            vocab_size: config.size("vocab_size")?,
            hidden,
            inner: config.size("intermediate_size")?,
            layers: config.layers("num_hidden_layers")?,
            heads,
            kv: KvSpec::new(config.optional_size("num_key_value_heads")?.unwrap_or(heads), head_dim),
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-5) as f32,
            rope: RopeConfig::parse(config, head_dim, config.length("max_position_embeddings")?.unwrap_or(4096))?,
        })
    }

    fn load_layer(&self, loader: &Loader<'_>, rope: &Rope, index: usize) -> Result<Layer> {
        let layer = format!("layers.{index}");
        let linear = |block, name, inputs, outputs| {
            loader.linear(&format!("{layer}.{name}"), &format!("model.{layer}.{block}.{name}"), inputs, outputs)
        };
        let (hidden, queries, keys) = (self.hidden, self.heads * self.kv.head_dim, self.kv.kv_heads * self.kv.head_dim);
        let input = |name, outputs| linear("self_attn", name, hidden, outputs);
        let qkv = [input("q_proj", queries)?, input("k_proj", keys)?, input("v_proj", keys)?];
        let ropes = [rope.site(&format!("{layer}.q_rope"))?, rope.site(&format!("{layer}.k_rope"))?];
        let o_proj = linear("self_attn", "o_proj", queries, hidden)?;
        Ok(Layer {
            input_norm: self.load_norm(loader, &format!("{layer}.input_layernorm"))?,
            attention: SelfAttention::new(qkv, None, Some(ropes), loader.attention(&layer, index)?, o_proj)?,
            mlp_norm: self.load_norm(loader, &format!("{layer}.post_attention_layernorm"))?,
            up_proj: linear("mlp", "up_proj", hidden, self.inner)?,
            activation: loader.site(format!("{layer}.activation"))?,
            down_proj: linear("mlp", "down_proj", self.inner, hidden)?,
        })
    }

    fn load_norm(&self, loader: &Loader<'_>, name: &str) -> Result<ResidualNorm> {
        let norm = loader.norm(name, &format!("model.{name}"), self.hidden, self.epsilon)?;
        ResidualNorm::new(loader.site(format!("{name}.residual"))?, norm)
    }
}
