//! Each family's GGUF form gives what its folder gives, which the gate holds to `transformers`.

use std::ops::Range;

use serde_json::json;

use crate::command::Run;
use crate::form::{CONFIG, Form, Tensor, Tensors};
use crate::gguf_file::{Gguf, code, q8_0};

const SANDWICH: &str = "post_attention_layernorm:post_attention_norm pre_feedforward_layernorm:ffn_norm \
    post_feedforward_layernorm:post_ffw_norm";

/// Every log-prob among the best after a prompt that is longer than any fixture's window.
fn logprobs(run: Run, length: u32) -> Vec<(u32, f64)> {
    let prompt = Vec::from_iter((0..length).map(|at| at * 37 % 300));
    let output = run.args(&["--device", "reference"]).prompt_ids(&prompt).steps(2).output();
    output.logprobs.concat().iter().map(|entry| (entry.id, entry.logprob)).collect()
}

#[track_caller]
fn assert_alike_after(length: u32, gguf: &Gguf, form: &Form) {
    let (found, expected) = (gguf.with_run(|run| logprobs(run, length)), logprobs(form.run(), length));
    let is_close = |(ours, theirs): (&(u32, f64), &(u32, f64))| ours.0 == theirs.0 && (ours.1 - theirs.1).abs() < 1e-3;
    assert!(found.len() == 40 && found.iter().zip(&expected).all(is_close), "{found:?}\nis not {expected:?}");
}

#[track_caller]
fn assert_alike(gguf: &Gguf, form: &Form) {
    assert_alike_after(40, gguf, form);
}

fn with_biases(tensors: &mut Tensors) {
    let bias = |(name, weight): (&String, &Tensor)| {
        let values = (0..weight.shape[0]).map(|at| ((at * 7 + name.len()) % 11) as f32 / 16.0 - 0.3);
        (name.replace(".weight", ".bias"), Tensor::new("BF16", &weight.shape[..1], values))
    };
    tensors.extend(Vec::from_iter(tensors.iter().filter(|(name, _)| name.contains("_proj")).map(bias)));
}

#[test]
fn a_llama_may_have_biases_throughout_and_one_tensor_for_q_k_and_v() {
    let form = || Form::of("llama").set(json!({"attention_bias": true, "mlp_bias": true})).edit_tensors(with_biases);
    assert_alike(&Gguf::of(form()), &form());
    assert_alike(&Gguf::of(form()).joined(&["attn_q", "attn_k", "attn_v"], "attn_qkv"), &form());
}

#[test]
fn gemma_3() {
    let form = || Form::of("gemma3").set(json!({"query_pre_attn_scalar": 64}));
    let gguf = Gguf::named(form(), "gemma3", SANDWICH).map(|name| name.ends_with("norm.weight"), |value| value + 1.0);
    let gguf = gguf.with(json!({
        "rope.freq_base": 1e6, "rope.freq_base_swa": 100.0, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0,
    }));
    for pattern in [json!(2), json!([true, false])] {
        assert_alike(&gguf.clone().with(json!({"attention.sliding_window_pattern": pattern})), &form());
    }
    assert_alike(&gguf, &form().set(json!({"layer_types": ["sliding_attention", "sliding_attention"]})));
    gguf.with(json!({"rope.freq_base": null})).assert_refused(&["gemma3.rope.freq_base"]);
}

fn phi3(form: Form) -> Gguf {
    let rope = form.json(CONFIG)["rope_parameters"].clone();
    let list = |key: &str| {
        Tensor::new("F32", &[12], rope[key].as_array().unwrap().iter().map(|it| it.as_f64().unwrap() as f32))
    };
    let magnitude = (1.0 + 4f64.ln() / 512f64.ln()).sqrt();
    Gguf::named(form, "phi3", "gate_up_proj:up")
        .put("rope_factors_short.weight", list("short_factor"))
        .put("rope_factors_long.weight", list("long_factor"))
        .with(json!({
            "rope.dimension_count": 24, "rope.scaling.original_context_length": 512, "rope.scaling.attn_factor": magnitude,
        }))
}

#[test]
fn phi_3_on_both_sides_of_its_trained_length_and_with_a_window() {
    for length in [40, 520] {
        assert_alike_after(length, &phi3(Form::of("phi3")), &Form::of("phi3"));
    }
    let windowed = || Form::of("phi3").set(json!({"sliding_window": 8}));
    assert_alike(&phi3(windowed()), &windowed());
}

#[track_caller]
fn assert_may_be_quantised(gguf: Gguf, chosen: fn(&str) -> bool) {
    let (mut packed, dense) = (gguf.clone(), gguf.map(chosen, |value| f32::from(code(value)) / 128.0));
    packed.tensors.iter_mut().filter(|(name, _)| chosen(name)).for_each(|(_, tensor)| *tensor = q8_0(tensor));
    assert_eq!(packed.with_run(|run| logprobs(run, 9)), dense.with_run(|run| logprobs(run, 9)));
}

