//! From what the user calls a model to where it lies on disk.

use std::path::{Path, PathBuf};

use opsel_ops::{Error, Result};

use super::shards::refuse_adapter;
use super::{CONFIG, GENERATION_CONFIG, Quantization, Shards, gguf, read_config, resolve};
use crate::files::Files;
use crate::hub::{Hub, ModelId, Snapshot};
use crate::text;

/// The folder or file that `model` names. A path that exists wins over a Hugging Face id.
pub(super) fn locate(model: &Path) -> Result<PathBuf> {
    if model.exists() {
        return Ok(model.to_owned());
    }
    let Some(id) = model.to_str().and_then(ModelId::parse) else {
        let shown = model.display();
        return Err(Error::input(format!(
            "{shown}: no such folder or file, and not a Hugging Face id of the form owner/name"
        )));
    };
    let hub = Hub::from_env()?;
    match id.file {
        Some(file) => {
            let fetch = |snapshot: &Snapshot| gguf::parts(file).iter().try_for_each(|part| snapshot.require(part));
            Ok(hub.snapshot(&id, fetch)?.join(file))
        }
        None => hub.snapshot(&id, |snapshot| fetch_model(id.repository, snapshot)),
    }
}

/// The config comes first, so that a model which cannot run costs no gigabytes.
fn fetch_model(repository: &str, snapshot: &Snapshot) -> Result<()> {
    let files = Files::Folder(snapshot.folder());
    let names = snapshot.names();
    refuse_adapter(repository, names)?;
    let ggufs: Vec<_> = names.iter().map(String::as_str).filter(|name| name.ends_with(".gguf")).collect();
    if !ggufs.is_empty() && !names.iter().any(|name| name.ends_with(".safetensors")) {
        let ggufs = ggufs.join(", ");
        return Err(Error::input(format!("{repository} has only GGUF files; name one as {repository}:FILE: {ggufs}")));
    }
    snapshot.require(CONFIG)?;
    let config = read_config(&files)?;
    resolve(&config).and(Quantization::parse(&config))?;

    if let Some(index) = Shards::index_among(names, Some(&config))? {
        snapshot.require(&index)?;
    }
    let shards = Shards::find(&files, names, Some(&config))?;
    [GENERATION_CONFIG].into_iter().chain(text::FILES).try_for_each(|name| snapshot.wish(name))?;
    shards.files.iter().try_for_each(|name| snapshot.require(name))
}
