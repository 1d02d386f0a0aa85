//! Recording and checking a lane whose device has bugs, through the library.

use opsel::ops::ContextOptions;
use opsel::proof::{MatrixReport, Verdict};
use serde_json::json;

use crate::npu::{self, ONE, OTHER};
use crate::read_json;
use crate::repository::Repository;

const EVIDENCE: &str = "matrix/evidence/npu.json";
/// The width of tiny Llama's sums.
const IN_THE_MODEL: usize = 128;

fn without_models() -> Repository {
    let repository = Repository::with_lanes(&["npu"]);
    repository.edit_plan(|plan| plan["models"] = json!([]));
    repository
}

fn record(repository: &Repository, bugs: &[usize]) -> MatrixReport {
    npu::plant(bugs);
    repository.open().record(&ContextOptions::new("npu"), &[]).unwrap()
}

fn check(repository: &Repository, bugs: &[usize]) -> MatrixReport {
    npu::plant(bugs);
    repository.open().write_page().unwrap();
    repository.open().check(|device| Some(ContextOptions::new(device))).unwrap()
}

fn list_as_declined(repository: &Repository, model: &str) {
    let listed = json!([{ "model": model, "reason": "most ops fall back" }]);
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = listed);
}

#[track_caller]
fn gives(report: MatrixReport, verdict: Verdict, text: &str) {
    assert!(report.verdict == verdict && report.to_string().contains(text), "{report}");
}

#[test]
fn a_new_bug_in_an_op_that_already_fails_fails_the_check() {
    let repository = without_models();
    gives(record(&repository, &[ONE.1]), Verdict::Fail, "op Add is Failed, in case 31x33 on adder");
    assert!(repository.read(EVIDENCE).contains(r#"{ "case": "31x33", "provider": "adder", "status": "failed", "#));
    repository.shows("| Add | ❌ failed (1 failing) |");
    gives(check(&repository, &[ONE.1]), Verdict::Fail, "1 problems");
    for bugs in [&[ONE.1, OTHER.1][..], &[OTHER.1]] {
        gives(check(&repository, bugs), Verdict::Fail, "case 1x1 on adder, is Passed in the evidence, and Failed here");
    }
}

#[test]
fn a_lane_with_a_list_fails_on_a_failure_off_it_and_on_a_listed_one_that_passes() {
    let repository = without_models();
    let listed = json!([{ "op": "Add", "case": ONE.0, "reason": "it <wraps>" }]);
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = listed);
    record(&repository, &[ONE.1]);
    repository.shows("| Add | ⚠️ known (1 failing) |");
    repository.shows("| npu | Add 31x33 | it &lt;wraps&gt; |");
    gives(check(&repository, &[ONE.1]), Verdict::Pass, "known: lane `npu`: op Add, case 31x33 on adder: it <wraps>");

    // Recording the change does not make it expected.
    for (bugs, text) in [(&[ONE.1, OTHER.1][..], "Failed, in case 1x1"), (&[], "case 31x33 no longer fails")] {
        gives(record(&repository, bugs), Verdict::Fail, text);
        gives(check(&repository, bugs), Verdict::Fail, text);
    }
}

#[test]
fn a_stored_failure_that_is_not_listed_fails_the_check_where_the_lane_cannot_run() {
    let repository = without_models();
    record(&repository, &[ONE.1]);
    repository.matrix("--check").exits(1).says("problem: lane `npu`: op Add is Failed, in case 31x33 on adder");
    repository.write("npu/lib.rs", "other kernels\n");
    repository.shows("| Add | ⌛ stale (had failed) |");
    repository.matrix("--check").exits(1).says("op Add is Failed");

    let listed = json!([{ "op": "Add", "case": ONE.0, "provider": "adder", "reason": "it wraps" }]);
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = listed);
    repository.matrix("--render").exits(0);
    repository.matrix("--check").exits(3).says("0 problems, 1 known failures; not checked: lane `npu`");
}

#[test]
fn a_stored_decline_fails_the_check_for_a_model_and_is_named_for_an_op() {
    let repository = Repository::with_lanes(&["npu"]);
    record(&repository, &[]);
    repository.edit(EVIDENCE, |evidence| {
        assert_eq!(evidence["models"]["llama"]["status"], "declined");
        evidence["ops"]["Add"]["declined"] = json!(1);
        evidence["ops"]["Add"]["declined_at_real_shapes"] = json!(1);
    });
    repository.matrix("--render").exits(0);
    let ran = repository.matrix("--check").exits(1).says("problem: lane `npu`: model llama is Declined");
    ran.says("not checked: lane `npu`: the real shapes that are declined in Add");
}

