//! `matrix/lanes.json`: the matrix's rows and columns.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use opsel_ops::{Platform, Result};
use serde::{Deserialize, Deserializer};

use crate::file::{error_in, read_versioned};
use crate::lane::{lane_name_on, with_ranks};
use crate::{KnownFailures, shell_word};

pub(super) const FILE: &str = "matrix/lanes.json";
pub(super) const VERSION: u64 = 1;
/// The part of a lane that is not a model.
pub(super) const CONFORM: &str = "conform";
/// Starts the `model` of a checkpoint that is built into the program, with its goldens.
pub(super) const EMBEDDED: &str = "embedded:";

pub(super) type Options = BTreeMap<String, String>;

#[derive(Deserialize)]
pub(super) struct Plan {
    pub(super) models: Vec<Model>,
    pub(super) lanes: Vec<Lane>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Model {
    pub(super) name: String,
    /// A path under the root, a Hugging Face id, or an embedded checkpoint.
    pub(super) model: String,
    /// `None` for an embedded checkpoint.
    pub(super) goldens: Option<PathBuf>,
    #[serde(default)]
    pub(super) rope: Rope,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Rope {
    #[default]
    Cache,
    Direct,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Lane {
    pub(super) name: String,
    pub(super) device: String,
    /// The device's own options.
    #[serde(default)]
    pub(super) options: Options,
    /// The ranks that its models are split over, if they are.
    ranks: Option<NonZeroUsize>,
    /// The folders and files of its provider and sys crates.
    pub(super) sources: Vec<String>,
    /// The models that it gates, or all of them.
    models: Option<Vec<String>>,
    /// Those of its models that take too long for a check to run again.
    #[serde(default)]
    pub(super) record_only: Vec<String>,
    #[serde(default, deserialize_with = "or_empty")]
    pub(super) known_failures: KnownFailures,
}

fn or_empty<'de, D: Deserializer<'de>>(list: D) -> Result<KnownFailures, D::Error> {
    Option::deserialize(list).map(Option::unwrap_or_default)
}

impl Plan {
    pub(super) fn read(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Err(error_in(path, "is missing: run `matrix` at a repository's root, where `--init` writes one"));
        }
        let plan: Self = read_versioned(path, VERSION)?;
        plan.check().map_err(|cause| error_in(path, cause))?;
        Ok(plan)
    }

    pub(super) fn check(&self) -> Result<(), String> {
        let parts: Vec<_> = self.models.iter().map(|model| model.name.as_str()).chain([CONFORM]).collect();
        for names in [&parts, &self.lanes.iter().map(|lane| lane.name.as_str()).collect()] {
            if let Some(name) = names.iter().enumerate().find_map(|(i, name)| names[..i].contains(name).then_some(name))
            {
                return Err(format!("the name `{name}` is taken twice"));
            }
        }
        if let Some(model) = self.models.iter().find(|it| it.model.starts_with(EMBEDDED) == it.goldens.is_some()) {
            return Err(format!("model `{}` needs `goldens`, unless it is embedded and so has its own", model.name));
        }
        for (index, lane) in self.lanes.iter().enumerate() {
            self.check_lane(lane, &self.lanes[..index]).map_err(|cause| format!("lane `{}` {cause}", lane.name))?;
        }
        Ok(())
    }

    fn check_lane(&self, lane: &Lane, earlier: &[Lane]) -> Result<(), String> {
        if lane.name.is_empty() || !lane.name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
            return Err("has a name that is not made of letters, digits, `-` and `_`".to_owned());
        }
        if lane.sources.is_empty() {
            return Err("has no `sources`, so its evidence could never go stale".to_owned());
        }
        let is_alike = |other: &&Lane| {
            [Platform::Hardware, Platform::Simulator].into_iter().any(|platform| {
                [lane, other].iter().all(|it| it.runs(&lane.device, &lane.options, lane.ranks(), platform))
            })
        };
        if let Some(other) = earlier.iter().find(is_alike) {
            return Err(format!("has the device and options of lane `{}`", other.name));
        }
        let is_listed = |name: &String| *name == CONFORM || self.models.iter().any(|model| model.name == *name);
        if let Some(model) = lane.models.iter().flatten().find(|name| !is_listed(name)) {
            return Err(format!("names the model `{model}`, which `models` does not list"));
        }
        let is_not_gated = |name: &&str| self.models_of(lane).all(|model| model.name != *name);
        if let Some(name) = lane.record_only.iter().map(String::as_str).find(is_not_gated) {
            return Err(format!("has the model `{name}` under `record_only`, and does not gate it"));
        }
        lane.known_failures.check_form().map_err(|cause| format!("has a bad list: {cause}"))?;
        match lane.known_failures.models().find(is_not_gated) {
            Some(name) => Err(format!("has a known failure of the model `{name}`, which it does not gate")),
            None => Ok(()),
        }
    }

    pub(super) fn models_of<'a>(&'a self, lane: &'a Lane) -> impl Iterator<Item = &'a Model> {
        self.models.iter().filter(|model| lane.models.as_ref().is_none_or(|names| names.contains(&model.name)))
    }

    pub(super) fn parts_of<'a>(&'a self, lane: &'a Lane) -> Vec<&'a str> {
        [CONFORM].into_iter().chain(self.models_of(lane).map(|model| model.name.as_str())).collect()
    }
}

impl Lane {
    /// Whether this is the lane of a device that is open with these options. A lane with options may have any name, and
    /// is a simulator's when that starts as a simulator's does.
    pub(super) fn runs(&self, device: &str, options: &Options, ranks: usize, platform: Platform) -> bool {
        let is_named_for_platform = match options.is_empty() {
            true => self.name == with_ranks(lane_name_on(device, platform), ranks),
            false => {
                self.name.starts_with(&lane_name_on(device, Platform::Simulator)) == (platform == Platform::Simulator)
            }
        };
        self.device == device && self.options == *options && self.ranks() == ranks && is_named_for_platform
    }

    pub(super) fn ranks(&self) -> usize {
        self.ranks.map_or(1, NonZeroUsize::get)
    }

    /// The command that records it.
    pub(super) fn command(&self) -> String {
        let option =
            |(key, value): (&String, &String)| format!(" --device-opt {}={}", shell_word(key), shell_word(value));
        let ranks = (self.ranks() > 1).then(|| format!(" --tensor-parallel {}", self.ranks()));
        format!(
            "matrix --device {}{}",
            shell_word(&self.device),
            String::from_iter(self.options.iter().map(option).chain(ranks))
        )
    }

    pub(super) fn known_case(&self, op: &str, case: &str, provider: &str) -> Option<&str> {
        self.known_failures.reason_for_case(op, case, provider)
    }

    pub(super) fn known_model(&self, model: &str) -> Option<&str> {
        self.known_failures.reason_for_model(model)
    }
}
