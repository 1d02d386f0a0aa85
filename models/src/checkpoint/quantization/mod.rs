//! The quantised forms of safetensors checkpoints. `config.json` says which may occur, and a module's tensors which it is.

mod floats;
mod integers;
mod mlx;
mod module;
mod scheme;

use opsel_ops::{HostWeight, Result};
use safetensors::Dtype;

use super::{CONFIG, Config};
use mlx::Mlx;
pub(super) use module::Module;
use scheme::{Method, Scheme};

/// What follows a module's name in the name of its matrix, in each form. Stacked experts may have nothing there.
pub(super) const MATRIX_SUFFIXES: [&str; 5] = [".weight", ".qweight", ".weight_packed", "_blocks", ""];

/// What a runtime needs that quantises activations or the KV cache as well. They stay floats here.
const ACTIVATION_SCALES: [&str; 8] = [
    ".input_scale",
    ".input_zero_point",
    ".input_scale_ub",
    ".output_scale",
    "activation_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

#[derive(Debug)]
pub(crate) enum Quantization {
    Mlx(Mlx),
    /// One that has a `quant_method`.
    Named(Scheme),
}

impl Quantization {
    pub fn parse(config: &Config) -> Result<Option<Self>> {
        // MLX writes the same object under the first two keys. The third is early compressed-tensors'.
        let key = ["quantization", "quantization_config", "compression_config"]
            .into_iter()
            .find(|key| config.value(key).is_some());
        let Some(section) = key.map(|key| config.section(key)).transpose()?.flatten() else { return Ok(None) };
        Ok(Some(match section.get::<String>("quant_method")? {
            Some(method) => Self::Named(Scheme::parse(&method, &section)?),
            None => Self::Mlx(Mlx::parse(&section)?),
        }))
    }

    /// Whether a model is right without the tensor of this name.
    pub(super) fn has_no_use_for(&self, name: &str) -> bool {
        matches!(self, Self::Named(_)) && ACTIVATION_SCALES.iter().any(|suffix| name.ends_with(suffix))
    }
}

/// The matrix of `module`, or `None` if its tensors are not those of a quantised one.
pub(super) fn read(quantization: Option<&Quantization>, module: &mut Module<'_>) -> Result<Option<HostWeight>> {
    let Some(suffix) = MATRIX_SUFFIXES.into_iter().find(|suffix| module.has(suffix)) else {
        return Ok(None);
    };
    let (mlx, scheme) = match quantization {
        Some(Quantization::Mlx(mlx)) => (Some(mlx), None),
        Some(Quantization::Named(scheme)) => (None, Some(scheme)),
        None => (None, None),
    };
    let weight = match (suffix, module.dtype(suffix), scheme.map(|scheme| (scheme.method, scheme))) {
        ("_blocks", ..) => floats::mxfp4_blocks(module),
        (".qweight", _, Some((Method::Gptq { .. } | Method::Awq, scheme))) => integers::by_columns(module, scheme),
        (".weight_packed", Some(Dtype::U8), Some((Method::CompressedTensors, _))) => floats::mxfp4_packed(module),
        (".weight_packed", _, Some((Method::CompressedTensors, scheme))) => integers::packed(module, scheme),
        (".weight", Some(Dtype::I8), Some((Method::CompressedTensors, scheme))) => integers::bytes(module, scheme),
        (".weight" | "", Some(Dtype::F8_E4M3), Some((_, scheme))) => floats::fp8(module, suffix, scheme),
        (".qweight" | ".weight_packed", ..) => {
            Err(module.error(suffix, format!("is stored, but {CONFIG} has no `quantization_config` for such a tensor. If the folder has quantize_config.json, \
                 copy that object there and add \"quant_method\": \"gptq\"")))
        }
        (".weight", ..) if module.has(".scales") => mlx::read(module, mlx),
        (".weight", Some(Dtype::U32), _) => {
            Err(module.error(".scales", format!("is missing, though {} holds packed U32 codes", module.name(suffix))))
        }
        _ => return Ok(None),
    };
    weight.map(Some)
}