#[test]
fn a_misspelt_known_failure_is_refused_whether_or_not_the_lane_can_run() {
    let repository = without_models();
    record(&repository, &[]);
    for (entry, cause) in [
        (json!({ "op": "Ad", "case": ONE.0, "reason": "x" }), "unknown op `Ad`"),
        (json!({ "op": "Add", "case": "31x3", "reason": "x" }), "Add has no case `31x3`"),
        (json!({ "op": "Add", "case": ONE.0, "provider": "ader", "reason": "x" }), "no provider `ader`; it has: adder"),
    ] {
        repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = json!([entry]));
        repository.matrix("--check").exits(2).says(cause);
        let refusal = repository.open().check(|device| Some(ContextOptions::new(device))).unwrap_err();
        assert!(refusal.to_string().contains(cause), "{refusal}");
    }
}

#[test]
fn the_verdict_names_the_hardware_the_lanes_and_the_models_that_were_not_checked() {
    let repository = Repository::with_lanes(&["npu", "absent"]);
    record(&repository, &[]);
    list_as_declined(&repository, "llama");
    repository.edit(EVIDENCE, |evidence| evidence["runs_on"] = json!("another chip"));
    repository.edit_plan(|plan| plan["lanes"][0]["record_only"] = json!(["llama"]));
    let verdict = "PASS: 1 lanes ran here, 0 problems, 1 known failures; not checked: lane `npu` on another chip, as it ran \
                   on a test chip here; llama in lane `npu`; lane `absent`, which has no evidence";
    // A model that ran again would find this bug.
    gives(check(&repository, &[IN_THE_MODEL]), Verdict::Pass, verdict);

    repository.edit(EVIDENCE, |evidence| evidence["models"]["llama"]["status"] = json!("failed"));
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = json!([]));
    gives(check(&repository, &[]), Verdict::Fail, "model llama is Failed");
    repository.edit_plan(|plan| plan["lanes"][0]["record_only"] = json!(["lama"]));
    repository.matrix("--check").exits(2).says("`lama` under `record_only`");
}

#[test]
fn a_known_gate_is_never_passed_and_a_new_fault_in_it_fails_the_check() {
    let repository = Repository::with_lanes(&["npu"]);
    let listed = json!([{ "model": "llama", "reason": "only sums so far" }]);
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = listed);
    gives(record(&repository, &[]), Verdict::Pass, "known: model llama: only sums so far");
    repository.shows("| llama | ⚠️ known (16/16, served) |");
    gives(check(&repository, &[IN_THE_MODEL]), Verdict::Fail, "llama is Declined in the evidence, and Failed here");

    repository.edit(EVIDENCE, |evidence| evidence["models"]["llama"]["gate"]["fallbacks"] = json!(7));
    gives(check(&repository, &[]), Verdict::Fail, "[backend proof] failing with 0 declines and 7 fallbacks in the");
    repository.edit_plan(|plan| plan["models"][0]["name"] = json!("other"));
    repository.matrix("--render").exits(2).says("known failure of the model `llama`, which it does not gate");
}

#[test]
fn a_gate_that_panics_leaves_no_earlier_result() {
    let repository = Repository::with_lanes(&["npu"]);
    record(&repository, &[]);
    repository.shows("| llama | ↩️ declined (16/16, served) |");
    gives(record(&repository, &[npu::PANIC]), Verdict::Fail, "model llama is Failed");
    repository.shows("| llama | ❌ failed |");
}

#[test]
fn other_cases_or_another_build_of_the_ops_make_their_cells_stale_where_the_lane_cannot_run() {
    let repository = without_models();
    record(&repository, &[]);
    repository.shows("| Add | ✅ hardware |");
    repository.edit(EVIDENCE, |evidence| evidence["ops"]["Add"]["case_ids_sha256"] = json!("of fewer cases"));
    repository.shows("| Add | ⌛ stale |");
    repository.shows("| Matmul | no provider |");
    repository.shows("| Projections | decomposed |");
    repository.edit(EVIDENCE, |evidence| evidence["ops_sha256"] = json!("of looser tolerances"));
    repository.shows("| Matmul | ⌛ stale |");
    repository.matrix("--check").exits(3).says("this program has no device `npu`").says("0 problems");
    gives(check(&repository, &[]), Verdict::Fail, "is stale, as the ops, their cases or their tolerances have changed");
}

