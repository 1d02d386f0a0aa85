//! Checkpoints in the forms that users have, run through the `opsel` binary.
//!
//! Each form is derived from a fixture in a temporary folder. What it must give is in `expected.json`, which
//! `scripts/expected_forms.py` got from `transformers` on the clean form.

mod command;
mod expected;
mod form;
mod gguf_file;

mod bad_config;
mod bad_usage;
mod bad_weights;
mod config;
mod downloads;
mod families;
mod family_branches;
mod family_configs;
mod family_mistakes;
mod family_weights;
mod gguf;
mod gguf_families;
mod gguf_text;
mod limits;
mod not_finite;
mod prompts;
mod quantised;
mod rope;
mod smollm2;
mod text;
mod trained_ids;
mod weights;
mod window;
