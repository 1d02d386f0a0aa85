//! Hashes of files that are the same in every checkout. The build script shares this file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use sha2::{Digest, Sha256};

/// A file larger than this holds weights, and its size and this much of it stand for it.
const HEAD_BYTES: u64 = 16 << 20;

/// The sorted names, from `root`, of the files at or under `name`, without hidden files and `target` folders.
pub(super) fn list(root: &Path, name: &str) -> io::Result<Vec<String>> {
    let path = root.join(name);
    match fs::metadata(&path).map_err(naming(&path))? {
        found if found.is_file() => return Ok(vec![name.to_owned()]),
        found if !found.is_dir() => return Ok(Vec::new()),
        _ => {}
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(&path).map_err(naming(&path))? {
        let child = entry.map_err(naming(&path))?.file_name().to_string_lossy().into_owned();
        if !child.starts_with('.') && child != "target" {
            files.extend(list(root, &format!("{}/{child}", name.trim_end_matches('/')))?);
        }
    }
    files.sort();
    Ok(files)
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
