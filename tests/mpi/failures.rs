//! Jobs that must fail, and say why. One that hangs is ended by its launcher's limit, which fails its test.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use crate::job::{Ended, alone, local, split};

const GATE: &str = "gate fixtures/tiny-llama --goldens goldens/tiny-llama --tensor-parallel 2";
const RUN: &str = "run fixtures/tiny-llama --prompt-ids 1,2,3 --max-tokens 8 --tensor-parallel 2";

fn two(first: &str, second: &str) -> Ended {
    Ended::of(&mut local(&[first, second]))
}

/// A copy of `tiny-llama`, with its config and the bytes of its weights edited.
fn edited(config: impl FnOnce(&mut Value), weights: impl FnOnce(&mut Vec<u8>)) -> TempDir {
    let (folder, read) =
        (tempfile::tempdir().unwrap(), |name| fs::read(format!("fixtures/tiny-llama/{name}")).unwrap());
    let (mut json, mut bytes) = (serde_json::from_slice(&read("config.json")).unwrap(), read("model.safetensors"));
    config(&mut json);
    weights(&mut bytes);
    fs::write(folder.path().join("config.json"), json.to_string()).unwrap();
    fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    folder
}

pub fn a_lost_reduction_and_a_wrong_split_fail_the_gate() {
    let with = |first, second| two(&format!("FAULT={first} {GATE}"), &format!("FAULT={second} {GATE}"));
    split(2, "FAULT=none gate fixtures/tiny-llama --goldens goldens/tiny-llama --json").passes_on(2);
    with("sends-nothing", "sends-nothing").fails_with(&["FAIL", "bytes went to the other ranks"]);
    with("none", "keeps-its-own").fails_with(&["FAIL"]);
    with("none", "sends-nothing").fails_with(&["rank 1 is at another call"]);

    let rename = |config: &mut Value| {
        (config["architectures"], config["model_type"]) = (["OwnLlamaForCausalLM"].into(), "own_llama".into());
    };
    let own = edited(rename, |_| {});
    let gate = format!("gate {}", own.path().display());
    split(2, &format!("FAULT=none {gate} --json")).passes_on(2);
    split(2, &format!("FAULT=wrong-split {gate}")).fails_with(&["FAIL"]);
}

pub fn a_wrong_collective_on_one_rank_fails_conformance() {
    let conform = "conform --tensor-parallel 2";
    assert_eq!(split(2, "FAULT=none conform --json").json()["verdict"], "pass");
    two(&format!("FAULT=none {conform}"), &format!("FAULT=keeps-its-own {conform}"))
        .fails_with(&["AllReduce", "rank 1"]);
}

pub fn a_world_of_another_size_is_refused() {
    Ended::of(&mut local(&[GATE; 3])).fails_with(&["--tensor-parallel is 2, but MPI's world has 3"]);
    // This is also what each process finds under the launcher of another MPI.
    alone(GATE).fails_with(&["--tensor-parallel is 2, but MPI's world has 1"]);
}

pub fn ranks_that_differ_are_refused() {
    let other_model = |model: &str| two(RUN, &RUN.replace("fixtures/tiny-llama", model));
    let other_config = edited(|config| config["rms_norm_eps"] = 0.5.into(), |_| {});
    other_model(other_config.path().to_str().unwrap()).fails_with(&["differ in their checkpoint's config: rank 1"]);
    let tuned =
        edited(|_| {}, |bytes| bytes.iter_mut().rev().take(20_000).skip(1).step_by(4).for_each(|byte| *byte ^= 1));
    other_model(tuned.path().to_str().unwrap()).fails_with(&["differ in their checkpoint's weights: rank 1"]);
    other_model("./no-such-model").fails_with(&["rank 1: ", "no-such-model"]);

    two(RUN, &format!("{RUN} --rope direct")).fails_with(&["differ in --rope: rank 1 has `direct`"]);
    two(RUN, GATE).fails_with(&["the ranks differ in"]);
    two(RUN, &format!("FAULT=none {RUN}")).fails_with(&["differ in their provider of AllReduce: rank 1 has planted"]);
}

pub fn a_rank_that_is_lost_ends_the_job() {
    for (fault, said) in [
        ("panics", "panic"),
        ("dies", "rank RANK "),
        ("stalls", "rank RANK has stalled or left"),
        ("leaves", "rank RANK has left the job early"),
        ("finalises", "rank RANK has stalled or left"),
    ] {
        for rank in 0..2 {
            let mut faults = ["none"; 2];
            faults[rank] = fault;
            let [first, second] = faults.map(|fault| format!("FAULT={fault} {GATE} --rank-timeout 10"));
            two(&first, &second).fails_with(&[&said.replace("RANK", &rank.to_string())]);
        }
    }
}

pub fn a_rank_that_never_starts_ends_the_job() {
    let gate = format!("{GATE} --rank-timeout 5");
    two(&gate, &format!("FAULT=never-starts {gate}")).fails_with(&["not every rank has started after 5 s"]);
}
