use serde_json::json;

use crate::{opsel, total};

#[test]
fn with_no_model_it_gates_the_embedded_mistral() {
    let ran = opsel("gate").exits(0).says("MistralForCausalLM").says("oracle: transformers");
    ran.says("16 of 16 (16 strict, 0 near-tie, 0 divergent)")
        .says("largest gap")
        .says("backend proof: holds")
        .says("PASS");
}

#[test]
fn the_model_of_odd_sizes_is_embedded_too() {
    opsel("gate embedded:tiny-odd").exits(0).says("LlamaForCausalLM").says("oracle: transformers");
    opsel("diff embedded:tiny-odd").exits(0);
    opsel("gate embedded:tiny").exits(2).says("embedded:tiny-mistral and embedded:tiny-odd");
}

#[test]
fn every_fixture_passes_on_both_rope_paths() {
    for name in ["mistral", "mistral-no-window", "mistral-4bit", "llama", "qwen3"] {
        for (rope, used, unused) in [("cache", "RopeFromCache", "RopeNeox"), ("direct", "RopeNeox", "RopeFromCache")] {
            let line = format!("gate fixtures/tiny-{name} --goldens goldens/tiny-{name} --rope {rope} --json");
            let report = opsel(&line).exits(0).json();
            assert_eq!((&report["verdict"], &report["proof"]["holds"]), (&json!("pass"), &json!(true)));
            assert_eq!(report["precision"], if name.ends_with("4bit") { "reduced" } else { "full" });
            // Queries and keys, in 2 layers, for 256 passes.
            assert_eq!([used, unused].map(|op| total(&report, op, "/selections")), [1024, 0]);
        }
    }
}

#[test]
fn every_gguf_type_passes_packed_on_the_cpu_and_exactly_on_the_reference() {
    for (device, precision) in [("cpu", "reduced"), ("reference", "full")] {
        let line = format!("gate fixtures/tiny-llama.gguf --goldens goldens/tiny-llama-gguf --device {device} --json");
        let report = opsel(&line).exits(0).json();
        assert_eq!((&report["verdict"], &report["precision"]), (&json!("pass"), &json!(precision)));
    }
}

#[test]
fn every_family_passes_with_the_calls_that_it_needs() {
    for (name, op, per_pass) in [
        ("odd", "Matmul", 15),
        ("qwen2", "Add", 10),
        ("gemma3", "RmsNorm", 13),
        ("phi3", "RopePartial", 4),
        ("ministral", "PagedAttention", 2),
        ("gpt2", "PositionEmbedding", 1),
        ("gpt-neox", "LayerNorm", 5),
        ("mixtral", "ExpertMatmul", 6),
        ("qwen3-moe", "RouteExperts", 1),
    ] {
        let model = format!("fixtures/tiny-{name} --goldens goldens/tiny-{name}");
        for flags in ["--rope cache", "--rope direct --no-fuse"] {
            let report = opsel(&format!("gate {model} {flags} --json")).exits(0).json();
            assert_eq!((&report["precision"], &report["proof"]["holds"]), (&json!("full"), &json!(true)));
            assert_eq!(total(&report, op, "/selections"), 256 * per_pass, "{name}");
            // Only the family that asks for it has keys and values in f32.
            let mut errors = report["results"].as_array().unwrap().iter().map(|it| &it["max_logprob_error_nats"]);
            assert_eq!(errors.all(|error| error.as_f64().unwrap() < 1e-4), name == "gpt-neox", "{name}");
        }
        opsel(&format!("diff {model}")).exits(0);
    }
}

#[test]
fn the_counts_of_32_layers_are_exact() {
    let report = opsel("gate fixtures/tiny-mistral-32-layers --goldens goldens/tiny-mistral-32-layers --json");
    let report = report.exits(0).json();
    assert_eq!(total(&report, "PagedAttention", "/selections"), 8192);
    assert_eq!(total(&report, "Matmul", "/sites/lm_head"), 256);
    assert_eq!(total(&report, "Matmul", "/sites/layers.31.q_proj"), 256);
}

#[test]
fn without_goldens_the_report_says_that_wiring_is_unchecked() {
    opsel("gate fixtures/tiny-llama").exits(0).says("not the model's wiring");
    assert_eq!(opsel("gate fixtures/tiny-mistral-32-layers --json").exits(0).json()["oracle"], "reference");
}

#[test]
fn the_reference_is_gated_by_goldens_but_not_by_itself() {
    opsel("gate --device reference").exits(0);
    assert_eq!(opsel("gate fixtures/tiny-llama --device reference --json").exits(3).json()["verdict"], "not_gated");
    opsel("conform --device reference").exits(3).says("compared with itself");
    opsel("diff --device reference").exits(3).says("compared with itself");
}
