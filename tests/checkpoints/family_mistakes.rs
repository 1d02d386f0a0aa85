//! Each kind of layer against `transformers`, and mistakes in them, which the diff by module must locate.
//!
//! A mistake is planted by changing the checkpoint so that the right code computes what the mistaken code would, and
//! passing it off as the one that the oracle ran.

use std::fs;
use std::process::Command;

use opsel::models::{Checkpoint, EngineOptions};
use opsel::ops::{Context, ContextOptions};
use opsel::proof::{Activations, ModuleDiffReport, diff_modules};
use serde_json::{Value, json};

use crate::family_configs::with_fields;
use crate::form::{CONFIG, Form, Tensor};

const FIXTURES: &str = "granite smollm3 olmo2 olmo3 ministral3 mistral3 gemma2 gemma4 gemma4-moe gpt-oss deepseek-v3 \
                        glm4-moe lfm2 qwen3.5 qwen3.5-moe qwen3-next";

/// Compares `form` with the activations of `fixture`.
fn diff(fixture: &str, form: Form) -> ModuleDiffReport {
    let checkpoint = Checkpoint::open(form.folder()).unwrap();
    let text = fs::read_to_string(format!("goldens/tiny-{fixture}/activations.json")).unwrap();
    let mut activations: Value = serde_json::from_str(&text).unwrap();
    activations["provenance"]["config"] = form.json(CONFIG).into();
    activations["provenance"]["weights_sha256"] = checkpoint.weights_sha256().into();
    let form = form.write("activations.json", activations.to_string());
    let context = Context::open(&ContextOptions::new("cpu").threads(1)).unwrap();
    diff_modules(&context, &checkpoint, &Activations::open(form.folder()).unwrap(), &EngineOptions::default()).unwrap()
}

#[track_caller]
fn assert_located(fixture: &str, form: Form, layer: usize, module: &str) {
    let report = diff(fixture, form);
    let wrong = report.first_wrong.as_ref().unwrap_or_else(|| panic!("{fixture} passed: {report}"));
    assert_eq!(wrong.layer, Some(layer), "{fixture}: {report}");
    assert!(wrong.module.ends_with(module), "{fixture}, expected {module}: {report}");
}

#[test]
fn each_family_passes_the_gate_with_its_proof_and_agrees_in_every_module() {
    for fixture in FIXTURES.split_whitespace() {
        let (model, goldens) = (format!("fixtures/tiny-{fixture}"), format!("goldens/tiny-{fixture}"));
        for (command, rope) in [("gate", "direct"), ("diff", "cache")] {
            let flags = [command, &model, "--goldens", &goldens, "--rope", rope, "--threads", "1"];
            let output = Command::new(env!("CARGO_BIN_EXE_opsel")).args(flags).output().unwrap();
            let said = [output.stdout, output.stderr].concat();
            assert!(output.status.success(), "{command} {fixture}: {}", String::from_utf8_lossy(&said));
        }
    }
}

#[test]
fn a_setting_that_is_read_wrongly_is_located_to_its_layer() {
    let no_scale = json!({
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 64, "original_max_position_embeddings": 32,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0,
    });
    let all_pairs_turn = json!({"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_theta": 1e6}});
    for (fixture, fields, layer, module) in [
        ("granite", json!({"residual_multiplier": 1}), 0, "post_attention_layernorm"),
        ("smollm3", json!({"no_rope_layers": [1, 1]}), 1, "o_proj"),
        ("ministral3", json!({"rope_parameters": no_scale}), 0, "o_proj"),
        ("gemma2", json!({"attn_logit_softcapping": null}), 0, "o_proj"),
        ("gemma4", json!({"rope_parameters": all_pairs_turn}), 1, "o_proj"),
        ("gpt-oss", json!({"swiglu_limit": 100}), 0, "experts"),
        ("deepseek-v3", json!({"rope_interleave": false}), 0, "o_proj"),
        ("deepseek-v3", json!({"routed_scaling_factor": 1}), 1, "experts"),
        ("deepseek-v3", json!({"topk_group": 4}), 1, "experts"),
    ] {
        assert_located(fixture, with_fields(fixture, fields), layer, module);
    }
}

#[test]
fn a_tensor_that_is_read_wrongly_is_located_to_its_layer() {
    type Mistake = fn(&mut [f32], &[usize]);
    let dropped: Mistake = |values, _| values.fill(0.0);
    let ones: Mistake = |values, _| values.fill(1.0);
    let reversed_rows: Mistake = |values, shape| values.chunks_mut(shape[shape.len() - 1]).for_each(<[_]>::reverse);
    let swapped_halves: Mistake = |values, _| values.rotate_left(values.len() / 2);
    let plus_one: Mistake = |values, _| values.iter_mut().for_each(|value| *value += 1.0);
    for (fixture, layer, tensor, mistake, module) in [
        ("olmo2", 1, "self_attn.q_norm.weight", swapped_halves, "q_norm"),
        ("olmo3", 1, "post_feedforward_layernorm.weight", ones, "post_feedforward_layernorm"),
        ("gemma4", 2, "layer_scalar", ones, "layers.2"),
        ("gemma4", 3, "self_attn.q_norm.weight", plus_one, "q_norm"),
        ("gemma4", 1, "per_layer_input_gate.weight", reversed_rows, "per_layer_input_gate"),
        ("gemma4-moe", 1, "router.per_expert_scale", ones, "experts"),
        ("gemma4-moe", 1, "router.scale", ones, "router.proj"),
        ("gpt-oss", 1, "self_attn.sinks", dropped, "o_proj"),
        ("gpt-oss", 1, "mlp.experts.gate_up_proj_bias", dropped, "experts"),
        ("deepseek-v3", 1, "self_attn.kv_b_proj.weight", swapped_halves, "o_proj"),
        ("deepseek-v3", 1, "mlp.gate.e_score_correction_bias", dropped, "experts"),
        ("lfm2", 2, "conv.conv.weight", reversed_rows, "conv.conv"),
        ("qwen3.5", 2, "linear_attn.conv1d.weight", reversed_rows, "conv1d"),
        ("qwen3.5", 2, "linear_attn.dt_bias", dropped, "linear_attn.norm"),
        ("qwen3.5", 2, "linear_attn.norm.weight", plus_one, "linear_attn.norm"),
        ("qwen3.5-moe", 1, "mlp.shared_expert_gate.weight", dropped, "shared_expert_gate"),
        ("qwen3-next", 0, "linear_attn.A_log", dropped, "linear_attn.norm"),
    ] {
        let form = Form::of(fixture).edit_tensors(|tensors| {
            let name = format!("layers.{layer}.{tensor}");
            let (_, stored) = tensors.iter_mut().find(|(full, _)| full.ends_with(&name)).unwrap();
            let mut values = stored.values();
            mistake(&mut values, &stored.shape);
            *stored = Tensor::new("BF16", &stored.shape, values);
        });
        assert_located(fixture, form, layer, module);
    }
}
