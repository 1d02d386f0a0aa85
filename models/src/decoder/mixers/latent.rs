use std::ops::Range;

use opsel_ops::extended::{HeadMatmul, HeadMatmulArgs, LatentAttention, LatentAttentionArgs};
use opsel_ops::{Result, RmsNorm, Shape, Weight, WeightRole};

use crate::blocks::Linears;
use crate::decoder::{Branch, Forward, LayerConfig, Needs, Scope};
use crate::{KvSpec, Linear, OpCounts, Reduction, RopeConfig, Stored};

/// That of the two latents' norms, whatever `rms_norm_eps` says.
const EPSILON: f32 = 1e-6;

/// DeepSeek's attention, in the module `self_attn`. A token's keys and values are projections of one latent vector, and
/// only that and one rotated key are cached. So each query is taken into the latent space, and each result out of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Latent {
    heads: usize,
    /// The width of the queries' own latent, if they have one.
    query_rank: Option<usize>,
    rank: usize,
    /// The features of a query or key that do not turn, and those that do.
    plain_dim: usize,
    rope_dim: usize,
    value_dim: usize,
    rope: RopeConfig,
    /// Whether the features that turn together are stored side by side.
    interleaved: bool,
    scale: f32,
    bias: bool,
}

impl Latent {
    /// Reads the keys of DeepSeek-V3's config, which must have their defaults filled in.
    pub fn parse(layer: &LayerConfig<'_>) -> Result<Self> {
        let config = layer.config;
        if layer.window()?.is_some() {
            return Err(config.error("sliding_window", "is set, but latent attention has no window"));
        }
        let even = |key| match config.size(key)? {
            size if size.is_multiple_of(2) => Ok(size),
            size => Err(config.error(key, format!("is {size}; expected an even number"))),
        };
        let (plain_dim, rope_dim) = (config.size("qk_nope_head_dim")?, even("qk_rope_head_dim")?);
        let rope = layer.rope(rope_dim)?;
        let scale = ((plain_dim + rope_dim) as f64).powf(-0.5) * yarn_magnitude(layer)?.powi(2);
        Ok(Self {
            heads: config.size("num_attention_heads")?,
            query_rank: config.optional_size("q_lora_rank")?,
            rank: even("kv_lora_rank")?,
            plain_dim,
            rope_dim,
            value_dim: config.size("v_head_dim")?,
            rope,
            interleaved: config.flag("rope_interleave")?,
            scale: scale as f32,
            bias: config.flag("attention_bias")?,
        })
    }

    /// The outputs that turn in a head whose first is `start`, ordered as RoPE pairs them: half a head apart.
    fn turning(&self, start: usize) -> impl Iterator<Item = usize> + use<> {
        let (half, interleaved) = (self.rope_dim / 2, self.interleaved);
        (0..self.rope_dim).map(move |at| start + if interleaved { 2 * (at % half) + at / half } else { at })
    }

    /// Gives the plain parts and the turning parts of the queries of the heads `own`, from `inputs` features.
    fn queries(&self, scope: &Scope<'_>, module: &str, inputs: usize, own: Range<usize>) -> Result<Linears<2>> {
        let head = self.plain_dim + self.rope_dim;
        let all = scope.projection(module, inputs, self.heads * head, false)?;
        let starts = own.map(|index| index * head);
        let plain = all.outputs(starts.clone().flat_map(|start| start..start + self.plain_dim))?;
        let turning = all.outputs(starts.flat_map(|start| self.turning(start + self.plain_dim)))?;
        Linears::new([scope.linear_of("q_proj", &plain)?, scope.linear_of("q_rope_proj", &turning)?])
    }

    /// Gives the latent and the key that turns.
    fn latents(&self, scope: &Scope<'_>) -> Result<Linears<2>> {
        let all = scope.projection("kv_a_proj_with_mqa", scope.hidden_size(), self.rank + self.rope_dim, self.bias)?;
        let latent = scope.linear_of("kv_a_proj", &all.outputs(0..self.rank)?)?;
        Linears::new([latent, scope.linear_of("k_rope_proj", &all.outputs(self.turning(self.rank))?)?])
    }

