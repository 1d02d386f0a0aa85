//! One model's part of the Hugging Face cache, in the layout that `huggingface_hub` shares.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::client::{Client, RemoteFile, is_hash};

pub(super) struct Repository {
    root: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn commit(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).ok()?.trim().to_owned();
        (!commit.is_empty() && self.snapshot(&commit).is_dir()).then_some(commit)
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let draft = self.root.join(format!("main.{}.incomplete", std::process::id()));
        let path = self.root.join("refs").join(revision);
        create_parent(&path)?;
        fs::write(&draft, commit)?;
        fs::rename(draft, path)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// The files at the top of a snapshot.
    pub fn names(&self, commit: &str) -> Vec<String> {
        let entries = fs::read_dir(self.snapshot(commit)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// A failure is ignored: a read-only cache still works, at the cost of one request a run.
    pub fn note_absent(&self, commit: &str, name: &str) {
        let marker = self.absence(commit, name);
        let _ = create_parent(&marker).and_then(|()| File::create(marker));
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(name)
    }

    /// Puts one file into the snapshot, unless it is there.
    pub fn fetch(&self, client: &Client, commit: &str, name: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(name);
        if link.exists() {
            return Ok(());
        }
        let remote = client.describe(commit, name)?;
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join(format!("{}.lock", remote.etag)))?;
        lock.lock()?;

        let blob = self.root.join("blobs").join(&remote.etag);
        if !link.exists() {
            if !blob.exists() {
                download_blob(client, &remote, &blob)?;
            }
            create_parent(&link)?;
            link_blob(&blob, &link, name)?;
        }
        Ok(())
    }
}

/// Continues an interrupted download, and gives the file its name only once it is whole.
fn download_blob(client: &Client, remote: &RemoteFile, blob: &Path) -> io::Result<()> {
    create_parent(blob)?;
    let draft = blob.with_extension("incomplete");
    let mut file = File::options().create(true).read(true).append(true).open(&draft)?;
    client.download(remote, &mut file)?;
    file.flush()?;

    // The etag of a large file is its SHA-256.
    if is_hash(&remote.etag) && remote.etag.len() == 64 {
        let mut hash = Sha256::new();
        file.rewind()?;
        io::copy(&mut io::BufReader::with_capacity(1 << 20, &file), &mut hash)?;
        if format!("{:x}", hash.finalize()) != remote.etag {
            fs::remove_file(draft)?;
            return Err(io::Error::other("the bytes do not match their SHA-256; try again"));
        }
    }
    file.sync_all()?;
    fs::rename(draft, blob)
}

/// The link is relative, so that the cache can be moved.
#[cfg(unix)]
fn link_blob(blob: &Path, link: &Path, name: &str) -> io::Result<()> {
    let depth = 2 + name.trim_start_matches("./").matches('/').count();
    let target = Path::new(&"../".repeat(depth)).join("blobs").join(blob.file_name().unwrap_or_default());
    // A link whose blob was deleted may be in the way.
    let _ = fs::remove_file(link);
    std::os::unix::fs::symlink(target, link).or_else(|_| fs::rename(blob, link))
}

#[cfg(not(unix))]
fn link_blob(blob: &Path, link: &Path, _name: &str) -> io::Result<()> {
    fs::rename(blob, link)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
