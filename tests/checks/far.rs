//! Models that change past the 16 usual prompts.
//!
//! `scripts/oracle.py goldens` made `far-goldens` from `fixtures/tiny-phi3` with a `sliding_window` of 340. Its RoPE
//! switches at 512 tokens, so they have far prompts of 510 and 768.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::model_author::{copy_of, edit};
use crate::opsel_at;

/// The checkpoint and its goldens in one folder, which all claim the config that `change` leaves.
fn claiming(change: fn(&mut Value)) -> TempDir {
    let folder = copy_of("tiny-phi3");
    edit(&folder.path().join("config.json"), |config| {
        config["sliding_window"] = json!(340);
        change(config);
    });
    for name in ["goldens.json", "activations.json"] {
        fs::copy(Path::new("tests/checks/far-goldens").join(name), folder.path().join(name)).unwrap();
        edit(&folder.path().join(name), |stored| change(&mut stored["provenance"]["config"]));
    }
    folder
}

#[test]
fn a_right_model_passes_on_both_sides_of_its_window_and_its_switch() {
    let folder = claiming(|_| {});
    let gate = opsel_at("gate {} --goldens {}", folder.path()).exits(0);
    gate.says("PASS: 18 of 18 prompts, the backend proof holds\n");
    let diff = opsel_at("diff {} --goldens {} --json", folder.path()).exits(0).json();
    assert_eq!((&diff["prompt_tokens"], &diff["unreached"]), (&json!([320, 510, 768]), &json!([])));
}

#[test]
fn a_window_that_is_left_out_or_wrong_angles_past_the_switch_fail_only_the_far_prompts() {
    let mistakes: [(fn(&mut Value), _); 2] = [
        (|config| config["sliding_window"] = Value::Null, 510),
        (|config| config["rope_parameters"]["long_factor"][3] = json!(2.0), 768),
    ];
    for (mistake, tokens) in mistakes {
        let folder = claiming(mistake);
        // The shorter one passes the switch too, as it is continued.
        let gate = opsel_at("gate {} --goldens {}", folder.path()).exits(1).says("FAIL: 16 of 18");
        gate.says("prompt 17 (510 tokens): ").says("prompt 18 (768 tokens): ").says("the model is miswired");
        let place = "FAIL: layer 0, at the input of model.layers.0.self_attn.o_proj";
        let diff = opsel_at("diff {} --goldens {}", folder.path()).exits(1);
        diff.says(&format!("{place}, only in the prompt of {tokens} tokens"));
    }
}

#[test]
fn the_verdict_of_older_goldens_says_what_they_do_not_reach() {
    let folder = claiming(|_| {});
    for (name, key) in [("goldens.json", "far_prompts"), ("activations.json", "further")] {
        edit(&folder.path().join(name), |stored| drop(stored.as_object_mut().unwrap().remove(key)));
    }
    for check in ["gate {} --goldens {}", "diff {} --goldens {}", "gate {}"] {
        let ran = opsel_at(check, folder.path()).exits(0);
        let verdict = ran.stdout.lines().last().unwrap();
        let unreached = "; no prompt reaches past its window of 340 tokens or its RoPE switch at 512 tokens";
        assert!(verdict.ends_with(unreached), "{verdict}");
    }
}

#[test]
fn diff_takes_a_prompt_as_long_as_a_far_one() {
    let folder = claiming(|_| {});
    let report = opsel_at("diff {} --prompt-len 400 --max-tokens 1 --json", folder.path()).exits(0);
    report.says("[396, 64]");
}
