//! Which files hold a checkpoint's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use opsel_ops::{Error, Result};

use super::Files;

pub(crate) const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";

#[derive(Debug)]
pub(crate) struct Shards {
    pub files: BTreeSet<String>,
    /// The file of each tensor, where an index says so.
    pub index: BTreeMap<String, String>,
}

impl Shards {
    /// Chooses among `names`, the checkpoint's file names. Only the index, if it is among them, is read from `files`.
    pub fn find(files: &Files, names: &[String]) -> Result<Self> {
        if names.iter().any(|name| name == INDEX) {
            return Self::from_index(files);
        }
        let layouts: [fn(&str) -> bool; 3] = [|name| name == SINGLE, is_early_mlx, is_numbered_shard];
        layouts
            .iter()
            .map(|layout| names.iter().filter(|name| layout(name)).cloned().collect::<BTreeSet<_>>())
            .find(|found| !found.is_empty())
            .map(|files| Self { files, index: BTreeMap::new() })
            .ok_or_else(|| no_weights(files, names))
    }

    fn from_index(files: &Files) -> Result<Self> {
        let json = files.json(INDEX)?.ok_or_else(|| Error::input(format!("{} is missing", files.label(INDEX))))?;
        let index: BTreeMap<String, String> = json.get("weight_map")?.ok_or_else(|| json.missing("weight_map"))?;
        if let Some((tensor, file)) = index.iter().find(|(_, file)| !stays_inside(file)) {
            return Err(json.error("weight_map", format!("puts {tensor} in {file:?}, outside the model's folder")));
        }
        if index.is_empty() {
            return Err(json.error("weight_map", "is empty"));
        }
        Ok(Self { files: index.values().cloned().collect(), index })
    }
}

/// Judged by the name alone: in the Hugging Face cache every file is a link that leaves the folder.
fn stays_inside(name: &str) -> bool {
    let plain = |component| matches!(component, Component::Normal(_) | Component::CurDir);
    !name.is_empty() && !name.contains('\\') && Path::new(name).components().all(plain)
}

fn between<'a>(name: &'a str, prefix: &str) -> Option<&'a str> {
    name.strip_prefix(prefix)?.strip_suffix(".safetensors")
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_early_mlx(name: &str) -> bool {
    name == "weights.safetensors" || between(name, "weights.").is_some_and(is_number)
}

fn is_numbered_shard(name: &str) -> bool {
    let numbers = between(name, "model-").and_then(|middle| middle.split_once("-of-"));
    numbers.is_some_and(|(shard, total)| is_number(shard) && is_number(total))
}

fn no_weights(files: &Files, names: &[String]) -> Error {
    let advice = [
        (".safetensors", "its name is not one that `transformers` or MLX writes"),
        (".gguf", "GGUF is not read; use the model's safetensors release"),
        (".bin", "PyTorch pickles are not read; convert it to safetensors"),
        (".pth", "PyTorch pickles are not read; convert it to safetensors"),
        (".npz", "NumPy archives are not read; convert it to safetensors"),
    ];
    let other = advice.iter().find_map(|(extension, advice)| {
        names.iter().filter(|name| name.ends_with(extension)).min().map(|name| format!(". Found {name}, but {advice}"))
    });
    Error::input(format!(
        "{}: no weights: expected {SINGLE}, {INDEX} or weights.00.safetensors{}",
        files.origin(),
        other.unwrap_or_default()
    ))
}
