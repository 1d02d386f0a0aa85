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

/// As a quantiser leaves it that copies the original's JSON files.
#[test]
fn whole_shards_load_beside_the_index_of_another_build() {
    let indexed = |files: [&str; 2]| {
        Form::of("mistral").shard(SHARDS).edit_json(INDEX, |index| {
            let map = index["weight_map"].as_object_mut().unwrap();
            map.insert("model.gone.weight".to_owned(), json!(""));
            map.values_mut().zip(files.iter().cycle()).for_each(|(home, file)| *home = json!(file));
        })
    };
    let others = ["model-00001-of-00005.safetensors", "model-00002-of-00005.safetensors"];
    indexed(others).assert_gives("mistral");
    indexed(SHARDS).assert_gives("mistral");
    // This is a download under way, and the whole set is then the older one.
    indexed(others).write(others[0], Form::of("mistral").read(WEIGHTS)).assert_refused(&[others[1], "missing"]);
    indexed(others).delete(SHARDS[1]).assert_refused(&[others[0], "missing"]);
}

#[test]
fn other_weights_beside_a_single_file_are_not_read() {
    let form = Form::of("mistral").write("consolidated.safetensors", Form::of("llama").read(WEIGHTS));
    form.write("pytorch_model.bin", "PK").assert_gives("mistral");
}

/// Both sets are whole, and the shards hold another model.
fn with_other_shards() -> Form {
    let negated = Tensor::new("BF16", &[128], iter::repeat(-1.0));
    let other = Form::of("mistral").put("model.norm.weight", negated).shard(SHARDS);
    other.write(WEIGHTS, Form::of("mistral").read(WEIGHTS))
}

#[test]
fn a_single_file_wins_over_an_index_with_a_warning_when_both_are_whole() {
    let warnings = |form: &Form| form.run().prompt_ids(&[1]).steps(1).warnings();
    let form = with_other_shards();
    form.assert_gives("mistral");
    assert!(warnings(&form).contains(INDEX));

    let stale = form.delete(SHARDS[0]);
    stale.assert_gives("mistral");
    assert!(!warnings(&stale).contains(INDEX));
    stale.write(INDEX, "{").assert_gives("mistral");
}

#[test]
fn an_index_may_count_the_single_file_among_its_shards() {
    Form::of("mistral").shard([WEIGHTS, "extra.safetensors"]).assert_gives("mistral");
}

#[test]
fn transformers_weights_names_the_file_or_the_index_to_read() {
    let choosing = |form: Form, name: &str| form.set(json!({"transformers_weights": name})).write(WEIGHTS, "stale");
    let (file, index) = ("tuned.safetensors", "tuned.safetensors.index.json");
    choosing(Form::of("mistral").rename(WEIGHTS, file), file).assert_gives("mistral");
    choosing(Form::of("mistral").shard(SHARDS).rename(INDEX, index), index).assert_gives("mistral");
    for wrong in [file, "../tuned.safetensors", "tuned.bin"] {
        choosing(Form::of("mistral"), wrong).assert_refused(&["transformers_weights", wrong]);
    }
}

#[test]
fn names_may_lack_the_model_prefix_or_carry_that_of_torch_compile() {
    let renames: [fn(&str) -> String; 4] = [
        |name| name.replace("model.", ""),
        |name| format!("_orig_mod.{name}"),
        |name| name.replace(".mlp.", "._orig_mod.mlp."),
        |name| name.replace("model.", "_orig_mod."),
    ];
    for (fixture, rename) in ["llama", "mistral"].into_iter().flat_map(|fixture| renames.map(|it| (fixture, it))) {
        let form = Form::of(fixture).edit_tensors(|tensors| {
            *tensors = tensors.iter().map(|(name, tensor)| (rename(name), tensor.clone())).collect();
        });
        form.assert_gives(fixture);
        let stray = rename("model.layers.0.mlp.stray.weight");
        form.put(&stray, Tensor::new("F32", &[1], [0.0])).assert_refused(&[&stray]);
    }
}

#[test]
fn gpt_2_and_neox_load_as_mlx_lm_saves_them() {
    let save = |(name, tensor): (String, Tensor)| {
        let name =
            format!("model.{}", name.replace("transformer.", "").replace("gpt_neox.", "").replace("layers.", "h."));
        let (true, &[rows, cols]) = (name.contains(".c_"), &tensor.shape[..]) else { return (name, tensor) };
        let values = tensor.values();
        (name, Tensor::new("BF16", &[cols, rows], (0..rows * cols).map(|at| values[at % rows * cols + at / rows])))
    };
    let logprobs = |form: Form| form.run().prompt_ids(&[1, 17, 203, 88]).steps(3).output().logprobs;
    for family in ["gpt2", "gpt-neox"] {
        let saved = Form::of(family).edit_tensors(|all| *all = std::mem::take(all).into_iter().map(save).collect());
        assert_eq!(logprobs(saved), logprobs(Form::of(family)), "{family}");
    }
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
