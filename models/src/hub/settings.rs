//! The variables that `huggingface_hub` reads, in its order of precedence.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use opsel_ops::{Error, Result};

pub(super) struct Settings {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<Token>,
    pub offline: bool,
    /// The longest silence, and the longest wait between tries. A mirror may fetch a whole file before it sends a byte.
    pub patience: Duration,
    /// The wait before the second try.
    pub pause: Duration,
}

pub(super) struct Token {
    pub secret: String,
    /// The variable or the file that holds it.
    pub source: String,
}

impl Settings {
    pub fn read(variable: impl Fn(&str) -> Option<OsString>, user_home: Option<PathBuf>) -> Result<Self> {
        let set = |name: &str| variable(name).filter(|value| !value.is_empty());
        let text = |name: &str| set(name)?.into_string().ok();
        let is_on = |value: Option<String>| {
            value.is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
        };
        let expand = |path: String| {
            let home = || user_home.as_ref()?.to_str();
            PathBuf::from(shellexpand::full_with_context_no_errors(&path, home, text).as_ref())
        };
        let path = |name| Some(set(name)?.into_string().map_or_else(PathBuf::from, expand));

        let home = path("HF_HOME")
            .or_else(|| Some(path("XDG_CACHE_HOME")?.join("huggingface")))
            .or_else(|| Some(user_home.as_ref()?.join(".cache/huggingface")));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .ok_or_else(|| Error::input("there is no home folder for the Hugging Face cache; set HF_HOME"))?;

        let token = |source: &str, secret: String| {
            let secret = secret.trim().to_owned();
            (!secret.is_empty()).then(|| Token { secret, source: source.to_owned() })
        };
        let saved_token = || {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            token(&file.to_string_lossy(), crate::decode_text(&fs::read(&file).ok()?).ok()?)
        };
        let given_token = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"].into_iter().find_map(|name| token(name, text(name)?));
        Ok(Self {
            cache,
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            token: given_token.or_else(saved_token).filter(|_| !is_on(text("HF_HUB_DISABLE_IMPLICIT_TOKEN"))),
            offline: is_on(text("HF_HUB_OFFLINE").or_else(|| text("TRANSFORMERS_OFFLINE"))),
            patience: Duration::from_secs(300),
            pause: Duration::from_secs(1),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    fn read(variables: &[(&str, &str)], home: &Path) -> Settings {
        let variable = |name: &str| variables.iter().find(|(set, _)| *set == name).map(|(_, value)| value.into());
        Settings::read(variable, Some(home.to_owned())).unwrap()
    }

    #[test]
    fn paths_are_expanded_and_newer_variables_win() {
        let home = tempfile::tempdir().unwrap();
        for (variables, cache) in [
            (&[][..], ".cache/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "~/xdg")], "xdg/huggingface/hub"),
            (&[("XDG_CACHE_HOME", "~/xdg"), ("HF_HOME", "~/$DISK/hf"), ("DISK", "big")], "big/hf/hub"),
            (&[("HF_HOME", "~/hf"), ("HUGGINGFACE_HUB_CACHE", "~/old")], "old"),
            (&[("HUGGINGFACE_HUB_CACHE", "~/old"), ("HF_HUB_CACHE", "~/new")], "new"),
        ] {
            assert_eq!(read(variables, home.path()).cache, home.path().join(cache));
        }
        assert!(read(&[("TRANSFORMERS_OFFLINE", "Yes")], home.path()).offline);
        assert!(!read(&[("TRANSFORMERS_OFFLINE", "1"), ("HF_HUB_OFFLINE", "0")], home.path()).offline);
    }

    #[test]
    fn the_token_comes_from_a_variable_or_else_its_file() {
        let home = tempfile::tempdir().unwrap();
        fs::write(home.path().join("token"), "\u{feff}saved\r\n").unwrap();
        for (variables, secret) in [
            (&[("HF_HOME", "~")][..], Some("saved")),
            (&[("HF_TOKEN_PATH", "~/token")], Some("saved")),
            (&[("HF_HOME", "~"), ("HUGGING_FACE_HUB_TOKEN", "old")], Some("old")),
            (&[("HUGGING_FACE_HUB_TOKEN", "old"), ("HF_TOKEN", "new")], Some("new")),
            (&[("HF_TOKEN", "new"), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")], None),
        ] {
            assert_eq!(read(variables, home.path()).token.map(|token| token.secret).as_deref(), secret);
        }
    }
}
