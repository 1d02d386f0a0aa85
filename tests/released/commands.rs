//! The released examples' commands keep their exit codes.

use std::process::Command;

#[track_caller]
fn exits(program: &str, line: &str, code: i32, says: &str) {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/custom_model");
    let output = Command::new(program).current_dir(folder).args(line.split(' ')).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.code() == Some(code) && text.contains(says), "{line}: {}\n{text}", output.status);
}

#[test]
fn the_toy_backend() {
    let toy =
        |line: &str, code, says| exits(env!("CARGO_BIN_EXE_released-toy"), &format!("{line} --device toy"), code, says);
    toy("conform --op Add", 0, "0 failed, 2 declined\n");
    toy("conform --op Matmul --case bf16-n31-k33", 0, "PASS");
    toy("diff", 0, "PASS");
    toy("gate", 1, "prompts passed: 16 of 16");
    toy("gate --disable toy", 1, "missing on the device: Add, Embedding, GatherRows, GreedyArgmax, Matmul, Paged");
    toy("run tiny-stablelm --prompt-ids 1", 2, "StableLm");
    toy("run ../../fixtures/tiny-llama --prompt-ids 1,2 --max-tokens 2", 0, "falls back");
}

#[test]
fn the_custom_model_whose_op_has_a_built_in_name() {
    let model = |line: &str, code, says| exits(env!("CARGO_BIN_EXE_released-model"), line, code, says);
    model("run tiny-stablelm --prompt-ids 1,2 --max-tokens 2 --strict --stats", 0, "row-by-row");
    model("gate tiny-stablelm --goldens goldens", 0, "PASS");
    model("gate tiny-stablelm --goldens goldens --rope direct", 0, "PASS");
    model("gate tiny-stablelm --goldens goldens --disable row-by-row", 1, "missing on the device: LayerNorm");
    model("conform --op LayerNorm", 0, "PASS: 5 passed, 0 failed");
    model("diff tiny-stablelm", 0, "LayerNorm");
    model("diff tiny-stablelm --goldens goldens", 0, "PASS");
    model("gate ../../fixtures/tiny-gpt2 --goldens ../../goldens/tiny-gpt2", 0, "opsel::LayerNorm");
}
