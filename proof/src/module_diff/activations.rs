//! The oracle's samples of what goes into and comes out of each module. docs/goldens.md gives the format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use opsel_models::Checkpoint;
use opsel_ops::{Context, DType, Error, Precision, Result};
use serde::Deserialize;

use crate::Goldens;
use crate::file::{error_in, read_versioned};

const VERSION: u64 = 1;
/// Values are stored as whole multiples of this share of their row's scale.
const UNIT: f32 = 1e-4;
/// A row that is narrower than this says little of its own size.
const FEW_COLUMNS: usize = 8;
/// An honest device stays within this many times the noise that the oracle measured for its class.
const NOISES: f32 = 4.0;
/// What magnifies the rounding of keys to `f16` magnifies that of `f32` arithmetic too, to at most this share of it.
const F32_NOISE: f32 = 1.0 / 32.0;

/// The coarsest rounding in a pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rounding {
    /// That of `f32` arithmetic.
    F32,
    /// That of keys and values to `f16`.
    Keys,
    /// That of the reduced class.
    Activations,
}

impl Rounding {
    pub(super) fn of(context: &Context) -> Self {
        match (context.precision(), context.widest_kv_dtype()) {
            (Precision::Full, DType::F32) => Self::F32,
            (Precision::Full, _) => Self::Keys,
            _ => Self::Activations,
        }
    }
}

/// The activations that the oracle script stores beside goldens, for [`diff_modules`](crate::diff_modules).
#[derive(Clone, Debug, Deserialize)]
pub struct Activations {
    #[serde(skip)]
    path: PathBuf,
    pub(super) provenance: Provenance,
    #[serde(flatten)]
    first: Traced,
    /// Prompts on the other side of a length at which the model changes.
    #[serde(default)]
    further: Vec<Traced>,
}

/// The samples of one prompt.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Traced {
    pub(super) prompt_ids: Vec<u32>,
    /// The tokens that were sampled.
    pub(super) rows: Vec<usize>,
    /// The columns that were sampled, by the width of the activation.
    columns: BTreeMap<String, Vec<usize>>,
    /// In the order that they finish, so a layer comes after its parts.
    pub(super) modules: Vec<Module>,
    pub(super) logits: usize,
    samples: Vec<Stored>,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Provenance {
    pub(super) oracle: String,
    pub(super) oracle_version: String,
    model: String,
    weights_sha256: String,
    config: serde_json::Value,
}

/// A module that owns weights, or a whole layer.
#[derive(Clone, Debug, Deserialize)]
pub(super) struct Module {
    pub(super) name: String,
    pub(super) layer: Option<usize>,
    /// The names of its tensors in the checkpoint.
    pub(super) tensors: Vec<String>,
    pub(super) input: Option<usize>,
    pub(super) output: Option<usize>,
}

#[derive(Clone, Debug, Deserialize)]
struct Stored {
    width: usize,
    noise: Noise,
    scales: Vec<f32>,
    values: Vec<Vec<i32>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Noise {
    full: f32,
    reduced: f32,
}

/// Some rows and columns of one of the oracle's activations.
pub(super) struct Sample<'a> {
    pub(super) width: usize,
    pub(super) columns: &'a [usize],
    /// The size of each row, in which its errors are measured.
    pub(super) scales: Vec<f32>,
    /// Each row's values, as shares of its scale.
    pub(super) values: Vec<Vec<f32>>,
    pub(super) limit: f32,
}

impl Module {
    /// Whether `other` lies inside it.
    pub(super) fn holds(&self, other: &Self) -> bool {
        other.name.strip_prefix(&self.name).is_some_and(|rest| rest.starts_with('.'))
    }
}

impl Activations {
    /// The name of the file in a goldens folder.
    pub const FILE: &str = "activations.json";

    /// Reads them from a goldens folder. For goldens that have none, the error says how to add them.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            Goldens::open(folder)?;
            return Err(Error::input(format!(
                "the goldens in {} have no {}, which a diff of modules needs; `scripts/oracle.py activations MODEL \
                 --goldens DIR` adds it, and leaves the goldens as they are",
                folder.display(),
                Self::FILE
            )));
        }
        let stored: Self = read_versioned(&path, VERSION)?;
        stored.prompts().try_for_each(Traced::check_whole).map_err(|problem| error_in(&path, problem))?;
        Ok(Self { path, ..stored })
    }

    pub(super) fn prompts(&self) -> impl Iterator<Item = &Traced> {
        [&self.first].into_iter().chain(&self.further)
    }

    /// Refuses activations of another checkpoint.
    pub(super) fn check_source(&self, checkpoint: &Checkpoint) -> Result<()> {
        let Provenance { model, weights_sha256, config, .. } = &self.provenance;
        let difference = if !checkpoint.is_same_model(config) {
            "its config means another model"
        } else if *weights_sha256 != checkpoint.weights_sha256() {
            "its weights have another hash"
        } else {
            return Ok(());
        };
        Err(error_in(&self.path, format!("was made from another checkpoint ({model}): {difference}")))
    }
}

impl Traced {
    pub(super) fn sample(&self, index: usize, rounding: Rounding) -> Sample<'_> {
        let Stored { width, noise, scales, values } = &self.samples[index];
        // The floors cover what the oracle's noise leaves out: the stored unit, and the order of a device's sums.
        let limit = match rounding {
            Rounding::F32 => UNIT + NOISES * F32_NOISE * noise.full,
            Rounding::Keys => 2.0 * UNIT + NOISES * noise.full,
            Rounding::Activations => 0.01 + NOISES * noise.reduced,
        };
        // A row of a few values can be near zero by chance, while its errors are as large as any other row's.
        let typical = (scales.iter().map(|scale| scale * scale).sum::<f32>() / scales.len() as f32).sqrt();
        let floored = |&scale: &f32| if *width < FEW_COLUMNS { scale.max(typical) } else { scale };
        let shares = |(row, scale): (&Vec<_>, &f32)| {
            row.iter().map(|&units| units as f32 * UNIT * (scale / floored(scale))).collect()
        };
        let (values, scales) = (values.iter().zip(scales).map(shares).collect(), scales.iter().map(floored).collect());
        Sample { width: *width, columns: &self.columns[&width.to_string()], scales, values, limit }
    }

    fn check_whole(&self) -> Result<(), String> {
        let rows = self.rows.len();
        if rows == 0 || self.rows.iter().any(|&row| row >= self.prompt_ids.len()) {
            return Err("`rows` must name tokens of `prompt_ids`".into());
        }
        let sides = self.modules.iter().flat_map(|module| [module.input, module.output]).flatten();
        if self.modules.is_empty() || sides.chain([self.logits]).any(|index| index >= self.samples.len()) {
            return Err("has no `modules`, or they name samples that it does not have".into());
        }
        let is_whole = |Stored { width, noise, scales, values }: &Stored| {
            let columns = self.columns.get(&width.to_string()).map_or(&[][..], Vec::as_slice);
            columns.iter().max().is_some_and(|last| last < width)
                && (scales.len(), values.len()) == (rows, rows)
                && values.iter().all(|row| row.len() == columns.len())
                && scales.iter().all(|scale| scale.is_normal())
                && (noise.full + noise.reduced).is_finite()
        };
        match self.samples.iter().position(|sample| !is_whole(sample)) {
            Some(index) => Err(format!("sample {index} does not have a scale and a value for each row and column")),
            None => Ok(()),
        }
    }
}
