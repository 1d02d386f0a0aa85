//! Keeps users' text as text, in printed commands and reports.

use std::ffi::OsStr;

/// `text` as one word of a POSIX shell's command line, quoted where it needs to be.
#[doc(hidden)]
pub fn shell_word(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref().to_string_lossy();
    // Its one error is a NUL, which is allowed here.
    shlex::Quoter::new().allow_nul(true).quote(&text).unwrap_or_default().into_owned()
}

/// `flag` and its value, for such a command line. A value that starts with a hyphen would be taken for a flag if it
/// stood apart.
#[doc(hidden)]
pub fn shell_option(flag: &str, value: impl AsRef<OsStr>) -> String {
    let joint = if value.as_ref().as_encoded_bytes().starts_with(b"-") { '=' } else { ' ' };
    format!("{flag}{joint}{}", shell_word(value))
}

/// `text` with its control characters spelled out, so that it cannot start a line of its own.
pub(crate) fn one_line(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}
