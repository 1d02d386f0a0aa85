//! The open set of GGUF architectures.

use opsel_ops::Result;

use super::GgufTranslation;
use crate::Config;

const ARCHITECTURE: &str = "general.architecture";

/// Registers the GGUF form of an architecture, so that every command can run such files.
///
/// It takes the file's `general.architecture`, and a function that is given a `&mut` [`GgufTranslation`] and returns a
/// `Result<()>`. That function states the `config.json` and the tensor names of the checkpoint that the file was
/// converted from, and the architecture that this config names then loads it.
///
/// It wins over a built-in form of the same name.
#[macro_export]
macro_rules! register_gguf {
    ($name:expr, $translate:expr $(,)?) => {
        $crate::__private::inventory::submit! {
            $crate::__private::GgufForm { name: $name, module: ::core::module_path!(), translate: $translate }
        }
    };
}

#[doc(hidden)]
pub struct GgufForm {
    pub name: &'static str,
    pub module: &'static str,
    pub translate: fn(&mut GgufTranslation<'_>) -> Result<()>,
}

inventory::collect!(GgufForm);

impl GgufForm {
    pub(super) fn find(meta: &Config) -> Result<&'static Self> {
        let name: String = meta.get(ARCHITECTURE)?.ok_or_else(|| meta.missing(ARCHITECTURE))?;
        let named = inventory::iter::<Self>().filter(|form| form.name == name);
        let (built_in, other): (Vec<_>, Vec<_>) =
            named.partition(|form| form.module.starts_with(concat!(env!("CARGO_CRATE_NAME"), "::")));
        let problem = match (&other[..], &built_in[..]) {
            ([form], _) | ([], [form]) => return Ok(form),
            ([], []) => "which is not supported",
            _ => "which matches more than one registration",
        };
        let mut names: Vec<_> = inventory::iter::<Self>().map(|form| form.name).collect();
        names.sort_unstable();
        names.dedup();
        let names = names.join(", ");
        Err(meta.error(ARCHITECTURE, format!("is {name:?}, {problem}; the supported ones in GGUF are {names}")))
    }
}
