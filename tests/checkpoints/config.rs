//! The spellings of `config.json`, and the defaults for what it leaves out.

use serde_json::{Value, json};

use crate::expected::{FULL, case};
use crate::form::{CONFIG, Form};

const FAMILIES: [&str; 3] = ["llama", "mistral", "qwen3"];

#[test]
fn each_family_matches_transformers_on_the_cpu_and_the_reference() {
    for name in ["llama", "mistral", "mistral-no-window", "qwen3"] {
        let form = Form::of(name);
        for device in ["cpu", "reference"] {
            case(name).check(form.run().args(&["--device", device, "--strict"]), FULL);
        }
    }
}

#[test]
fn model_type_names_the_family_when_architectures_is_absent() {
    for family in FAMILIES {
        Form::of(family).unset("architectures").assert_gives(family);
        Form::of(family).set(json!({"architectures": null})).assert_gives(family);
    }
}

#[test]
fn an_architecture_may_be_in_any_letter_case_but_is_never_a_prefix() {
    let named = |name| Form::of("llama").set(json!({"architectures": [name]}));
    named("LLaMAForCausalLM").assert_gives("llama");
    named("llamaforcausallmeagle").assert_refused(&["llamaforcausallmeagle"]);
}

#[test]
fn a_qwen3_window_that_is_switched_off_has_no_effect() {
    let form = Form::of("qwen3").set(json!({"sliding_window": 8, "use_sliding_window": false, "max_window_layers": 0}));
    form.assert_gives("qwen3");
    form.unset("use_sliding_window").assert_gives("qwen3");
}

#[test]
fn head_dim_is_derived_when_absent_or_null() {
    for (family, heads, kv_heads, head_dim) in [("llama", 4, 2, 32), ("mistral", 4, 2, 32), ("qwen3", 2, 1, 128)] {
        let name = format!("{family}-heads-{heads}-{kv_heads}-{head_dim}");
        let form = Form::of(family).with_heads(heads, kv_heads, head_dim).set(json!({"head_dim": null}));
        form.assert_gives(&name);
        form.unset("head_dim").assert_gives(&name);
    }
}

#[test]
fn absent_kv_heads_take_the_default_of_the_family() {
    for (family, heads, kv_heads, head_dim) in [("llama", 4, 4, 64), ("mistral", 16, 8, 16), ("qwen3", 64, 32, 16)] {
        let form = Form::of(family).with_heads(heads, kv_heads, head_dim).unset("num_key_value_heads");
        form.assert_gives(&format!("{family}-heads-{heads}-{kv_heads}-{head_dim}"));
    }
}

#[test]
fn null_kv_heads_equal_the_attention_heads() {
    for family in FAMILIES {
        let form = Form::of(family).with_heads(4, 4, 64).set(json!({"num_key_value_heads": null}));
        form.assert_gives(&format!("{family}-heads-4-4-64"));
    }
}

#[test]
fn the_tensors_decide_the_dtype_whatever_the_config_says() {
    for fields in [
        json!({}),
        json!({"torch_dtype": "float16"}),
        json!({"dtype": "float32"}),
        json!({"torch_dtype": "float32", "dtype": "float16"}),
    ] {
        Form::of("llama").unset("torch_dtype").set(fields).assert_gives("llama");
    }
}

#[test]
fn unknown_keys_have_no_effect() {
    let fields = json!({
        "_name_or_path": "somewhere/else",
        "auto_map": {"AutoModelForCausalLM": "modeling_custom.Custom"},
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
        "is_llama_config": true,
        "notes": ["größer", 1.5, null],
    });
    Form::of("llama").set(fields).assert_gives("llama");
}

#[test]
fn fields_that_spell_out_the_plain_decoder_have_no_effect() {
    let fields = json!({
        "attention_bias": false,
        "mlp_bias": false,
        "attention_dropout": 0.1,
        "partial_rotary_factor": 1.0,
        "pretraining_tp": 1,
        "rope_scaling": null,
        "sliding_window": null,
        "layer_types": ["full_attention", "full_attention"],
    });
    for family in ["llama", "qwen3"] {
        Form::of(family).set(fields.clone()).assert_gives(family);
    }
}

