//! The TT-NN providers on whole models. The tests that are not ignored run on a card, the simulator and the mock
//! cluster alike; `on_the_mock` and `with_numbers` each need their platform, and fail on another. All need fast
//! dispatch.
#![cfg(feature = "tenstorrent")]

mod on_the_mock;
mod outside_op_with_numbers;
mod with_numbers;

use std::fs;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use opsel::models::{Checkpoint, Engine, EngineOptions, Request, RopePath};
use opsel::ops::{Context, ContextOptions, ErrorKind, HostTensor, Platform, Shape};
use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
const SHORT_RUN: &str = "run tiny-mistral --prompt-ids 7 --max-tokens 2 --ignore-eos";

/// A card serves one process at a time, and a process one context.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open() -> Context {
    Context::open(&ContextOptions::new("tenstorrent").strict(true)).unwrap()
}

fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(Path::new(FIXTURES).join(name)).unwrap()
}

fn opsel(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
    // The binary must find TT-NN without the library path that cargo sets for a test.
    command.env_remove("LD_LIBRARY_PATH").current_dir(FIXTURES);
    command.args(arguments.split_whitespace()).args(["--device", "tenstorrent"]);
    command
}

#[track_caller]
fn expect_exit(command: &mut Command, code: i32, message: &str) -> Output {
    let output = {
        let _turn = take_turn();
        command.output().unwrap()
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && stderr.contains(message), "{command:?}: {}: {stderr}", output.status);
    output
}

#[track_caller]
fn report(command: &mut Command) -> Value {
    serde_json::from_slice(&expect_exit(command.arg("--json"), 0, "").stdout).unwrap()
}

#[test]
fn a_run_keeps_vendor_output_off_stdout_and_out_of_the_working_folder() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = opsel("run --prompt-ids 7 --max-tokens 2 --ignore-eos --json");
    command.arg(Path::new(FIXTURES).join("tiny-mistral")).current_dir(&folder);
    let output = expect_exit(command.env("TT_LOGGER_LEVEL", "info").env_remove("TT_METAL_LOGS_PATH"), 0, "Metal");
    let run: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(run["outputs"][0]["token_ids"].as_array().unwrap().len(), 2);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_run_that_fails_midway_exits_with_its_own_code() {
    // The layers have run by then, so tensors, weights and caches are live.
    expect_exit(&mut opsel(&format!("{SHORT_RUN} --strict --disable GreedyArgmax:*")), 1, "GreedyArgmax");
}

#[test]
fn twenty_runs_in_a_row_exit_cleanly() {
    for _ in 0..20 {
        expect_exit(&mut opsel(SHORT_RUN), 0, "");
    }
}

#[test]
fn a_chip_or_a_format_that_does_not_exist_is_bad_usage() {
    expect_exit(&mut opsel("devices --device-opt weights=bfp4"), 2, "expected bf16 or bfp8");
    expect_exit(&mut opsel("devices --device-opt index=999"), 2, "index=999");
    expect_exit(&mut opsel("devices --device-opt index=-1"), 2, "index=-1");
}

#[test]
fn the_device_opens_once_at_a_time_and_its_tensors_may_outlive_it() {
    let _turn = take_turn();
    let ones = HostTensor::from_f32(Shape::new(1, 2), vec![1.0; 2]).unwrap();
    let first = open();
    let old = first.upload(&ones).unwrap();
    let refusal = Context::open(&ContextOptions::new("tenstorrent")).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable, "{refusal}");
    first.close().unwrap();

    let second = open();
    let new = second.upload(&ones).unwrap();
    drop((first, old));
    assert_eq!(second.download(&new).unwrap().shape(), ones.shape());
}

#[test]
fn only_the_listed_architectures_run_unasked() {
    let listed = report(&mut opsel("devices"))["devices"][0]["architectures"].take();
    assert!(listed.as_array().unwrap().contains(&json!("MistralForCausalLM")), "{listed}");
    let _turn = take_turn();
    let (context, options) = (open(), EngineOptions::default());
    assert!(options.check(&context, "MixtralForCausalLM").unwrap_err().to_string().contains("--allow-unlisted"));
    options.allow_unlisted(true).check(&context, "MixtralForCausalLM").unwrap();
}
