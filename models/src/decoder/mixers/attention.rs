use std::ops::Range;

use opsel_ops::extended::{Multiply, ScaleByPosition};
use opsel_ops::{PagedAttention, Result, RmsNorm, Shape, WeightRole};

use crate::blocks::SelfAttention;
use crate::decoder::{Branch, Forward, Needs, Projection, Qkv, Scope};
use crate::layers::WholeRows;
use crate::{KvSpec, Linear, Norm, OpCounts, Reduction, RopeConfig, Rotary, Share, Stored};

/// Attention over cached keys and values. [`LayerConfig::attention`](crate::decoder::LayerConfig::attention) gives
/// Llama's, whose fields a family may then change.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Attention {
    /// Heads of queries.
    pub heads: usize,
    /// Heads of keys and of values.
    pub kv_heads: usize,
    /// Features in a head.
    pub head_dim: usize,
    /// How many tokens a query sees, or `None` for all.
    pub window: Option<usize>,
    /// The rotation of queries and keys, or `None` for a layer that has none.
    pub rope: Option<RopeConfig>,
    /// Whether the projections of queries, keys and values have biases.
    pub qkv_bias: bool,
    /// Whether the projection out has one.
    pub output_bias: bool,
    /// The RMS norms of queries and keys.
    pub qk_norm: Option<QkNorm>,
    /// What scores are multiplied by, in place of 1 ÷ √`head_dim`.
    pub scale: Option<f32>,
    /// Scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// The tensor that holds one more score for each head's softmax.
    pub sinks: Option<&'static str>,
    /// `beta` and `period`, to multiply each query by `1 + beta * ln(1 + floor(position / period))`.
    pub scale_by_position: Option<(f32, usize)>,
    /// Whether each head of the queries' projection is followed by a gate, whose sigmoid multiplies the head's result.
    pub gated: bool,
    /// Whether each head of the values passes an RMS norm that has no weight.
    pub value_norm: bool,
    /// Whether the projection of keys gives the values too.
    pub keys_as_values: bool,
    /// An earlier layer whose keys and values this one reads, having none of its own.
    pub kv_of: Option<usize>,
    /// Whether it [asks for keys and values in `f32`](KvSpec::with_f32).
    pub f32_kv: bool,
}

/// What a norm of queries or keys spans.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum QkNorm {
    /// Each head on its own, with one weight for all.
    EachHead,
    /// All heads together.
    Whole,
}

/// The heads of queries and of keys that a rank has, and the projection out, whose packing decides where they are cut.
struct Cut {
    heads: [Range<usize>; 2],
    output: Projection,
}

