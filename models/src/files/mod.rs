//! The files of a checkpoint, in a folder or in memory.

mod config;
mod encoding;
mod mapping;
mod spill;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use opsel_ops::{Bytes, Error, Result};

pub use config::Config;
pub use encoding::decode_text;
pub(crate) use mapping::Mapping;
pub(crate) use spill::{derived, spill};

/// The most that a JSON file or a safetensors header may hold.
pub(crate) const MAX_JSON_BYTES: u64 = 100_000_000;

#[derive(Debug)]
pub(crate) enum Files {
    Folder(PathBuf),
    Memory(Vec<(String, &'static [u8])>),
}

impl Files {
    /// How messages refer to the checkpoint.
    pub fn origin(&self) -> String {
        match self {
            Self::Folder(folder) => folder.display().to_string(),
            Self::Memory(_) => "the embedded checkpoint".to_owned(),
        }
    }

    /// How messages refer to one file.
    pub fn label(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => folder.join(name).display().to_string(),
            Self::Memory(_) => name.to_owned(),
        }
    }

    pub fn names(&self) -> Result<Vec<String>> {
        match self {
            Self::Folder(folder) => fs::read_dir(folder)
                .and_then(|entries| entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect())
                .map_err(|error| failure(format!("{}: cannot list the folder: {error}", self.origin()), error)),
            Self::Memory(files) => Ok(files.iter().map(|(name, _)| name.clone()).collect()),
        }
    }

    /// A dangling link counts, so that reading it fails and it is not taken for an absent optional file.
    pub fn contains(&self, name: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.join(name).symlink_metadata().is_ok(),
            Self::Memory(files) => files.iter().any(|(candidate, _)| candidate == name),
        }
    }

    /// A file's bytes, mapped and not read.
    pub fn map(&self, name: &str) -> Result<Bytes> {
        let bytes = match self {
            Self::Folder(folder) => open(folder.join(name)).and_then(|file| Mapping::new(&file)).map(Bytes::new),
            Self::Memory(files) => find(files, name).map(Bytes::new),
        };
        let bytes = bytes.map_err(|error| self.unreadable(name, error))?;
        self.refuse_lfs_pointer(name, &bytes)?;
        Ok(bytes)
    }

    /// An optional text file: UTF-8, or what its byte-order mark says.
    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if !self.contains(name) {
            return Ok(None);
        }
        let bytes = match self {
            Self::Folder(folder) => open(folder.join(name)).and_then(read_within_limit),
            Self::Memory(files) => find(files, name).map(<[u8]>::to_vec),
        };
        let bytes = bytes.map_err(|error| self.unreadable(name, error))?;
        self.refuse_lfs_pointer(name, &bytes)?;
        decode_text(&bytes).map(Some).map_err(|cause| Error::input(format!("{}: {cause}", self.label(name))))
    }

    /// An optional file that holds a JSON object.
    pub fn json(&self, name: &str) -> Result<Option<Config>> {
        self.text(name)?.map(|text| Config::parse(&self.label(name), &text)).transpose()
    }

    fn unreadable(&self, name: &str, error: io::Error) -> Error {
        failure(format!("{}: cannot be read: {error}", self.label(name)), error)
    }

    fn refuse_lfs_pointer(&self, name: &str, bytes: &[u8]) -> Result<()> {
        if bytes.starts_with(b"version https://git-lfs") {
            let file = self.label(name);
            return Err(Error::input(format!("{file}: a Git LFS pointer, not the file itself; run `git lfs pull`")));
        }
        Ok(())
    }
}

/// A file that is absent or unfit is bad input. Whatever else the system reports is its own failure.
fn failure(message: String, error: io::Error) -> Error {
    match (error.kind(), error.raw_os_error()) {
        (io::ErrorKind::NotFound | io::ErrorKind::NotADirectory, _) | (_, None) => {
            Error::input(message).with_source(error)
        }
        _ => Error::system(message, error),
    }
}

/// Opening a pipe would wait for ever, and a device has no end.
fn open(path: PathBuf) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(path)
}

fn read_within_limit(file: File) -> io::Result<Vec<u8>> {
    let len = file.metadata()?.len();
    if len > MAX_JSON_BYTES {
        return Err(io::Error::other(format!("it is too large: {len} bytes, over the limit of 100 MB")));
    }
    let mut bytes = Vec::with_capacity(len as usize);
    file.take(len).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn find(files: &[(String, &'static [u8])], name: &str) -> io::Result<&'static [u8]> {
    let file = files.iter().find(|(candidate, _)| candidate == name);
    file.map(|(_, bytes)| *bytes).ok_or_else(|| io::ErrorKind::NotFound.into())
}
