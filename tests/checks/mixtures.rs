//! Near-ties between experts, which are no fault, and mistakes in mixtures, which are.
//!
//! `tiny-mixtral-4bit` is `fixtures/tiny-mixtral` as mlx-lm quantises it to 4 bits in groups of 32, with its goldens.

use std::fs;

use serde_json::{Value, json};

use crate::model_author::{copy_of, edit};
use crate::{opsel, opsel_at, read_json};

const FOUR_BITS: &str = "tests/checks/tiny-mixtral-4bit";

#[test]
fn a_near_tie_between_experts_does_not_fail_the_gate() {
    let gate = &format!("gate {FOUR_BITS} --goldens {FOUR_BITS}");
    opsel(&format!("gate {FOUR_BITS}")).exits(0);
    opsel(&format!("diff {FOUR_BITS} --goldens {FOUR_BITS}")).exits(0);
    opsel(gate).exits(0).says("near-ties between experts").says("PASS: 16 of 16");
    let report = opsel(&format!("{gate} --json")).exits(0).json();
    let followed = report["results"].as_array().unwrap().iter().filter(|result| result["expert_near_ties"] != 0);
    assert!((1..4).contains(&followed.count()) && report["logprob_limit_nats"] == 0.25, "{report}");
}

#[test]
fn what_near_ties_do_to_other_tokens_is_excused_and_shown() {
    let (folder, mut stored) = (tempfile::tempdir().unwrap(), read_json(format!("{FOUR_BITS}/activations.json")));
    // Tokens that attend to one with other experts are off by 0.12 here, and by 0.03 without that.
    let modules = stored["modules"].as_array().unwrap();
    let attention = modules.iter().find(|it| it["name"] == "model.layers.1.self_attn.o_proj").unwrap();
    for sample in ["input", "output"].map(|side| attention[side].as_u64().unwrap() as usize) {
        stored["samples"][sample]["noise"]["reduced"] = json!(0.015);
    }
    fs::write(folder.path().join("activations.json"), stored.to_string()).unwrap();
    opsel_at(&format!("diff {FOUR_BITS} --goldens {{}}"), folder.path()).exits(0).says("excused: what follows from");
}

/// Doubles a `bf16` matrix, and lets the goldens claim the new weights.
fn doubled(name: &str) -> tempfile::TempDir {
    let folder = copy_of("tiny-mixtral");
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let [start, end] = [0, 1].map(|side| data + header[name]["data_offsets"][side].as_u64().unwrap() as usize);
    for element in bytes[start..end].as_chunks_mut().0 {
        *element = (half::bf16::from_le_bytes(*element) * half::bf16::from_f32(2.0)).to_le_bytes();
    }
    fs::write(&path, bytes).unwrap();
    let hash = opsel::models::Checkpoint::open(folder.path()).unwrap().weights_sha256();
    for file in ["goldens.json", "activations.json"] {
        edit(&folder.path().join(file), |stored| stored["provenance"]["weights_sha256"] = json!(hash));
    }
    folder
}

#[test]
fn a_mistake_in_any_one_expert_is_located() {
    for expert in 0..4 {
        let folder = doubled(&format!("model.layers.1.block_sparse_moe.experts.{expert}.w2.weight"));
        let ran = opsel_at("diff {} --goldens {}", folder.path()).exits(1);
        let place = "FAIL: layer 1, at the output of model.layers.1.mlp.experts";
        ran.says(place).says("call   MixExperts at layers.1.mix");
        // Only the reduced class excuses any row.
        opsel_at("diff {} --goldens {} --device-opt activations=bf16", folder.path()).exits(1).says(place);
    }
}

#[test]
fn a_router_that_is_unlike_the_oracles_is_no_near_tie() {
    let folder = doubled("model.layers.0.block_sparse_moe.gate.weight");
    opsel_at("gate {} --goldens {}", folder.path()).exits(1).says("the model is miswired");
}
