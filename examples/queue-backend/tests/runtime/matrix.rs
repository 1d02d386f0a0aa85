//! What the support matrix keeps of crashes, hangs, bias and the gate's batched phase.

use std::fs::{self, File};
use std::time::SystemTime;

use serde_json::json;
use tempfile::TempDir;

use crate::command;

/// A repository whose one lane has a planted fault, and gates the models `first` and `second`.
struct Lane(TempDir, &'static str);

impl Lane {
    fn with(fault: &'static str) -> Self {
        let root = TempDir::new().unwrap();
        File::create(root.path().join("kernels")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let models = ["first", "second"].map(|name| json!({ "name": name, "model": "embedded:tiny-mistral" }));
        let lane = json!({ "name": "queue", "device": "queue", "options": { "fault": fault }, "sources": ["kernels"] });
        let plan = json!({ "version": 1, "models": models, "lanes": [lane] });
        fs::create_dir(root.path().join("matrix")).unwrap();
        fs::write(root.path().join("matrix/lanes.json"), plan.to_string()).unwrap();
        Self(root, fault)
    }

    /// Runs `matrix`, and returns its report and both pages.
    #[track_caller]
    fn matrix(&self, flags: &str, exit: i32) -> String {
        let mut command = command(self.1, &["matrix", "--html", "page.html"]);
        let output = command.args(flags.split_whitespace()).current_dir(&self.0).output().unwrap();
        let report = String::from_utf8(output.stdout).unwrap();
        assert_eq!(output.status.code(), Some(exit), "{report}{}", String::from_utf8_lossy(&output.stderr));
        report + &["matrix.md", "page.html"].map(|page| fs::read_to_string(self.0.path().join(page)).unwrap()).concat()
    }
}

#[track_caller]
fn assert_shows(pages: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(pages.contains(part), "no {part:?} in {pages}"));
}

#[test]
fn a_crash_costs_one_case_or_one_gate() {
    let pages = Lane::with("segfaults:SiluAndMul").matrix("", 1);
    let rows =
        ["| SiluAndMul | ❌ failed (1 crashed) |", "| first | ❌ failed (crashed) |\n| second | ❌ failed (crashed) |"];
    assert_shows(&pages, &rows);
    assert_shows(&pages, &["| Add | 🧪 stand-in |", "SIGSEGV"]);
}

#[test]
fn a_gate_that_hangs_is_another_fault_than_one_that_crashed() {
    let lane = Lane::with("hangs:Add");
    assert_shows(&lane.matrix("--only first --timeout 5", 1), &["| first | ❌ failed (hung) |"]);
    let file = lane.0.path().join("matrix/evidence/queue.json");
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("hung: ", "crashed: ")).unwrap();
    let report = lane.matrix("--check --timeout 5", 1);
    assert_shows(&report, &["model first has a gate that crashed in the evidence, and a gate that hung here"]);
}

#[test]
fn bias_is_shown_and_fails_nothing() {
    let pages = Lane::with("truncates:Add").matrix("--only conform", 0);
    assert_shows(&pages, &["| Add | 🧪 stand-in (biased) |", "| RmsNorm | 🧪 stand-in |", "% too small"]);
}

#[test]
fn a_gate_that_fails_only_in_a_batch_says_so() {
    let pages = Lane::with("wrong-in-batch:RopeFromCache").matrix("--only first", 1);
    assert_shows(&pages, &["| first | ❌ failed (16/16, ", "/16 batched, ", "<b>batched phase:</b> prompt "]);
}