    /// For each head, the matrix that takes a query into the latent space, and the one that takes a result out of it.
    fn absorbed(&self, scope: &Scope<'_>, own: Range<usize>) -> Result<[Vec<Weight>; 2]> {
        let Self { heads, rank, plain_dim, value_dim, .. } = *self;
        let loader = scope.loader();
        let each = |matrix: &dyn Fn(usize) -> Result<Stored>| -> Result<Vec<Weight>> {
            own.clone().map(|head| loader.weight(&matrix(head)?, WeightRole::Matmul)).collect()
        };
        // MLX stores them in this form.
        if loader.has_matrix(&scope.module("embed_q")) {
            let of_mlx = |module, rows, cols| {
                let stack = loader.stored_matrices(&scope.module(module), heads, Shape::new(rows, cols))?;
                each(&|head| stack.rows(head * rows..(head + 1) * rows))
            };
            return Ok([of_mlx("embed_q", rank, plain_dim)?, of_mlx("unembed_out", value_dim, rank)?]);
        }
        let run = plain_dim + value_dim;
        let all = loader.stored_matrix(&scope.module("kv_b_proj"), Shape::new(heads * run, rank))?;
        let keys = each(&|head| all.rows(head * run..head * run + plain_dim)?.widened()?.transposed())?;
        Ok([keys, each(&|head| all.rows(head * run + plain_dim..(head + 1) * run))?])
    }
}

/// What a scaled RoPE's `mscale_all_dim` multiplies both queries and keys by.
fn yarn_magnitude(layer: &LayerConfig<'_>) -> Result<f64> {
    let section = RopeConfig::section(layer.config, layer.kind)?;
    let kind = section.get::<String>("rope_type")?.or(section.get("type")?);
    match section.get::<f64>("mscale_all_dim")? {
        Some(weight) if weight != 0.0 && kind.is_some_and(|kind| kind != "default") => {
            let factor = section.positive("factor")?.ok_or_else(|| section.missing("factor"))?;
            Ok(1.0 + 0.1 * weight * factor.max(1.0).ln())
        }
        _ => Ok(1.0),
    }
}

impl Branch for Latent {
    fn needs(&self) -> Needs {
        let query_latent = usize::from(self.query_rank.is_some());
        let counts = Linear::op_counts(false).times(2).and(Linear::op_counts(self.bias).times(3 + query_latent));
        Needs::new(
            counts.per_pass::<RmsNorm>(1 + query_latent).per_pass::<HeadMatmul>(2).per_pass::<LatentAttention>(1),
        )
        .with_rope(&self.rope, 2)
        // The latent and the key that turns share one head's key and value between them.
        .with_kv(KvSpec::new(1, (self.rank + self.rope_dim) / 2))
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        Some(Reduction::op_counts())
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (scope, scale) = (scope.within("", "self_attn"), self.scale);
        // Ranks share out the heads. Each computes and caches the whole latent, which all heads read.
        let output = scope.projection("o_proj", self.heads * self.value_dim, scope.hidden_size(), self.bias)?;
        let own = scope.loader().share().heads([self.heads; 2], self.value_dim, output.grain());
        let [own, _] = own.ok_or_else(|| scope.error(&format!("has {} heads, which are too few", self.heads)))?;
        let (query_latent, queries) = match self.query_rank {
            Some(rank) => {
                let down =
                    (scope.input("q_a_proj", rank, self.bias)?, scope.plain_norm("q_a_layernorm", rank, EPSILON)?);
                (Some(down), self.queries(&scope, "q_b_proj", rank, own.clone())?)
            }
            None => (None, self.queries(&scope, "q_proj", scope.hidden_size(), own.clone())?),
        };
        let (latents, norm) = (self.latents(&scope)?, scope.plain_norm("kv_a_layernorm", self.rank, EPSILON)?);
        let rope = scope.rope(&self.rope)?;
        let (q_rope, k_rope) = (rope.site(&scope.site_name("q_rope"))?, rope.site(&scope.site_name("k_rope"))?);
        let [keys, values] = self.absorbed(&scope, own.clone())?;
        let (into_latent, out_of_latent) =
            (scope.site::<HeadMatmul>("k_b_proj")?, scope.site::<HeadMatmul>("v_b_proj")?);
        let (attention, cache) = (scope.site::<LatentAttention>("attention")?, scope.kv_layer()?);
        let output = scope.summed_output("o_proj", &output, own.start * self.value_dim..own.end * self.value_dim)?;
        Ok(Box::new(move |x, pass| {
            let [q, q_turning] = match &query_latent {
                Some((down, norm)) => queries.forward(&norm.forward(&down.forward(x)?)?)?,
                None => queries.forward(x)?,
            };
            let [latent, k_turning] = latents.forward(x)?;
            let latent = norm.forward(&latent)?;
            let q = [&into_latent.call(HeadMatmulArgs::new(&q, &keys))?, &q_rope.forward(&q_turning, pass.step)?];
            let k = [&latent, &k_rope.forward(&k_turning, pass.step)?];
            let attended = attention.call(LatentAttentionArgs::new(q, k, &pass.caches[cache], pass.step, scale))?;
            output.forward(&out_of_latent.call(HeadMatmulArgs::new(&attended, &values))?)
        }))
    }
}
