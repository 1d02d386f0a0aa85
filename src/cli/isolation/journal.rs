//! What a child leaves for its parent and its successor. The file has no name, so nothing can leave it behind; the
//! child has it as its stdin, which no check reads.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use opsel_proof::Attempt;
use serde::{Deserialize, Serialize};

/// The file starts with the position, as a line of JSON. A line for each entry follows from here.
const ENTRIES_AT: u64 = 1 << 16;

/// Where a child is.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) in_case: bool,
    /// The last thing that the device was given.
    pub(super) doing: String,
    pub(super) hung_for: Option<u64>,
    /// Whether it has ended itself, since its device can no longer be used.
    pub(super) wants_a_successor: bool,
    /// Its exit code, once it has reported.
    pub(super) exit: Option<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(bound(deserialize = "'de: 'static"))]
pub(super) enum Entry {
    /// The next attempt's result. Attempts come in the same order in every child.
    Ended(Attempt),
    Distrusted(String),
}

pub(super) struct Journal(File);

impl Journal {
    pub(super) fn create() -> io::Result<Self> {
        let file = tempfile::tempfile()?;
        file.set_len(ENTRIES_AT)?;
        Ok(Self(file))
    }

    pub(super) fn for_child(&self) -> io::Result<File> {
        self.0.try_clone()
    }

    pub(super) fn inherited() -> io::Result<Self> {
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    /// What no other open file has.
    pub(super) fn identity(&self) -> io::Result<String> {
        self.0.metadata().map(|file| format!("{}:{}", file.dev(), file.ino()))
    }

    pub(super) fn set_position(&self, position: &Position) -> io::Result<()> {
        self.write(position, 0)
    }

    pub(super) fn clear_position(&self) -> io::Result<()> {
        self.write(&(), 0)
    }

    /// `None` until a child has begun.
    pub(super) fn position(&self) -> io::Result<Option<Position>> {
        Ok(serde_json::from_str(&self.lines_from(0)?.next().transpose()?.unwrap_or_default())?)
    }

    pub(super) fn append(&self, entry: &Entry) -> io::Result<()> {
        self.write(entry, self.0.metadata()?.len())
    }

    /// Results hold the names of tolerances as static text, so the lines are kept for good.
    pub(super) fn entries(&self) -> io::Result<Vec<Entry>> {
        self.lines_from(ENTRIES_AT)?.map(|line| Ok(serde_json::from_str(line?.leak())?)).collect()
    }

    fn write(&self, value: &impl Serialize, offset: u64) -> io::Result<()> {
        self.0.write_all_at((serde_json::to_string(value)? + "\n").as_bytes(), offset)
    }

    fn lines_from(&self, offset: u64) -> io::Result<impl Iterator<Item = io::Result<String>>> {
        (&self.0).seek(SeekFrom::Start(offset))?;
        Ok(BufReader::new(&self.0).lines())
    }
}
