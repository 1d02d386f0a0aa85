//! The other forms in which the weights of the families with new kinds of layer are published.

use std::fs;

use serde_json::{Value, json};

use crate::expected::{Case, FULL, REDUCED};
use crate::families::{assert_gives, renamed};
use crate::form::{CONFIG, Form, Tensor, Tensors};

/// Holds `form` to the five best log-probs of a golden prompt of `fixture`.
#[track_caller]
fn assert_like(form: &Form, fixture: &str, limit: f64) {
    let text = fs::read_to_string(format!("goldens/tiny-{fixture}/goldens.json")).unwrap();
    let mut prompt = serde_json::from_str::<Value>(&text).unwrap()["prompts"][12].take();
    prompt["top_ids"].as_array_mut().unwrap().iter_mut().for_each(|ids| ids.as_array_mut().unwrap().truncate(5));
    serde_json::from_value::<Case>(prompt).unwrap().check(form.run().args(&["--strict"]), limit);
}

fn named(tensors: &Tensors, ending: &str) -> Vec<String> {
    let names: Vec<_> = tensors.keys().filter(|name| name.ends_with(ending)).cloned().collect();
    assert!(!names.is_empty(), "no tensor ends with {ending}");
    names
}

/// Each matrix of a stack, transposed.
fn transposed(values: &[f32], rows: usize, cols: usize) -> Vec<f32> {
    let of_one = |matrix: &[f32]| Vec::from_iter((0..rows * cols).map(|at| matrix[at % rows * cols + at / rows]));
    values.chunks(rows * cols).flat_map(of_one).collect()
}

/// The bias of each module whose name ends so is the first column of its weight.
fn add_biases(tensors: &mut Tensors, modules: &[&str]) {
    for name in Vec::from_iter(modules.iter().flat_map(|module| named(tensors, &format!("{module}.weight")))) {
        let weight = &tensors[&name];
        let column = weight.values().into_iter().step_by(weight.shape[1..].iter().product());
        tensors.insert(name.replace(".weight", ".bias"), Tensor::new("BF16", &weight.shape[..1], column));
    }
}

#[test]
fn a_text_model_runs_alone_or_in_its_wrapper() {
    for (fixture, wrapper, base) in [
        ("ministral3", "Mistral3ForConditionalGeneration", "language_model.model."),
        ("lfm2", "Lfm2VlForConditionalGeneration", "model.language_model."),
        ("qwen3.5-moe", "Qwen3_5MoeForConditionalGeneration", "model.language_model."),
        ("gemma4-moe", "Gemma4ForConditionalGeneration", "language_model.model."),
        ("deepseek-v3", "KimiK25ForConditionalGeneration", "language_model.model."),
    ] {
        let form = renamed(Form::of(fixture), |name| name.replace("model.", base));
        let config = json!({"architectures": [wrapper], "text_config": form.json(CONFIG)});
        assert_like(&form.write(CONFIG, config.to_string()), fixture, FULL);
    }
    for fixture in ["qwen3.5", "gemma4"] {
        let form = renamed(Form::of(fixture), |name| name.replace("language_model.", ""));
        let text = form.json(CONFIG)["text_config"].to_string();
        assert_like(&form.write(CONFIG, text), fixture, FULL);
    }
}

#[test]
fn mlx_stores_qwens_norms_with_the_one_added_and_turns_its_convolutions() {
    let form = Form::of("qwen3.5").edit_tensors(|tensors| {
        for name in named(tensors, "conv1d.weight") {
            tensors.get_mut(&name).unwrap().shape.swap(1, 2);
        }
        for name in named(tensors, "norm.weight").iter().filter(|name| !name.contains("linear_attn")) {
            let norm = &tensors[name];
            tensors.insert(name.clone(), Tensor::new("F32", &norm.shape, norm.values().iter().map(|it| it + 1.0)));
        }
    });
    assert_like(&renamed(form, |name| name.replace("model.language_model.", "language_model.model.")), "qwen3.5", FULL);
}

#[test]
fn mlx_stores_deepseeks_expansion_as_two_stacks() {
    let (heads, plain, value, rank) = (4, 24, 16, 32);
    let form = Form::of("deepseek-v3").edit_tensors(|tensors| {
        for name in named(tensors, "kv_b_proj.weight") {
            let all = tensors.remove(&name).unwrap().values();
            let by_head = all.chunks((plain + value) * rank).map(|head| head.split_at(plain * rank));
            let keys = by_head.clone().flat_map(|(keys, _)| transposed(keys, plain, rank));
            tensors.insert(name.replace("kv_b_proj", "embed_q"), Tensor::new("BF16", &[heads, rank, plain], keys));
            let values = Tensor::new("BF16", &[heads, value, rank], by_head.flat_map(|(_, values)| values.to_vec()));
            tensors.insert(name.replace("kv_b_proj", "unembed_out"), values);
        }
    });
    assert_like(&form, "deepseek-v3", FULL);
}

