//! Arguments that cannot be served are refused with their cause.

use crate::command::Run;
use crate::form::{Form, WEIGHTS};

#[test]
fn a_missing_folder_is_named() {
    let parent = Form::empty();
    Run::new(parent.path("nowhere")).prompt_ids(&[1]).assert_refused(&["nowhere", "folder"]);
}

#[test]
fn a_file_in_place_of_a_folder_is_named() {
    let form = Form::of("mistral");
    Run::new(form.path(WEIGHTS)).prompt_ids(&[1]).assert_refused(&[WEIGHTS, "folder"]);
}

#[test]
fn a_token_id_past_the_vocabulary_is_named() {
    let form = Form::of("mistral");
    assert_eq!(form.run().prompt_ids(&[0, 319]).steps(1).output().prompt_ids, [0, 319]);
    form.run().prompt_ids(&[1, 320]).assert_refused(&["320", "vocabulary"]);
    form.run().prompt_ids(&[1, 2]).prompt_ids(&[u32::MAX]).assert_refused(&["4294967295", "vocabulary"]);
}

#[test]
fn prompt_ids_that_are_not_ids_are_refused() {
    let form = Form::of("mistral");
    for ids in ["1,x", "1,-2", "1,,2", "1.5", "4294967296"] {
        form.run().args(&["--prompt-ids", ids]).assert_refused(&["--prompt-ids"]);
    }
}

#[test]
fn an_empty_prompt_is_refused_even_where_it_would_get_a_bos() {
    for family in ["mistral", "qwen3"] {
        let form = Form::of(family);
        form.run().args(&["--prompt", ""]).assert_refused(&["empty"]);
        form.run().args(&["--prompt", "", "--chat"]).assert_refused(&["empty"]);
        form.run().args(&["--prompt-ids", ""]).assert_refused(&["empty"]);
        form.run().assert_refused(&["--prompt"]);
    }
}

#[test]
fn an_unknown_device_is_refused_with_the_known_ones() {
    let form = Form::of("mistral");
    form.run().prompt_ids(&[1]).args(&["--device", "abacus"]).assert_refused(&["abacus", "cpu", "reference"]);
}

#[test]
fn an_option_out_of_range_is_named() {
    let form = Form::of("mistral");
    for (option, cause) in [
        ("--prefill-chunk=0", "chunk"),
        ("--temperature=-1", "temperature"),
        ("--temperature=NaN", "temperature"),
        ("--top-p=1.5", "top"),
        ("--rope=sideways", "rope"),
    ] {
        form.run().prompt_ids(&[1]).args(&[option]).assert_refused(&[cause]);
    }
}
