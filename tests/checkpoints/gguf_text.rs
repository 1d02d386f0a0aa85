//! The tokenizers and stop tokens of GGUF files. The expected cuts are llama.cpp's.

use serde_json::{Value, json};

use crate::command::Run;
use crate::expected::{FULL, case};
use crate::form::Form;
use crate::gguf_file::Gguf;

const TOKENS: &str = "tokenizer.ggml.tokens";
const TYPES: &str = "tokenizer.ggml.token_type";
const CONTROL: u32 = 3;

fn llama() -> Gguf {
    Gguf::of(Form::of("llama"))
}

/// A file with these tokens, all of the ordinary type, and no BOS.
fn with_tokens(tokens: &[&str], fields: Value) -> Gguf {
    let plain = json!({
        TOKENS: tokens, TYPES: null, "tokenizer.ggml.add_bos_token": false, "tokenizer.ggml.bos_token_id": -1,
        "tokenizer.ggml.eos_token_id": -1,
    });
    llama().set(plain).set(fields)
}

/// Earlier tokens have higher scores.
fn sentence_piece(tokens: &[&str]) -> Gguf {
    let scores = Vec::from_iter((0..tokens.len()).map(|id| -0.5 - id as f64));
    with_tokens(tokens, json!({"tokenizer.ggml.model": "llama", "tokenizer.ggml.scores": scores}))
}

/// The tokens of `text`, with a space between each two.
#[track_caller]
fn cut(gguf: &Gguf, text: &str) -> String {
    let ids = gguf.with_run(|run| run.args(&["--prompt", text, "--max-tokens", "0"]).output().prompt_ids);
    Vec::from_iter(ids.iter().map(|&id| gguf.metadata[TOKENS][id as usize].as_str().unwrap())).join(" ")
}

#[test]
fn the_tokenizer_and_the_template_come_from_the_file() {
    for name in ["mistral-plain", "mistral-chat", "qwen3-plain", "qwen3-chat", "qwen3-split-character"] {
        let (expected, (family, kind)) = (case(name), name.split_once('-').unwrap());
        let mode: &[&str] = if kind == "chat" { &["--chat"] } else { &[] };
        let ask = |run: Run| run.args(&["--prompt", &expected.prompt]).args(mode).steps(expected.token_ids.len());
        let output = Gguf::of(Form::of(family)).with_run(|run| ask(run).output());
        expected.check_output(&output, FULL);
        assert!(kind != "split-character" || output.text.as_ref() == Some(&expected.text));
    }
}

/// The merges make each word that the text could be cut into, but for `Ba`. `Ìģ` spells a combining accent.
#[test]
fn each_named_pre_tokenizer_cuts_words_its_own_way() {
    let tokens = ["a", "B", "1", "Ġ", "Ì", "ģ", "aB", "11", "111", "1111", "Ġ1", "ĠĠ", "Ba", "Ìģ", "aÌģ"];
    let merges = ["a B", "1 1", "11 11", "11 1", "Ġ Ġ", "Ġ 1", "Ì ģ", "a Ìģ"];
    for (pre, expected) in [
        ("gpt-2", "aB 1111 B a Ġ Ġ1 a Ìģ"),
        ("default", "aB 111 1 B a Ġ Ġ 1 a Ìģ"),
        ("smollm", "aB 1 1 1 1 B a ĠĠ 1 a Ìģ"),
        ("qwen2", "aB 1 1 1 1 B a Ġ Ġ 1 a Ìģ"),
        ("qwen35", "aB 1 1 1 1 B a Ġ Ġ 1 aÌģ"),
        ("llama-bpe", "aB 111 1 Ba Ġ Ġ 1 a Ìģ"),
        ("gpt-4o", "a B 111 1 B a Ġ Ġ 1 aÌģ"),
        ("kimi-k2", "a B 111 1 B a Ġ Ġ 1 aÌģ"),
        ("tekken", "a B 1 1 1 1 Ba Ġ Ġ 1 aÌģ"),
        ("pixtral", "a B 1 1 1 1 Ba Ġ Ġ 1 aÌģ"),
        ("deepseek-coder", "aB 1 1 1 1 B a ĠĠ 1 a Ìģ"),
        ("deepseek-llm", "aB 1111 B a ĠĠ 1 a Ìģ"),
        ("deepseek-v3", "aB 111 1 B a ĠĠ 1 aÌģ"),
    ] {
        let gguf = with_tokens(&tokens, json!({"tokenizer.ggml.merges": merges, "tokenizer.ggml.pre": pre}));
        assert_eq!(cut(&gguf, "aB1111Ba  1a\u{301}"), expected, "{pre}");
    }
}

#[test]
fn gemma_4_merges_characters_within_lines_and_always_has_a_bos() {
    let tokens = ["<bos>", "a", "▁", "\n", "▁a", "a\n", "<0xC3>", "<0xA9>"];
    let fields = json!({
        "tokenizer.ggml.model": "gemma4", "tokenizer.ggml.merges": ["a \n", "▁ a"], "tokenizer.ggml.bos_token_id": 0,
    });
    assert_eq!(cut(&with_tokens(&tokens, fields), "a a\né"), "<bos> a ▁a \n <0xC3> <0xA9>");
}

