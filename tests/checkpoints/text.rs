//! Tokenizers, chat templates and streamed text.

use serde_json::json;

use crate::expected::{FULL, case};
use crate::form::Form;

const SETTINGS: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const BOS: u32 = 1;

#[track_caller]
fn assert_prompts_like(form: &Form, name: &str) -> Vec<u32> {
    let expected = case(name);
    let mode: &[&str] = if name.ends_with("chat") { &["--chat"] } else { &[] };
    let output = form.run().args(&["--prompt", &expected.prompt]).args(mode).steps(expected.token_ids.len()).output();
    expected.check_output(&output, FULL);
    output.prompt_ids
}

fn without_template(form: Form) -> Form {
    form.edit_json(SETTINGS, |settings| drop(settings.remove("chat_template")))
}

#[test]
fn a_plain_prompt_gets_a_bos_only_where_the_tokenizer_adds_one() {
    assert_eq!(assert_prompts_like(&Form::of("mistral"), "mistral-plain")[0], BOS);
    assert!(!assert_prompts_like(&Form::of("qwen3"), "qwen3-plain").contains(&BOS));
}

#[test]
fn a_templated_prompt_has_only_the_bos_that_the_template_writes() {
    let ids = assert_prompts_like(&Form::of("mistral"), "mistral-chat");
    assert!(ids[0] == BOS && !ids[1..].contains(&BOS));

    let form = Form::of("mistral").write(TEMPLATE, "{{ messages[0].content }}");
    assert!(!form.run().args(&["--chat", "--prompt", "Hello"]).steps(1).output().prompt_ids.contains(&BOS));
}

#[test]
fn the_template_may_be_a_file_of_its_own() {
    assert_prompts_like(&Form::of("qwen3"), "qwen3-chat");

    let form = Form::of("mistral");
    let template = form.json(SETTINGS)["chat_template"].clone();
    assert_prompts_like(&without_template(form).write(TEMPLATE, template.as_str().unwrap()), "mistral-chat");
}

#[test]
fn the_template_file_wins_over_the_tokenizer_config() {
    let form = Form::of("qwen3").edit_json(SETTINGS, |settings| {
        settings.insert("chat_template".to_owned(), json!("an older template"));
    });
    assert_prompts_like(&form, "qwen3-chat");
}

#[test]
fn the_default_is_taken_from_a_list_of_templates() {
    let form = Form::of("mistral").edit_json(SETTINGS, |settings| {
        let default = json!({"name": "default", "template": settings["chat_template"]});
        settings["chat_template"] = json!([{"name": "tool_use", "template": "tools"}, default]);
    });
    assert_prompts_like(&form, "mistral-chat");
}

#[test]
fn special_tokens_may_be_objects() {
    let form = Form::of("mistral").edit_json(SETTINGS, |settings| {
        settings["bos_token"] = json!({"__type": "AddedToken", "content": "<s>", "lstrip": false});
    });
    assert_prompts_like(&form, "mistral-chat");
}

#[test]
fn crlf_and_byte_order_marks_do_not_reach_the_prompt() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let form = [SETTINGS, TEMPLATE, "tokenizer.json"]
        .iter()
        .fold(Form::of("qwen3"), |form, file| form.edit_text(file, windows));
    assert_prompts_like(&form, "qwen3-chat");
}

#[test]
fn streamed_text_equals_the_whole_decode_when_characters_span_tokens() {
    let (form, expected) = (Form::of("qwen3"), case("qwen3-split-character"));
    let steps = expected.token_ids.len().to_string();
    let run = || form.run().args(&["--prompt", &expected.prompt, "--max-tokens", &steps, "--ignore-eos"]);
    assert_eq!(run().output().text.as_ref(), Some(&expected.text));
    assert_eq!(run().stdout(), format!("{}\n", expected.text));
}

#[test]
fn prompt_ids_need_no_tokenizer_but_text_does() {
    let form = Form::of("mistral").delete("tokenizer.json").delete(SETTINGS);
    form.assert_gives("mistral");
    form.run().args(&["--prompt", "Hello"]).assert_refused(&["tokenizer.json"]);
}

#[test]
fn a_broken_tokenizer_is_refused() {
    let form = Form::of("mistral").resize("tokenizer.json", 500);
    form.run().args(&["--prompt", "Hello"]).assert_refused(&["tokenizer.json"]);
}

#[test]
fn a_missing_or_failing_template_is_refused() {
    let chat = |form: &Form| form.run().args(&["--prompt", "Hello", "--chat"]);
    chat(&without_template(Form::of("mistral"))).assert_refused(&["chat", "template"]);
    chat(&Form::of("qwen3").write(TEMPLATE, "{% for %}")).assert_refused(&["template", "syntax"]);
    let raising = Form::of("qwen3").write(TEMPLATE, "{{ raise_exception('A system turn must come first.') }}");
    chat(&raising).assert_refused(&["A system turn must come first."]);
}

#[test]
fn generation_stops_at_an_end_of_turn_that_only_the_tokenizer_names() {
    let (form, expected) = (Form::of("mistral"), case("mistral"));
    let vocabulary = form.json("tokenizer.json")["model"]["vocab"].as_object().unwrap().clone();
    let (end, _) = vocabulary.into_iter().find(|(_, id)| *id == expected.token_ids[1]).unwrap();
    let form = form.edit_json(SETTINGS, |settings| settings["eos_token"] = json!(end));
    let output = form.run().prompt_ids(&expected.prompt_ids).output();
    assert_eq!((&output.token_ids[..], &*output.finish_reason), (&expected.token_ids[..2], "stop"));
}

#[test]
fn a_continuation_keeps_the_space_that_it_starts_with() {
    let expected = case("mistral");
    let vocab: serde_json::Map<_, _> = (0..320).map(|id| (format!("▁w{id}"), json!(id))).collect();
    let decoder = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"});
    let tokenizer = json!({"model": {"type": "BPE", "vocab": vocab, "merges": []}, "decoder": decoder});
    let form = Form::of("mistral").write("tokenizer.json", tokenizer.to_string());
    let text = form.run().prompt_ids(&expected.prompt_ids).steps(2).output().text.unwrap();
    assert_eq!(text, format!(" w{} w{}", expected.token_ids[0], expected.token_ids[1]));
}

#[test]
fn a_template_that_would_exhaust_the_machine_is_refused() {
    let repeat = |start: &str, next: &str, end: &str| {
        format!(
            "{{% set ns = namespace(x={start}) %}}{{% for _ in range(99999) %}}{{% set ns.x = {next} %}}{{% endfor %}}{end}"
        )
    };
    for bomb in [
        repeat("'x'", "ns.x ~ ns.x", ""),
        repeat("[]", "[[[[ns.x]]]]", "{{ ns.x | pprint }}"),
        repeat("0", "('x' * 9999999) | upper | length", ""),
        repeat("0", "range(99999) | list | length", ""),
        "{{ 'x' * 9999999 }}".to_owned(),
        "{{ 'a\nb' | indent(9999999999999) }}".to_owned(),
        "{{ ([1] * 9999999999999) | list }}".to_owned(),
        "{% set ns = namespace() %}{% set ns.x = ns %}{{ ns ~ '' }}".to_owned(),
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(),
        format!("{{{{ {}x }}}}", "not ".repeat(500_000)),
        format!("{{{{ x{} }}}}", ".a".repeat(500_000)),
    ] {
        let form = Form::of("qwen3").write(TEMPLATE, bomb);
        form.run().args(&["--chat", "--prompt", "Hello"]).assert_refused(&[TEMPLATE, "the chat template failed"]);
    }
}
