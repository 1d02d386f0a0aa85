//! Hugging Face ids: the standard cache first, and the hub for what it lacks.

mod cache;
mod client;
mod http;
mod id;
#[cfg(test)]
mod mock;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

use std::env;
use std::path::PathBuf;

use opsel_ops::{Error, Result};

use cache::Repository;
use client::Client;
use http::Failure;
pub(crate) use id::ModelId;
use settings::Settings;
pub(crate) use snapshot::Snapshot;

pub(crate) struct Hub(Settings);

impl Hub {
    pub fn from_env() -> Result<Self> {
        Settings::read(|name| env::var_os(name), env::home_dir()).map(Self)
    }

    /// The cache's folder for `id`, with the files that `fetch` asks for.
    ///
    /// `fetch` is tried on the cache alone, and then, if that lacks something, on the hub.
    pub fn snapshot(&self, id: &ModelId, fetch: impl Fn(&Snapshot) -> Result<()>) -> Result<PathBuf> {
        let &ModelId { repository: name, revision, .. } = id;
        let repository = Repository::new(&self.0.cache, name);
        let cached = repository.commit(revision).map(|commit| Snapshot::cached(&repository, commit));
        let cached = cached.map(|snapshot| (fetch(&snapshot), snapshot));
        match cached {
            Some((Ok(()), snapshot)) if self.0.offline || snapshot.is_settled() => return Ok(snapshot.folder()),
            Some((Err(error), _)) if self.0.offline => return Err(error),
            None if self.0.offline => {
                return Err(Error::input(format!(
                    "{name}: no such folder, and no such model in the cache at {}; HF_HUB_OFFLINE forbids a download",
                    self.0.cache.display()
                )));
            }
            _ => {}
        }
        let (client, cache_will_do) = (Client::new(&self.0, name), matches!(cached, Some((Ok(()), _))));
        match (client.list(revision, !cache_will_do), cached) {
            (Ok(listing), _) => {
                let commit = listing.commit.clone();
                fetch(&Snapshot::remote(&repository, &client, listing))?;
                // Last, so that an interrupted download never looks complete.
                let failure = |error| Failure::Disk(error).within(format!("{name}: cannot write refs/{revision}:"));
                repository.set_commit(revision, &commit).map_err(failure)?;
                Ok(repository.snapshot(&commit))
            }
            (Err(error), Some((Ok(()), snapshot))) => {
                tracing::warn!("{name}: using the cached files, because {error}");
                Ok(snapshot.folder())
            }
            (Err(error), _) => Err(error.within(format!("{name}: no such folder, and"))),
        }
    }
}
