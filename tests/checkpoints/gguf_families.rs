//! Each family's GGUF form gives what its folder gives, which the gate holds to `transformers`.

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

impl Gguf {
    /// Adds keys of its architecture.
    fn with(self, keys: serde_json::Value) -> Self {
        let family = self.metadata["general.architecture"].as_str().unwrap().to_owned();
        self.set(
            keys.as_object().unwrap().iter().map(|(key, value)| (format!("{family}.{key}"), value.clone())).collect(),
        )
    }

    fn map(mut self, chosen: impl Fn(&str) -> bool, change: fn(f32) -> f32) -> Self {
        for (_, tensor) in self.tensors.iter_mut().filter(|(name, _)| chosen(name)) {
            *tensor = Tensor::new("F32", &tensor.shape, tensor.values().into_iter().map(change));
        }
        self
    }

    /// Puts the rows of these modules into one, in each layer that has them.
    fn joined(mut self, modules: &[&str], whole: &str) -> Self {
        let first = format!(".{}.", modules[0]);
        for name in Vec::from_iter(self.tensors.keys().filter(|name| name.contains(&first)).cloned()) {
            let mut take = |module: &&str| self.tensors.remove(&name.replace(&first, &format!(".{module}."))).unwrap();
            let parts = Vec::from_iter(modules.iter().map(&mut take));
            let mut joined = parts[0].clone();
            joined.shape[0] = parts.iter().map(|part| part.shape[0]).sum();
            joined.bytes = parts.into_iter().flat_map(|part| part.bytes).collect();
            self.tensors.insert(name.replace(&first, &format!(".{whole}.")), joined);
        }
        self
    }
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

#[test]
fn phi_3s_stacked_projections_may_be_quantised() {
    let (mut packed, is_stacked) = (phi3(Form::of("phi3")), |name: &str| name.contains("qkv") || name.contains("up"));
    packed.tensors.iter_mut().filter(|(name, _)| is_stacked(name)).for_each(|(_, tensor)| *tensor = q8_0(tensor));
    let dense = phi3(Form::of("phi3")).map(is_stacked, |value| f32::from(code(value)) / 128.0);
    assert_eq!(packed.with_run(|run| logprobs(run, 9)), dense.with_run(|run| logprobs(run, 9)));
}
