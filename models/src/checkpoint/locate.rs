//! From what the user calls a model to where it lies on disk.

use std::path::{Path, PathBuf};

use opsel_ops::{Error, Result};

use super::shards::INDEX;
use super::{CONFIG, GENERATION_CONFIG, Quantization, Shards, read_config, resolve};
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
        return Err(Error::input(format!("{shown}: no such folder, and not a Hugging Face id of the form owner/name")));
    };
    let hub = Hub::from_env()?;
    match id.file {
        Some(file) => Ok(hub.snapshot(&id, |snapshot| snapshot.require(file))?.join(file)),
        None => hub.snapshot(&id, fetch_model),
    }
}

/// The config comes first, so that a model which cannot run costs no gigabytes.
fn fetch_model(snapshot: &Snapshot) -> Result<()> {
    let files = Files::Folder(snapshot.folder());
    snapshot.require(CONFIG)?;
    let config = read_config(&files)?;
    resolve(&config).and(Quantization::parse(&config))?;

    if snapshot.names().iter().any(|name| name == INDEX) {
        snapshot.require(INDEX)?;
    }
    let shards = Shards::find(&files, snapshot.names())?;
    [GENERATION_CONFIG].into_iter().chain(text::FILES).try_for_each(|name| snapshot.wish(name))?;
    shards.files.iter().try_for_each(|name| snapshot.require(name))
}
