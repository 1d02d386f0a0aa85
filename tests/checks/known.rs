//! `conform --expect`.

use opsel::ops::{Context, ContextOptions};
use opsel::proof::{ConformOptions, KnownFailures, Verdict, conform, write_junit};
use serde_json::{Value, json};

use crate::npu::{self, ONE, OTHER};
use crate::repository::Repository;

fn listing(entry: Value) -> Repository {
    let repository = Repository::empty();
    repository.write("known.json", json!({ "version": 1, "known_failures": [entry] }).to_string());
    repository
}

fn expecting(entry: Value) -> crate::Ran {
    crate::opsel_at("conform --op Add --case 33x65-row --expect {}", &listing(entry).path("known.json"))
}

#[test]
fn a_listed_failure_is_known_and_never_passed_and_hides_no_other() {
    let repository = listing(json!({ "op": "Add", "case": ONE.0, "reason": "it wraps" }));
    let list = KnownFailures::open(&repository.path("known.json")).unwrap();
    let run = |bugs: &[usize], options: ConformOptions| {
        npu::plant(bugs);
        list.judge(conform(&Context::open(&ContextOptions::new("npu")).unwrap(), &options.op("Add")).unwrap())
    };
    let [clean, known, both] = [&[][..], &[ONE.1], &[ONE.1, OTHER.1]].map(|bugs| run(bugs, ConformOptions::default()));
    assert_eq!([&clean, &known, &both].map(|it| it.verdict), [Verdict::Fail, Verdict::Pass, Verdict::Fail]);
    assert_eq!((known.passed, known.failed, both.failed), (clean.passed - 1, 0, 1));
    assert!(known.to_string().contains("known: Add adder 31x33: it wraps"), "{known}");
    assert_eq!(json!(known)["known_failures"][0]["known"], "it wraps");
    write_junit(&repository.path("j.xml"), "suite", known.junit()).unwrap();
    assert!(repository.read("j.xml").contains("<skipped message=\"known failure: it wraps\""));
    assert_eq!(run(&[ONE.1], ConformOptions::default().case(ONE.0)).verdict, Verdict::NotGated);
}

#[test]
fn a_listed_case_that_passes_fails_the_check_unless_it_is_another_providers() {
    expecting(json!({ "op": "Add", "case": "33x65-row", "reason": "it wraps" })).exits(1).says("no longer fails");
    expecting(json!({ "op": "Add", "case": "33x65-row", "provider": "absent", "reason": "it wraps" })).exits(0);
}

#[test]
fn a_list_that_names_no_case_or_gives_no_reason_is_bad_input() {
    expecting(json!({ "op": "Add", "case": "typo", "reason": "it wraps" })).exits(2).says("Add has no case `typo`");
    expecting(json!({ "op": "Ad", "case": "33x65-row", "reason": "it wraps" })).exits(2).says("unknown op `Ad`");
    expecting(json!({ "op": "Add", "reason": "it wraps" })).exits(2).says("an `op` and a `case`");
    expecting(json!({ "op": "Add", "case": "33x65-row", "reason": " " })).exits(2).says("empty `reason`");
}
