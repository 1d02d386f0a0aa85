//! Each planted mistake, against its row of the table in `docs/checks.md`.

use serde_json::Value;

use crate::{failures, json, list, rerun, text};

fn is_biased(report: &Value, op: &str) -> bool {
    list(&report["biased"]).iter().any(|it| it["op"] == op && it["growth"].as_f64().unwrap() < 0.0)
}

fn conform(fault: &str, op: &str, flags: &[&str]) -> &'static str {
    let report = json(fault, &[&["conform", "--op", op], flags].concat());
    for failure in failures(&report) {
        assert_ne!(failure["provider"], "spare", "{failure}");
        assert_eq!(rerun(&failure["rerun"]), Some(1), "{failure}");
    }
    match (report["verdict"] == "fail", is_biased(&report, op)) {
        (true, _) => "fails",
        (false, true) => "biased",
        (false, false) => "passes",
    }
}

fn gate(fault: &str, op: &str, flags: &[&str]) -> &'static str {
    let report = json(fault, &[&["gate"], flags].concat());
    match &report["diagnosis"] {
        _ if report["verdict"] == "pass" => "passes",
        _ if report["error"].as_str().is_some_and(|error| error.contains(" during ")) => "names a call",
        _ if report["passed"] == 16 && report["batched"]["passed"] != 16 => "fails in the batch",
        found if found["first_wrong"]["op"] == op && report["served"]["passed"] != 16 => {
            "fails when served, and names it"
        }
        found if found["eager_passes"] == true => "fails: eager steps pass",
        found if found["unfused_passes"] == true => "fails: unfused passes",
        found if found["reference_passes"] == true => "fails",
        _ => panic!("{report}"),
    }
}

fn diff(fault: &str, op: &str, flags: &[&str]) -> &'static str {
    let report = json(fault, &[&["diff"], flags].concat());
    let problem = report["free_run"]["problem"].as_str().unwrap_or_default();
    match (&report["first_wrong"], &report["error"]) {
        (_, Value::String(error)) if error.contains(&format!("during {op} at ")) => "names it",
        (wrong, _) if wrong["op"] == op && problem.is_empty() => "names it",
        (wrong, _) if wrong["op"] == op => "names it, by bisection",
        _ if report["passes_alone"] == true => "names a victim, as such",
        _ if problem.contains("the set-up is wrong") => "fails: a set-up with waits passes",
        _ if problem.contains("eager steps pass") => "fails: eager steps pass",
        _ if report["verdict"] == "pass" && is_biased(&report, op) => "biased",
        _ if report["verdict"] == "pass" => "passes",
        _ => panic!("{report}"),
    }
}

fn check(mistake: &str, ops: &[&str]) {
    let page = std::fs::read_to_string("../../docs/checks.md").unwrap();
    let timeout: &[_] = if mistake == "hangs" { &["--timeout", "5"] } else { &[] };
    let model: &[_] = match mistake {
        "reads-padding" => &["embedded:tiny-odd"],
        "state-in-place" => &["../../fixtures/tiny-lfm2"],
        _ => &[],
    };
    let model = [timeout, model].concat();
    let row = |op: &&str| {
        let fault = format!("{mistake}:{}", if ["truncates", "one-bucket"].contains(&mistake) { "all" } else { op });
        let cells = [conform(&fault, op, timeout), gate(&fault, op, &model), diff(&fault, op, &model)];
        format!("| `{mistake}` | `{op}` | {} |", cells.join(" | "))
    };
    let missing: Vec<_> = ops.iter().map(row).filter(|row| !page.contains(row)).collect();
    assert!(missing.is_empty(), "docs/checks.md should have:\n{}", missing.join("\n"));
}

macro_rules! table {
    ($($mistake:ident: $($op:ident),+;)+) => {$(
        #[test]
        fn $mistake() {
            check(&stringify!($mistake).replace('_', "-"), &[$(stringify!($op)),+]);
        }
    )+};
}

