//! The layouts and dtypes of dense weights.

use std::iter;

use serde_json::json;

use crate::form::{Form, INDEX, SHARDS, Tensor, WEIGHTS};

const EMBEDDING: &str = "model.embed_tokens.weight";

#[test]
fn two_layers_have_21_tensors_untied_and_20_tied() {
    assert_eq!(Form::of("mistral").tensors().len(), 21);
    assert_eq!(Form::of("llama").tensors().len(), 20);
}

#[test]
fn shards_load_through_their_index() {
    Form::of("mistral").shard(SHARDS).assert_gives("mistral");
}

#[test]
fn files_that_the_index_does_not_name_are_not_read() {
    let form = Form::of("mistral").shard(SHARDS);
    form.write("consolidated.safetensors", Form::of("llama").read(WEIGHTS))
        .write("model-00001-of-00003.safetensors", "left over from an older download")
        .assert_gives("mistral");
}

#[test]
fn other_weights_beside_a_single_file_are_not_read() {
    let form = Form::of("mistral").write("consolidated.safetensors", Form::of("llama").read(WEIGHTS));
    form.write("pytorch_model.bin", "PK").assert_gives("mistral");
}

#[test]
fn early_mlx_files_load_without_an_index() {
    Form::of("mistral").rename(WEIGHTS, "weights.00.safetensors").assert_gives("mistral");
    let form = Form::of("mistral").shard(["weights.00.safetensors", "weights.01.safetensors"]);
    form.delete(INDEX).assert_gives("mistral");
}

#[cfg(unix)]
#[test]
fn the_hugging_face_cache_loads_offline_by_id_and_by_folder() {
    use std::fs;

    use crate::command::Run;
    use crate::expected::{FULL, case};

    let (form, home) = (Form::of("mistral").shard(SHARDS), Form::empty());
    let commit = "0123456789abcdef0123456789abcdef01234567";
    let repository = home.path("hub/models--example--tiny");
    let snapshot = repository.join("snapshots").join(commit);
    for folder in [&snapshot, &repository.join("blobs"), &repository.join("refs")] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(repository.join("refs/main"), commit).unwrap();
    for (number, entry) in fs::read_dir(form.folder()).unwrap().enumerate() {
        let (entry, blob) = (entry.unwrap(), format!("blobs/{number:040x}"));
        fs::copy(entry.path(), repository.join(&blob)).unwrap();
        std::os::unix::fs::symlink(format!("../../{blob}"), snapshot.join(entry.file_name())).unwrap();
    }

    let by_id = |id| Run::new(id).env("HF_HOME", home.folder()).env("HF_HUB_CACHE", "");
    case("mistral").check(by_id("example/tiny"), FULL);
    case("mistral").check(Run::new(&snapshot), FULL);
    by_id("example/other").prompt_ids(&[1]).assert_refused(&["example/other", "HF_HUB_OFFLINE"]);
}

#[test]
fn each_float_dtype_loads_at_any_alignment() {
    for dtype in ["F32", "F16", "BF16"] {
        for misalignment in [0, 1, 2, 3] {
            Form::of("qwen3").cast(dtype).misalign(misalignment).assert_gives("qwen3");
        }
    }
}

#[test]
fn dtypes_may_differ_from_tensor_to_tensor() {
    let form = Form::of("qwen3").edit_tensors(|tensors| {
        for (tensor, dtype) in tensors.values_mut().zip(["F32", "F16", "BF16"].into_iter().cycle()) {
            *tensor = tensor.cast(dtype);
        }
    });
    form.assert_gives("qwen3");
}

#[test]
fn a_tied_model_may_store_its_head_too() {
    let form = Form::of("qwen3");
    let head = form.tensors()[EMBEDDING].clone();
    form.put("lm_head.weight", head).assert_gives("qwen3");
}

#[test]
fn a_stored_head_wins_over_the_tied_embedding() {
    let form = Form::of("qwen3");
    assert_eq!(form.json("config.json")["tie_word_embeddings"], json!(true));
    let embedding = &form.tensors()[EMBEDDING];
    let values = embedding.values();
    let reversed = values.chunks(embedding.shape[1]).rev().flatten().copied();
    form.put("lm_head.weight", Tensor::new("BF16", &embedding.shape, reversed)).assert_gives("qwen3-reversed-head");
}

#[test]
fn stored_rope_frequencies_are_ignored() {
    let wrong = Tensor::new("F32", &[32], iter::repeat(0.5));
    Form::of("llama")
        .put("model.layers.0.self_attn.rotary_emb.inv_freq", wrong.clone())
        .put("model.layers.1.self_attn.rotary_emb.inv_freq", wrong)
        .assert_gives("llama");
}
