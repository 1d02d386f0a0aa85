//! One model's part of the Hugging Face cache, in the layout that `huggingface_hub` shares.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::IgnoredAny;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{Client, RemoteFile, SHA1, SHA256, is_hash};
use super::http::Failure;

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
        let named = || Some(fs::read_to_string(self.root.join("refs").join(revision)).ok()?.trim().to_owned());
        let commit = if is_hash(revision) && revision.len() == SHA1 { revision.to_ascii_lowercase() } else { named()? };
        (!commit.is_empty() && self.snapshot(&commit).is_dir()).then_some(commit)
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let draft = self.root.join(format!("ref.{}.incomplete", std::process::id()));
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

    /// Whether the cache knows that the commit has no such file.
    ///
    /// A client that fetches single files marks those that it did not find. `snapshot_download` stores the commit's
    /// listing instead; its older versions are known by `.gitattributes`, which nothing else asks for.
    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: BTreeMap<String, IgnoredAny>,
        }
        let tree = fs::read(self.root.join("trees").join(format!("{commit}.json"))).ok();
        match tree.and_then(|json| serde_json::from_slice(&json).ok()) {
            Some(Tree { format_version: 1, files }) => !files.contains_key(name),
            _ => self.absence(commit, name).exists() || self.snapshot(commit).join(".gitattributes").exists(),
        }
    }

    /// A failure is ignored: a read-only cache still works, at the cost of one request a run.
    pub fn note_absent(&self, commit: &str, name: &str) {
        let marker = self.absence(commit, name);
        let _ = create_parent(&marker).and_then(|()| File::create(marker));
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(name)
    }

    /// Puts one file into the snapshot.
    pub fn fetch(&self, client: &Client, commit: &str, name: &str) -> Result<(), Failure> {
        let link = self.snapshot(commit).join(name);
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

/// Continues an interrupted download, and gives the file its name only once it is whole and right.
fn download_blob(client: &Client, remote: &RemoteFile, blob: &Path) -> Result<(), Failure> {
    create_parent(blob)?;
    let draft = blob.with_extension("incomplete");
    let mut file = File::options().create(true).read(true).append(true).open(&draft)?;
    let continued = file.metadata()?.len() > 0;
    client.download(remote, &mut file)?;
    let Some(fault) = fault(remote, &mut file)? else {
        file.sync_all()?;
        return Ok(fs::rename(draft, blob)?);
    };
    fs::remove_file(draft)?;
    if continued {
        return download_blob(client, remote, blob);
    }
    Err(Failure::Garbled(format!("the bytes do not match their {fault}, and were not kept; is a proxy in the way?")))
}

/// What `file` does not match. The ETag of a large file is its SHA-256, and of any other its hash in Git.
fn fault(remote: &RemoteFile, file: &mut File) -> io::Result<Option<&'static str>> {
    fn hash(mut hash: impl Digest + Write, file: &mut File) -> io::Result<String> {
        file.rewind()?;
        io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut hash)?;
        Ok(hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
    }
    let size = file.metadata()?.len();
    let (what, found) = match (is_hash(&remote.etag), remote.etag.len()) {
        (true, SHA256) => ("ETag, a SHA-256", hash(Sha256::new(), file)?),
        (true, SHA1) => ("ETag, a Git hash", hash(Sha1::new_with_prefix(format!("blob {size}\0")), file)?),
        _ => return Ok(remote.size.is_some_and(|expected| expected != size).then_some("size")),
    };
    Ok((!found.eq_ignore_ascii_case(&remote.etag)).then_some(what))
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
