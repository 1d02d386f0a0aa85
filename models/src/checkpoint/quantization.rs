//! MLX's affine quantisation, as `config.json` describes it.

use std::collections::HashMap;

use opsel_ops::{Bytes, HostTensor, Result, Shape};
use serde_json::Value;

use super::Config;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Packing {
    pub bits: usize,
    pub group_size: usize,
}

#[derive(Debug)]
pub(crate) struct Quantization {
    default: Packing,
    /// `None` for a module that the config keeps dense.
    modules: HashMap<String, Option<Packing>>,
}

impl Quantization {
    pub fn parse(config: &Config) -> Result<Option<Self>> {
        // MLX writes the same object under both keys. Every other scheme writes only the second.
        let section = match config.section("quantization")? {
            Some(section) => section,
            None => match config.section("quantization_config")? {
                Some(section) => section,
                None => return Ok(None),
            },
        };
        if let Some(method) = section.get::<String>("quant_method")? {
            let problem = format!("is {method:?}, but only MLX affine quantisation is supported");
            return Err(section.error("quant_method", problem));
        }
        let default = packing(&section, None)?;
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
        Ok(Some(Self { default, modules }))
    }

    pub fn packing(&self, module: &str) -> Option<Packing> {
        self.modules.get(module).copied().unwrap_or(Some(self.default))
    }
}

fn packing(section: &Config, default: Option<Packing>) -> Result<Packing> {
    if let Some(mode) = section.get::<String>("mode")?.filter(|mode| mode != "affine") {
        return Err(section.error("mode", format!("is {mode:?}, but only \"affine\" is supported")));
    }
    let field = |key, default: Option<usize>, supported: &[usize]| match section.optional_size(key)?.or(default) {
        Some(value) if supported.contains(&value) => Ok(value),
        Some(value) => Err(section.error(key, format!("is {value}; the supported values are {supported:?}"))),
        None => Err(section.missing(key)),
    };
    Ok(Packing {
        bits: field("bits", default.map(|default| default.bits), &[2, 3, 4, 5, 6, 8])?,
        group_size: field("group_size", default.map(|default| default.group_size), &[32, 64, 128])?,
    })
}

/// The same codes in 4 or 8 bits, which are the widths that devices know. MLX packs any width without gaps, from the
/// lowest bit up, so eight codes take `bits` bytes.
pub(super) fn widen(codes: HostTensor, bits: usize) -> Result<(HostTensor, usize)> {
    let wide = bits.next_power_of_two().max(4);
    if wide == bits {
        return Ok((codes, bits));
    }
    let (shape, narrow) = (Shape::new(codes.shape().rows(), codes.shape().cols() / bits * wide), codes.bytes().clone());
    let bytes = Bytes::deferred(narrow.len() / bits * wide, move || {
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
    Ok((HostTensor::new(shape, codes.dtype(), bytes)?, wide))
}
