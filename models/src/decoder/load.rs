//! From a checkpoint's tensors, in its family's names and layout, to the decoder's blocks.

use std::ops::Range;

use opsel_ops::{Add, Op, Result, Shape, Site, Weight, WeightRole};

use super::config::{LayerConfig, MlpConfig};
use super::{Decoder, Experts, Layer, Loaded, Mlp, MlpInput, NormKind, Positions, Qkv, Residual, Up};
use crate::blocks::{GatedMlp, GeluMlp, Mixture, ResidualNorm, SelfAttention};
use crate::{Linear, Loader, Norm, Rope, Stored};

pub(super) fn model(decoder: &Decoder, loader: &Loader<'_>) -> Result<Loaded> {
    let (family, names, hidden) = (&decoder.family, &decoder.family.names, decoder.hidden_size);
    let is_stored = |module: &str| loader.has_tensor(&format!("{module}.weight"));
    // A `state_dict` of `transformers` 5 has names of its own for the head, and for a model beside a vision tower.
    let has_model = |base: &&str| is_stored(&format!("{base}{}", names.final_norm));
    let base = [names.base, "", "model.language_model."].into_iter().find(has_model).unwrap_or(names.base);
    let head = [names.head, "lm_head"].into_iter().find(|head| is_stored(head)).unwrap_or(names.head);
    let scope = |sites: String, modules: String| Scope { decoder, loader, sites, modules };

    // A tied pair may be stored under either name, or under both, and then each is used as it is stored.
    let table = &*format!("{base}{}", names.embedding);
    let (table, head) = match [table, head].map(is_stored) {
        [_, false] if decoder.tied_head => (table, table),
        [false, true] if decoder.tied_head => (head, head),
        _ => (table, head),
    };
    let embed_tokens = loader.embedding("embed_tokens", table, hidden)?;
    let embed_scale = family.embedding_scale.map(|factor| loader.site("embed_scale").map(|site| (site, factor as f32)));
    let mut embed_positions = None;
    if let Positions::Learned(module) = family.positions {
        let shape = Shape::new(decoder.max_positions, hidden);
        let table = loader.matrix(&format!("{base}{module}"), shape, WeightRole::Embedding)?;
        embed_positions = Some((loader.site("embed_positions")?, table, loader.site("add_positions")?));
    }
    let ropes: Vec<_> = decoder.ropes.iter().map(|rope| loader.rope(rope)).collect::<Result<_>>()?;
    let layer = |(index, config)| {
        scope(format!("layers.{index}."), format!("{base}{}.{index}.", names.layers)).layer(index, config, &ropes)
    };
    Ok(Loaded {
        embed_tokens,
        embed_scale: embed_scale.transpose()?,
        embed_positions,
        layers: decoder.layers.iter().enumerate().map(layer).collect::<Result<_>>()?,
        last_residual: residual_before(loader, decoder.layers.len())?,
        logit_rows: loader.site("logit_rows")?,
        norm: scope(String::new(), base.to_owned()).norm(names.final_norm, hidden)?,
        lm_head: loader.linear("lm_head", head, hidden, decoder.vocab_size)?,
    })
}

/// The site that adds the MLP of the layer before `layer` to the stream. The first layer never calls its own.
fn residual_before(loader: &Loader<'_>, layer: usize) -> Result<Site<Add>> {
    loader.site(format!("layers.{}.mlp_residual", layer.saturating_sub(1)))
}

/// A place in the model, by what comes before the names of its sites and of its modules.
struct Scope<'a> {
    decoder: &'a Decoder,
    loader: &'a Loader<'a>,
    sites: String,
    modules: String,
}

/// A projection on the host. Its bias is a column, so that both parts have a row for each output.
struct Projection {
    weight: Stored,
    bias: Option<Stored>,
}

impl Projection {
    /// The projection to these of its outputs.
    fn outputs(&self, ranges: impl Iterator<Item = Range<usize>> + Clone) -> Result<Self> {
        let pick =
            |part: &Stored| Stored::join(&ranges.clone().map(|rows| part.rows(rows)).collect::<Result<Vec<_>>>()?);
        Ok(Self { weight: pick(&self.weight)?, bias: self.bias.as_ref().map(pick).transpose()? })
    }

    /// Cuts its outputs, which are `runs` runs of parts of these sizes, into a projection for each part.
    fn split<const N: usize>(&self, runs: usize, sizes: [usize; N]) -> Result<Vec<Self>> {
        let run: usize = sizes.iter().sum();
        let part = |index: usize| {
            let starts = (sizes[..index].iter().sum::<usize>()..).step_by(run).take(runs);
            self.outputs(starts.map(|start| start..start + sizes[index]))
        };
        (0..N).map(part).collect()
    }
}

