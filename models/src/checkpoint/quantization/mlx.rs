//! MLX's quantisation, as `config.json` describes it.

use std::collections::HashMap;

use opsel_ops::{AffineWeight, Bytes, DType, HostTensor, HostWeight, Result, Shape};
use safetensors::Dtype;
use serde_json::Value;

use super::{CONFIG, Config, Module, floats};
use crate::files::derived;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Packing {
    bits: usize,
    group_size: usize,
    is_mxfp4: bool,
}

#[derive(Debug)]
pub(crate) struct Mlx {
    default: Packing,
    /// `None` for a module that the config keeps dense.
    modules: HashMap<String, Option<Packing>>,
}

impl Mlx {
    pub(super) fn parse(section: &Config) -> Result<Self> {
        let default = packing(section, None)?;
        let mut modules = HashMap::new();
        for (module, value) in section.entries() {
            if *value == Value::Bool(false) {
                modules.insert(module.to_owned(), None);
            } else if value.is_object()
                && let Some(entry) = section.section(module)?
            {
                modules.insert(module.to_owned(), Some(packing(&entry, Some(default))?));
            }
        }
        Ok(Self { default, modules })
    }
}

/// A module's own settings are affine unless they say otherwise, whatever the default is.
fn packing(section: &Config, default: Option<Packing>) -> Result<Packing> {
    let is_mxfp4 = match section.get::<String>("mode")?.as_deref() {
        None | Some("affine") => false,
        Some("mxfp4") => true,
        Some(mode) => {
            return Err(section.error("mode", format!("is {mode:?}, but only \"affine\" and \"mxfp4\" are supported")));
        }
    };
    let field = |key, default: Option<usize>, supported: &[usize]| match section.optional_size(key)?.or(default) {
        Some(value) if supported.contains(&value) => Ok(value),
        Some(value) => Err(section.error(key, format!("is {value}; the supported values are {supported:?}"))),
        None => Err(section.missing(key)),
    };
    let (widths, sizes): (&[usize], &[usize]) =
        if is_mxfp4 { (&[4], &[32]) } else { (&[2, 3, 4, 5, 6, 8], &[32, 64, 128]) };
    Ok(Packing {
        bits: field("bits", default.map(|default| default.bits), widths)?,
        group_size: field("group_size", default.map(|default| default.group_size), sizes)?,
        is_mxfp4,
    })
}

/// The matrix of a module that has `.scales`.
pub(super) fn read(module: &mut Module<'_>, mlx: Option<&Mlx>) -> Result<HostWeight> {
    let packing = mlx.and_then(|mlx| mlx.modules.get(module.prefix).copied().unwrap_or(Some(mlx.default)));
    let Some(Packing { bits, group_size, is_mxfp4 }) = packing else {
        return Err(module.error(".scales", format!("is stored, but {CONFIG} gives that module no `quantization`")));
    };
    let (rows, cols) = (module.shape.rows(), module.shape.cols());
    if !cols.is_multiple_of(group_size) {
        return Err(module.error(".weight", format!("has {cols} inputs, no multiple of `group_size` {group_size}")));
    }
    let codes = module.bytes(".weight", &[Dtype::U32], &[rows, cols * bits / 32])?;
    if is_mxfp4 {
        return floats::mxfp4(module, codes, ".scales");
    }
    let groups = [rows, cols / group_size];
    let (scales, biases) = (module.floats(".scales", &groups)?, module.floats(".biases", &groups)?);
    let (codes, bits) = widen(codes, bits);
    let codes = HostTensor::new(Shape::new(module.stacked_shape().rows(), cols * bits / 32), DType::U32, codes)?;
    module.checked(".weight", AffineWeight::new(codes, scales, biases, bits, group_size).map(HostWeight::Affine))
}

/// The same codes in 4 or 8 bits, which are the widths that devices know. MLX packs any width without gaps, from the
/// lowest bit up, so eight codes take `bits` bytes.
fn widen(narrow: Bytes, bits: usize) -> (Bytes, usize) {
    let wide = bits.next_power_of_two().max(4);
    if wide == bits {
        return (narrow, bits);
    }
    let bytes = derived(narrow.len() / bits * wide, move || {
        let mut bytes = Vec::<u8>::with_capacity(narrow.len() / bits * wide);
        for eight in narrow.chunks(bits) {
            let eight = eight.iter().rev().fold(0, |all, &byte| all << 8 | u64::from(byte));
            let spread =
                (0..8).fold(0, |all, code| all | (eight >> (code * bits) & ((1 << bits) - 1)) << (code * wide));
            bytes.extend_from_slice(&u64::to_le_bytes(spread)[..wide]);
        }
        narrow.release();
        bytes
    });
    (bytes, wide)
}
