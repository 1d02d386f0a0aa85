//! Files that appear whole or not at all, and errors that name them.

use std::fmt::Display;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use opsel_ops::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

/// An input error about `path`.
pub(crate) fn error_in(path: &Path, cause: impl Display) -> Error {
    Error::input(format!("{}: {cause}", path.display()))
}

/// A file that is written beside its place and then renamed. Creating it early finds a bad path before a long run.
pub(crate) struct Draft {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
}

impl Draft {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        if path.exists() && !path.is_file() {
            return Err(error_in(path, "cannot write here: it is not a regular file"));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file =
            builder.tempfile_in(folder).map_err(|e| error_in(path, format!("cannot write here: {}", e.kind())))?;
        Ok(Self { path: path.to_owned(), file: BufWriter::new(file) })
    }

    pub(crate) fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| error_in(&self.path, error))
    }

    pub(crate) fn finish(self) -> Result<()> {
        let file = self.file.into_inner().map_err(|error| error_in(&self.path, error))?;
        file.as_file().sync_all().map_err(|error| error_in(&self.path, error))?;
        file.persist(&self.path).map(drop).map_err(|error| error_in(&self.path, error))
    }
}

/// Writes a file whole, then renames it into place.
pub(crate) fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut draft = Draft::create(path)?;
    draft.append(bytes)?;
    draft.finish()
}

/// Reads a JSON file of a stored format. A byte-order mark is ignored.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, version: u64) -> Result<T> {
    parse_versioned(&std::fs::read_to_string(path).map_err(|error| error_in(path, error))?, version)
        .map_err(|cause| error_in(path, cause))
}

/// Parses a stored format, after checking that it has the one `version` that this release reads.
pub(crate) fn parse_versioned<T: DeserializeOwned>(json: &str, version: u64) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let json = json.trim_start_matches('\u{feff}');
    let found = serde_json::from_str::<Header>(json).map_err(|error| error.to_string())?.version;
    if found != version {
        return Err(format!("has format version {found}, and this release reads version {version}"));
    }
    serde_json::from_str(json).map_err(|error| error.to_string())
}
