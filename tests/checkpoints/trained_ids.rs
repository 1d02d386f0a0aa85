//! A folder gets the ids that its model was trained on, where `AutoTokenizer` gives others.

use serde_json::{Value, json};

use crate::expected::case;
use crate::form::Form;

const FILE: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const TOKENS: [&str; 8] = ["a", "B", "1", "Ġ", "aB", "11", "Ġ1", "ĠĠ"];
const LLAMA3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The tokens of a text, for a byte-level file that has this step first and `last` as one more token.
fn cut(form: Form, class: &str, first: Value, last: &str) -> String {
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    let vocab: serde_json::Map<_, _> =
        TOKENS.iter().chain([&last]).zip(0..).map(|(token, id)| (token.to_string(), json!(id))).collect();
    let file = json!({
        "model": {"type": "BPE", "vocab": vocab, "merges": ["a B", "1 1", "Ġ Ġ", "Ġ 1"], "dropout": 1.0},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [first, bytes]},
    });
    let form = form.write(FILE, file.to_string()).write(SETTINGS, json!({"tokenizer_class": class}).to_string());
    let ids = form.run().args(&["--prompt", "aB11  1", "--max-tokens", "0"]).output().prompt_ids;
    Vec::from_iter(ids.iter().map(|&id| TOKENS[id as usize])).join(" ")
}

#[test]
fn a_files_own_cuts_are_kept_whatever_its_class() {
    for class in ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast", "PreTrainedTokenizerFast"] {
        let digits = json!({"type": "Digits", "individual_digits": true});
        assert_eq!(cut(Form::of("llama"), class, digits, "x"), "aB 1 1 ĠĠ 1", "{class}");
    }
}

#[test]
fn mistrals_wrong_pattern_is_mended_only_for_its_own_vocabulary() {
    let (tekken, llama3) = ("a B 1 1 Ġ Ġ 1", "aB 11 Ġ Ġ 1");
    for (family, last, expected) in [
        ("mistral", "x", tekken),
        ("llama", "<SPECIAL_999>", tekken),
        ("mistral", "999", llama3),
        ("llama", "x", llama3),
    ] {
        let split = json!({"type": "Split", "pattern": {"Regex": LLAMA3}, "behavior": "Isolated", "invert": false});
        assert_eq!(cut(Form::of(family), "PreTrainedTokenizerFast", split, last), expected, "{family} with {last}");
    }
}

#[test]
fn a_special_token_that_is_known_to_end_a_turn_ends_it() {
    let expected = case("mistral");
    let ends = |special: bool| {
        let vocab = json!({"<end_of_turn>": expected.token_ids[0]});
        let token = json!({"id": expected.token_ids[0], "content": "<end_of_turn>", "special": special,
                           "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
        let file = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "added_tokens": [token]});
        let form = Form::of("mistral").write(FILE, file.to_string());
        form.run().prompt_ids(&expected.prompt_ids).args(&["--max-tokens", "1"]).output().finish_reason
    };
    assert_eq!([ends(true), ends(false)], ["stop", "length"]);
}

#[test]
fn a_huge_added_token_is_refused_in_either_file() {
    let huge = json!("a".repeat(30_000));
    let in_file = Form::of("mistral").edit_json(FILE, |file| file["added_tokens"][0]["content"] = huge.clone());
    let in_settings = Form::of("mistral").edit_json(SETTINGS, |settings| settings["eos_token"] = huge.clone());
    for form in [in_file, in_settings] {
        form.run().args(&["--prompt", "a"]).assert_refused(&["30000 bytes", "limit"]);
    }
}
