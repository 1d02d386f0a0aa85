//! Hugging Face ids: the standard cache first, and the hub for what it lacks.

mod cache;
mod client;
mod id;
mod snapshot;
#[cfg(test)]
mod tests;

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use opsel_ops::{Error, Result};

use cache::Repository;
use client::Client;
pub(crate) use id::ModelId;
pub(crate) use snapshot::Snapshot;

/// A mirror may fetch a whole file before it sends the first byte.
const PATIENCE: Duration = Duration::from_secs(300);

pub(crate) struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    patience: Duration,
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

    /// The cache's folder for `id`, with the files that `fetch` asks for.
    ///
    /// `fetch` is tried on the cache alone, and then, if that lacks something, on the hub.
    pub fn snapshot(&self, id: &ModelId, fetch: impl Fn(&Snapshot) -> Result<()>) -> Result<PathBuf> {
        let &ModelId { repository: name, revision, .. } = id;
        let repository = Repository::new(&self.cache, name);
        let cached = repository.commit(revision).map(|commit| Snapshot::cached(&repository, commit));
        let cached = cached.map(|snapshot| (fetch(&snapshot), snapshot));
        match cached {
            Some((Ok(()), snapshot)) if self.offline || snapshot.is_settled() => return Ok(snapshot.folder()),
            Some((Err(error), _)) if self.offline => return Err(error),
            None if self.offline => {
                return Err(Error::input(format!(
                    "{name}: no such folder, and no such model in the cache at {}; HF_HUB_OFFLINE forbids a download",
                    self.cache.display()
                )));
            }
            _ => {}
        }
        let client = Client::new(&self.endpoint, self.token.as_deref(), name, self.patience);
        match (client.list(revision), cached) {
            (Ok(listing), _) => {
                let commit = listing.commit.clone();
                fetch(&Snapshot::remote(&repository, &client, listing))?;
                // Last, so that an interrupted download never looks complete.
                let failure = |error| Error::input(format!("{name}: cannot write refs/{revision}: {error}"));
                repository.set_commit(revision, &commit).map_err(failure)?;
                Ok(repository.snapshot(&commit))
            }
            (Err(error), Some((Ok(()), snapshot))) => {
                tracing::warn!("{name}: using the cached files, because {error}");
                Ok(snapshot.folder())
            }
            (Err(error), _) => Err(Error::input(format!("{name}: no such folder, and {error}"))),
        }
    }
}
