//! The configs of the families whose layers are not Llama's: their defaults, published spellings and refusals.

use opsel::models::Checkpoint;
use serde_json::{Map, Value, json};

use crate::form::{CONFIG, Form};

/// A fixture, with `edit` made to the config of its text model.
pub fn edited(fixture: &str, edit: impl FnOnce(&mut Map<String, Value>)) -> Form {
    Form::of(fixture).edit_json(CONFIG, |config| match config.get_mut("text_config") {
        Some(text) => edit(text.as_object_mut().unwrap()),
        None => edit(config),
    })
}

pub fn with_fields(fixture: &str, fields: Value) -> Form {
    edited(fixture, |config| config.extend(fields.as_object().unwrap().clone()))
}

/// Whether the fixture means the same without the keys `gone` and with `fields`.
fn is_same(fixture: &str, gone: &str, fields: Value) -> bool {
    let form = edited(fixture, |config| {
        gone.split_whitespace().for_each(|key| assert!(config.remove(key).is_some(), "{fixture} has no {key}"));
        config.extend(fields.as_object().unwrap().clone());
    });
    Checkpoint::open(format!("fixtures/tiny-{fixture}")).unwrap().is_same_model(&form.json(CONFIG).into())
}

/// `save_pretrained` wrote these keys from the defaults of each config class.
#[test]
fn keys_that_hold_the_defaults_of_a_config_class_may_be_left_out() {
    for (fixture, keys) in [
        ("granite", "architectures attention_bias hidden_act rms_norm_eps rope_parameters tie_word_embeddings"),
        ("smollm3", "architectures layer_types no_rope_layers rms_norm_eps rope_parameters tie_word_embeddings"),
        ("olmo2", "architectures rms_norm_eps rope_parameters tie_word_embeddings"),
        ("olmo3", "architectures rms_norm_eps tie_word_embeddings"),
        ("ministral3", "architectures rms_norm_eps sliding_window tie_word_embeddings"),
        ("mistral3", "model_type rms_norm_eps rope_parameters"),
        ("gemma2", "architectures hidden_activation layer_types rms_norm_eps rope_parameters tie_word_embeddings"),
        ("gemma4", "attention_k_eq_v hidden_activation rms_norm_eps rope_parameters tie_word_embeddings"),
        ("gemma4-moe", "architectures num_kv_shared_layers rope_parameters tie_word_embeddings use_double_wide_mlp"),
        ("gpt-oss", "architectures attention_bias layer_types rms_norm_eps swiglu_alpha tie_word_embeddings"),
        ("deepseek-v3", "architectures n_shared_experts norm_topk_prob rms_norm_eps rope_interleave"),
        ("glm4-moe", "architectures n_group topk_group rms_norm_eps rope_parameters"),
        ("lfm2", "architectures block_auto_adjust_ff_dim block_ffn_dim_multiplier conv_L_cache layer_types norm_eps"),
        ("lfm2", "conv_bias rope_parameters tie_word_embeddings"),
        ("qwen3.5", "linear_conv_kernel_dim rms_norm_eps rope_parameters tie_word_embeddings"),
        ("qwen3.5-moe", "architectures linear_conv_kernel_dim rope_parameters"),
        ("qwen3-next", "architectures decoder_sparse_step norm_topk_prob rope_parameters"),
    ] {
        assert!(is_same(fixture, keys, json!({})), "{fixture}");
    }
}

#[test]
fn the_spellings_of_published_configs_mean_the_same() {
    let yarn = json!({"rope_type": "yarn", "factor": 64, "original_max_position_embeddings": 32});
    let of_deepseek = json!({
        "rope_scaling": {
            "type": "yarn", "factor": 64, "original_max_position_embeddings": 32, "mscale": 1, "mscale_all_dim": 0.5,
        },
        "rope_theta": 10_000, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1,
        "model_type": "kimi_k2",
    });
    let of_qwen = json!({
        "full_attention_interval": 2, "attn_output_gate": true, "mlp_only_layers": [],
        "rope_parameters": {"rope_type": "default", "mrope_interleaved": true, "mrope_section": [2, 1, 1]},
    });
    let of_gemma = json!({"global_head_dim": 64, "num_global_key_value_heads": 1});
    for (fixture, gone, fields) in [
        ("olmo3", "rope_parameters", json!({"rope_scaling": yarn, "rope_theta": 500_000})),
        ("deepseek-v3", "rope_parameters", of_deepseek),
        ("qwen3.5", "layer_types", of_qwen.clone()),
        ("qwen3.5-moe", "layer_types", of_qwen),
        ("gemma4-moe", "per_layer_config", of_gemma),
        // With a projection of values, global layers have as many heads as the others.
        ("gemma4", "per_layer_config", json!({"global_head_dim": 64, "num_global_key_value_heads": 2})),
        ("gemma4", "", json!({"use_bidirectional_attention": "vision"})),
        ("gemma4-moe", "", json!({"layer_types": ["sliding_attention", "sliding_attention"]})),
        ("lfm2", "full_attn_idxs", json!({"block_ff_dim": 130, "intermediate_size": 96, "tie_embedding": true})),
        ("lfm2", "", json!({"intermediate_size": 96, "block_auto_adjust_ff_dim": false})),
        ("lfm2", "", json!({"intermediate_size": 145, "block_ffn_dim_multiplier": null})),
    ] {
        assert!(is_same(fixture, gone, fields.clone()), "{fixture}: {fields}");
    }
}

