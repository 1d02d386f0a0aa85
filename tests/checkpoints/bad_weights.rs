//! Weights that are absent, damaged or of another model are refused with the file or tensor and the cause.

use std::iter;

use serde_json::json;

use crate::command::Run;
use crate::form::{Form, INDEX, SHARDS, Tensor, WEIGHTS};

const UP: &str = "model.layers.1.mlp.up_proj.weight";

#[test]
fn each_missing_tensor_is_named() {
    for family in ["mistral", "qwen3"] {
        for name in Form::of(family).tensors().keys() {
            Form::of(family).take_out(name).assert_refused(&[name, "missing"]);
        }
    }
}

#[test]
fn a_wrong_shape_is_named_with_both_shapes() {
    let transposed = Tensor::new("BF16", &[128, 256], iter::repeat(0.0));
    Form::of("mistral").put(UP, transposed).assert_refused(&[UP, "[128, 256]", "[256, 128]"]);
    Form::of("mistral").set(json!({"vocab_size": 321})).assert_refused(&["model.embed_tokens.weight", "320", "321"]);
}

#[test]
fn an_unsupported_dtype_is_named() {
    let eight_bit_floats = Tensor { dtype: "F8_E4M3".to_owned(), shape: vec![256, 128], bytes: vec![0; 256 * 128] };
    Form::of("mistral").put(UP, eight_bit_floats).assert_refused(&[UP, "F8_E4M3"]);
}

#[test]
fn a_stored_bias_is_refused_though_the_config_is_silent() {
    let name = "model.layers.0.self_attn.q_proj.bias";
    Form::of("llama").put(name, Tensor::new("BF16", &[256], iter::repeat(1.0))).assert_refused(&[name]);
}

#[test]
fn qwen3_weights_under_a_llama_config_are_refused() {
    let form = Form::of("qwen3").set(json!({"architectures": ["LlamaForCausalLM"], "model_type": "llama"}));
    form.assert_refused(&["_norm.weight"]);
}

#[test]
fn a_missing_shard_is_named() {
    Form::of("mistral").shard(SHARDS).delete(SHARDS[1]).assert_refused(&[SHARDS[1], "missing"]);
}

#[test]
fn a_broken_index_is_named() {
    let sharded = || Form::of("mistral").shard(SHARDS);
    sharded().resize(INDEX, 100).assert_refused(&[INDEX, "JSON"]);
    sharded().write(INDEX, "{}").assert_refused(&[INDEX, "weight_map"]);
}

#[test]
fn a_file_that_is_cut_off_anywhere_is_refused() {
    let whole = Form::of("mistral").read(WEIGHTS).len() as u64;
    for length in [0, 5, 8, 500, whole / 2, whole - 1] {
        Form::of("mistral").resize(WEIGHTS, length).assert_refused(&[WEIGHTS, "cut off"]);
    }
}

#[test]
fn a_tensor_whose_bytes_do_not_fit_its_shape_is_named() {
    let short = Tensor { dtype: "BF16".to_owned(), shape: vec![256, 128], bytes: vec![0; 100] };
    Form::of("mistral").put(UP, short).assert_refused(&[WEIGHTS, UP]);
}

#[test]
fn a_git_lfs_pointer_is_recognised() {
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{:064}\nsize 953000\n", 7);
    Form::of("mistral").write(WEIGHTS, &pointer).assert_refused(&[WEIGHTS, "Git LFS"]);
    Form::of("mistral").shard(SHARDS).write(SHARDS[1], &pointer).assert_refused(&[SHARDS[1], "Git LFS"]);
}

#[test]
fn a_saved_error_page_is_refused() {
    Form::of("mistral").write(WEIGHTS, "<!DOCTYPE html><title>403</title>").assert_refused(&[WEIGHTS, "header"]);
}

#[test]
fn an_adapter_is_refused_with_or_without_its_base_model() {
    for form in [Form::of("llama"), Form::empty()] {
        form.write("adapter_config.json", r#"{"peft_type": "LORA"}"#).assert_refused(&["adapter_config.json", "LoRA"]);
    }
}

#[test]
fn other_formats_are_refused_by_name() {
    for file in ["pytorch_model.bin", "tiny.Q4_0.gguf"] {
        Form::of("mistral").rename(WEIGHTS, file).assert_refused(&[file, "safetensors"]);
    }
    Form::of("mistral").delete(WEIGHTS).assert_refused(&[WEIGHTS]);
}

#[test]
fn a_pickle_is_refused_with_a_command_that_converts_it() {
    let (outer, form) = (Form::empty(), Form::of("mistral"));
    let folder = outer.path("my model; $HOME");
    std::fs::create_dir(&folder).unwrap();
    std::fs::copy(form.path("config.json"), folder.join("config.json")).unwrap();
    std::fs::write(folder.join("pytorch_model-00001-of-00002.bin"), "PK").unwrap();
    let quoted = format!("' '{}'", folder.display());
    Run::new(&folder).prompt_ids(&[1]).assert_refused(&["is a program", "python -c '", "weights_only=True", &quoted]);
}

#[test]
fn a_missing_file_is_not_taken_for_a_model_on_the_hub() {
    for path in ["m/x.gguf", "m/X.GGUF", "m/model.safetensors"] {
        Run::new(path).prompt_ids(&[1]).assert_refused(&[&format!("{path}: no such file")]);
    }
}

#[test]
fn a_folder_with_nothing_but_a_gguf_file_is_refused_by_name() {
    Form::empty().write("tiny.Q4_0.gguf", "GGUF").assert_refused(&["tiny.Q4_0.gguf", "safetensors"]);
}