impl Branch for Attention {
    fn needs(&self) -> Needs {
        let (own_keys, has_norm) = (self.kv_of.is_none(), usize::from(self.qk_norm.is_some()));
        let inputs = if own_keys { 3 - usize::from(self.keys_as_values) + usize::from(self.gated) } else { 1 };
        let projections = Linear::op_counts(self.qkv_bias).times(inputs).and(Linear::op_counts(self.output_bias));
        let mut needs = Needs::new(projections);
        if let Some(rope) = &self.rope {
            needs = needs.with_rope(rope, 1 + usize::from(own_keys));
        }
        if !own_keys {
            return needs.and(OpCounts::default().per_pass::<RmsNorm>(has_norm).per_pass::<PagedAttention>(1));
        }
        let counts = crate::Attention::op_counts()
            .per_pass::<RmsNorm>(2 * has_norm + usize::from(self.value_norm))
            .per_pass::<ScaleByPosition>(self.scale_by_position.is_some().into())
            .per_pass::<Multiply>(self.gated.into());
        let kv = KvSpec::new(self.kv_heads, self.head_dim).with_window(self.window).with_f32(self.f32_kv);
        needs.and(counts).with_kv(kv)
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        let whole_norms = if self.qk_norm == Some(QkNorm::Whole) { 1 + usize::from(self.kv_of.is_none()) } else { 0 };
        Some(Reduction::op_counts().and(WholeRows::op_counts().times(whole_norms)))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let output = scope.projection(
            scope.names().output,
            self.heads * self.head_dim,
            scope.hidden_size(),
            self.output_bias,
        )?;
        let cut = &Cut { heads: self.heads_of(scope, scope.loader().share(), &output)?, output };
        if let Some(layer) = self.kv_of {
            return self.load_reader(scope, cut, layer);
        }
        let (mut q, k, v) = self.projections(scope)?;
        let mut gate = None;
        if self.gated {
            let [queries, gates] = q.split([self.head_dim; 2])?;
            (q, gate) = (queries, Some(self.input(scope, "q_gate", &gates, &cut.heads[0])?));
        }
        let (q, k) = (self.input(scope, "q_proj", &q, &cut.heads[0])?, self.input(scope, "k_proj", &k, &cut.heads[1])?);
        let v = v.map(|v| self.input(scope, "v_proj", &v, &cut.heads[1])).transpose()?;
        let norms = self.norm(scope, cut, 0)?.zip(self.norm(scope, cut, 1)?).map(<[_; 2]>::from);
        let ropes = self.rotary(scope, "q_rope")?.zip(self.rotary(scope, "k_rope")?).map(<[_; 2]>::from);
        let cache = scope.kv_layer()?;
        scope.loader().keep_kv_heads(cache, cut.heads[1].len());
        let (attention, o_proj) = (self.attention(scope, cut, cache)?, self.o_proj(scope, cut)?);
        let mut block = match v {
            Some(v) => SelfAttention::new([q, k, v], norms, ropes, attention, o_proj)?,
            None => SelfAttention::with_keys_as_values([q, k], norms, ropes, attention, o_proj)?,
        };
        if self.value_norm {
            let ones = Stored::constant(Shape::new(1, self.head_dim), 1.0)?;
            block =
                block.with_value_norm(scope.loader().norm_of(&scope.site_name("v_norm"), &ones, scope.epsilon())?);
        }
        if let Some((beta, period)) = self.scale_by_position {
            block = block.with_scale_by_position(scope.site("q_scale")?, beta, period);
        }
        if let Some(gate) = gate {
            block = block.with_gate(gate, scope.site("attention_gate")?);
        }
        Ok(Box::new(move |x, pass| block.forward(x, &pass.caches[cache], pass.step)))
    }
}

impl Attention {
    /// The queries of this layer, over the keys and values of an earlier one.
    fn load_reader(&self, scope: &Scope<'_>, cut: &Cut, layer: usize) -> Result<Forward> {
        let (names, cache) = (scope.names(), scope.kv_layer_of(layer)?);
        let attention = self.attention(scope, cut, cache)?;
        let (Qkv::Apart([q, k, v]), false, None) = (names.qkv, self.gated, self.scale_by_position) else {
            return Err(scope.error("reads another layer's cache, and so needs a plain projection of queries"));
        };
        if (attention.head_dim, attention.window) != (self.head_dim, self.window) {
            return Err(scope.error(&format!("reads the cache of layer {layer}, whose heads or window differ")));
        }
        // Published checkpoints hold these, and `transformers` drops them.
        [k, v, names.qk_norm[1]].iter().for_each(|module| scope.loader().ignore_module(&scope.module(module)));
        let queries = scope.projection(q, scope.hidden_size(), self.heads * self.head_dim, self.qkv_bias)?;
        let q_proj = self.input(scope, q, &queries, &cut.heads[0])?;
        let (norm, rope, o_proj) = (self.norm(scope, cut, 0)?, self.rotary(scope, "q_rope")?, self.o_proj(scope, cut)?);
        Ok(Box::new(move |x, pass| {
            let mut q = q_proj.forward(x)?;
            if let Some(norm) = &norm {
                q = norm.forward(&q)?;
            }
            if let Some(rope) = &rope {
                q = rope.forward(&q, pass.step)?;
            }
            o_proj.forward(&attention.attend(&q, &pass.caches[cache], pass.step)?)
        }))
    }

