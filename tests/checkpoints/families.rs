//! Each family's settings, and the older and other forms of its checkpoints.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use half::bf16;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::expected::{Case, FULL};
use crate::form::{CONFIG, Form, Tensor, Tensors};

#[derive(Deserialize)]
struct Expected {
    cases: BTreeMap<String, Case>,
    settings: BTreeMap<String, Setting>,
}

#[derive(Deserialize)]
struct Setting {
    fixture: String,
    config: Value,
    #[serde(flatten)]
    case: Case,
}

static EXPECTED: LazyLock<Expected> = LazyLock::new(|| serde_json::from_str(include_str!("families.json")).unwrap());

#[track_caller]
pub fn assert_gives(form: &Form, name: &str) {
    EXPECTED.cases[name].check(form.run().args(&["--strict"]), FULL);
}

pub fn renamed(form: Form, rename: impl Fn(&str) -> String) -> Form {
    form.edit_tensors(|tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect();
    })
}

#[test]
fn each_setting_matches_transformers_on_both_rope_paths() {
    assert_eq!(EXPECTED.settings.len(), 21);
    for (name, Setting { fixture, config, case }) in &EXPECTED.settings {
        let form = Form::of(fixture).set(config.clone());
        for rope in ["cache", "direct"] {
            println!("{name}, {rope}");
            case.check(form.run().args(&["--rope", rope, "--prefill-chunk", "16", "--strict"]), FULL);
        }
    }
}

#[test]
fn keys_that_hold_a_familys_defaults_may_be_left_out_or_null() {
    for (family, keys) in [
        ("qwen2", "architectures layer_types rms_norm_eps rope_parameters sliding_window use_sliding_window"),
        ("gemma3", "architectures hidden_activation rms_norm_eps tie_word_embeddings"),
        ("phi3", "architectures hidden_act rms_norm_eps sliding_window"),
        ("ministral", "architectures head_dim rms_norm_eps rope_parameters"),
        ("gpt2", "architectures activation_function layer_norm_epsilon scale_attn_weights tie_word_embeddings"),
        ("gpt-neox", "architectures attention_bias hidden_act layer_norm_eps rope_parameters use_parallel_residual"),
        ("mixtral", "architectures num_experts_per_tok rms_norm_eps rope_parameters sliding_window"),
        ("qwen3-moe", "architectures decoder_sparse_step norm_topk_prob rms_norm_eps use_sliding_window"),
    ] {
        assert_gives(&keys.split(' ').fold(Form::of(family), Form::unset), family);
        assert_gives(&Form::of(family).set(keys.split(' ').map(|key| (key, Value::Null)).collect()), family);
    }
}

#[test]
fn the_spellings_of_published_configs_mean_the_same() {
    let gemma = json!({
        "rope_theta": 1e6,
        "rope_local_base_freq": 100,
        "rope_scaling": {"rope_type": "linear", "factor": 8},
        "sliding_window_pattern": 2,
    });
    assert_gives(&Form::of("gemma3").unset("rope_parameters").unset("layer_types").set(gemma), "gemma3");

    let neox = || Form::of("gpt-neox").unset("rope_parameters");
    assert_gives(&neox().set(json!({"rotary_pct": 0.25, "rotary_emb_base": 10_000})), "gpt-neox");
    neox().set(json!({"rotary_pct": 0.1})).assert_refused(&["`rotary_pct` is 0.1"]);
    neox().set(json!({"rotary_emb_base": 0})).assert_refused(&["`rotary_emb_base` is 0"]);

    let factors = Form::of("phi3").json(CONFIG)["rope_parameters"].clone();
    for kind in ["longrope", "su", "yarn"] {
        let scaling =
            json!({"type": kind, "short_factor": factors["short_factor"], "long_factor": factors["long_factor"]});
        let fields = json!({"rope_scaling": scaling, "partial_rotary_factor": 0.75});
        assert_gives(&Form::of("phi3").unset("rope_parameters").set(fields), "phi3");
    }

    let moe = json!({"num_experts": 8, "decoder_sparse_step": 2, "mlp_only_layers": []});
    assert_gives(&Form::of("qwen3-moe").unset("num_local_experts").set(moe), "qwen3-moe");
    assert_gives(&Form::of("qwen2").set(json!({"architectures": ["QWen2ForCausalLM"]})), "qwen2");
}