table! {
    unwritten: RmsNorm, SiluAndMul;
    assumes_zeros: Add, PagedAttention;
    cached_by_shape: RopeFromCache, ReshapeAndCache;
    reads_padding: RmsNorm, GreedyArgmax;
    overruns: Add, RmsNorm;
    flat_grid: SiluAndMul;
    one_binding: Embedding;
    no_wait: Add, SiluAndMul;
    early_upload: RopeCosSinCache;
    hidden_fusion: RmsNorm, SiluAndMul;
    wrong_in_batch: RopeFromCache, PagedAttention;
    wrong_in_second_chunk: RopeFromCache, PagedAttention;
    segfaults: Add, SiluAndMul;
    exits: RmsNorm;
    hangs: Add, SiluAndMul;
    truncates: Matmul, RmsNorm;
    wrong: AddNorm, Projections;
    stale_positions: RopeFromCache;
    stale_blocks: PagedAttention;
    one_bucket: PagedAttention;
    writes_shared_block: ReshapeAndCache;
    keyed_by_place: PagedAttention;
    never_rolls_back: ReshapeAndCache;
    state_in_place: CausalConv;
}

/// `Add` and `GatherRows` make the inputs of other ops' cases, so a mistake of theirs could be blamed on those.
#[test]
fn a_mistake_in_one_op_fails_no_case_of_another() {
    for mistake in ["overruns", "no-wait", "assumes-zeros", "segfaults"] {
        for (faulty, other) in [("Add", "SiluAndMul"), ("GatherRows", "RmsNorm"), ("Matmul", "Add")] {
            let report = json(&format!("{mistake}:{faulty}"), &["conform", "--op", other]);
            assert_eq!(report["verdict"], "pass", "{mistake}:{faulty} {:?}", failures(&report));
        }
    }
}

#[test]
fn the_diff_that_a_gate_points_to_fails_too() {
    for fault in [
        "wrong-in-second-chunk:PagedAttention",
        "one-bucket:all",
        "stale-blocks:PagedAttention",
        "hidden-fusion:RmsNorm",
    ] {
        let (_, report) = text(fault, &["gate"]);
        let hint = report.lines().find(|line| line.starts_with("FAIL")).and_then(|line| line.split('`').nth(1));
        assert_eq!(json(fault, &Vec::from_iter(hint.unwrap().split(' ')))["verdict"], "fail", "{report}");
    }
}

#[test]
fn a_fault_of_a_new_context_is_not_blamed_on_fusion_or_replay() {
    let diagnosis = &json("early-upload:RopeCosSinCache", &["gate"])["diagnosis"];
    let ways =
        ["control_passes", "eager_passes", "unfused_passes", "reference_passes"].map(|way| diagnosis[way].as_bool());
    assert_eq!(ways, [false, false, false, true].map(Some), "{diagnosis}");
}

#[test]
fn a_trace_does_not_hide_a_wrong_fusion_inside_the_device() {
    let folder = tempfile::tempdir().unwrap();
    let (code, report) = text("hidden-fusion:RmsNorm", &["gate", "--trace", folder.path().join("t").to_str().unwrap()]);
    assert!(code == 1 && report.contains("traced calls pass"), "{report}");
}

#[test]
fn bisection_finds_an_early_pair_that_the_device_fuses() {
    let report = json("hidden-fusion:SiluAndMul", &["diff"]);
    let (wrong, problem) = (&report["first_wrong"], report["free_run"]["problem"].as_str().unwrap());
    assert!(wrong["site"].as_str().unwrap().contains("layers.0") && wrong["step"].as_u64() <= Some(1), "{wrong}");
    assert!(problem.contains("Matmul at ") && problem.contains("up_proj"), "{problem}");
}

#[test]
fn a_device_that_can_stall_shows_an_op_that_does_not_wait_in_every_case() {
    let report = json("no-wait:SiluAndMul", &["conform", "--op", "SiluAndMul", "--device-opt", "stall=true"]);
    assert!(failures(&report).len() > report["passed"].as_u64().unwrap() as usize, "{report}");
}
