//! The tiny Mistral and its goldens, built into the binary so that a check needs no file and no download.

use std::path::Path;

use opsel_models::Checkpoint;
use opsel_ops::Result;
use opsel_proof::Goldens;

macro_rules! fixture {
    ($name:literal) => {
        ($name, include_bytes!(concat!("../../fixtures/tiny-mistral/", $name)).as_slice())
    };
}

pub(super) const NAME: &str = "tiny-mistral";
pub(super) static FILES: [(&str, &[u8]); 3] =
    [fixture!("config.json"), fixture!("model.safetensors"), fixture!("tokenizer.json")];
pub(super) static GOLDENS: &str = include_str!("../../goldens/tiny-mistral/goldens.json");

/// The checkpoint that `model` names, or else the embedded one.
pub(super) fn or_open(model: Option<&Path>) -> Result<Checkpoint> {
    model.map_or_else(|| Checkpoint::from_files(FILES), Checkpoint::open)
}

pub(super) fn goldens() -> Result<Goldens> {
    Goldens::from_json(GOLDENS)
}
