//! Hugging Face ids: the standard cache first, and the hub for what it lacks.

mod cache;
mod client;
#[cfg(test)]
mod tests;

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use opsel_ops::{Error, Result};

use crate::checkpoint::{CONFIG, Files, INDEX, OPTIONAL_FILES, Shards};
use cache::Repository;
use client::{Client, Listing};

/// A mirror may fetch a whole file before it sends the first byte.
const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    patience: Duration,
}

/// Whether `text` has the form `owner/name`.
pub(crate) fn is_model_id(text: &str) -> bool {
    let is_name = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.chars().all(|char| char.is_ascii_alphanumeric() || "-_.".contains(char))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name))
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads, in its order of precedence.
    pub fn from_env() -> Result<Self> {
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(env::home_dir()?.join(".cache/huggingface")))
            .ok_or_else(|| Error::input("there is no home folder for the Hugging Face cache; set HF_HOME"))?;
        let offline = text("HF_HUB_OFFLINE").unwrap_or_default().to_ascii_lowercase();
        let saved_token = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"))).ok();
        Ok(Self {
            cache: path("HF_HUB_CACHE").unwrap_or_else(|| home.join("hub")),
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            token: text("HF_TOKEN").or_else(saved_token).map(|token| token.trim().to_owned()).filter(|t| !t.is_empty()),
            offline: ["1", "on", "yes", "true"].contains(&offline.as_str()),
            patience: PATIENCE,
        })
    }

    /// The cache's folder for `id`, downloaded as far as needed.
    ///
    /// `check_config` sees the folder once it has a `config.json`, so that a model which cannot run costs no gigabytes.
    pub fn snapshot(&self, id: &str, check_config: impl Fn(&Files) -> Result<()>) -> Result<PathBuf> {
        let repository = Repository::new(&self.cache, id);
        let cached = repository.main_commit();
        if let Some(commit) = &cached
            && (self.offline || repository.is_complete(commit))
        {
            return Ok(repository.snapshot(commit));
        }
        if self.offline {
            return Err(Error::input(format!(
                "{id}: no such folder, and no such model in the cache at {}; HF_HUB_OFFLINE forbids a download",
                self.cache.display()
            )));
        }
        let client = Client::new(&self.endpoint, self.token.as_deref(), id, self.patience);
        match (client.list(), cached) {
            (Ok(listing), _) => download(&client, &repository, &listing, check_config),
            (Err(error), Some(commit)) if repository.has_weights(&commit) => {
                tracing::warn!("{id}: using the cached files, because {error}");
                Ok(repository.snapshot(&commit))
            }
            (Err(error), _) => Err(Error::input(format!("{id}: no such folder, and {error}"))),
        }
    }
}

fn download(
    client: &Client,
    repository: &Repository,
    Listing { commit, names }: &Listing,
    check_config: impl Fn(&Files) -> Result<()>,
) -> Result<PathBuf> {
    let folder = repository.snapshot(commit);
    let files = Files::Folder(folder.clone());
    let failure = |name: &str, error| Error::input(format!("{}: cannot download {name}: {error}", client.id()));
    let listed = |name: &str| names.iter().any(|candidate| candidate == name);
    let fetch = |name: &str| repository.fetch(client, commit, name).map_err(|error| failure(name, error));

    fetch(CONFIG)?;
    check_config(&files)?;
    if listed(INDEX) {
        fetch(INDEX)?;
    }
    let shards = Shards::find(&files, names)?;
    for name in OPTIONAL_FILES {
        if listed(name) {
            fetch(name)?;
        } else {
            repository.note_absent(commit, name);
        }
    }
    shards.files.iter().try_for_each(|name| fetch(name))?;
    // Last, so that an interrupted download never looks complete.
    repository.set_main_commit(commit).map_err(|error| failure("refs/main", error))?;
    Ok(folder)
}
