//! The one place where a file's bytes become text.

/// The text of a file in UTF-8, or in the UTF-16 that its byte-order mark names, without that mark.
///
/// The error is worded to follow the file's name.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (_, encoding, true) => Err(format!("is not {} text; save it as UTF-8", encoding.name())),
        (text, ..) if text.contains('\0') => {
            Err("has NUL characters, as UTF-16 with no byte-order mark does; save it as UTF-8".to_owned())
        }
        (text, ..) => Ok(text.into_owned()),
    }
}