impl Scope<'_> {
    fn layer(&self, index: usize, config: &LayerConfig, ropes: &[Rope]) -> Result<Layer> {
        let (family, names) = (&self.decoder.family, &self.decoder.family.names);
        names.ignored.iter().for_each(|name| self.loader.ignore(&self.module(name)));
        let norm = |module| self.norm(module, self.decoder.hidden_size);
        let output_norm = |branch: usize| match family.residual {
            Residual::Sandwich(modules) => norm(modules[branch]).map(Some),
            _ => Ok(None),
        };
        let add = self.site("attention_residual")?;
        Ok(Layer {
            input_norm: ResidualNorm::new(residual_before(self.loader, index)?, norm(names.attention_norm)?)?,
            attention: self.attention(index, config.rope.map(|rope| &ropes[rope]))?,
            attention_output_norm: output_norm(0)?,
            mlp_input: match family.residual {
                Residual::Parallel => MlpInput::Beside(Some(norm(names.mlp_norm)?), add),
                Residual::ParallelOneNorm => MlpInput::Beside(None, add),
                _ => MlpInput::After(ResidualNorm::new(add, norm(names.mlp_norm)?)?),
            },
            mlp: self.mlp(config.mlp)?,
            mlp_output_norm: output_norm(1)?,
        })
    }

    fn attention(&self, index: usize, rope: Option<&Rope>) -> Result<SelfAttention> {
        let Decoder { ref family, hidden_size, heads, kv_heads, head_dim, .. } = *self.decoder;
        let (queries, keys) = (heads * head_dim, kv_heads * head_dim);
        let read = |module, outputs| self.projection(module, hidden_size, outputs, family.qkv_bias);
        let qkv = match family.names.qkv {
            Qkv::Apart([q, k, v]) => vec![read(q, queries)?, read(k, keys)?, read(v, keys)?],
            Qkv::Stacked(module) => read(module, queries + 2 * keys)?.split(1, [queries, keys, keys])?,
            Qkv::ByHead(module) => {
                read(module, queries + 2 * keys)?.split(kv_heads, [queries / kv_heads, head_dim, head_dim])?
            }
        };
        let qkv = [self.linear("q_proj", &qkv[0])?, self.linear("k_proj", &qkv[1])?, self.linear("v_proj", &qkv[2])?];
        let [q_norm, k_norm] = family.names.qk_norm;
        let qk_norm = match family.qk_norm {
            true => Some([self.rms_norm(q_norm, head_dim)?, self.rms_norm(k_norm, head_dim)?]),
            false => None,
        };
        let ropes = match rope {
            Some(rope) => Some([rope.site(&self.name("q_rope"))?, rope.site(&self.name("k_rope"))?]),
            None => None,
        };
        let mut attention = self.loader.attention(self.sites.trim_end_matches('.'), index)?;
        if let Some(scale) = family.attention_scale {
            attention = attention.with_scale(scale as f32);
        }
        let output = self.projection(family.names.output, queries, hidden_size, family.output_bias)?;
        SelfAttention::new(qkv, qk_norm, ropes, attention, self.linear("o_proj", &output)?)
    }

    fn mlp(&self, config: MlpConfig) -> Result<Mlp> {
        let Decoder { ref family, hidden_size, .. } = *self.decoder;
        let (inner, form) = match config {
            MlpConfig::Silu { inner } => (inner, None),
            MlpConfig::Gelu { inner, form } => (inner, Some(form)),
            MlpConfig::Mixture { inner, experts, chosen } => {
                let layout = family.experts.clone().unwrap_or_default();
                let mixture = self.mixture(&layout, inner, experts, chosen)?;
                return Ok(Box::new(move |x| mixture.forward(x)));
            }
        };
        let read = |module, outputs| self.projection(module, hidden_size, outputs, family.mlp_bias);
        let ups = match family.names.up {
            Up::Gated([gate, up]) => vec![read(gate, inner)?, read(up, inner)?],
            Up::Stacked(module) => read(module, 2 * inner)?.split(1, [inner, inner])?,
            Up::Plain(module) => vec![read(module, inner)?],
        };
        let gate = (ups.len() == 2).then(|| self.linear("gate_proj", &ups[0])).transpose()?;
        let up = self.linear("up_proj", &ups[ups.len() - 1])?;
        let down =
            self.linear("down_proj", &self.projection(family.names.down, inner, hidden_size, family.mlp_bias)?)?;
        if let Some(form) = form {
            let mlp = GeluMlp::new(gate, up, self.site("activation")?, form, down)?;
            return Ok(Box::new(move |x| mlp.forward(x)));
        }
        let gate = gate.expect("the config refuses SiLU with no gate");
        let mlp = GatedMlp::new(gate, up, self.site("activation")?, down)?;
        Ok(Box::new(move |x| mlp.forward(x)))
    }

    fn mixture(&self, layout: &Experts, inner: usize, experts: usize, chosen: usize) -> Result<Mixture> {
        let (loader, hidden) = (self.loader, self.decoder.hidden_size);
        // `transformers` can save all experts in two tensors, under one name for every family, and MLX saves three.
        let [gate_up, down] = ["gate_up_proj", "down_proj"].map(|name| self.module(&format!("mlp.experts.{name}")));
        let module = self.module(if loader.has_tensor(&gate_up) { "mlp" } else { layout.module });
        let of_mlx = ["gate_proj", "up_proj", "down_proj"].map(|name| format!("{module}.switch_mlp.{name}"));
        let projection = |part: usize| -> Result<Vec<Weight>> {
            let shape = if part == 2 { Shape::new(hidden, inner) } else { Shape::new(inner, hidden) };
            // A stack, the row where the first expert starts in it, and the rows from each to the next.
            let stack = match (loader.has_tensor(&gate_up), loader.has_tensor(&format!("{}.weight", of_mlx[0]))) {
                (true, _) if part == 2 => Some((loader.stored(&down, &[experts, hidden, inner])?, 0, hidden)),
                (true, _) => Some((loader.stored(&gate_up, &[experts, 2 * inner, hidden])?, part * inner, 2 * inner)),
                (_, true) => Some((loader.stored_matrices(&of_mlx[part], experts, shape)?, 0, shape.rows())),
                _ => None,
            };
            let expert = |index: usize| match &stack {
                Some((stack, first, step)) => stack.rows(first + index * step..first + index * step + shape.rows()),
                None => loader.stored_matrix(&format!("{module}.experts.{index}.{}", layout.projections[part]), shape),
            };
            (0..experts).map(|index| loader.weight(&expert(index)?, WeightRole::Matmul)).collect()
        };
        let router = loader.linear(&self.name("router"), &format!("{module}.gate"), hidden, experts)?;
        let weights = [projection(0)?, projection(1)?, projection(2)?];
        Mixture::new(loader, self.sites.trim_end_matches('.'), router, weights, chosen, layout.normalise)
    }

    fn projection(&self, module: &str, inputs: usize, outputs: usize, has_bias: bool) -> Result<Projection> {
        let module = self.module(module);
        let weight = match self.decoder.family.names.transposed {
            true => self.loader.stored_matrix(&module, Shape::new(inputs, outputs))?.transposed()?,
            false => self.loader.stored_matrix(&module, Shape::new(outputs, inputs))?,
        };
        let bias = has_bias.then(|| self.loader.stored(&format!("{module}.bias"), &[outputs])?.transposed());
        Ok(Projection { weight, bias: bias.transpose()? })
    }

    fn linear(&self, site: &str, projection: &Projection) -> Result<Linear> {
        let bias = projection.bias.as_ref().map(Stored::transposed).transpose()?;
        self.loader.linear_of(&self.name(site), &projection.weight, bias.as_ref())
    }

    fn norm(&self, module: &str, len: usize) -> Result<Norm> {
        match self.decoder.family.norm {
            NormKind::Layer => {
                self.loader.layer_norm(&self.name(module), &self.module(module), len, self.decoder.epsilon)
            }
            _ => self.rms_norm(module, len),
        }
    }

    fn rms_norm(&self, module: &str, len: usize) -> Result<Norm> {
        let mut weight = self.loader.stored(&format!("{}.weight", self.module(module)), &[len])?;
        if self.decoder.family.norm == NormKind::RmsPlusOne {
            weight = weight.scaled(1.0, 1.0)?;
        }
        self.loader.norm_of(&self.name(module), &weight, self.decoder.epsilon)
    }

    fn site<O: Op>(&self, name: &str) -> Result<Site<O>> {
        self.loader.site(self.name(name))
    }

    /// A site is named for the last part of its module.
    fn name(&self, module: &str) -> String {
        format!("{}{}", self.sites, module.rsplit('.').next().unwrap_or(module))
    }

    fn module(&self, module: &str) -> String {
        format!("{}{module}", self.modules)
    }
}
