//! A Qwen2 as an outside author would write it from plain layers, with a mistake planted on request.

use std::cell::Cell;

use opsel::models::{
    Architecture, Attention, Config, KvSpec, Linear, Loader, Model, ModelSpec, OpCounts, RopeConfig, Rotary,
    TokenEmbedding, register_architecture,
};
use opsel::ops::{
    Add, AddArgs, GatherRows, GatherRowsArgs, HostTensor, HostWeight, KvCache, Matmul, MatmulArgs, Result, RmsNorm,
    RmsNormArgs, Shape, SiluAndMul, SiluAndMulArgs, Site, Step, Tensor, Weight, WeightRole,
};
use serde_json::json;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mistake {
    SwappedNorms,
    NoAttentionScale,
    WrongRopeBase,
    NoBias,
    WrongActivation,
    NoResidual,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weights {
    Stored,
    /// Made anew from the stored values.
    Rebuilt,
    /// Rebuilt, with the attention's scale folded into the queries' projection.
    Folded,
    /// Rebuilt, with the features of each value in reverse, and the MLP in two halves that are summed.
    Rearranged,
}

thread_local! {
    /// The mistake, and its layer.
    pub static PLANTED: Cell<Option<(Mistake, usize)>> = const { Cell::new(None) };
    pub static WEIGHTS: Cell<Weights> = const { Cell::new(Weights::Stored) };
}

// The sizes of `fixtures/tiny-qwen2`.
const LAYERS: usize = 2;
const HIDDEN: usize = 64;
const INNER: usize = 96;
const HEAD: usize = 32;

#[derive(PartialEq)]
struct Definition;

register_architecture!("Qwen2ForCausalLM", "qwen2", |_| Ok(Definition));

struct Qwen2 {
    embedding: TokenEmbedding,
    layers: Vec<Layer>,
    logit_rows: Site<GatherRows>,
    norm: (Site<RmsNorm>, Weight),
    head: Linear,
}

struct Layer {
    mistake: Option<Mistake>,
    norms: [(Site<RmsNorm>, Weight); 2],
    qkv: [((Site<Matmul>, Weight), Tensor); 3],
    rope: Rotary,
    attention: Attention,
    out: (Site<Matmul>, Weight),
    /// The gate, up and down of the MLP, or of each of its parts.
    mlp: Vec<[(Site<Matmul>, Weight); 3]>,
    activation: Site<SiluAndMul>,
    add: Site<Add>,
}

fn norm((site, weight): &(Site<RmsNorm>, Weight), x: &Tensor) -> Result<Tensor> {
    site.call(RmsNormArgs::new(x, weight, 1e-6))
}

fn project((site, weight): &(Site<Matmul>, Weight), x: &Tensor) -> Result<Tensor> {
    site.call(MatmulArgs::new(x, weight))
}

impl Model for Qwen2 {
    fn forward(&self, step: &Step, caches: &[KvCache]) -> Result<Option<Tensor>> {
        let mut x = self.embedding.forward(step)?;
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = layer.forward(&x, cache, step)?;
        }
        let x = self.logit_rows.call(GatherRowsArgs::new(&x, step.logit_rows()))?;
        self.head.forward(&norm(&self.norm, &x)?).map(Some)
    }
}

impl Layer {
    fn forward(&self, x: &Tensor, cache: &KvCache, step: &Step) -> Result<Tensor> {
        let has = |mistake| self.mistake == Some(mistake);
        let add = |a: &Tensor, b: &Tensor| self.add.call(AddArgs::new(a, b));

        let h = norm(&self.norms[0], x)?;
        let biased = |index: usize| add(&project(&self.qkv[index].0, &h)?, &self.qkv[index].1);
        let v = if has(Mistake::NoBias) { project(&self.qkv[2].0, &h)? } else { biased(2)? };
        let (q, k) = (self.rope.forward(&biased(0)?, step)?, self.rope.forward(&biased(1)?, step)?);
        let x = add(x, &project(&self.out, &self.attention.forward(&q, &k, &v, cache, step)?)?)?;

        let h = norm(&self.norms[1], &x)?;
        let parts = self.mlp.iter().map(|[gate, up, down]| {
            let (gate, up) = (project(gate, &h)?, project(up, &h)?);
            let (gate, up) = if has(Mistake::WrongActivation) { (up, gate) } else { (gate, up) };
            project(down, &self.activation.call(SiluAndMulArgs::new(&gate, &up))?)
        });
        let mlp = parts.reduce(|sum, part| add(&sum?, &part?)).unwrap()?;
        if has(Mistake::NoResidual) { Ok(mlp) } else { add(&x, &mlp) }
    }
}

impl Architecture for Definition {
    fn spec(&self) -> ModelSpec {
        ModelSpec::new(320, 2048, vec![KvSpec::new(1, HEAD); LAYERS], OpCounts::default())
    }

