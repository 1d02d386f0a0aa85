//! `diff --goldens`, `perplexity`, `devices MODEL` and the gate's warnings.

use std::fs;
use std::path::Path;

use opsel::models::{Checkpoint, Engine, EngineOptions, Request};
use opsel::ops::{Context, ContextOptions};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::{opsel, opsel_at, read_json};

/// One folder with a fixture and its goldens.
pub fn copy_of(name: &str) -> TempDir {
    let folder = tempdir().unwrap();
    for entry in ["fixtures", "goldens"].into_iter().flat_map(|kind| Path::new(kind).join(name).read_dir().unwrap()) {
        let entry = entry.unwrap();
        fs::copy(entry.path(), folder.path().join(entry.file_name())).unwrap();
    }
    folder
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut value = read_json(path);
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

#[test]
fn every_fixture_agrees_with_transformers_in_each_module() {
    let names = fs::read_dir("fixtures").unwrap().map(|fixture| fixture.unwrap().file_name().into_string().unwrap());
    for name in names.filter(|name| !name.starts_with('.')) {
        let goldens = Path::new("goldens").join(name.replace(".gguf", "-gguf"));
        let report = opsel_at(&format!("diff fixtures/{name} --goldens {{}} --json"), &goldens).exits(0).json();
        let activations = read_json(goldens.join("activations.json"));
        let prompts = [&activations].into_iter().chain(activations["further"].as_array().into_iter().flatten());
        let modules = prompts.clone().flat_map(|prompt| prompt["modules"].as_array().unwrap());
        let sides = modules.flat_map(|module| [module.get("input"), module.get("output")]).flatten().count();
        assert_eq!(report["modules"].as_array().unwrap().len(), sides + prompts.count(), "{name:?}");
    }
}

#[test]
fn a_model_that_rotates_unlike_the_oracle_fails_at_its_first_attention() {
    let folder = copy_of("tiny-llama");
    edit(&folder.path().join("config.json"), |config| config["rope_theta"] = json!(20_000.0));
    opsel_at("diff {} --goldens {}", folder.path()).exits(2).says("its config means another model");

    edit(&folder.path().join("activations.json"), |it| it["provenance"]["config"]["rope_theta"] = json!(20_000.0));
    opsel_at("diff {} --goldens {}", folder.path()).exits(1).says("FAIL: layer 0, at the input of");
    let wrong = &opsel_at("diff {} --goldens {} --json", folder.path()).exits(1).json()["first_wrong"];
    assert_eq!((&wrong["module"], &wrong["layer"]), (&json!("model.layers.0.self_attn.o_proj"), &json!(0)));
    assert_eq!((&wrong["op"], &wrong["site"]), (&json!("Matmul"), &json!("layers.0.o_proj")));
}

#[test]
fn mistakes_smaller_than_the_rounding_of_keys_are_located() {
    let mistakes = [
        ("tiny-gpt2", "activation_function", json!("gelu"), "the input of transformer.h.0.mlp.c_proj"),
        ("tiny-gpt-neox", "hidden_act", json!("gelu_new"), "the input of gpt_neox.layers.0.mlp.dense_4h_to_h"),
    ];
    for (model, key, value, place) in mistakes {
        let folder = copy_of(model);
        edit(&folder.path().join("config.json"), |config| config[key] = value.clone());
        edit(&folder.path().join("activations.json"), |it| it["provenance"]["config"][key] = value);
        opsel_at("diff {} --goldens {}", folder.path()).exits(1).says(&format!("FAIL: layer 0, at {place}"));
    }
}

#[test]
fn a_mistake_in_one_sampled_row_fails_a_dense_model_in_either_class() {
    let folder = copy_of("tiny-mistral-no-window");
    edit(&folder.path().join("config.json"), |config| config["sliding_window"] = json!(280));
    edit(&folder.path().join("activations.json"), |it| it["provenance"]["config"]["sliding_window"] = json!(280));
    let ran = opsel_at("diff {} --goldens {}", folder.path()).exits(1);
    assert!(!ran.says("FAIL: layer 0, at the input of model.layers.0.self_attn.o_proj").stdout.contains("excused"));

    let folder = copy_of("tiny-mistral-4bit");
    edit(&folder.path().join("activations.json"), |it| {
        let (sample, zeros) = (it["logits"].as_u64().unwrap() as usize, json!(vec![0; 16]));
        it["samples"][sample]["values"][2] = zeros;
    });
    opsel_at("diff {} --goldens {}", folder.path()).exits(1).says("reduced class").says("FAIL: the output of lm_head");
}

#[test]
fn a_limit_that_can_catch_nothing_is_no_pass() {
    let folder = copy_of("tiny-mistral-4bit");
    edit(&folder.path().join("activations.json"), |it| it["samples"][5]["noise"]["reduced"] = json!(0.3));
    opsel_at("diff {} --goldens {}", folder.path()).exits(3).says("can catch nothing; `--device reference`");
    opsel_at("diff {} --goldens {} --device reference", folder.path()).exits(0);
}

#[test]
fn activations_that_are_missing_broken_or_of_other_weights_are_refused() {
    opsel("diff fixtures/tiny-llama --goldens goldens/tiny-qwen3").exits(2).says("another checkpoint (tiny-qwen3)");
    let breaks: [(&str, Value, &str); 5] = [
        ("/version", json!(2), "format version 2"),
        ("/provenance/weights_sha256", json!("0"), "another hash"),
        ("/rows/0", json!(320), "`rows`"),
        ("/logits", json!(999), "samples that it does not have"),
        ("/samples/3/values/0", json!([1]), "sample 3"),
    ];
    for (pointer, value, cause) in breaks {
        let folder = copy_of("tiny-llama");
        edit(&folder.path().join("activations.json"), |it| *it.pointer_mut(pointer).unwrap() = value);
        opsel_at("diff {} --goldens {}", folder.path()).exits(2).says(cause);
    }
    let folder = copy_of("tiny-llama");
    fs::remove_file(folder.path().join("activations.json")).unwrap();
    opsel_at("diff {} --goldens {}", folder.path()).exits(2).says("oracle.py activations");
    opsel_at("gate {} --goldens {}", folder.path()).exits(0);
}

#[test]
fn prompt_logprobs_are_those_of_transformers_in_any_chunks() {
    let golden = &read_json("goldens/tiny-mistral/goldens.json")["prompts"][15];
    let ids = |key: &str| serde_json::from_value::<Vec<u32>>(golden[key].clone()).unwrap();
    let prompt = [ids("prompt_ids"), ids("token_ids")].concat();
    let checkpoint = Checkpoint::open("fixtures/tiny-mistral").unwrap();
    for (chunk, passes) in [(512, 1), (67, 6), (335, 2)] {
        let context = Context::open(&ContextOptions::new("cpu").threads(1)).unwrap();
        let (options, work) = (EngineOptions::default().prefill_chunk(chunk), [Request::new(prompt.clone(), 1)]);
        let mut engine = Engine::load(&context, &checkpoint, &options, &work).unwrap();
        let logprobs = engine.prompt_logprobs(&prompt).unwrap();
        assert_eq!((logprobs.len(), engine.usage().forward_passes), (335, passes));
        for (found, best) in logprobs[319..].iter().zip(golden["top_logprobs"].as_array().unwrap()) {
            assert!((f64::from(*found) - best[0].as_f64().unwrap()).abs() < 0.01, "{found} against {best}");
        }
        assert!(engine.prompt_logprobs(&[]).is_err() && engine.prompt_logprobs(&[1; 400]).is_err());
    }
}

#[test]
fn perplexity_is_that_of_transformers_however_the_file_was_saved() {
    const TEXT: &str = "The tide turned at noon.\nBy dusk the café was full, and nobody spoke of the storm.\n";
    let folder = tempdir().unwrap();
    let path = folder.path().join("text.txt");
    let windows = format!("\u{feff}{}", TEXT.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    // `exp(loss)` in `transformers`, over the whole text and over windows of 16 with a BOS or with the token before.
    let expected = [
        ("tiny-llama", "", 5276.686),
        ("tiny-llama", "--context 16", 4783.107),
        ("tiny-qwen3", "--context 16", 8658.032),
    ];
    for bytes in [TEXT.into(), windows.into_bytes(), utf16] {
        fs::write(&path, bytes).unwrap();
        for (model, flags, perplexity) in expected {
            let report = opsel_at(&format!("perplexity fixtures/{model} --file {{}} --json {flags}"), &path).exits(0);
            let found = report.json()["perplexity"].as_f64().unwrap();
            assert!((found / perplexity - 1.0).abs() < 1e-3, "{model} {flags}: {found}");
        }
    }
    opsel_at("perplexity fixtures/tiny-llama --file {} --context 99999", &path).exits(2).says("32768 positions");
    opsel_at("perplexity fixtures/tiny-mistral-32-layers --file {}", &path).exits(2).says("no tokenizer");
    fs::write(&path, "").unwrap();
    opsel_at("perplexity fixtures/tiny-llama --file {}", &path).exits(2).says("text.txt");
    opsel_at("perplexity fixtures/tiny-llama --file {}.gone", &path).exits(2).says("text.txt.gone");
}

#[test]
fn devices_lists_the_ops_of_a_model_that_have_no_provider() {
    let missing = |flags: &str| {
        let listing = opsel(&format!("devices fixtures/tiny-llama --device cpu --json {flags}")).exits(0).json();
        listing["devices"][0]["missing_ops"].clone()
    };
    assert_eq!(missing("--disable RopeNeox:* --disable LayerNorm:*"), json!([]));
    assert_eq!(missing("--disable RopeNeox:* --rope direct"), json!(["RopeNeox"]));
    assert_eq!(missing("--disable RopeFromCache:* --disable GreedyArgmax:*"), json!(["GreedyArgmax", "RopeFromCache"]));
    opsel("devices fixtures/tiny-gpt2 --disable LayerNorm:*").exits(0).says("LayerNorm, which would fall back");
    opsel("devices fixtures/nothing/here").exits(2);
}

#[test]
fn the_gate_warns_of_mistakes_that_a_checkpoint_cannot_show() {
    let sound =
        opsel("gate fixtures/tiny-qwen2 --goldens goldens/tiny-qwen2 --device-opt activations=f32 --json").exits(0);
    assert_eq!((&sound.json()["warnings"], sound.stderr.as_str()), (&json!([]), ""));

    let folder = copy_of("tiny-qwen2");
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    for (name, value) in
        [("model.norm.weight", half::bf16::ONE), ("model.layers.1.self_attn.k_proj.bias", half::bf16::ZERO)]
    {
        let [start, end] = [0, 1].map(|side| data + header[name]["data_offsets"][side].as_u64().unwrap() as usize);
        bytes[start..end].chunks_mut(2).for_each(|element| element.copy_from_slice(&value.to_le_bytes()));
    }
    fs::write(&path, bytes).unwrap();
    let blind = opsel_at("gate {} --json", folder.path()).exits(0);
    assert_eq!(blind.json()["warnings"].as_array().unwrap().len(), 2);
    blind
        .says("warning: 1 of the 5 norm weights, such as model.norm.weight, are all ones")
        .says("1 of the 6 biases, such as model.layers.1.self_attn.k_proj.bias, are all zeros");
}
