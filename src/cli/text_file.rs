//! A text file that the user names on the command line.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use opsel_models::decode_text;

use super::Failure;

pub(super) const STDIN: &str = "-";
/// A million tokens are about 5 MB, and tokenising takes many times a text's size in memory.
const MAX_BYTES: u64 = 16_000_000;

/// The text of the file that `flag` names, without a byte-order mark and with CRLF as a newline.
pub(super) fn read(flag: &str, path: &Path) -> Result<String, Failure> {
    text(path).map_err(|error| Failure::input(format!("{flag} {}: {error}", path.display())))
}

fn text(path: &Path) -> io::Result<String> {
    let file: Box<dyn Read> = if path == STDIN { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    if file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other("it is over the limit of 16 MB"));
    }
    match decode_text(&bytes).map_err(|cause| io::Error::other(format!("it {cause}")))? {
        text if text.is_empty() => Err(io::Error::other("it is empty; it needs at least one character")),
        text => Ok(text.replace("\r\n", "\n")),
    }
}