#[test]
fn a_base_name_may_be_left_out_and_stored_masks_are_ignored() {
    let mask = || Tensor { dtype: "BOOL".to_owned(), shape: vec![1, 1, 4, 4], bytes: vec![1; 16] };
    let gpt2 = renamed(Form::of("gpt2"), |name| name.replace("transformer.", "")).put("h.1.attn.bias", mask());
    assert_gives(&gpt2, "gpt2");
    gpt2.put("h.1.attn.other", mask()).assert_refused(&["h.1.attn.other"]);
    assert_gives(&Form::of("gpt-neox").put("gpt_neox.layers.0.attention.bias", mask()), "gpt-neox");
}

#[test]
fn gemma_runs_from_beside_its_vision_tower() {
    for base in ["language_model.model.", "model.language_model."] {
        let form = renamed(Form::of("gemma3"), |name| name.replace("model.", base));
        let config = json!({"architectures": ["Gemma3ForConditionalGeneration"], "text_config": form.json(CONFIG)});
        let tower = Tensor::new("BF16", &[2], [1.0, 2.0]);
        assert_gives(
            &form.write(CONFIG, config.to_string()).put("vision_tower.post_layernorm.weight", tower),
            "gemma3",
        );
    }
}

#[test]
fn a_head_may_have_its_name_in_a_state_dict() {
    assert_gives(&renamed(Form::of("gpt-neox"), |name| name.replace("embed_out", "lm_head")), "gpt-neox");
}

#[test]
fn experts_may_be_stacked_in_two_tensors() {
    let stack = |tensors: &mut Tensors| {
        for layer in 0..2 {
            for (name, parts, rows) in [("gate_up_proj", &["w1", "w3"][..], 128), ("down_proj", &["w2"], 64)] {
                let names = (0..4).flat_map(|expert| parts.iter().map(move |part| format!("{expert}.{part}.weight")));
                let mut take = |name| tensors.remove(&format!("model.layers.{layer}.mlp.experts.{name}")).unwrap();
                let stacked = Tensor::new("BF16", &[4, rows, 64], names.flat_map(|name| take(name).values()));
                tensors.insert(format!("model.layers.{layer}.mlp.experts.{name}"), stacked);
            }
        }
    };
    let form = renamed(Form::of("mixtral"), |name| name.replace("block_sparse_moe", "mlp"));
    assert_gives(&form.edit_tensors(stack), "mixtral");
}

#[test]
fn experts_may_be_stacked_and_quantised_as_mlx_does() {
    // Each value is a level of 8 bits within its group of 32, so the log-probs hardly move.
    let quantise = |values: Vec<f32>, [experts, rows, cols]: [usize; 3]| {
        let scale = |group: &[f32]| bf16::from_f32(group.iter().fold(0.0, |top, x| x.abs().max(top)) / 126.0).to_f32();
        let levels = values.chunks(32).flat_map(|group| group.iter().map(|x| (x / scale(group) + 128.5) as u8));
        let of_groups = |factor: f32| {
            Tensor::new("BF16", &[experts, rows, cols / 32], values.chunks(32).map(|group| factor * scale(group)))
        };
        let codes = Tensor { dtype: "U32".to_owned(), shape: vec![experts, rows, cols / 4], bytes: levels.collect() };
        [("weight", codes), ("scales", of_groups(1.0)), ("biases", of_groups(-128.0))]
    };
    let form = Form::of("qwen3-moe").edit_tensors(|tensors| {
        for (name, shape) in [("gate_proj", [8, 32, 64]), ("up_proj", [8, 32, 64]), ("down_proj", [8, 64, 32])] {
            let take = |expert| tensors.remove(&format!("model.layers.1.mlp.experts.{expert}.{name}.weight")).unwrap();
            let values = (0..8).map(take).flat_map(|tensor| tensor.values()).collect();
            let parts = quantise(values, shape);
            tensors
                .extend(parts.map(|(part, tensor)| (format!("model.layers.1.mlp.switch_mlp.{name}.{part}"), tensor)));
        }
    });
    assert_gives(&form.set(json!({"quantization": {"bits": 8, "group_size": 32}})), "qwen3-moe");
}

