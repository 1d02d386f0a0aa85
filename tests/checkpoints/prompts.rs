//! The ways to give `run` a prompt.

use std::fs::File;

use crate::command::Run;
use crate::form::Form;

const FILE: &str = "prompt.txt";

fn from_file(form: &Form) -> Run {
    form.run().args(&["--prompt-file", form.path(FILE).to_str().unwrap()])
}

fn ids(run: Run) -> Vec<Vec<u32>> {
    run.args(&["--max-tokens", "0"]).outputs().into_iter().map(|output| output.prompt_ids).collect()
}

#[test]
fn a_prompt_file_as_editors_save_it_equals_its_text() {
    let (text, windows) = ("é a\n\nb\n", "\u{feff}é a\r\n\r\nb\r\n");
    let expected = ids(Form::of("mistral").run().args(&["--prompt", text]));
    for bytes in [text.into(), windows.into(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>()] {
        assert_eq!(ids(from_file(&Form::of("mistral").write(FILE, bytes))), expected);
    }
}

#[test]
fn files_stdin_text_and_ids_keep_their_order_and_may_be_chats() {
    let form = Form::of("mistral").write(FILE, "one").write("stdin", "three");
    let mixed = from_file(&form).prompt_ids(&[5]).args(&["--prompt", "two", "--prompt-file", "-", "--chat"]);
    let plain = ["--prompt=one", "--prompt-ids=5", "--prompt=two", "--prompt=three", "--chat"];
    let expected = ids(form.run().args(&plain));
    assert_eq!(ids(mixed.stdin(File::open(form.path("stdin")).unwrap())), expected);
    assert_eq!(ids(from_file(&form).args(&["--chat"])), expected[..1]);
}

#[test]
fn a_prompt_file_may_be_longer_than_an_argument() {
    let form = Form::of("qwen3").set(serde_json::json!({"max_position_embeddings": 200_000}));
    let form = form.write(FILE, "~ ".repeat(70_000));
    assert_eq!(ids(from_file(&form))[0].len(), 140_000);
}

#[test]
fn a_prompt_file_far_past_the_limit_is_refused_by_its_first_part() {
    let form = Form::of("qwen3").write(FILE, "~ ".repeat(7_500_000));
    from_file(&form).assert_refused(&["positions", "the first 65536 of its 15000000 bytes"]);
}

#[test]
fn a_prompt_file_that_is_not_text_is_refused() {
    from_file(&Form::of("mistral")).assert_refused(&[FILE]);
    from_file(&Form::of("mistral").write(FILE, "")).assert_refused(&[FILE, "empty"]);
    from_file(&Form::of("mistral").write(FILE, b"caf\xe9")).assert_refused(&[FILE, "UTF-8"]);
    from_file(&Form::of("mistral").write(FILE, b"H\0i\0")).assert_refused(&[FILE, "UTF-16"]);
    from_file(&Form::of("mistral").write(FILE, "").resize(FILE, 17_000_000)).assert_refused(&[FILE, "16 MB"]);
    Form::of("mistral").run().args(&["--prompt-file=-", "--prompt-file=-"]).assert_refused(&["twice"]);
}

#[test]
fn a_flag_is_taken_for_a_prompt_only_after_an_equals_sign() {
    let form = Form::of("mistral");
    for rest in [&["--json"][..], &["--max-tokens", "5"], &["-h"]] {
        form.run().args(&["--prompt"]).args(rest).assert_refused(&[&format!("--prompt={}", rest[0])]);
    }
    let taken = ids(form.run().args(&["--prompt=--json", "--prompt", "--json?", "--prompt", "- a list"]));
    assert_eq!(taken.len(), 3);
}