#[test]
fn matrices_that_are_cut_or_joined_may_be_quantised() {
    for gguf in [phi3(Form::of("phi3")), tiled(hybrid("qwen3.5", "qwen35"))] {
        assert_may_be_quantised(gguf, |name| {
            name.contains("attn_q") && !name.contains("norm") || name.contains("ffn_up")
        });
    }
}

#[test]
fn gemma_2() {
    let form = || Form::of("gemma2").set(json!({"query_pre_attn_scalar": 32}));
    let gguf = Gguf::named(form(), "gemma2", SANDWICH).map(|name| name.ends_with("norm.weight"), |value| value + 1.0);
    assert_alike(&gguf.with(json!({"attn_logit_softcapping": 4.0, "final_logit_softcapping": 10.0})), &form());
}

fn gemma4(fixture: &str, renames: &str) -> Gguf {
    let divisors = Tensor::new("F32", &[32], (0..32).map(|pair| if pair < 8 { 1.0 } else { 1e30 }));
    let renames = format!("{renames} {SANDWICH} layer_scalar:layer_output_scale.weight");
    Gguf::named(Form::of(fixture), "gemma4", &renames).put("rope_freqs.weight", divisors).with(json!({
        "attention.key_length": 64, "attention.key_length_swa": 32, "attention.sliding_window_pattern": 2,
        "rope.freq_base": 1e6, "final_logit_softcapping": 10.0,
    }))
}

#[test]
fn gemma_4_with_shared_caches_and_inputs_for_each_layer() {
    let renames = "model.language_model.embed_tokens_per_layer:per_layer_token_embd \
        model.language_model.per_layer_model_projection:per_layer_model_PROJ \
        model.language_model.per_layer_projection_norm:per_layer_PROJ_norm per_layer_input_gate:inp_gate \
        per_layer_projection:proj post_per_layer_input_norm:post_norm";
    let gguf = gemma4("gemma4", renames).with(json!({
        "attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 16, "feed_forward_length": [32, 32, 64, 64],
    }));
    assert_alike(&gguf, &Form::of("gemma4"));
    gguf.put("rope_freqs.weight", Tensor::new("F32", &[32], [8.0; 32])).assert_refused(&["rope_freqs"]);
}

#[test]
fn gemma_4_with_a_mixture_and_keys_as_values() {
    let renames = "router.proj:ffn_gate_inp router.scale:ffn_gate_inp.scale router.per_expert_scale:ffn_down_exps.scale \
        experts.gate_up_proj:ffn_gate_up_exps.weight experts.down_proj:ffn_down_exps.weight \
        pre_feedforward_layernorm_2:pre_ffw_norm_2";
    assert_alike(
        &gemma4("gemma4-moe", renames).with(json!({"attention.head_count_kv": [2, 1]})),
        &Form::of("gemma4-moe"),
    );
}

/// The scaling of the fixtures that have YaRN.
fn with_yarn(gguf: Gguf) -> Gguf {
    gguf.with(
        json!({"rope.scaling.type": "yarn", "rope.scaling.factor": 64.0, "rope.scaling.original_context_length": 32}),
    )
}

#[test]
fn granite_smollm3_and_mistral_3() {
    let factors = json!({"attention.scale": 0.125, "embedding_scale": 3.0, "logit_scale": 8.0, "residual_scale": 0.4});
    let granite = Gguf::of(Form::of("granite")).with(factors);
    assert_alike(&granite, &Form::of("granite"));
    granite.with(json!({"rope.scaling.finetuned": false})).assert_refused(&["granite.rope.scaling.finetuned"]);

    let smollm3 = Gguf::of(Form::of("smollm3")).with(json!({"attention.rope_pattern": [true, false]}));
    assert_alike(&smollm3, &Form::of("smollm3"));

    let scales = json!({"attention.temperature_scale": 0.3, "rope.scaling.yarn_log_multiplier": 1.0});
    let ministral = with_yarn(Gguf::named(Form::of("ministral3"), "mistral3", "")).with(scales);
    assert_alike(&ministral, &Form::of("ministral3"));
    assert_alike(&Gguf::named(Form::of("mistral-no-window"), "mistral3", ""), &Form::of("mistral-no-window"));
}

#[test]
fn olmo_2_and_3() {
    assert_alike(&Gguf::named(Form::of("olmo2"), "olmo2", SANDWICH), &Form::of("olmo2"));
    let keys = json!({"rope.freq_base": 5e5, "attention.sliding_window_pattern": [true, false]});
    assert_alike(&with_yarn(Gguf::named(Form::of("olmo3"), "olmo2", SANDWICH)).with(keys), &Form::of("olmo3"));
}

