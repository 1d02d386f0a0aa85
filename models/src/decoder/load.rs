//! From a checkpoint's tensors, in its family's names and layout, to the decoder's forward pass.

use std::cell::RefCell;

use opsel_ops::{Result, Shape, WeightRole};

use super::forward::{Factor, Input, Loaded, LoadedBranch, LoadedLayer};
use super::scope::Load;
use super::{Decoder, Names, NormKind, Positions, Residual, Scope};
use crate::blocks::ResidualNorm;
use crate::{Loader, Norm};

/// What may come before a text model's names beside a vision tower, or in a `state_dict` of `transformers` 5.
const OTHER_BASES: [&str; 3] = ["", "model.language_model.", "language_model.model."];

pub(super) fn model(decoder: &Decoder, loader: &Loader<'_>) -> Result<Loaded> {
    let (family, hidden) = (&decoder.family, decoder.hidden_size);
    let names = stored_names(&family.names, loader);
    let (base, adds_one) = (names.base, family.norm == NormKind::RmsPlusOne && !is_from_mlx(decoder, &names, loader));
    let load = Load { decoder, loader, names, adds_one, memory: decoder.needs().collect(), ropes: RefCell::default() };
    let (names, top) = (&load.names, Scope::new(&load, String::new(), base.to_owned(), 0));

    // A tied pair may be stored under either name, or under both, and then each is used as it is stored.
    let table = &*top.module(names.embedding);
    let (table, head) = match [table, names.head].map(|module| loader.has_matrix(module)) {
        [_, false] if decoder.tied_head => (table, table),
        [false, true] if decoder.tied_head => (names.head, names.head),
        _ => (table, names.head),
    };
    let embed_tokens = loader.embedding("embed_tokens", table, hidden)?;
    let mut embed_positions = None;
    if let Positions::Learned(module) = family.positions {
        let shape = Shape::new(decoder.max_positions, hidden);
        let table = loader.matrix(&top.module(module), shape, WeightRole::Embedding)?;
        embed_positions = Some((loader.site("embed_positions")?, table, loader.site("add_positions")?));
    }
    // The first branch has none before it, and never calls its `Add`.
    let mut residual = "layers.0.mlp_residual".to_owned();
    Ok(Loaded {
        embed_tokens,
        embed_scale: Factor::new(loader, "embed_scale", family.embedding_scale)?,
        embed_positions,
        layer_inputs: family.layer_inputs.map(|inputs| inputs.load(&top, decoder)).transpose()?,
        layers: (0..decoder.layers.len()).map(|index| layer(&load, index, &mut residual)).collect::<Result<_>>()?,
        last_residual: loader.site(residual)?,
        logit_rows: loader.site("logit_rows")?,
        norm: top.norm(names.final_norm, hidden)?,
        lm_head: loader.head("lm_head", &loader.stored_matrix(head, Shape::new(decoder.vocab_size, hidden))?)?,
        logit_scale: Factor::new(loader, "logit_scale", family.logit_scale)?,
        logit_cap: family.logit_cap.map(|cap| loader.site("logit_cap").map(|site| (site, cap as f32))).transpose()?,
    })
}

/// `residual` names the site that adds the branch before to the stream, and is left naming that of the layer's last.
fn layer(load: &Load<'_>, index: usize, residual: &mut String) -> Result<LoadedLayer> {
    let Load { decoder, loader, ref names, .. } = *load;
    let (family, modules) = (&decoder.family, format!("{}{}.{index}.", names.base, names.layers));
    let scope = |branch| Scope::new(load, format!("layers.{index}."), modules.clone(), 2 * index + branch);
    let norm = |module| scope(0).norm(module, decoder.hidden_size);
    let mut next_residual = |name: &str| loader.site(std::mem::replace(residual, format!("layers.{index}.{name}")));
    names.ignored.iter().for_each(|name| loader.ignore(&scope(0).module(name)));

    let mut branches = Vec::new();
    for (side, (name, input_norm)) in [("attention", names.attention_norm), ("mlp", names.mlp_norm)].iter().enumerate()
    {
        let add = next_residual(&format!("{name}_residual"))?;
        let input = match family.residual {
            Residual::NormsAfter(_) => Input::Plain(add),
            Residual::Parallel if side == 1 => Input::Beside(Some(norm(input_norm)?), add),
            Residual::ParallelOneNorm if side == 1 => Input::Beside(None, add),
            _ => Input::Normed(ResidualNorm::new(add, norm(input_norm)?)?),
        };
        let forward = decoder.layers[index].branches[side].branch.load(&scope(side))?;
        let output_norm: Option<Norm> = match family.residual {
            Residual::Sandwich(modules) | Residual::NormsAfter(modules) => Some(norm(modules[side])?),
            _ => None,
        };
        let scale = Factor::new(loader, format!("layers.{index}.{name}_scale"), family.residual_scale)?;
        branches.push(LoadedBranch { input, forward, output_norm, scale });
    }
    if let Some(inputs) = family.layer_inputs {
        branches.push(inputs.branch(&scope(1), index, next_residual("input_residual")?)?);
    }
    let mut scale = None;
    if let Some(tensor) = family.layer_scale {
        let factor = loader.stored(&scope(0).module(tensor), &[1])?.values()[0];
        scale = Some((loader.site(&*residual)?, Factor::new(loader, scope(0).site_name(tensor), Some(factor.into()))?));
    }
    Ok(LoadedLayer { branches, scale })
}

/// The family's names, in the one of their known forms that this checkpoint has.
fn stored_names(names: &Names, loader: &Loader<'_>) -> Names {
    let has_model = |base: &&str| loader.has_tensor(&format!("{base}{}.weight", names.final_norm));
    let mut stored = names.clone();
    match [names.base].into_iter().chain(OTHER_BASES).find(has_model) {
        Some(base) => stored.base = base,
        // MLX keeps every matrix as `[outputs, inputs]`, and has names of its own for GPT-2 and GPT-NeoX.
        None if has_model(&"model.") => (stored.base, stored.layers, stored.transposed) = ("model.", "h", false),
        None => {}
    }
    let heads = [names.head, "lm_head", "language_model.lm_head", "model.embed_out"];
    stored.head = heads.into_iter().find(|head| loader.has_matrix(head)).unwrap_or(names.head);
    stored
}

/// Whether a layer has the family's `mlx_witness` in MLX's layout.
fn is_from_mlx(decoder: &Decoder, names: &Names, loader: &Loader<'_>) -> bool {
    let Some(module) = names.mlx_witness else { return false };
    let tensor = |index| format!("{}{}.{index}.{module}.weight", names.base, names.layers);
    (0..decoder.layers.len()).any(|index| matches!(loader.dims(&tensor(index)), Some(&[_, width, 1]) if width > 1))
}
