//! A `quantization_config` that has a `quant_method`.

use std::fmt::Debug;

use opsel_ops::Result;
use serde::de::DeserializeOwned;

use super::Config;

/// The rows and the columns that share a scale.
pub(super) type Tile = [usize; 2];

/// As many as the matrix has.
const ALL: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Method {
    /// The first version of its format stores each zero point less one.
    Gptq {
        is_first_version: bool,
    },
    Awq,
    CompressedTensors,
    /// FP8 or MXFP4, which need no more than their tensors.
    Floats,
}

/// What a checkpoint's modules may be. Where the config gives them different settings, by patterns of their names, this
/// lists all of those, and the shapes of a module's tensors tell which it has.
#[derive(Debug)]
pub(crate) struct Scheme {
    pub(super) method: Method,
    /// Of integer codes, in bits.
    pub(super) widths: Vec<usize>,
    pub(super) tiles: Vec<Tile>,
    /// Whether every zero point is the middle code.
    pub(super) is_symmetric: bool,
    /// Whether some modules may rightly have none.
    pub(super) has_symmetric_group: bool,
}

impl Scheme {
    pub(super) fn parse(method: &str, section: &Config) -> Result<Self> {
        let empty = |method| Self {
            method,
            widths: Vec::new(),
            tiles: Vec::new(),
            is_symmetric: true,
            has_symmetric_group: false,
        };
        match method.to_lowercase().as_str() {
            "gptq" => {
                let key = if section.has("checkpoint_format") { "checkpoint_format" } else { "format" };
                let format = one_of::<String, _>(section, key, &["gptq", "gptq_v2"])?;
                one_of::<bool, _>(section, "is_marlin_format", &[false])?;
                let is_first_version = format.is_none_or(|format| format == "gptq");
                let mut scheme = empty(Method::Gptq { is_first_version }).with_groups(section, true)?;
                for own in sections(section, "dynamic")? {
                    scheme = scheme.with_groups(&own, true)?;
                }
                Ok(scheme)
            }
            "awq" => {
                one_of::<String, _>(section, "version", &["gemm", "GEMM"])?;
                one_of::<String, _>(section, "format", &["gemm", "GEMM"])?;
                one_of::<bool, _>(section, "zero_point", &[true])?;
                if section.get::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
                    return Err(section.error("backend", "is \"llm-awq\", whose packing is not supported"));
                }
                empty(Method::Awq).with_groups(section, false)
            }
            "compressed-tensors" => empty(Method::CompressedTensors).with_config_groups(section),
            "fp8" | "fbgemm_fp8" => {
                one_of::<String, _>(section, "fmt", &["e4m3"])?;
                one_of::<String, _>(section, "expert_dtype", &["fp8"])?;
                let block = block(section, "weight_block_size")?.unwrap_or([128, 128]);
                Ok(Self { tiles: vec![block, [1, ALL], [ALL, ALL]], ..empty(Method::Floats) })
            }
            "mxfp4" => Ok(empty(Method::Floats)),
            _ => {
                let supported = "gptq, awq, compressed-tensors, fp8, fbgemm_fp8 and mxfp4, and MLX's quantisation";
                Err(section.error("quant_method", format!("is {method:?}; those that are supported are {supported}")))
            }
        }
    }

    /// Adds the settings of GPTQ or AWQ. Only the first section must give `bits`.
    fn with_groups(mut self, section: &Config, is_symmetric_by_default: bool) -> Result<Self> {
        let is_first = self.widths.is_empty();
        self.widths.extend(one_of::<usize, _>(section, "bits", &[4, 8])?);
        if self.widths.is_empty() {
            return Err(section.missing("bits"));
        }
        self.tiles.extend(group(section)?.or(is_first.then_some(128)).map(|size| [1, size]));
        self.is_symmetric &= section.get("sym")?.unwrap_or(is_symmetric_by_default);
        Ok(self)
    }

    fn with_config_groups(mut self, section: &Config) -> Result<Self> {
        const FORMATS: [&str; 8] = [
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "mxfp4-pack-quantized",
            "mxfp8-quantized",
            "mixed-precision",
            "dense",
        ];
        one_of::<String, _>(section, "format", &FORMATS)?;
        if let Some(sparsity) = section.section("sparsity_config")? {
            one_of::<String, _>(&sparsity, "format", &["dense"])?;
        }
        if section.section("transform_config")?.is_some_and(|transforms| transforms.entries().next().is_some()) {
            return Err(section.error("transform_config", "rotates the weights, which is not supported"));
        }
        for modules in sections(section, "config_groups")? {
            one_of::<String, _>(&modules, "format", &FORMATS)?;
            let Some(weights) = modules.section("weights")? else { continue };
            let bits = one_of::<usize, _>(&weights, "num_bits", &[4, 8])?.unwrap_or(8);
            if one_of::<String, _>(&weights, "type", &["int", "float"])?.is_none_or(|kind| kind == "int") {
                self.widths.push(bits);
            }
            let strategy = one_of::<String, _>(&weights, "strategy", &["tensor", "channel", "group", "block"])?;
            self.tiles.push(match strategy.as_deref() {
                Some("block") => {
                    block(&weights, "block_structure")?.ok_or_else(|| weights.missing("block_structure"))?
                }
                Some("group") => [1, group(&weights)?.ok_or_else(|| weights.missing("group_size"))?],
                Some("channel") => [1, ALL],
                Some(_) => [ALL, ALL],
                None => group(&weights)?.map_or([ALL, ALL], |size| [1, size]),
            });
            let is_symmetric = weights.get("symmetric")?.unwrap_or(true);
            self.is_symmetric &= is_symmetric;
            self.has_symmetric_group |= is_symmetric;
        }
        Ok(self)
    }
}

/// An optional field that must have one of these values.
fn one_of<T, U>(section: &Config, key: &str, supported: &[U]) -> Result<Option<T>>
where
    T: DeserializeOwned + Debug + PartialEq<U>,
    U: Debug,
{
    match section.get::<T>(key)? {
        Some(value) if !supported.iter().any(|known| value == *known) => {
            Err(section.error(key, format!("is {value:?}; the supported values are {supported:?}")))
        }
        value => Ok(value),
    }
}

/// The objects inside the object `key`.
fn sections(section: &Config, key: &str) -> Result<Vec<Config>> {
    let Some(all) = section.section(key)? else { return Ok(Vec::new()) };
    let objects = all.entries().filter(|(_, value)| value.is_object());
    objects.filter_map(|(name, _)| all.section(name).transpose()).collect()
}

fn group(section: &Config) -> Result<Option<usize>> {
    if section.value("group_size").is_some_and(|size| *size == -1) {
        return Ok(Some(ALL));
    }
    match section.optional_size("group_size")? {
        Some(size) if !size.is_multiple_of(32) => {
            Err(section.error("group_size", format!("is {size}; expected a multiple of 32, or -1 for a whole row")))
        }
        size => Ok(size),
    }
}

fn block(section: &Config, key: &str) -> Result<Option<Tile>> {
    match section.get::<Tile>(key)? {
        Some([rows, cols]) if rows == 0 || cols == 0 || !cols.is_multiple_of(32) => {
            Err(section.error(key, format!("is [{rows}, {cols}]; expected some rows, and a multiple of 32 columns")))
        }
        block => Ok(block),
    }
}