#[test]
fn lfm2() {
    let renames = "model.embedding_norm:token_embd_norm operator_norm:attn_norm _layernorm:_norm feed_forward.:ffn_ \
        self_attn.out_proj:attn_output conv.conv.:shortconv.conv. conv.in_proj:shortconv.in_PROJ \
        conv.out_proj:shortconv.out_PROJ";
    let gguf = Gguf::named(Form::of("lfm2"), "lfm2", renames).squeezed("shortconv.conv");
    let keys = json!({"attention.head_count_kv": [0, 1, 0], "shortconv.l_cache": 3, "feed_forward_length": 96});
    assert_alike(&gguf.with(keys), &Form::of("lfm2"));
}

#[test]
fn gpt_oss() {
    let form = || Form::of("gpt-oss").set(json!({"swiglu_limit": 7.0}));
    let renames = "post_attention_layernorm:post_attention_norm mlp.router:ffn_gate_inp sinks:sinks.weight";
    let mut gguf = with_yarn(Gguf::named(form(), "gpt-oss", renames)).with(json!({"expert_feed_forward_length": 32}));
    let tensors = form().tensors();
    gguf.tensors.retain(|name, _| !name.contains("experts"));
    // Each part: where it is stored, its first output there and the step to the next, and its own shape.
    let parts =
        [("gate", "gate_up", 0, 2, [32, 64]), ("up", "gate_up", 1, 2, [32, 64]), ("down", "down", 0, 1, [64, 32])];
    for (layer, (part, stored, first, step, [outputs, inputs])) in (0..2).flat_map(|layer| parts.map(|it| (layer, it)))
    {
        let values = |end: &str| tensors[&format!("model.layers.{layer}.mlp.experts.{stored}_proj{end}")].values();
        let (weights, biases) = (values(""), values("_bias"));
        let weight = |at: usize| {
            let (expert, output, input) = (at / inputs / outputs, at / inputs % outputs, at % inputs);
            weights[((expert * inputs + input) * outputs + output) * step + first]
        };
        let bias = Tensor::new("F32", &[4, outputs], (0..4 * outputs).map(|at| biases[at * step + first]));
        let weight = Tensor::new("F32", &[4, outputs, inputs], (0..4 * outputs * inputs).map(weight));
        gguf = gguf
            .put(&format!("blk.{layer}.ffn_{part}_exps.weight"), weight)
            .put(&format!("blk.{layer}.ffn_{part}_exps.bias"), bias);
    }
    assert_alike(&gguf, &form());
}

fn with_deepseeks_mixture(form: Form, family: &str, renames: &str) -> Gguf {
    let renames = format!(
        "{renames} mlp.gate.e_score_correction_bias:exp_probs_b.bias shared_experts.gate:gate_shexp \
         shared_experts.up:up_shexp shared_experts.down:down_shexp"
    );
    Gguf::named(form, family, &renames).with(json!({
        "expert_gating_func": 2, "expert_shared_count": 1, "expert_weights_norm": true, "expert_weights_scale": 2.5,
        "leading_dense_block_count": 1,
    }))
}

#[test]
fn glm_4_5() {
    let gguf = with_deepseeks_mixture(Form::of("glm4-moe"), "glm4moe", "post_attention_layernorm:post_attention_norm");
    assert_alike(&gguf.with(json!({"rope.dimension_count": 16})), &Form::of("glm4-moe"));
}

#[test]
fn deepseek_v3_with_one_tensor_for_keys_and_values_or_two() {
    let form = || Form::of("deepseek-v3").edit_json(CONFIG, |config| config["rope_parameters"]["mscale"] = json!(0.5));
    let gguf = with_deepseeks_mixture(form(), "deepseek2", "_a_layernorm:_a_norm _proj_with_mqa:_mqa");
    let mut gguf = with_yarn(gguf).with(json!({
        "attention.key_length": 40, "attention.value_length": 16, "attention.kv_lora_rank": 32,
        "attention.q_lora_rank": 32, "rope.dimension_count": 16, "rope.scaling.yarn_log_multiplier": 0.05,
        "expert_group_count": 4, "expert_group_used_count": 2,
    }));
    assert_alike(&gguf, &form());

    for layer in 0..2 {
        let both = gguf.tensors.remove(&format!("blk.{layer}.attn_kv_b.weight")).unwrap().values();
        let keys = (0..4 * 32 * 24).map(|at| both[(at / (32 * 24) * 40 + at % 24) * 32 + at / 24 % 32]);
        let values = both.chunks(40 * 32).flat_map(|head| &head[24 * 32..]).copied();
        gguf = gguf.put(&format!("blk.{layer}.attn_k_b.weight"), Tensor::new("F32", &[4, 32, 24], keys));
        gguf = gguf.put(&format!("blk.{layer}.attn_v_b.weight"), Tensor::new("BF16", &[4, 16, 32], values));
    }
    let gguf = gguf.with(json!({
        "attention.key_length": 48, "attention.value_length": 32, "attention.key_length_mla": 40,
        "attention.value_length_mla": 16, "attention.head_count_kv": 1,
    }));
    assert_alike(&gguf, &form());
    assert_alike(&gguf.clone().with(json!({"expert_gating_func": null})), &form());
    assert_may_be_quantised(gguf.clone(), |name| name.contains("attn_v_b") || name.contains("attn_q_b"));
    gguf.with(json!({"expert_gating_func": 1})).assert_refused(&["expert_gating_func", "V2"]);
}

