//! One commit of a model, as the caller asks for its files.

use std::cell::Cell;
use std::path::PathBuf;

use opsel_ops::{Error, Result};

use super::cache::Repository;
use super::client::{Client, Listing};

pub(crate) struct Snapshot<'a> {
    repository: &'a Repository,
    /// Without one, only the cache is looked at.
    client: Option<&'a Client<'a>>,
    listing: Listing,
    settled: Cell<bool>,
}

impl<'a> Snapshot<'a> {
    pub(super) fn cached(repository: &'a Repository, commit: String) -> Self {
        let listing = Listing { names: repository.names(&commit), commit };
        Self { repository, client: None, listing, settled: Cell::new(true) }
    }

    pub(super) fn remote(repository: &'a Repository, client: &'a Client<'a>, listing: Listing) -> Self {
        Self { repository, client: Some(client), listing, settled: Cell::new(true) }
    }

    pub fn folder(&self) -> PathBuf {
        self.repository.snapshot(&self.listing.commit)
    }

    /// The files that the model is known to have.
    pub fn names(&self) -> &[String] {
        &self.listing.names
    }

    /// Puts a file into the folder.
    pub fn require(&self, name: &str) -> Result<()> {
        let path = self.folder().join(name);
        match self.client {
            _ if path.exists() => Ok(()),
            Some(client) => (self.repository.fetch(client, &self.listing.commit, name))
                .map_err(|error| error.within(format!("{}: cannot download {name}:", client.id))),
            None => Err(Error::input(format!("{} is missing; HF_HUB_OFFLINE forbids a download", path.display()))),
        }
    }

    /// Puts a file into the folder if the model has it.
    pub fn wish(&self, name: &str) -> Result<()> {
        let commit = &self.listing.commit;
        if self.names().iter().any(|listed| listed == name) {
            return self.require(name);
        }
        match self.client {
            Some(_) => self.repository.note_absent(commit, name),
            None => self.settled.set(self.settled.get() && self.repository.is_absent(commit, name)),
        }
        Ok(())
    }

    /// Whether each file that was wished for is here or known not to exist.
    pub(super) fn is_settled(&self) -> bool {
        self.settled.get()
    }
}