#[test]
fn the_unified_gemma_is_one_with_no_inputs_for_each_layer_and_no_mixture() {
    let plain = Form::of("gemma4-moe").set(json!({"enable_moe_block": false})).edit_tensors(|tensors| {
        tensors.retain(|name, _| !["router", "experts", "layernorm_"].iter().any(|part| name.contains(part)));
    });
    let mut text = plain.json(CONFIG);
    text.remove("hidden_size_per_layer_input");
    let unified = json!({"architectures": ["Gemma4UnifiedForConditionalGeneration"], "text_config": text});
    assert!(Checkpoint::open(plain.folder()).unwrap().is_same_model(&unified));
    let mixture = Form::of("gemma4-moe").set(json!({"architectures": ["Gemma4UnifiedForCausalLM"]}));
    mixture.assert_refused(&["enable_moe_block"]);
}

#[test]
fn a_change_to_any_kind_of_layer_makes_another_model() {
    for (fixture, fields) in [
        ("granite", json!({"residual_multiplier": 0.5})),
        ("smollm3", json!({"no_rope_layers": [0, 1]})),
        ("gemma2", json!({"attn_logit_softcapping": null})),
        ("gemma4", json!({"num_kv_shared_layers": 1})),
        ("gpt-oss", json!({"swiglu_limit": 2})),
        ("deepseek-v3", json!({"routed_scaling_factor": 2})),
        ("deepseek-v3", json!({"rope_interleave": null})),
        ("lfm2", json!({"conv_L_cache": 4})),
        ("qwen3.5", json!({"linear_num_key_heads": 1})),
    ] {
        assert!(!is_same(fixture, "", fields.clone()), "{fixture}: {fields}");
    }
}

#[test]
fn a_setting_that_is_not_implemented_is_refused_by_name() {
    let scaled_queries = json!({"rope_type": "default", "llama_4_scaling_beta": 0.1});
    for (fixture, key, value, named) in [
        ("llama", "rope_parameters", scaled_queries.clone(), "llama_4_scaling_beta"),
        ("mistral3", "rope_parameters", scaled_queries.clone(), "llama_4_scaling_beta"),
        ("deepseek-v3", "rope_parameters", scaled_queries, "llama_4_scaling_beta"),
        ("ministral3", "rope_parameters", json!({"rope_type": "default"}), "llama_4_scaling_beta"),
        ("ministral3", "layer_types", json!(["full_attention", "full_attention"]), ""),
        ("mistral3", "model_type", json!("mistral4"), ""),
        ("granite", "logits_scaling", json!(0), ""),
        ("smollm3", "no_rope_layers", json!([1]), ""),
        ("olmo2", "clip_qkv", json!(8), ""),
        ("olmo3", "rope_theta", json!(10_000), ""),
        ("gemma2", "use_bidirectional_attention", json!(true), ""),
        ("gemma4", "use_bidirectional_attention", json!("all"), ""),
        ("gemma4", "attn_logit_softcapping", json!(50), ""),
        ("gemma4", "num_kv_shared_layers", json!(3), ""),
        ("gemma4", "num_kv_shared_layers", json!(9), ""),
        ("gemma4", "vocab_size_per_layer_input", json!(100), ""),
        ("gemma4", "hidden_activation", json!("silu"), ""),
        ("gemma4", "per_layer_config", json!({"1": {"sliding_window": 4}}), "1.sliding_window"),
        ("gemma4", "per_layer_config", json!({"last": {"head_dim": 64}}), "last"),
        ("gemma4-moe", "top_k_experts", json!(5), ""),
        ("deepseek-v3", "scoring_func", json!("softmax"), ""),
        ("deepseek-v3", "topk_method", json!("greedy"), ""),
        ("deepseek-v3", "moe_layer_freq", json!(2), ""),
        ("deepseek-v3", "n_group", json!(3), ""),
        ("deepseek-v3", "topk_group", json!(1), ""),
        ("deepseek-v3", "qk_rope_head_dim", json!(15), ""),
        ("deepseek-v3", "layer_types", json!(["full_attention", "conv"]), ""),
        ("lfm2", "conv_L_cache", json!(1), ""),
        ("lfm2", "block_use_swiglu", json!(false), ""),
        ("lfm2", "layer_types", json!(["conv", "linear_attention", "conv"]), ""),
        ("qwen3.5", "attn_output_gate", json!(false), ""),
        ("qwen3.5", "output_gate_type", json!("sigmoid"), ""),
        ("qwen3.5", "hidden_act", json!("gelu"), ""),
        ("qwen3.5", "linear_num_value_heads", json!(3), ""),
        ("qwen3.5-moe", "norm_topk_prob", json!(false), ""),
    ] {
        with_fields(fixture, json!({key: value})).assert_refused(&[CONFIG, key, named]);
    }
}

#[test]
fn a_wrapper_takes_its_stop_token_from_its_text_model() {
    let form = with_fields("qwen3.5", json!({"eos_token_id": 77})).delete("generation_config.json");
    assert_eq!(Checkpoint::open(form.folder()).unwrap().stop_tokens(), [77]);
}

#[test]
fn recurrent_and_latent_layers_declare_their_small_memories() {
    let spec = |fixture: &str| Checkpoint::open(format!("fixtures/tiny-{fixture}")).unwrap().spec().clone();
    let (qwen, deepseek) = (spec("qwen3.5"), spec("deepseek-v3"));
    // Three past tokens of 160 channels, and a matrix of 16 by 24 for each of 4 heads.
    let states: Vec<_> = qwen.state_layers.iter().map(|shape| shape.elements()).collect();
    assert_eq!((qwen.kv_layers.len(), states), (1, [3 * 160, 4 * 16 * 24].repeat(2)));
    // A latent of 32 and a key of 16, whatever the number of heads.
    assert_eq!(Vec::from_iter(deepseek.kv_layers.iter().map(|kv| 2 * kv.kv_heads * kv.head_dim)), [48, 48]);
    assert_eq!(spec("gemma4").kv_layers.len(), 2);
}