#[test]
fn the_hash_of_the_ops_is_that_of_their_sources() {
    let repository = without_models();
    std::os::unix::fs::symlink(concat!(env!("CARGO_MANIFEST_DIR"), "/ops/src"), repository.path("src")).unwrap();
    repository.edit_plan(|plan| plan["lanes"][0]["sources"] = json!(["src"]));
    record(&repository, &[]);
    let evidence = read_json(repository.path(EVIDENCE));
    assert_eq!(evidence["ops_sha256"], evidence["sources_sha256"]);
}

#[test]
fn options_belong_to_a_lane_of_their_own() {
    let (repository, fast) = (without_models(), ContextOptions::new("npu").device_option("mode", "fast"));
    let refusal = repository.open().record(&fast, &[]).unwrap_err().to_string();
    assert!(refusal.contains(r#"no lane `npu-…` of `npu` with the `options` {"mode": "fast"}"#), "{refusal}");

    let lane = json!({ "name": "npu-fast", "device": "npu", "options": { "mode": "fast" }, "sources": ["npu"] });
    repository.edit_plan(|plan| plan["lanes"].as_array_mut().unwrap().push(lane));
    assert_eq!(repository.open().record(&fast, &[]).unwrap().ran, ["npu-fast"]);
    repository.shows("| Add | not run | ✅ hardware |");
    repository.shows(" | mode=fast | full | adder |");
    gives(check(&repository, &[]), Verdict::NotGated, "npu: it could run, but has no evidence");
    record(&repository, &[]);
    assert_eq!(check(&repository, &[]).ran, ["npu", "npu-fast"]);

    repository.edit_plan(|plan| plan["lanes"][1]["options"]["mode"] = json!("$(slow)"));
    repository.shows("| Add | ✅ hardware | ⌛ stale |");
    gives(check(&repository, &[]), Verdict::Fail, "run `matrix --device npu --device-opt mode='$(slow)'`");
}

#[test]
fn emptied_or_partial_evidence_is_no_pass() {
    let repository = without_models();
    record(&repository, &[]);
    gives(check(&repository, &[]), Verdict::Pass, "ran here: npu");
    repository.edit(EVIDENCE, |evidence| drop(evidence["ops"].as_object_mut().unwrap().remove("Add")));
    gives(check(&repository, &[]), Verdict::Fail, "op Add is NotRun in the evidence");
    repository.edit(EVIDENCE, |evidence| evidence["ops"] = json!({}));
    gives(check(&repository, &[]), Verdict::Fail, "there is no evidence of conform");
    record(&repository, &[]);
    repository.write("matrix.md", "everything works\n");
    gives(repository.open().check(|_| None).unwrap(), Verdict::Fail, "matrix.md differs");
}

#[test]
fn a_renamed_model_passes_once_it_is_recorded_again() {
    let repository = Repository::with_lanes(&["npu"]);
    record(&repository, &[]);
    repository.edit_plan(|plan| plan["models"][0]["name"] = json!("renamed"));
    record(&repository, &[]);
    assert!(!repository.read(EVIDENCE).contains("llama"));
    list_as_declined(&repository, "renamed");
    gives(check(&repository, &[]), Verdict::Pass, "0 problems");
}

#[test]
fn the_html_page_stands_alone_and_holds_cases_limits_providers_and_reasons() {
    let repository = without_models();
    let listed = json!([{ "op": "Add", "case": ONE.0, "reason": "it <wraps>" }]);
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = listed);
    record(&repository, &[ONE.1]);
    repository.matrix("--html {}/page.html").exits(0);
    let page = repository.read("page.html");
    for part in ["<button popovertarget=\"op-1-npu\">⚠️ known", "id=\"op-1-npu\"", "<td>31x33<td>adder", " of 2.0e-5"]
    {
        assert!(page.contains(part), "no {part:?} in {page}");
    }
    assert!(page.contains("<b>Known:</b> it &lt;wraps&gt;") && page.contains("expected "), "{page}");
    assert!(["<script", "<link", "src=", "href=", "url("].iter().all(|part| !page.contains(part)));
}