#[test]
fn mlx_stores_each_part_of_gpt_osss_experts_alone() {
    let form = Form::of("gpt-oss").edit_tensors(|tensors| {
        for (fused, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
            for name in named(tensors, fused) {
                let (weight, bias) = (tensors.remove(&name).unwrap(), tensors.remove(&format!("{name}_bias")).unwrap());
                let [experts, inputs, all] = weight.shape[..] else { panic!() };
                let (rows, outputs) = (transposed(&weight.values(), inputs, all), all / parts.len());
                for (first, part) in parts.iter().enumerate() {
                    let own = rows.chunks(inputs).skip(first).step_by(parts.len()).flatten().copied();
                    let biases = bias.values().into_iter().skip(first).step_by(parts.len());
                    let module = name.replace(fused, part);
                    tensors.insert(format!("{module}.weight"), Tensor::new("BF16", &[experts, outputs, inputs], own));
                    tensors.insert(format!("{module}.bias"), Tensor::new("BF16", &[experts, outputs], biases));
                }
            }
        }
    });
    assert_like(&form, "gpt-oss", FULL);
}

#[test]
fn gpt_osss_experts_may_be_in_mxfp4() {
    const LEVELS: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];
    let bytes = |shape: &[usize], bytes: Vec<u8>| Tensor { dtype: "U8".to_owned(), shape: shape.to_vec(), bytes };
    let form = Form::of("gpt-oss").edit_tensors(|tensors| {
        for name in [named(tensors, "gate_up_proj"), named(tensors, "down_proj")].concat() {
            let weight = tensors.remove(&name).unwrap();
            let [experts, inputs, outputs] = weight.shape[..] else { panic!() };
            // The fixture's values are these levels, times one power of two for each tensor.
            let values = transposed(&weight.values(), inputs, outputs);
            let exponent = (values.iter().fold(0.0, |top, value| value.abs().max(top)) / 6.0).log2().ceil();
            let code = |value: f32| {
                let level = LEVELS.iter().position(|level| level * exponent.exp2() == value.abs()).unwrap();
                level as u8 | u8::from(value < 0.0) << 3
            };
            let codes = values.chunks(2).map(|pair| code(pair[0]) | code(pair[1]) << 4).collect();
            let scales = vec![(exponent + 127.0) as u8; values.len() / 32];
            tensors.insert(format!("{name}_blocks"), bytes(&[experts, outputs, inputs / 32, 16], codes));
            tensors.insert(format!("{name}_scales"), bytes(&[experts, outputs, inputs / 32], scales));
        }
    });
    assert_like(&form.set(json!({"quantization_config": {"quant_method": "mxfp4"}})), "gpt-oss", REDUCED);
}

#[test]
fn a_gemma_layer_that_reads_anothers_cache_may_still_store_projections() {
    let form = Form::of("gemma4").edit_tensors(|tensors| {
        for module in ["k_proj", "v_proj", "k_norm"] {
            let name = named(tensors, &format!("layers.1.self_attn.{module}.weight")).remove(0);
            tensors.insert(name.replace("layers.1", "layers.3"), tensors[&name].clone());
        }
    });
    assert_like(&form, "gemma4", FULL);
}

#[test]
fn lfm2s_convolutions_may_have_biases() {
    let form = Form::of("lfm2").edit_tensors(|tensors| add_biases(tensors, &["conv.conv", "in_proj", "conv.out_proj"]));
    assert_gives(&form.set(json!({"conv_bias": true})), "lfm2-with-biases");
}

#[test]
fn deepseeks_queries_may_have_no_latent() {
    let form = Form::of("deepseek-v3").edit_tensors(|tensors| {
        for name in named(tensors, "q_b_proj.weight") {
            let weight = &tensors[&name];
            let twice = Tensor::new("BF16", &[weight.shape[0], 64], weight.values().into_iter().cycle());
            tensors.insert(name.replace("q_b_", "q_"), twice);
        }
        tensors.retain(|name, _| !name.contains(".q_a_") && !name.contains(".q_b_"));
        add_biases(tensors, &["with_mqa", "o_proj"]);
    });
    assert_gives(&form.set(json!({"q_lora_rank": null, "attention_bias": true})), "deepseek-with-plain-queries");
}