#[test]
fn crlf_a_byte_order_mark_and_utf_16_have_no_effect() {
    let form = Form::of("mistral").edit_text(CONFIG, |text| text.replace('\n', "\r\n"));
    form.assert_gives("mistral");
    let form = form.edit_text(CONFIG, |text| format!("\u{feff}{text}"));
    form.assert_gives("mistral");
    let text = String::from_utf8(form.read(CONFIG)).unwrap();
    form.write(CONFIG, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).assert_gives("mistral");
}

#[test]
fn generation_stops_at_an_eos_from_either_file() {
    let expected = case("mistral");
    let tokens = &expected.token_ids;
    let (early, late) = (tokens[1], tokens[3]);
    assert!(tokens[0] != early && !tokens[..3].contains(&late) && !tokens.contains(&2));

    for (in_config, in_generation_config, length) in [
        (json!(late), None, 4),
        (json!([2, late]), None, 4),
        (json!(2), Some(json!(late)), 4),
        (Value::Null, Some(json!([2, late])), 4),
        (json!(early), Some(json!([2, late])), 2),
        (json!([2, late]), Some(json!(early)), 2),
    ] {
        let mut form = Form::of("mistral").set(json!({"eos_token_id": in_config}));
        if let Some(eos) = in_generation_config {
            form = form.write("generation_config.json", json!({"eos_token_id": eos}).to_string());
        }
        let run = || form.run().prompt_ids(&expected.prompt_ids).args(&["--max-tokens", "6"]);
        let stopped = run().output();
        assert_eq!((&stopped.token_ids[..], &*stopped.finish_reason), (&tokens[..length], "stop"));
        let whole = run().args(&["--ignore-eos"]).output();
        assert_eq!((&whole.token_ids, &*whole.finish_reason), (tokens, "length"));
    }
}

#[test]
fn greedy_decoding_applies_the_checkpoints_repetition_penalty_unless_a_flag_says_otherwise() {
    // What transformers generates from this prompt, with penalties of 1 and 1.1.
    let prompt = [1, 17, 203, 88, 45, 260, 9, 131, 77, 300, 52, 14, 199, 64];
    let plain = [133, 166, 190, 115, 263, 50, 5, 117, 190, 115, 190, 281, 82, 166, 190, 190];
    let penalised = [133, 166, 190, 115, 263, 50, 5, 117, 286, 103, 79, 190, 146, 281, 190, 79];
    let form = Form::of("qwen2").write("generation_config.json", r#"{"repetition_penalty": 1.1}"#);
    let run = || form.run().prompt_ids(&prompt).args(&["--max-tokens", "16"]);
    assert_eq!(run().output().token_ids, penalised);
    assert_eq!(run().args(&["--repetition-penalty", "1"]).output().token_ids, plain);
}

#[test]
fn numbers_that_only_python_writes_are_allowed_where_they_have_no_effect() {
    let extras =
        r#"{"loss": NaN, "bounds": [-Infinity, {"high": Infinity}], "limit": 1000000000000000019884624838656,"#;
    let with_extras = |text: &str| text.replacen('{', extras, 1);
    let form = Form::of("mistral").write("generation_config.json", r#"{"max_time": Infinity}"#);
    let form = form.edit_text(CONFIG, with_extras).edit_text("tokenizer_config.json", with_extras);
    form.assert_gives("mistral");
    let chat = case("mistral-chat");
    assert_eq!(form.run().args(&["--chat", "--prompt", &chat.prompt]).steps(1).output().prompt_ids, chat.prompt_ids);

    for key in ["rms_norm_eps", "sliding_window", "eos_token_id"] {
        let form = Form::of("mistral").set(json!({key: "?"})).edit_text(CONFIG, |text| text.replace("\"?\"", "NaN"));
        form.assert_refused(&[key, "NaN"]);
    }
}