#[test]
fn llama_may_have_biases() {
    let form = Form::of("llama").set(json!({"attention_bias": true, "mlp_bias": true})).edit_tensors(|tensors| {
        for (name, weight) in tensors.clone().iter().filter(|(name, _)| name.ends_with("_proj.weight")) {
            let column = weight.values().into_iter().step_by(weight.shape[1]);
            tensors.insert(name.replace(".weight", ".bias"), Tensor::new("BF16", &weight.shape[..1], column));
        }
    });
    assert_gives(&form, "llama-with-biases");
}

#[test]
fn scaling_sets_the_limit_on_positions() {
    let form = |scaling| Form::of("llama").set(json!({"max_position_embeddings": 48, "rope_scaling": scaling}));
    form(json!({"type": "dynamic", "factor": 2})).assert_gives("llama");
    for (scaling, limit) in [
        (json!({"type": "dynamic", "factor": 2}), "48"),
        (json!({"type": "linear", "factor": 2}), "96"),
        (json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 20}), "80"),
    ] {
        form(scaling).run().prompt_ids(&[5; 97]).steps(1).assert_refused(&[&format!("{limit} positions")]);
    }
}

#[test]
fn past_the_switch_of_longrope_each_token_is_that_of_a_fresh_pass() {
    let form = Form::of("phi3").set(json!({"original_max_position_embeddings": 8}));
    let run = |prompts: &[&[u32]], steps| {
        prompts.iter().fold(form.run(), |run, prompt| run.prompt_ids(prompt)).steps(steps).outputs()
    };
    let mut tokens = vec![5, 90, 17, 203, 44, 61];
    while tokens.len() < 14 {
        tokens.extend(&run(&[&tokens], 1)[0].token_ids);
    }
    let together = run(&[&tokens[..6], &tokens[..9]], 5);
    assert_eq!([&together[0].token_ids, &together[1].token_ids], [&tokens[6..11], &tokens[9..]]);
    let never_switching = Form::of("phi3").run().prompt_ids(&tokens[..6]).steps(8).output();
    assert_ne!(never_switching.token_ids, tokens[6..]);
}

#[test]
fn a_setting_that_a_family_lacks_is_refused_by_name() {
    let everywhere = [
        ("is_causal", json!(false)),
        ("rope_traditional", json!(true)),
        ("attention_chunk_size", json!(8)),
        ("final_logit_softcapping", json!(30)),
        ("per_layer_config", json!({"1": {"head_dim": 16}})),
        ("layer_types", json!(["full_attention", "linear_attention"])),
        ("layer_types", json!(["full_attention"])),
    ];
    let families = ["llama", "qwen2", "gemma3", "phi3", "ministral", "gpt2", "gpt-neox", "mixtral", "qwen3-moe"];
    let of_all = families.into_iter().flat_map(|family| everywhere.clone().map(|(key, value)| (family, key, value)));
    for (family, key, value) in of_all.chain([
        ("gemma3", "attn_logit_softcapping", json!(50)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "hidden_activation", json!("relu")),
        ("gemma3", "rope_scaling", json!({"rope_type": "linear", "factor": 2})),
        ("gemma3", "rope_parameters", json!({"rope_theta": 10})),
        ("gemma3", "sliding_window", Value::Null),
        ("gpt2", "add_cross_attention", json!(true)),
        ("gpt2", "scale_attn_by_inverse_layer_idx", json!(true)),
        ("gpt2", "activation_function", json!("silu")),
        ("gpt2", "rope_scaling", json!({"type": "linear", "factor": 2})),
        ("gpt2", "sliding_window", json!(8)),
        ("gpt2", "n_head", json!(3)),
        ("gpt-neox", "hidden_act", json!("relu")),
        ("llama", "layer_types", json!(["full_attention", "sliding_attention"])),
        ("llama", "query_pre_attn_scalar", json!(256)),
        ("llama", "sliding_window", json!(8)),
        ("mistral", "attention_bias", json!(true)),
        ("mistral", "sliding_window_pattern", json!(2)),
        ("mixtral", "hidden_act", json!("gelu")),
        ("mixtral", "num_experts_per_tok", json!(5)),
        ("phi3", "mlp_bias", json!(true)),
        ("qwen2", "partial_rotary_factor", json!(0.5)),
    ]) {
        Form::of(family).set(json!({key: value})).assert_refused(&[CONFIG, &format!("`{key}")]);
    }
}
