//! What a backend's author sees, from no providers to two.

use std::process::Command;

use toy_backend as _;

#[test]
fn the_providers_conform() {
    let report = opsel::proof::assert_conforms("toy");
    // The two cases that add a row to every row.
    assert_eq!((report.declined, report.declined_at_real_shapes), (2, 0));
}

fn toy(arguments: &[&str]) -> (Option<i32>, String) {
    let output =
        Command::new(env!("CARGO_BIN_EXE_toy-backend")).args(arguments).args(["--device", "toy"]).output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

#[test]
fn each_provider_takes_one_op_off_the_list_of_what_is_missing() {
    let missing = |disable: &[&str]| {
        let (code, report) = toy(&[&["gate"], disable].concat());
        assert!(code == Some(1) && report.contains("prompts passed: 16 of 16"), "{report}");
        let list = report.lines().find_map(|line| line.strip_prefix("  missing on the device: ")).unwrap();
        let list: Vec<_> = list.split(", ").collect();
        (list.len(), list.contains(&"Matmul"), list.contains(&"Add"))
    };
    assert_eq!(missing(&["--disable", "toy"]), (11, true, true));
    assert_eq!(missing(&["--disable", "Add:toy"]), (10, false, true));
    assert_eq!(missing(&[]), (9, false, false));
}

#[test]
fn diff_checks_the_providers_inside_a_model() {
    let (code, report) = toy(&["diff"]);
    // 14 products and 4 sums in each of 13 passes, and the logits of 12.
    assert!(code == Some(0) && report.contains("PASS: 246 calls on the device"), "{report}");
}

#[test]
fn it_runs_a_gguf_file_though_it_has_never_heard_of_one() {
    let model = ["gate", "../../fixtures/tiny-llama.gguf", "--goldens", "../../goldens/tiny-llama-gguf"];
    let (_, report) = toy(&model);
    assert!(report.contains("prompts passed: 16 of 16"), "{report}");
    let (code, report) = toy(&["diff", model[1]]);
    assert!(code == Some(0) && report.contains("PASS: 246 calls on the device"), "{report}");
}

#[test]
fn the_device_takes_at_most_60_lines() {
    assert!(include_str!("../src/device.rs").lines().count() <= 60);
}

#[test]
#[ignore = "downloads SmolLM2"]
fn with_no_providers_it_runs_smollm2_by_fallback() {
    let (model, prompt) = ("HuggingFaceTB/SmolLM2-135M-Instruct", "The capital of France is");
    let (code, text) = toy(&["run", model, "--disable", "toy", "--prompt", prompt, "--max-tokens", "2"]);
    assert_eq!((code, text.as_str()), (Some(0), " Paris.\n"));
}
