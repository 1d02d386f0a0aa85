//! What a checkpoint says about itself.

use serde_json::json;

use crate::{fixture, fixture_config, fixture_weights, in_memory, json, with};

#[test]
fn the_hash_of_the_weights_is_the_oracles() {
    for name in ["tiny-mistral", "tiny-mistral-4bit", "tiny-qwen3", "tiny-mistral-32-layers"] {
        let goldens = json(&format!("goldens/{name}/goldens.json"));
        assert_eq!(fixture(name).weights_sha256(), goldens["provenance"]["weights_sha256"], "{name}");
    }
}

#[test]
fn a_model_is_the_same_in_any_spelling_but_not_with_another_meaning() {
    let checkpoint = fixture("tiny-mistral");
    let is_same = |changes| checkpoint.is_same_model(&with(fixture_config("tiny-mistral"), changes));
    assert!(is_same(json!({"architectures": null, "unknown": [1], "torch_dtype": "float32"})));
    assert!(is_same(json!({"rope_theta": null, "rope_parameters": {"rope_type": "default", "rope_theta": 10000}})));
    assert!(!is_same(json!({"sliding_window": 9})));
    assert!(!is_same(json!({"rms_norm_eps": 1e-6})));
    assert!(!is_same(json!({"rope_scaling": {"type": "linear", "factor": 2}})));
    assert!(!is_same(json!({"hidden_act": "gelu"})));
    assert!(!checkpoint.is_same_model(&json!([])));
}

#[test]
fn whole_layers_may_go_unused_but_not_parts_of_one() {
    let weights = fixture_weights("tiny-qwen3");
    let open = |changes| in_memory(&with(fixture_config("tiny-qwen3"), changes), weights);
    assert_eq!(open(json!({"num_hidden_layers": 1})).unwrap().spec().kv_layers.len(), 1);
    let error = open(json!({"architectures": ["LlamaForCausalLM"]})).unwrap_err().to_string();
    assert!(error.contains("model.layers.0.self_attn.k_norm.weight is stored"), "{error}");
}
