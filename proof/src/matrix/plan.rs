//! `matrix/lanes.json`: the matrix's rows and columns.

use std::fs;
use std::path::{Path, PathBuf};

use opsel_ops::{Error, Result};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::Goldens;
use crate::file::{error_in, read_versioned};

const VERSION: u64 = 1;
/// The part of a lane that is not a model.
pub(super) const CONFORM: &str = "conform";

#[derive(Deserialize)]
pub(super) struct Plan {
    pub(super) models: Vec<Model>,
    pub(super) lanes: Vec<Lane>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Model {
    pub(super) name: String,
    /// A folder under the root, or a Hugging Face id.
    pub(super) model: String,
    pub(super) goldens: PathBuf,
    #[serde(default)]
    pub(super) rope: Rope,
}

#[derive(Clone, Copy, Default, Deserialize)]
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
    /// The folders of its provider and sys crates.
    sources: Vec<String>,
    /// The models that it gates, or all of them.
    models: Option<Vec<String>>,
}

impl Plan {
    pub(super) fn read(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Err(error_in(
                path,
                "is missing: run `matrix` at the root of a repository that lists its lanes there",
            ));
        }
        let plan: Self = read_versioned(path, VERSION)?;
        plan.check().map_err(|cause| error_in(path, cause))?;
        Ok(plan)
    }

    fn check(&self) -> Result<(), String> {
        let models: Vec<_> = self.models.iter().map(|model| model.name.as_str()).chain([CONFORM]).collect();
        for names in [&models, &self.lanes.iter().map(|lane| lane.name.as_str()).collect()] {
            if let Some(name) = names.iter().enumerate().find_map(|(i, name)| names[..i].contains(name).then_some(name))
            {
                return Err(format!("the name `{name}` is taken twice"));
            }
        }
        for Lane { name, sources, models: own, .. } in &self.lanes {
            if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) {
                return Err(format!("the lane name `{name}` is not made of letters, digits, `-` and `_`"));
            }
            if sources.is_empty() {
                return Err(format!("lane `{name}` has no `sources`, so its evidence could never go stale"));
            }
            if let Some(model) = own.iter().flatten().find(|model| !models.contains(&model.as_str())) {
                return Err(format!("lane `{name}` names the model `{model}`, which `models` does not list"));
            }
        }
        Ok(())
    }
}

impl Model {
    /// A hash of what its gate is given. The goldens name their checkpoint, so they stand for it too.
    pub(super) fn inputs_sha256(&self, root: &Path) -> Result<String> {
        let rope = match self.rope {
            Rope::Cache => "cache\n",
            Rope::Direct => "direct\n",
        };
        let goldens = read_as_checked_in(&root.join(&self.goldens).join(Goldens::FILE))?;
        Ok(format!("{:x}", Sha256::new().chain_update(rope).chain_update(goldens).finalize()))
    }
}

fn read_as_checked_in(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = fs::read(path).map_err(|error| error_in(path, error))?;
    bytes.retain(|&byte| byte != b'\r');
    Ok(bytes)
}

impl Lane {
    pub(super) fn gates(&self, model: &Model) -> bool {
        self.models.as_ref().is_none_or(|names| names.contains(&model.name))
    }

    /// A hash of the names and contents of the files under its sources. Hidden files, `target` folders and carriage
    /// returns are left out, so that every checkout gives the same.
    pub(super) fn sources_sha256(&self, root: &Path) -> Result<String> {
        let mut files = Vec::new();
        self.sources.iter().try_for_each(|source| list_files(root, source.trim_end_matches('/'), &mut files))?;
        if files.is_empty() {
            return Err(Error::input(format!("the sources of lane `{}` hold no file", self.name)));
        }
        files.sort();
        let mut hash = Sha256::new();
        for name in files {
            let bytes = read_as_checked_in(&root.join(&name))?;
            hash.update(format!("{name} {}\n", bytes.len()));
            hash.update(bytes);
        }
        Ok(format!("{:x}", hash.finalize()))
    }
}

fn list_files(root: &Path, folder: &str, files: &mut Vec<String>) -> Result<()> {
    let path = root.join(folder);
    for entry in fs::read_dir(&path).map_err(|error| error_in(&path, error))? {
        let entry = entry.map_err(|error| error_in(&path, error))?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name.starts_with('.') || name == "target" {
            continue;
        }
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list_files(root, &format!("{folder}/{name}"), files)?;
        } else {
            files.push(format!("{folder}/{name}"));
        }
    }
    Ok(())
}
