//! The limits that keep a bad checkpoint or request from exhausting the machine.

use serde_json::json;

use crate::form::{CONFIG, Form, INDEX, SHARDS, WEIGHTS};

const OVER_100_MB: u64 = 105_000_000;

#[test]
fn a_config_over_100_mb_is_refused() {
    Form::of("mistral").resize(CONFIG, OVER_100_MB).assert_refused(&[CONFIG, "100 MB"]);
}

#[test]
fn a_safetensors_header_over_100_mb_is_refused() {
    for claimed in [OVER_100_MB, u64::MAX] {
        let form = Form::of("mistral").write(WEIGHTS, claimed.to_le_bytes()).resize(WEIGHTS, OVER_100_MB + 8);
        form.assert_refused(&[WEIGHTS, "header", "100 MB"]);
    }
}

#[test]
fn more_than_1024_layers_are_refused() {
    let with_layers = |layers: u64| Form::of("mistral").set(json!({"num_hidden_layers": layers}));
    with_layers(1025).assert_refused(&["num_hidden_layers", "1024"]);
    with_layers(1_000_000_000_000).assert_refused(&["num_hidden_layers", "limit"]);
    with_layers(1024).assert_refused(&["model.layers.2.", "missing"]);
}

#[test]
fn huge_dimensions_are_refused_by_the_stored_shapes() {
    let size = 1 << 16;
    for key in ["hidden_size", "intermediate_size", "vocab_size", "head_dim", "num_attention_heads"] {
        Form::of("mistral").set(json!({key: size})).assert_refused(&[".weight", "shape"]);
    }
}

#[test]
fn a_prompt_past_the_models_positions_is_refused() {
    let form = Form::of("mistral").set(json!({"max_position_embeddings": 48}));
    form.assert_gives("mistral");
    form.run().prompt_ids(&[5; 49]).steps(1).assert_refused(&["49", "48", "position"]);
}

#[test]
fn a_scaled_rope_takes_a_prompt_past_the_unscaled_limit() {
    for kind in ["linear", "yarn"] {
        let scaling = json!({"type": kind, "factor": 2, "original_max_position_embeddings": 48});
        let with_limit = |limit| {
            let form = Form::of("llama").set(json!({"max_position_embeddings": limit, "rope_scaling": scaling}));
            form.run().prompt_ids(&Vec::from_iter(0..96)).steps(1).output().logprobs
        };
        assert_eq!(with_limit(48), with_limit(96), "{kind}");
    }
}

#[test]
fn a_kv_cache_that_cannot_fit_is_refused() {
    let form = Form::of("llama").set(json!({"max_position_embeddings": 4_000_000_000_u64}));
    form.run().prompt_ids(&[1]).steps(3_000_000_000).assert_refused(&["KV cache"]);
}

#[test]
fn positions_that_are_not_used_cost_nothing() {
    Form::of("llama").set(json!({"max_position_embeddings": 4_000_000_000_u64})).assert_gives("llama");
}

#[test]
fn an_index_cannot_name_a_file_outside_its_folder() {
    let outside = Form::of("mistral").shard(SHARDS);
    let absolute = outside.path(SHARDS[1]).to_str().unwrap().to_owned();
    let relative = format!("../{}/{}", outside.folder().file_name().unwrap().to_str().unwrap(), SHARDS[1]);
    for path in [absolute, relative] {
        let form = Form::of("mistral").shard(SHARDS).edit_json(INDEX, |index| {
            let files = index["weight_map"].as_object_mut().unwrap().values_mut();
            files.filter(|file| *file == SHARDS[1]).for_each(|file| *file = json!(path));
        });
        assert!(form.path(&path).is_file());
        form.assert_refused(&[INDEX, "outside"]);
    }
}

#[test]
fn prompts_past_64_mib_of_logits_queue_and_are_sampled_alike() {
    let vocabulary = 151_936;
    let form = Form::of("qwen3").set(json!({"vocab_size": vocabulary})).edit_tensors(|tensors| {
        let table = tensors.get_mut("model.embed_tokens.weight").unwrap();
        table.bytes = table.bytes.repeat(vocabulary / table.shape[0] + 1)[..vocabulary * table.shape[1] * 2].to_vec();
        table.shape[0] = vocabulary;
    });
    let run = (0..112).fold(form.run(), |run, _| run.prompt_ids(&[5]));
    let report = run.args(&["--max-tokens=1", "--temperature=1", "--seed=1", "--json"]).stdout();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    assert_eq!([&report["usage"]["peak_kv_blocks"], &report["usage"]["forward_passes"]], [110, 2]);
    assert_eq!(report["outputs"][0], report["outputs"][111]);
}