    /// Those of the queries with their gates, of the keys, and of the values unless they are the keys.
    fn projections(&self, scope: &Scope<'_>) -> Result<(Projection, Projection, Option<Projection>)> {
        let queries = self.heads * self.head_dim * (1 + usize::from(self.gated));
        let keys = self.kv_heads * self.head_dim;
        let read = |module, outputs| scope.projection(module, scope.hidden_size(), outputs, self.qkv_bias);
        let (module, runs) = match scope.names().qkv {
            Qkv::Apart([q, k, v]) => {
                let (q, k) = (read(q, queries)?, read(k, keys)?);
                return Ok((q, k, (!self.keys_as_values).then(|| read(v, keys)).transpose()?));
            }
            Qkv::Stacked(module) => (module, 1),
            Qkv::ByHead(module) => (module, self.kv_heads),
        };
        let [q, k, v] = read(module, queries + 2 * keys)?.split([queries, keys, keys].map(|size| size / runs))?;
        Ok((q, k, (!self.keys_as_values).then_some(v)))
    }

    /// The norm of the queries, which are side 0, or of the keys.
    fn norm(&self, scope: &Scope<'_>, cut: &Cut, side: usize) -> Result<Option<Norm>> {
        let (Some(span), share) = (self.qk_norm, scope.loader().share()) else { return Ok(None) };
        let len = self.head_dim * if span == QkNorm::Whole { [self.heads, self.kv_heads][side] } else { 1 };
        let mut norm = scope.rms_norm(scope.names().qk_norm[side], len)?;
        if span == QkNorm::Whole && share.is_split() {
            let width = |share| Ok(self.features(&self.heads_of(scope, share, &cut.output)?[side]).len() as u32);
            let widths = share.all().map(width).collect::<Result<Vec<_>>>()?;
            if widths.iter().sum::<u32>() as usize != len {
                return Err(scope.error("has one norm over all its KV heads, which the ranks then must not outnumber"));
            }
            let rows = scope.loader().whole_rows(&norm.name, widths, self.features(&cut.heads[side]))?;
            norm.across_ranks = Some(Box::new(rows));
        }
        Ok(Some(norm))
    }

    fn rotary(&self, scope: &Scope<'_>, site: &str) -> Result<Option<Rotary>> {
        self.rope.as_ref().map(|rope| scope.rope(rope)?.site(&scope.site_name(site))).transpose()
    }

    fn attention(&self, scope: &Scope<'_>, cut: &Cut, cache: usize) -> Result<crate::Attention> {
        let mut attention = scope.loader().attention(scope.site_prefix(), cache)?;
        if let Some(scale) = self.scale {
            attention = attention.with_scale(scale);
        }
        if let Some(cap) = self.soft_cap {
            attention = attention.with_soft_cap(cap);
        }
        if let Some(tensor) = self.sinks {
            let sinks = scope.loader().stored(&scope.module(tensor), &[self.heads])?.columns(cut.heads[0].clone())?;
            attention = attention.with_sinks(scope.loader().weight(&sinks, WeightRole::Vector)?);
        }
        Ok(attention)
    }

    fn heads_of(&self, scope: &Scope<'_>, share: Share, output: &Projection) -> Result<[Range<usize>; 2]> {
        let Self { heads, kv_heads, head_dim, .. } = *self;
        let too_few = || scope.error(&format!("has {heads} heads and {kv_heads} KV heads, which are too few"));
        share.heads([heads, kv_heads], head_dim, output.grain()).ok_or_else(too_few)
    }

    fn features(&self, heads: &Range<usize>) -> Range<usize> {
        heads.start * self.head_dim..heads.end * self.head_dim
    }

    fn input(&self, scope: &Scope<'_>, site: &str, projection: &Projection, heads: &Range<usize>) -> Result<Linear> {
        scope.linear_of(site, &projection.outputs(self.features(heads))?)
    }

    fn o_proj(&self, scope: &Scope<'_>, cut: &Cut) -> Result<Linear> {
        scope.summed_output("o_proj", &cut.output, self.features(&cut.heads[0]))
    }
}