    fn load(&self, loader: &Loader<'_>) -> Result<Box<dyn Model>> {
        Ok(Box::new(Qwen2 {
            embedding: loader.embedding("table", "model.embed_tokens", HIDDEN)?,
            layers: (0..LAYERS).map(|index| load_layer(loader, index)).collect::<Result<_>>()?,
            logit_rows: loader.site("rows")?,
            norm: load_norm(loader, "last", "model.norm")?,
            head: loader.linear("head", "model.embed_tokens", HIDDEN, 320)?,
        }))
    }
}

fn scaled(weight: &Weight, factor: f32) -> Result<HostTensor> {
    HostTensor::from_f32(weight.shape(), weight.host().floats().iter().map(|value| value * factor).collect())
}

/// The rows and the columns of `values` with these indices.
fn picked(values: &HostTensor, [rows, cols]: [&[usize]; 2]) -> Result<HostTensor> {
    let (all, width) = (&values.floats(), values.shape().cols());
    let picked = rows.iter().flat_map(|row| cols.iter().map(move |col| all[row * width + col]));
    HostTensor::from_f32(Shape::new(rows.len(), cols.len()), picked.collect())
}

fn load_norm(loader: &Loader<'_>, site: &str, module: &str) -> Result<(Site<RmsNorm>, Weight)> {
    let weight = loader.vector(&format!("{module}.weight"), HIDDEN)?;
    let weight = match WEIGHTS.get() {
        Weights::Stored => weight,
        _ => loader.context().weight(HostWeight::Dense(scaled(&weight, 1.0)?), WeightRole::Vector)?,
    };
    Ok((loader.site(site)?, weight))
}

fn load_layer(loader: &Loader<'_>, index: usize) -> Result<Layer> {
    let mistake = PLANTED.get().filter(|(_, layer)| *layer == index).map(|(mistake, _)| mistake);
    let has = |wanted| mistake == Some(wanted);
    let (site, module) = (|name: &str| format!("block{index}/{name}"), |name| format!("model.layers.{index}.{name}"));
    let is_rearranged = WEIGHTS.get() == Weights::Rearranged;
    let (hidden, inner) = (Vec::from_iter(0..HIDDEN), Vec::from_iter(0..INNER));
    let values = Vec::from_iter((0..HIDDEN).map(|feature| if is_rearranged { feature ^ (HEAD - 1) } else { feature }));
    let matrix = |name, [outputs, inputs]: [usize; 2], indices: [&[usize]; 2], factor| -> Result<_> {
        let stored = loader.matrix(&module(name), Shape::new(outputs, inputs), WeightRole::Matmul)?;
        let anew = HostWeight::Dense(picked(&scaled(&stored, factor)?, indices)?);
        let is_stored = WEIGHTS.get() == Weights::Stored;
        Ok((
            loader.site(site(name))?,
            if is_stored { stored } else { loader.context().weight(anew, WeightRole::Matmul)? },
        ))
    };
    let biased = |name, outputs: &[usize], factor| -> Result<_> {
        let bias = scaled(&loader.vector(&format!("{}.bias", module(name)), outputs.len())?, factor)?;
        let projection = matrix(name, [outputs.len(), HIDDEN], [outputs, &hidden], factor)?;
        Ok((projection, loader.context().upload(&picked(&bias, [&[0], outputs])?)?))
    };
    let mlp = |part: &[usize]| {
        Ok([
            matrix("mlp.gate_proj", [INNER, HIDDEN], [part, &hidden], 1.0)?,
            matrix("mlp.up_proj", [INNER, HIDDEN], [part, &hidden], 1.0)?,
            matrix("mlp.down_proj", [HIDDEN, INNER], [&hidden, part], 1.0)?,
        ])
    };
    let mut norms = ["input_layernorm", "post_attention_layernorm"];
    norms.rotate_left(has(Mistake::SwappedNorms).into());
    let scale = if has(Mistake::NoAttentionScale) { 1.0 } else { (HEAD as f32).powf(-0.5) };
    let (folded, scale) = if WEIGHTS.get() == Weights::Folded { (scale, 1.0) } else { (1.0, scale) };
    let base = if has(Mistake::WrongRopeBase) { 20_000.0 } else { 10_000.0 };
    let rope = RopeConfig::parse(&Config::from_value("config", json!({ "rope_theta": base }))?, HEAD, 2048)?;
    Ok(Layer {
        mistake,
        norms: [load_norm(loader, &site("a"), &module(norms[0]))?, load_norm(loader, &site("b"), &module(norms[1]))?],
        qkv: [
            biased("self_attn.q_proj", &hidden, folded)?,
            biased("self_attn.k_proj", &hidden[..HEAD], 1.0)?,
            biased("self_attn.v_proj", &values[..HEAD], 1.0)?,
        ],
        rope: loader.rope(&rope)?.site(&site("rope"))?,
        attention: loader.attention(&format!("block{index}"), index)?.with_scale(scale),
        out: matrix("self_attn.o_proj", [HIDDEN, HIDDEN], [&hidden, &values], 1.0)?,
        mlp: inner.chunks(if is_rearranged { INNER / 2 } else { INNER }).map(mlp).collect::<Result<_>>()?,
        activation: loader.site(site("activation"))?,
        add: loader.site(site("add"))?,
    })
}
