//! A config that is broken, or asks for what the decoder does not do, is refused with its cause.

use serde_json::json;

use crate::form::{CONFIG, Form};

const SUPPORTED: [&str; 3] = ["LlamaForCausalLM", "MistralForCausalLM", "Qwen3ForCausalLM"];

#[test]
fn a_similar_architecture_is_refused_with_the_supported_list() {
    for (family, name) in [
        ("mistral", "MistralForSequenceClassification"),
        ("qwen3", "Qwen3VLForConditionalGeneration"),
        ("llama", "LlamaForSequenceClassification"),
        ("llama", "llamaforcausal"),
    ] {
        Form::of(family).set(json!({"architectures": [name]})).assert_refused(&[&[name][..], &SUPPORTED].concat());
    }
}

#[test]
fn an_unknown_or_absent_model_type_is_refused() {
    let form = Form::of("qwen3").unset("architectures").set(json!({"model_type": "qwen3_vl"}));
    form.assert_refused(&[&["qwen3_vl"][..], &SUPPORTED].concat());
    form.unset("model_type").assert_refused(&[CONFIG, "architectures"]);
}

#[test]
fn what_the_decoder_does_not_implement_is_refused() {
    let nested_partial = json!({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}});
    for (family, fields, cause) in [
        ("llama", json!({"sliding_window": 8}), "sliding_window"),
        ("mistral", json!({"hidden_act": "relu"}), "relu"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", nested_partial, "partial_rotary_factor"),
        ("llama", json!({"rope_scaling": {"type": "axial"}}), "axial"),
        ("llama", json!({"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}), "short_factor"),
    ] {
        Form::of(family).set(fields).assert_refused(&[CONFIG, cause]);
    }
}

#[test]
fn a_field_of_the_wrong_type_or_range_is_named() {
    for (key, value) in [
        ("hidden_size", json!("128")),
        ("hidden_size", json!(0)),
        ("hidden_size", json!(127.5)),
        ("vocab_size", json!(-320)),
        ("vocab_size", json!(u64::MAX)),
        ("num_hidden_layers", json!(0)),
        ("num_attention_heads", json!(0)),
        ("num_key_value_heads", json!(3)),
        ("head_dim", json!(63)),
        ("sliding_window", json!(0)),
        ("sliding_window", json!([8, null])),
        ("rms_norm_eps", json!(-1e-5)),
        ("rope_theta", json!(0)),
        ("rope_scaling", json!("linear")),
        ("tie_word_embeddings", json!("no")),
        ("eos_token_id", json!("</s>")),
    ] {
        Form::of("mistral").set(json!({key: value})).assert_refused(&[CONFIG, key]);
    }
}

#[test]
fn a_missing_field_is_named() {
    for key in ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"] {
        Form::of("mistral").unset(key).assert_refused(&[CONFIG, key]);
    }
    Form::of("llama").set(json!({"rope_scaling": {"type": "linear"}})).assert_refused(&[CONFIG, "factor"]);
}

#[test]
fn kv_heads_are_checked_against_k_proj() {
    Form::of("llama").unset("num_key_value_heads").assert_refused(&["k_proj"]);
    Form::of("mistral").set(json!({"num_key_value_heads": 1})).assert_refused(&["k_proj"]);
}

#[test]
fn a_config_that_is_absent_or_not_a_json_object_is_refused() {
    Form::of("mistral").delete(CONFIG).assert_refused(&[CONFIG]);
    Form::of("mistral").resize(CONFIG, 200).assert_refused(&[CONFIG, "JSON"]);
    for content in ["", "[]", "<!DOCTYPE html>"] {
        Form::of("mistral").write(CONFIG, content).assert_refused(&[CONFIG, "JSON"]);
    }
    Form::of("mistral").write(CONFIG, b"{\"caf\xe9\": 1}").assert_refused(&[CONFIG, "UTF-8"]);
}

#[test]
fn a_broken_generation_config_is_refused() {
    let file = "generation_config.json";
    Form::of("mistral").write(file, "{\"eos_token_id\": [2,").assert_refused(&[file, "JSON"]);
}
