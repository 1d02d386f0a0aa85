//! From what the user calls a model to where it lies on disk.

use std::path::{Path, PathBuf};

use opsel_ops::{Error, ErrorKind, Result};

use super::shards::{refuse_adapter, refuse_pickles};
use super::{CONFIG, GENERATION_CONFIG, Quantization, Shards, gguf, read_config, resolve};
use crate::files::Files;
use crate::hub::{Hub, ModelId, Snapshot};
use crate::text;

const FILE_ENDINGS: [&str; 8] = ["bin", "ggml", "gguf", "json", "part", "pt", "pth", "safetensors"];

/// The folder or file that `model` names. A path that exists wins over a Hugging Face id.
pub(super) fn locate(model: &Path) -> Result<PathBuf> {
    if model.exists() {
        return Ok(model.to_owned());
    }
    if model.is_symlink() {
        return Err(Error::input(format!("{}: a link to a folder or file that does not exist", model.display())));
    }
    // An id that names a file has a colon before it.
    let is_file = model.extension().is_some_and(|end| FILE_ENDINGS.iter().any(|known| end.eq_ignore_ascii_case(known)));
    if is_file && !model.to_string_lossy().contains(':') {
        let shown = model.display();
        return Err(Error::input(format!(
            "{shown}: no such file; one on Hugging Face is named as owner/name:FILE.gguf"
        )));
    }
    let Some(id) = model.to_str().and_then(ModelId::parse) else {
        let shown = model.display();
        return Err(Error::input(format!(
            "{shown}: no such folder or file, and not a Hugging Face id of the form owner/name"
        )));
    };
    fetch(&id).map_err(|error| match model.parent().filter(|folder| folder.is_dir()) {
        Some(folder) if error.kind() == ErrorKind::Input => Error::input(format!(
            "{}: no such folder or file in {}. Nor is it a model on Hugging Face: {error}",
            model.display(),
            folder.display()
        )),
        _ => error,
    })
}

fn fetch(id: &ModelId) -> Result<PathBuf> {
    let hub = Hub::from_env()?;
    match id.file {
        Some(file) => {
            let fetch = |snapshot: &Snapshot| gguf::parts(file).iter().try_for_each(|part| snapshot.require(part));
            Ok(hub.snapshot(id, fetch)?.join(file))
        }
        None => hub.snapshot(id, |snapshot| fetch_model(id, snapshot)),
    }
}

/// The config comes first, so that a model which cannot run costs no gigabytes.
fn fetch_model(id: &ModelId, snapshot: &Snapshot) -> Result<()> {
    let (repository, files) = (id.repository, Files::Folder(snapshot.folder()));
    let names = snapshot.names();
    refuse_adapter(repository, names)?;
    let ggufs: Vec<_> = names.iter().map(String::as_str).filter(|name| name.ends_with(".gguf")).collect();
    if !ggufs.is_empty() && !names.iter().any(|name| name.ends_with(".safetensors")) {
        let ggufs = ggufs.join(", ");
        return Err(Error::input(format!("{repository} has only GGUF files; name one as {repository}:FILE: {ggufs}")));
    }
    let (folder, revision) = (id.repository.replace('/', "--"), shlex::try_quote(id.revision).unwrap_or_default());
    let download = format!("hf download {repository} --revision {revision} --local-dir {folder} && ");
    refuse_pickles(repository, names, &download, &folder)?;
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
