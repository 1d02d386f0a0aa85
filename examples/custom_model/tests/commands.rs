//! The example's binary has every command for its own models and op. Expected values are `transformers`' goldens.

use std::process::Command;

use serde_json::Value;

/// The exit code and the JSON document of a command.
fn opsel(arguments: &str) -> (i32, Value) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_custom-model"));
    command.current_dir(env!("CARGO_MANIFEST_DIR")).args(arguments.split(' ')).arg("--json");
    let output = command.output().unwrap();
    (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn run_gives_the_tokens_of_transformers_with_the_provider_or_by_fallback() {
    let goldens: Value = serde_json::from_str(include_str!("../goldens-arcee/goldens.json")).unwrap();
    let golden = &goldens["prompts"][0];
    let ids = golden["prompt_ids"].to_string();
    let run = format!("run tiny-arcee --max-tokens 16 --ignore-eos --prompt-ids {}", ids.trim_matches(['[', ']']));
    for (flag, provider, count) in
        [("--strict", "row-by-row", "selections"), ("--disable=row-by-row", "host", "fallbacks")]
    {
        let (exit, report) = opsel(&format!("{run} {flag}"));
        assert_eq!((exit, &report["outputs"][0]["token_ids"]), (0, &golden["token_ids"]));
        let mut rows = report["stats"]["ops"].as_array().unwrap().iter();
        assert_eq!(rows.find(|row| row["op"] == "SquaredRelu" && row["provider"] == provider).unwrap()[count], 16 * 2);
    }
}

#[test]
fn both_models_pass_the_gate_with_a_backend_proof_on_either_rope_path() {
    for model in ["tiny-stablelm --goldens goldens", "tiny-arcee --goldens goldens-arcee"] {
        for rope in ["cache", "direct"] {
            let (exit, report) = opsel(&format!("gate {model} --rope {rope}"));
            assert_eq!(exit, 0, "{report}");
            assert_eq!((&report["verdict"], &report["oracle"]), (&"pass".into(), &"transformers".into()));
            assert_eq!(report["proof"]["holds"], true);
        }
        assert_eq!(opsel(&format!("diff {model}")).0, 0);
    }
}

#[test]
fn each_module_agrees_with_transformers() {
    let (exit, report) = opsel("diff tiny-stablelm --goldens goldens");
    assert_eq!((exit, &report["first_wrong"]), (0, &Value::Null), "{report}");
    assert!(report["modules"].as_array().unwrap().iter().any(|module| module["op"] == "LayerNorm"));
}

#[test]
fn a_mixer_with_a_weight_and_a_state_runs_inside_the_built_in_decoder() {
    const MODEL: &str = "../../fixtures/tiny-lfm2 --goldens ../../goldens/tiny-lfm2";
    let (exit, report) = opsel(&format!("gate {MODEL}"));
    assert_eq!((exit, &report["proof"]["holds"]), (0, &true.into()), "{report}");
    assert!(report["stats"]["ops"].as_array().unwrap().iter().any(|row| row["op"] == "GatedConv"), "{report}");
    let (exit, report) = opsel("conform --op GatedConv");
    assert_eq!((exit, &report["passed"], &report["failed"]), (0, &2.into(), &0.into()), "{report}");
}

#[test]
fn the_proof_fails_without_the_provider() {
    let (exit, report) = opsel("gate tiny-arcee --goldens goldens-arcee --disable row-by-row");
    assert_eq!((exit, &report["proof"]["holds"]), (1, &false.into()));
}

#[test]
fn the_provider_conforms_to_the_reference() {
    let (exit, report) = opsel("conform --op SquaredRelu");
    assert_eq!((exit, &report["passed"], &report["failed"]), (0, &3.into(), &0.into()));
}
