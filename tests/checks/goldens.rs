//! What the gate makes of goldens that are wrong, and of golden pairs.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{opsel, opsel_at, read_json};

const GATE: &str = "gate fixtures/tiny-mistral --goldens {}";

fn edited(edit: impl FnOnce(&mut Value)) -> TempDir {
    let (folder, mut goldens) = (TempDir::new().unwrap(), read_json("goldens/tiny-mistral/goldens.json"));
    edit(&mut goldens);
    fs::write(folder.path().join("goldens.json"), goldens.to_string()).unwrap();
    folder
}

fn pop(list: &mut Value) {
    list.as_array_mut().unwrap().pop();
}

#[test]
fn goldens_that_are_absent_or_partial_never_pass() {
    let refused = |edit: fn(&mut Value), cause| drop(opsel_at(GATE, edited(edit).path()).exits(2).says(cause));
    refused(|goldens| pop(&mut goldens["prompts"]), "has 15 prompts");
    refused(|goldens| pop(&mut goldens["prompts"][3]["token_ids"]), "prompt 4 does not have 16");
    refused(|goldens| pop(&mut goldens["prompts"][0]["top_logprobs"][2]), "best first, at step 3");
    refused(|goldens| goldens["prompts"][0]["prompt_ids"][0] = json!(99999), "token id 99999");
    refused(|goldens| goldens["prompts"][1] = goldens["prompts"][0].clone(), "16 different prompts");
    refused(|goldens| goldens["prompts"][15]["prompt_ids"] = json!([1, 2]), "one of 300 tokens or more");
    refused(|goldens| goldens["provenance"] = json!({}), "missing field `oracle`");
    refused(|goldens| goldens["provenance"]["dtype"] = json!("bfloat16"), "expected float32");
    refused(|goldens| goldens["version"] = json!(2), "format version 2");
    opsel_at(GATE, TempDir::new().unwrap().path()).exits(2).says("goldens.json is missing");
}

#[test]
fn goldens_from_other_weights_or_another_window_never_pass() {
    opsel("gate fixtures/tiny-mistral --goldens goldens/tiny-mistral-4bit").exits(2).says("another checkpoint");
    let other_window = edited(|goldens| goldens["provenance"]["config"]["sliding_window"] = json!(9));
    opsel_at(GATE, other_window.path()).exits(2).says("its config means another model");
    let other_key = edited(|goldens| goldens["provenance"]["config"]["comment"] = json!("no effect"));
    opsel_at(GATE, other_key.path()).exits(0);
}

#[test]
fn a_log_prob_beyond_the_limit_fails_though_every_token_agrees() {
    let folder = edited(|goldens| {
        let best = &mut goldens["prompts"][6]["top_logprobs"][4][0];
        *best = json!(best.as_f64().unwrap() + 0.07);
    });
    opsel_at(GATE, folder.path()).exits(1).says("15 of 16 (16 strict").says("prompt 7 (");
}

#[test]
fn half_a_nat_parts_a_near_tie_from_a_divergence() {
    // In the last step no later one depends on the token, so the oracle's two best can trade places.
    let with_gap = |gap: f64| {
        let folder = edited(|goldens| {
            let prompt = &mut goldens["prompts"][2];
            prompt["top_ids"][15].as_array_mut().unwrap().swap(0, 1);
            prompt["token_ids"][15] = prompt["top_ids"][15][0].clone();
            prompt["top_logprobs"][15][0] = json!(prompt["top_logprobs"][15][1].as_f64().unwrap() + gap);
        });
        let report = opsel_at(&format!("{GATE} --json"), folder.path()).json();
        assert!((report["max_gap_nats"].as_f64().unwrap() - gap).abs() < 1e-4);
        assert_eq!(report["results"][2]["max_gap_step"], 16);
        ["strict", "near_tie", "divergent"].map(|field| report[field].as_u64().unwrap())
    };
    assert_eq!([with_gap(0.49), with_gap(0.51)], [[15, 1, 0], [15, 0, 1]]);
}

/// Writes 16 × 16 values as NumPy does.
fn write_npy(path: &Path, values: &[i32]) {
    let header = format!("{:<117}\n", "{'descr': '<i4', 'fortran_order': False, 'shape': (16, 16), }");
    let data: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    fs::write(path, [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), &data].concat()).unwrap();
}

#[test]
fn a_bootstrap_checks_nothing_and_its_pair_then_binds_its_own_lane() {
    let folder = edited(|_| {});
    let (folder, goldens) = (folder.path(), read_json("goldens/tiny-mistral/goldens.json"));
    opsel_at(&format!("{GATE} --bootstrap --junit {{}}/junit.xml"), folder).exits(3).says("BOOTSTRAP");
    assert!(fs::read_to_string(folder.join("junit.xml")).unwrap().contains("errors=\"1\""));

    let raw = fs::read(folder.join("our_ids_cpu.i32")).unwrap();
    let mut ids: Vec<_> = raw.as_chunks().0.iter().map(|&word| i32::from_le_bytes(word)).collect();
    let oracle = goldens["prompts"].as_array().unwrap().iter().flat_map(|p| p["token_ids"].as_array().unwrap());
    assert_eq!(json!(ids), json!(oracle.collect::<Vec<_>>()));

    let (ids_file, gaps_file) = (folder.join("our_ids_cpu.npy"), folder.join("neartie_gap_mnats_cpu.npy"));
    write_npy(&ids_file, &ids);
    opsel_at(GATE, folder).exits(2).says("needs both files");
    write_npy(&gaps_file, &[500; 256]);
    opsel_at(GATE, folder).exits(0).says("golden pair of `cpu`: holds").says("over 256 forward passes");
    write_npy(&gaps_file, &[501; 256]);
    opsel_at(GATE, folder).exits(1).says("the gap is 501 millinats");
    write_npy(&gaps_file, &[0; 255]);
    opsel_at(GATE, folder).exits(2).says("neartie_gap_mnats_cpu.npy");

    write_npy(&gaps_file, &[0; 256]);
    ids[17] += 1;
    write_npy(&ids_file, &ids);
    opsel_at(GATE, folder).exits(1).says("prompt 2, step 2: the free run gave token");
    opsel_at(&format!("{GATE} --device reference"), folder).exits(0);
}