#[test]
fn sentencepiece_puts_a_space_before_each_stretch_of_text() {
    let gguf = sentence_piece(&["<unk>", "</s>", "▁a", "▁", "a", "<0x62>"]);
    assert_eq!(cut(&gguf, " a</s>ab c"), "▁ ▁a </s> ▁a <0x62> ▁ <unk>");
    assert_eq!(cut(&gguf.set(json!({"tokenizer.ggml.add_space_prefix": false})), " a</s>a"), "▁a </s> a");
}

#[test]
fn sentencepiece_joins_by_score_and_then_from_the_left() {
    let gguf = sentence_piece(&["▁", "a", "b", "c", "bc", "ab"]);
    assert_eq!(cut(&gguf, "abc"), "▁ a bc");
    assert_eq!(cut(&gguf.set(json!({"tokenizer.ggml.scores": vec![0.5; 6]})), "abc"), "▁ ab c");
}

#[test]
fn markers_are_known_by_their_text_and_padding_is_not_made_one() {
    let tokens = ["▁", "a", "!", "a!", "<|im_end|>", "<|fim_prefix|>", "<|end|>"];
    let gguf = sentence_piece(&tokens).set(json!({"tokenizer.ggml.padding_token_id": 2}));
    assert_eq!(cut(&gguf, "a!<|im_end|><|fim_prefix|>"), "▁ a! <|im_end|> <|fim_prefix|>");
    assert_eq!(cut(&gguf, "<|end|>  a"), "<|end|> ▁ ▁ ▁ a");
    assert_eq!(cut(&gguf.set(json!({"general.name": "Phi 3.5 (phi3)"})), "<|end|>  a"), "<|end|> ▁ a");
}

#[test]
fn a_turn_ends_where_llama_cpp_or_ollama_ends_it() {
    let expected = case("llama");
    let stop = expected.token_ids[0];
    let spelt = |text: &str, others: &[&str]| {
        let mut tokens = llama().metadata[TOKENS].clone();
        tokens[stop as usize] = json!(text);
        others.iter().enumerate().for_each(|(id, other)| tokens[id] = json!(other));
        json!({TOKENS: tokens, "tokenizer.ggml.model": "none"})
    };
    let stops = |fields: Value| {
        let ask = |run: Run| run.prompt_ids(&expected.prompt_ids).args(&["--max-tokens", "1"]).output();
        llama().set(fields).with_run(ask).finish_reason == "stop"
    };
    for name in ["eos", "eot", "eom", "fim_sep"] {
        assert!(stops(json!({format!("tokenizer.ggml.{name}_token_id"): stop})), "{name}");
    }
    assert!(stops(json!({"tokenizer.ggml.eos_token_ids": [2, stop]})));
    for text in ["<|eot_id|>", "<|end|>", "</s>", "<end_of_turn>", "<|return|>", "<turn|>", "<|file_sep|>"] {
        assert!(stops(spelt(text, &[])), "{text}");
    }
    assert!(!stops(spelt("<|end|>", &["<|return|>", "<|call|>"])));
    assert!(!stops(spelt("</s>", &["<|tool_response>"])));
    assert!(!stops(spelt("<|fim_prefix|>", &[])));
}

#[test]
fn a_suppressed_token_never_comes_and_the_files_repetition_penalty_holds() {
    let expected = case("llama");
    let tokens = |run: Run| run.prompt_ids(&expected.prompt_ids).steps(16).output().token_ids;
    let suppressed = [expected.token_ids[0], 99_999];
    let found = llama().set(json!({"tokenizer.ggml.suppress_tokens": suppressed})).with_run(tokens);
    assert!(!found.contains(&suppressed[0]));
    let folder = Form::of("llama").write("generation_config.json", json!({"suppress_tokens": suppressed}).to_string());
    assert_eq!(tokens(folder.run()), found);

    let penalised = llama().set(json!({"general.sampling.penalty_repeat": 0.125})).with_run(tokens);
    assert_eq!(penalised, llama().with_run(|run| tokens(run.args(&["--repetition-penalty", "0.125"]))));
    assert_ne!(penalised, llama().with_run(tokens));
}

#[test]
fn a_huge_control_token_is_refused_and_long_runs_of_one_character_are_taken() {
    let huge = "a".repeat(30_000);
    let fields = json!({"tokenizer.ggml.merges": ["a a"], TYPES: [1, 1, CONTROL]});
    with_tokens(&["a", "aa", &huge], fields).assert_refused(&["30000 bytes", "limit"]);

    let runs = Vec::from_iter((1..=2400).map(|len| "a".repeat(len)));
    let gguf = sentence_piece(&Vec::from_iter(["▁"].into_iter().chain(runs.iter().map(String::as_str))));
    assert_eq!(cut(&gguf, &runs[255]), format!("▁ {}", runs[255]));
}

#[test]
fn a_chat_starts_with_one_bos_if_the_file_asks_for_it() {
    for (template, adds_bos, expected) in [("a", true, 1), ("{{ bos_token }}a", true, 1), ("a", false, 0)] {
        let gguf = llama().set(json!({"tokenizer.chat_template": template, "tokenizer.ggml.add_bos_token": adds_bos}));
        let ids = gguf.with_run(|run| run.args(&["--chat", "--prompt", "a", "--max-tokens", "0"]).output().prompt_ids);
        assert_eq!(ids[..ids.len() - 1], vec![1; expected], "{template}");
    }
}
