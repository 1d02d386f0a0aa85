//! Hashes of files that are the same in every checkout. The build script shares this file.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};
use walkdir::{DirEntry, WalkDir};

/// A file larger than this holds weights, and its size and this much of it stand for it.
const HEAD_BYTES: u64 = 16 << 20;

/// The sorted names, from `root`, of the files at or under `name`.
///
/// It leaves out hidden files, cargo's `target` folders, links that lead nowhere, and links back to a folder above.
pub(super) fn list(root: &Path, name: &str) -> io::Result<Vec<String>> {
    let (path, mut files) = (root.join(name), Vec::new());
    fs::metadata(&path).map_err(naming(&path))?;
    for entry in WalkDir::new(&path).follow_links(true).into_iter().filter_entry(|it| it.depth() == 0 || is_source(it))
    {
        match entry {
            Ok(entry) if entry.file_type().is_file() => {
                let parts = entry.path().strip_prefix(&path).map_err(io::Error::other)?.iter();
                let join = |name: String, part: &OsStr| format!("{}/{}", name.trim_end_matches('/'), part.display());
                files.push(parts.fold(name.to_owned(), join));
            }
            Err(error) if error.loop_ancestor().is_none() && !error.path().is_some_and(leads_nowhere) => {
                return Err(io::Error::other(error));
            }
            _ => {}
        }
    }
    files.sort();
    Ok(files)
}

/// A module may be named `target` too, but it lies beside no manifest and has no tag of a cache.
fn is_source(entry: &DirEntry) -> bool {
    let (name, path) = (entry.file_name().as_encoded_bytes(), entry.path());
    let is_cargos = || path.with_file_name("Cargo.toml").exists() || path.join("CACHEDIR.TAG").exists();
    !(name.starts_with(b".") || (name == b"target" && is_cargos()))
}

fn leads_nowhere(path: &Path) -> bool {
    path.is_symlink() && !path.exists()
}

/// A hash of the names and contents of `files`. Carriage returns in text are left out.
pub(super) fn sha256(root: &Path, files: &[String]) -> io::Result<String> {
    let mut hash = Sha256::new();
    for name in files {
        let (path, mut head) = (root.join(name), Vec::new());
        let file = File::open(&path).map_err(naming(&path))?;
        let rest = file.metadata()?.len().saturating_sub(HEAD_BYTES);
        file.take(HEAD_BYTES).read_to_end(&mut head).map_err(naming(&path))?;
        let head =
            String::from_utf8(head).map_or_else(|binary| binary.into_bytes(), |text| text.replace('\r', "").into());
        hash.update(format!("{name} {}\n", head.len() as u64 + rest));
        hash.update(head);
    }
    Ok(format!("{:x}", hash.finalize()))
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
