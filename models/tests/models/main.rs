//! The crate through its public API, on the `reference` device.

mod checkpoint;
mod engine;
mod gguf;
mod lifetime;
mod readers;

use std::path::Path;

use opsel_models::Checkpoint;
use opsel_ops::{Context, ContextOptions, Result};
use serde_json::Value;

fn read(path: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

fn json(path: &str) -> Value {
    serde_json::from_slice(&read(path)).unwrap()
}

fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name)).unwrap()
}

fn fixture_config(name: &str) -> Value {
    json(&format!("fixtures/{name}/config.json"))
}

fn fixture_weights(name: &str) -> &'static [u8] {
    read(&format!("fixtures/{name}/model.safetensors")).leak()
}

fn in_memory(config: &Value, weights: &'static [u8]) -> Result<Checkpoint> {
    Checkpoint::from_files([("config.json", config.to_string().leak().as_bytes()), ("model.safetensors", weights)])
}

/// `config` with the fields of `changes` set.
fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn reference() -> Context {
    Context::open(&ContextOptions::new("reference")).unwrap()
}

/// Property tests draw the same cases on every run.
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x0b5e1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
