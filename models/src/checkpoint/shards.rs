//! Which files hold a checkpoint's weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use opsel_ops::{Error, Result};

use crate::files::{Config, Files};

const INDEX: &str = "model.safetensors.index.json";
const SINGLE: &str = "model.safetensors";
const ADAPTER: &str = "adapter_config.json";
const CHOICE: &str = "transformers_weights";
const FOLDER: &str = "the folder's listing";
/// It leaves the other files as they are, where `save_pretrained` would rewrite the tokenizer.
const CONVERSION: &str = "import pathlib, sys, torch, safetensors.torch as s; d = pathlib.Path(sys.argv[1]); \
    s.save_file({k: v.contiguous().clone() for f in d.glob(\"pytorch_model*.bin\") for k, v in torch.load(f, \"cpu\", \
    weights_only=True).items()}, d / \"model.safetensors\", {\"format\": \"pt\"})";

#[derive(Debug)]
pub(crate) struct Shards {
    pub files: BTreeSet<String>,
    /// The file of each tensor, where an index says so.
    pub index: BTreeMap<String, String>,
    /// What chose the files, for messages.
    pub named_by: String,
}

impl Shards {
    /// The index that [`Shards::find`] would read.
    pub fn index_among(names: &[String], config: Option<&Config>) -> Result<Option<String>> {
        Ok(match config.map(chosen).transpose()?.flatten() {
            Some(name) => name.ends_with(".json").then_some(name),
            None => names.iter().find(|&name| name == INDEX).cloned(),
        })
    }

    /// Chooses among `names`, the checkpoint's file names, as `transformers` does. Only an index is read from `files`.
    pub fn find(files: &Files, names: &[String], config: Option<&Config>) -> Result<Self> {
        refuse_adapter(&files.origin(), names)?;
        refuse_pickles(&files.origin(), names, "", &files.origin())?;
        let unindexed = |files, named_by: &str| Self { files, index: BTreeMap::new(), named_by: named_by.to_owned() };
        let indexed = Self::index_among(names, config)?.map(|index| Self::from_index(files, &index));
        if let Some(name) = config.map(chosen).transpose()?.flatten() {
            return indexed.unwrap_or_else(|| Ok(unindexed([name].into(), &format!("`{CHOICE}`"))));
        }
        let is_there = |file: &String| names.contains(file) || files.contains(file);
        match indexed {
            // The single file is then one shard among others, and not a second set.
            Some(Ok(shards)) if shards.files.contains(SINGLE) && shards.files.len() > 1 => return Ok(shards),
            // A quantiser that copies a model's JSON files leaves the index of the original beside its own shards.
            Some(Ok(shards)) if whole_set(names).is_some() && !shards.files.iter().any(is_there) => {}
            Some(shards) if !names.iter().any(|name| name == SINGLE) => return shards,
            _ => {}
        }
        let all = |layout: fn(&str) -> bool| names.iter().filter(|name| layout(name)).cloned().collect::<BTreeSet<_>>();
        let numbered = whole_set(names).unwrap_or_else(|| all(|name| shard_numbers(name).is_some()));
        [all(|name| name == SINGLE), all(is_early_mlx), numbered]
            .into_iter()
            .find(|found| !found.is_empty())
            .map(|found| unindexed(found, FOLDER))
            .ok_or_else(|| no_weights(files, names))
    }

    /// Saving twice into one folder can leave two whole sets, and nothing says which is the newer.
    pub fn warn_of_other_set(&self, files: &Files) {
        let is_whole = |other: Self| other.files.iter().all(|file| file != SINGLE && files.contains(file));
        if self.named_by == FOLDER && Self::from_index(files, INDEX).is_ok_and(is_whole) {
            let origin = files.origin();
            tracing::warn!("{origin}: {SINGLE} is read, not the shards that {INDEX} names; delete the older set");
        }
    }

    fn from_index(files: &Files, name: &str) -> Result<Self> {
        let json = files.json(name)?.ok_or_else(|| Error::input(format!("{} is missing", files.label(name))))?;
        let index: BTreeMap<String, String> = json.get("weight_map")?.ok_or_else(|| json.missing("weight_map"))?;
        if let Some((tensor, file)) = index.iter().find(|(_, file)| !stays_inside(file)) {
            return Err(json.error("weight_map", format!("puts {tensor} in {file:?}, outside the model's folder")));
        }
        if index.is_empty() {
            return Err(json.error("weight_map", "is empty"));
        }
        Ok(Self { files: index.values().cloned().collect(), index, named_by: name.to_owned() })
    }
}

/// `transformers` would apply the adapter, so the weights beside it are not the model.
pub(super) fn refuse_adapter(origin: &str, names: &[String]) -> Result<()> {
    if names.iter().any(|name| name == ADAPTER) {
        return Err(Error::input(format!(
            "{origin}: has {ADAPTER}, but LoRA and other PEFT adapters are not applied; merge it with PEFT's \
             `merge_and_unload` and save the result to a new folder, or move the adapter away to run the base model"
        )));
    }
    Ok(())
}

/// The weight file or the index that the config names.
fn chosen(config: &Config) -> Result<Option<String>> {
    match config.get::<String>(CHOICE)? {
        Some(name) if !name.ends_with(".safetensors") && !name.ends_with(".safetensors.index.json") => {
            Err(config.error(CHOICE, format!("is {name:?}; expected a .safetensors file or its .index.json")))
        }
        Some(name) if !stays_inside(&name) => {
            Err(config.error(CHOICE, format!("is {name:?}, outside the model's folder")))
        }
        name => Ok(name),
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

/// The numbers in `model-00001-of-00003.safetensors`.
fn shard_numbers(name: &str) -> Option<(usize, usize)> {
    let (shard, total) = between(name, "model-")?.split_once("-of-").filter(|(a, b)| is_number(a) && is_number(b))?;
    Some((shard.parse().ok()?, total.parse().ok()?))
}

/// The numbered shards, if exactly one set of them is whole.
fn whole_set(names: &[String]) -> Option<BTreeSet<String>> {
    let mut sets = BTreeMap::<usize, BTreeSet<String>>::new();
    for (name, (_, total)) in names.iter().filter_map(|name| Some((name, shard_numbers(name)?))) {
        sets.entry(total).or_default().insert(name.clone());
    }
    sets.retain(|total, set| set.len() >= *total);
    sets.pop_first().filter(|_| sets.is_empty()).map(|(_, set)| set)
}

/// The error for a model whose weights are pickles alone. `download` is the command that makes `folder`, if it needs one.
pub(super) fn refuse_pickles(origin: &str, names: &[String], download: &str, folder: &str) -> Result<()> {
    let pickle = names.iter().filter(|name| name.starts_with("pytorch_model") && name.ends_with(".bin")).min();
    let Some(pickle) = pickle.filter(|_| !names.iter().any(|name| name.ends_with(".safetensors"))) else {
        return Ok(());
    };
    let folder = shlex::try_quote(folder).unwrap_or_default();
    Err(Error::input(format!(
        "{origin}: has {pickle}, but a PyTorch pickle is a program, and is not read. This converts it to safetensors, \
         and runs none of its code: {download}python -c '{CONVERSION}' {folder}"
    )))
}

fn no_weights(files: &Files, names: &[String]) -> Error {
    let advice = [
        (
            ".safetensors",
            "its name is not one that `transformers` or MLX writes; if it holds the whole model, name it model.safetensors",
        ),
        (".gguf", "a GGUF file runs only when it is itself named as the model"),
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
