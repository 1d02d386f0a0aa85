//! Files that appear whole or not at all, and errors that name them.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::Path;
use std::sync::RwLock;

use opsel_models::decode_text;
use opsel_ops::{Error, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tempfile::Builder;

/// The most that a stored file may hold.
const MAX_BYTES: u64 = 100_000_000;

/// Held for reading while a file has a temporary name.
static TEMPORARY_NAMES: RwLock<()> = RwLock::new(());

/// An input error about `path`.
pub(crate) fn error_in(path: &Path, cause: impl Display) -> Error {
    Error::input(format!("{}: {cause}", path.display()))
}

pub(crate) fn unwritable(path: &Path, cause: impl Display) -> Error {
    error_in(path, format!("cannot write here: {cause}"))
}

/// Whether `path` is a link, a pipe or a device file, which a rename would replace and not write to.
fn is_written_through(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| !found.is_file())
}

/// Writes a regular file whole and then renames it into place, and writes through anything else.
pub(crate) fn write_whole(path: &Path, mut content: impl Read) -> Result<()> {
    if is_written_through(path) {
        let written = File::create(path).and_then(|mut file| io::copy(&mut content, &mut file));
        return written.map(drop).map_err(|error| unwritable(path, error.kind()));
    }
    let mut draft = unnamed_draft(path)?;
    io::copy(&mut content, &mut draft).map_err(|error| unwritable(path, error.kind()))?;
    publish(path, &draft)
}

/// Runs `end`, which ends the process, at a moment when no file that it writes has a temporary name.
#[doc(hidden)]
pub fn between_writes(end: impl FnOnce()) {
    let _no_names = TEMPORARY_NAMES.write();
    end();
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A file to fill during a long run. It has no name, so no end of the process can leave it behind, and it is beside
/// `path`, so a bad path shows now.
pub(crate) fn unnamed_draft(path: &Path) -> Result<File> {
    if path.is_dir() {
        return Err(unwritable(path, "it is a folder"));
    }
    let file = if is_written_through(path) { tempfile::tempfile() } else { tempfile::tempfile_in(folder_of(path)) };
    file.map_err(|error| unwritable(path, error.kind()))
}

/// Refuses, before a long run, a path that its result could not be written to.
#[doc(hidden)]
pub fn require_writable(path: &Path) -> Result<()> {
    unnamed_draft(path).map(drop)
}

/// Makes an [`unnamed_draft`] the content of `path`.
pub(crate) fn publish(path: &Path, mut draft: &File) -> Result<()> {
    draft.rewind().map_err(|error| unwritable(path, error))?;
    if is_written_through(path) {
        return write_whole(path, draft);
    }
    replace(path, draft).map_err(|error| unwritable(path, error.kind()))
}

fn replace(path: &Path, mut draft: &File) -> io::Result<()> {
    let _named = TEMPORARY_NAMES.read();
    // A copy takes long enough for a signal to leave it behind. Most of Linux's file systems can name the draft itself.
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, CWD, linkat};
        let open = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(draft));
        let link = |name: &Path| Ok(linkat(CWD, &open, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        if let Ok(named) = draft.sync_all().and_then(|()| Builder::new().make_in(folder_of(path), link)) {
            return Ok(named.persist(path)?);
        }
    }
    let mut copy = Builder::new().make_in(folder_of(path), |name| File::create_new(name))?;
    io::copy(&mut draft, &mut copy)?;
    copy.as_file().sync_all()?;
    Ok(copy.persist(path).map(drop)?)
}

/// Opens a regular file. Opening a pipe would wait for ever, and a device has no end.
pub(crate) fn open_regular(path: &Path) -> Result<File> {
    if !fs::metadata(path).map_err(|error| error_in(path, error))?.is_file() {
        return Err(error_in(path, "is not a regular file"));
    }
    File::open(path).map_err(|error| error_in(path, error))
}

/// The bytes of a regular file of at most 100 MB.
pub(crate) fn read_within_limit(path: &Path) -> Result<Vec<u8>> {
    let (file, mut bytes) = (open_regular(path)?, Vec::new());
    let len = file.metadata().map_err(|error| error_in(path, error))?.len();
    if len > MAX_BYTES {
        return Err(error_in(path, format!("is too large: {len} bytes, over the limit of 100 MB")));
    }
    file.take(len).read_to_end(&mut bytes).map_err(|error| error_in(path, error))?;
    Ok(bytes)
}

/// The text of a file in UTF-8, or in the encoding that its byte-order mark names.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    decode_text(&read_within_limit(path)?).map_err(|cause| error_in(path, cause))
}

/// Reads a JSON file of a stored format.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, version: u64) -> Result<T> {
    parse_versioned(&read_text(path)?, version).map_err(|cause| error_in(path, cause))
}

/// Parses a stored format, of which this release reads every version up to `version`.
pub(crate) fn parse_versioned<T: DeserializeOwned>(json: &str, version: u64) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Header {
        version: u64,
    }
    let found = serde_json::from_str::<Header>(json).map_err(|error| error.to_string())?.version;
    if !(1..=version).contains(&found) {
        return Err(format!("has format version {found}, and this release reads up to version {version}"));
    }
    serde_json::from_str(json).map_err(|error| error.to_string())
}
