//! A real model, through its Hugging Face id. Run these with `--ignored`.

use std::path::PathBuf;
use std::{env, fs};

use serde_json::json;

use crate::command::Run;
use crate::expected::{FULL, case};
use crate::form::{CONFIG, Form, WEIGHTS};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
/// Under a window that it was not trained for, the model magnifies rounding errors.
const WINDOWED_LIMIT: f64 = 0.2;

fn assert_generates(name: &str, mode: &[&str]) {
    let expected = case(name);
    let run = || Run::online(MODEL).args(&["--prompt", &expected.prompt, "--strict"]).args(mode);
    let output = run().steps(16).output();
    assert_eq!(output.token_ids, expected.token_ids);
    expected.check_output(&output, FULL);
    assert_eq!(output.text.as_ref(), Some(&expected.text));
    assert_eq!(run().args(&["--max-tokens", "16", "--ignore-eos"]).stdout(), format!("{}\n", expected.text));
}

/// The model's folder in the standard cache, where a run puts it.
fn snapshot() -> PathBuf {
    Run::online(MODEL).prompt_ids(&[1]).steps(1).output();
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = variable("HF_HUB_CACHE")
        .or_else(|| Some(variable("HF_HOME")?.join("hub")))
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("huggingface/hub")))
        .unwrap_or_else(|| env::home_dir().unwrap().join(".cache/huggingface/hub"));
    let repository = cache.join(format!("models--{}", MODEL.replace('/', "--")));
    repository.join("snapshots").join(fs::read_to_string(repository.join("refs/main")).unwrap().trim())
}

#[test]
#[ignore = "downloads SmolLM2"]
fn a_prompt_streams_the_tokens_of_transformers() {
    assert_generates("smollm2-plain", &[]);
}

#[test]
#[ignore = "downloads SmolLM2"]
fn a_chat_streams_the_tokens_of_transformers() {
    assert_generates("smollm2-chat", &["--chat"]);
}

#[test]
#[ignore = "downloads SmolLM2"]
fn relabelled_as_mistral_with_a_window_of_32_it_matches_transformers() {
    let snapshot = snapshot();
    let form = Form::empty()
        .write(CONFIG, fs::read(snapshot.join(CONFIG)).unwrap())
        .set(json!({"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 32}));
    fs::copy(snapshot.join(WEIGHTS), form.path(WEIGHTS)).unwrap();
    for length in [28, 33, 64, 150] {
        case(&format!("smollm2-window-32-after-{length}")).check(form.run(), WINDOWED_LIMIT);
    }
}
