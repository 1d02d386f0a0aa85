//! `conform`, `diff`, the listings, and the files that commands write.

use std::fs;

use tempfile::TempDir;

use crate::{opsel, opsel_at, read_json};

#[test]
fn conform_runs_every_available_provider_and_not_only_the_winner() {
    let providers = opsel("ops --device cpu --json").exits(0).json();
    let providers = providers["providers"].as_array().unwrap().iter();
    let available = providers.filter(|it| it["op"] == "Add" && it["available"] == true).count();
    let report = opsel("conform --op kAdd --case 33x65-row --json").exits(0).json();
    assert_eq!(["passed", "failed", "declined"].map(|field| report[field].as_u64().unwrap()), [available as u64, 0, 0]);
}

#[test]
fn no_case_is_no_pass() {
    opsel("conform --case no-such-case").exits(3).says("NOTHING CHECKED");
    opsel("conform --op Add --disable Add:*").exits(3).says("no available provider: Add");
    opsel("diff --disable *").exits(3).says("0 calls on the device");
}

#[test]
fn a_clean_diff_gives_the_worst_error_of_each_op() {
    let report =
        opsel("diff fixtures/tiny-qwen3 --prompt one --prompt another --prefill-chunk 3 --json").exits(0).json();
    assert!(report["first_wrong"].is_null());
    // Eight plain ops are left beside the four fused ones.
    assert_eq!(report["worst"].as_array().unwrap().len(), 12);
    opsel("diff").exits(0).says("PagedAttention").says("PASS");
}

#[test]
fn junit_follows_the_verdict_and_an_early_end_replaces_an_old_pass() {
    let folder = TempDir::new().unwrap();
    let junit = |line: &str, code| {
        opsel_at(&format!("{line} --junit {{}}/junit.xml"), folder.path()).exits(code);
        fs::read_to_string(folder.path().join("junit.xml")).unwrap()
    };
    let has = |xml: String, parts: [&str; 3]| assert!(parts.iter().all(|part| xml.contains(part)), "{xml}");
    has(junit("gate", 0), ["tests=\"19\"", "failures=\"0\"", "errors=\"0\""]);
    has(junit("gate no/such/folder", 2), ["tests=\"1\"", "errors=\"1\"", "no such folder"]);
    has(junit("gate --disable Add:*", 1), ["tests=\"19\"", "failures=\"1\"", "Add fell back"]);
    has(junit("conform --op Add", 0), ["classname=\"Add.portable\"", "failures=\"0\"", "errors=\"0\""]);
    opsel_at("gate --junit {}/absent/junit.xml", folder.path()).exits(2).says("cannot write here");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_trace_has_one_complete_event_for_each_call_and_stats_give_reasons() {
    let folder = TempDir::new().unwrap();
    let line =
        "run fixtures/tiny-llama --prompt-ids 1,2,3 --max-tokens 2 --disable Add:* --stats --json --trace {}/t.json";
    let ran = opsel_at(line, folder.path()).exits(0).says("selections  declines  fallbacks").says("8× ");
    let calls =
        ran.json()["stats"]["provider_calls"].as_u64().unwrap() + crate::total(&ran.json(), "Add", "/fallbacks");

    let trace = read_json(folder.path().join("t.json"));
    let events = trace["traceEvents"].as_array().unwrap();
    assert_eq!(events.len() as u64, calls);
    assert!(events.iter().all(|event| event["ph"] == "X" && event["dur"].is_number()));
    assert!(events.is_sorted_by_key(|event| event["ts"].as_f64().unwrap()));
    assert!(events.iter().any(|event| event["args"]["site"] == "lm_head" && event["args"]["step"] == 1));
}

#[test]
fn devices_says_what_each_runs_on() {
    let listing = opsel("devices --device cpu --json").exits(0).json();
    let cpu = &listing["devices"][0];
    assert!(cpu["name"] == "cpu" && cpu["available"] == true && cpu["platform"] == "hardware", "{cpu}");
    opsel("devices").exits(0).says("reference\n  runs on");
}
