//! Checkpoints and their goldens, built into the binary so that a check needs no file and no download.

use std::path::Path;

use opsel_models::Checkpoint;
use opsel_ops::{Error, Result};
use opsel_proof::Goldens;

const PREFIX: &str = "embedded:";

pub(super) struct Fixture {
    pub name: &'static str,
    pub files: &'static [(&'static str, &'static [u8])],
    pub goldens: &'static str,
}

macro_rules! fixture {
    ($name:literal, $($file:literal),+) => {
        Fixture {
            name: $name,
            files: &[$(($file, include_bytes!(concat!("../../fixtures/", $name, "/", $file)))),+],
            goldens: include_str!(concat!("../../goldens/", $name, "/goldens.json")),
        }
    };
}

/// The first is the default. No size of the second is a multiple of 32, so it shows what a kernel does with padding.
pub(super) static FIXTURES: [Fixture; 2] = [
    fixture!("tiny-mistral", "config.json", "model.safetensors", "tokenizer.json"),
    fixture!("tiny-odd", "config.json", "model.safetensors"),
];

/// The fixture that `model` names as `embedded:NAME`, or the default when there is no model.
fn find(model: Option<&Path>) -> Result<Option<&'static Fixture>> {
    let Some(model) = model else { return Ok(FIXTURES.first()) };
    let Some(name) = model.to_str().and_then(|model| model.strip_prefix(PREFIX)) else { return Ok(None) };
    FIXTURES.iter().find(|fixture| fixture.name == name).map(Some).ok_or_else(|| {
        let known = FIXTURES.each_ref().map(|fixture| format!("{PREFIX}{}", fixture.name)).join(" and ");
        Error::input(format!("there is no {PREFIX}{name}; the binary holds {known}"))
    })
}

/// The checkpoint that `model` names, embedded or not.
pub(super) fn or_open(model: Option<&Path>) -> Result<Checkpoint> {
    match find(model)? {
        Some(fixture) => Checkpoint::from_files(fixture.files.iter().copied()),
        None => Checkpoint::open(model.expect("with no model there is a default")),
    }
}

/// The goldens of `model`, if it is embedded.
pub(super) fn goldens(model: Option<&Path>) -> Result<Option<Goldens>> {
    find(model)?.map(|fixture| Goldens::from_json(fixture.goldens)).transpose()
}
