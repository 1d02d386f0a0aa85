//! `--export` and `--from`.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::{failures, json, rerun, text};

fn floats(folder: &Path, name: &str) -> Vec<f32> {
    let file = fs::read(folder.join("call.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let tensor = tensors.tensor(name).unwrap();
    let width = tensor.dtype().bitsize() / 8;
    let widen = |bytes: &[u8]| f32::from_le_bytes([&[0; 4][width..], bytes].concat().try_into().unwrap());
    tensor.data().chunks(width).map(widen).collect()
}

#[test]
fn the_files_hold_the_arguments_and_both_results() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("a $(folder)");
    let (_, said) = text("wrong:SiluAndMul", &["conform", "--op", "SiluAndMul", "--export", folder.to_str().unwrap()]);
    assert_eq!(rerun(&said.lines().last().into()), Some(1), "{said}");
    let description: Value = serde_json::from_slice(&fs::read(folder.join("call.json")).unwrap()).unwrap();
    assert_eq!((&description["version"], &description["op"]), (&1.into(), &"SiluAndMul".into()));
    let [gate, up, expected, found] = ["gate", "up", "expected.0", "found.0"].map(|name| floats(&folder, name));
    assert!(!gate.is_empty());
    for (index, gate) in gate.into_iter().enumerate() {
        let right = gate * up[index] / (1.0 + (-gate).exp());
        assert!((expected[index] - right).abs() <= 1e-5 * right.abs());
        assert!((found[index] - 0.9 * right).abs() <= 0.01 * right.abs());
    }
    let again = json("wrong:SiluAndMul", &["conform", "--from", folder.to_str().unwrap()]);
    assert_eq!(rerun(&failures(&again)[0]["rerun"]), Some(1));
}

#[test]
fn a_call_of_a_model_fails_again_without_the_model_and_passes_once_it_is_fixed() {
    let wrong = ["Embedding", "Matmul", "PagedAttention", "RopeFromCache", "GatherRows", "AddNorm", "Projections"];
    let faults =
        wrong.map(|op| format!("wrong:{op}")).into_iter().chain(["cached-by-shape:ReshapeAndCache".to_owned()]);
    for fault in faults {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().to_str().unwrap();
        let report = json(&fault, &["diff", "../../fixtures/tiny-mistral-4bit", "--export", folder]);
        assert_eq!(report["exported"], folder, "{report}");
        assert_eq!(json("", &["conform", "--from", folder])["verdict"], "pass", "{fault}");
        // A mistake that needs an earlier call is not in the files.
        if fault.starts_with("wrong") {
            let again = json(&fault, &["conform", "--from", folder]);
            assert_eq!(failures(&again)[0]["worst"]["place"], report["first_wrong"]["place"], "{fault}");
        }
    }
}

#[test]
fn a_damaged_export_is_bad_input() {
    let scratch = tempfile::tempdir().unwrap();
    let (folder, description) = (scratch.path().to_str().unwrap(), scratch.path().join("call.json"));
    json("wrong:RmsNorm", &["conform", "--op", "RmsNorm", "--export", folder]);
    let whole = fs::read_to_string(&description).unwrap();
    let refusal = |content: String| {
        fs::write(&description, content).unwrap();
        let (code, message) = text("", &["conform", "--from", folder]);
        assert_eq!(code, 2, "{message}");
        message
    };
    assert!(refusal(whole.replace("\"version\": 1", "\"version\": 2")).contains("format version 2"));
    assert!(refusal(whole.replace("\"epsilon\"", "\"other\"")).contains("`epsilon`"));
    assert!(refusal(whole.replace("\"RmsNorm\"", "\"Nothing\"")).contains("Nothing"));
    fs::write(scratch.path().join("call.safetensors"), "<html>").unwrap();
    assert!(refusal(whole).contains("call.safetensors"));
}