fn hybrid(fixture: &str, family: &str) -> Gguf {
    let renames = "post_attention_layernorm:post_attention_norm linear_attn.:ssm_ ssm_in_proj_qkvz:ssm_in \
        ssm_in_proj_qkv:attn_qkv ssm_in_proj_z:attn_gate in_proj_ba:ba in_proj_b:beta in_proj_a:alpha A_log:a \
        dt_bias:dt.bias shared_expert_gate:gate_inp_shexp shared_expert.gate:gate_shexp shared_expert.up:up_shexp \
        shared_expert.down:down_shexp";
    let gguf = Gguf::named(Form::of(fixture), family, renames).squeezed("conv1d").squeezed("gate_inp_shexp");
    let gguf = gguf.map(|name| name.ends_with("norm.weight") && !name.contains("ssm_norm"), |value| value + 1.0);
    gguf.map(|name| name.ends_with("ssm_a"), |value| -value.exp()).with(json!({
        "full_attention_interval": 2, "rope.dimension_count": 8, "ssm.conv_kernel": 4, "ssm.group_count": 2,
        "ssm.state_size": 16, "ssm.time_step_rank": 4, "ssm.inner_size": 96,
    }))
}

/// Puts the four heads of values in llama.cpp's order, which takes the two heads of keys in turn.
fn tiled(gguf: Gguf) -> Gguf {
    let heads = |start: usize, len: usize| {
        move |at: usize| at.checked_sub(start).map_or(at, |at| start + [0, 2, 1, 3][at / len] * len + at % len)
    };
    // The second serves `ssm_alpha` too.
    let parts = [
        ("ssm_beta", 0, 1),
        ("ssm_a", 0, 1),
        ("ssm_dt", 0, 1),
        ("attn_gate", 0, 24),
        ("attn_qkv", 64, 24),
        ("conv1d", 64, 24),
    ];
    let gguf = parts.into_iter().fold(gguf, |gguf, (part, start, len)| gguf.reordered(part, false, heads(start, len)));
    gguf.reordered("ssm_out", true, heads(0, 24))
}

#[test]
fn qwen_3_5_with_its_projections_apart_or_joined_and_its_mixture() {
    let dense = tiled(hybrid("qwen3.5", "qwen35"));
    assert_alike(&dense, &Form::of("qwen3.5"));
    let joined =
        dense.joined(&["attn_qkv", "attn_gate"], "attn_qkv_gate").joined(&["ssm_beta", "ssm_alpha"], "ssm_beta_alpha");
    assert_alike(&joined.joined(&["attn_q", "attn_k", "attn_v"], "attn_qkv"), &Form::of("qwen3.5"));

    let keys = json!({"expert_shared_feed_forward_length": 32, "feed_forward_length": null});
    assert_alike(&tiled(hybrid("qwen3.5-moe", "qwen35moe")).with(keys), &Form::of("qwen3.5-moe"));
}

#[test]
fn qwen_3_next_in_its_first_form_and_in_its_second() {
    let mut gguf = hybrid("qwen3-next", "qwen3next").with(json!({"expert_shared_feed_forward_length": 32}));
    assert_alike(&gguf, &Form::of("qwen3-next"));

    let all = gguf.tensors.remove("blk.0.ssm_in.weight").unwrap().values();
    let rows = |rows: Range<usize>| {
        Vec::from_iter(all.chunks(128 * 64).flat_map(|head| &head[rows.start * 64..rows.end * 64]).copied())
    };
    let qkv = Tensor::new("F32", &[160, 64], [0..16, 16..32, 32..80].map(rows).concat());
    let gguf = gguf
        .put("blk.0.attn_qkv.weight", qkv)
        .put("blk.0.attn_gate.weight", Tensor::new("F32", &[96, 64], rows(80..128)));
    assert_alike(&gguf, &Form::of("qwen3-next"));
}
