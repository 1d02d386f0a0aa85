//! A crash, an exit or a hang costs one case.

use std::io::Read;
use std::process::Stdio;

use crate::{command, failures, json, list, text};

#[test]
fn the_other_cases_run_and_keep_their_results() {
    let honest = json("", &["conform", "--op", "RmsNorm"]);
    for (mistake, reason) in [
        ("segfaults", "SIGSEGV"),
        ("exits", "exit status: 0"),
        ("poisons", "stopped the queue"),
        ("hangs", "no answer for 5 s"),
    ] {
        let report = json(&format!("{mistake}:RmsNorm"), &["conform", "--op", "RmsNorm", "--timeout", "5"]);
        assert_eq!(list(&report["results"]).len(), list(&honest["results"]).len());
        assert!(!failures(&report).is_empty() && report["passed"].as_u64() > Some(5), "{report}");
        for (result, expected) in list(&report["results"]).iter().zip(list(&honest["results"])) {
            match result["reason"].as_str() {
                Some(found) => {
                    assert!(found.contains(reason) && result["case"].as_str().unwrap().contains("33x"), "{result}")
                }
                None => assert_eq!(result, expected),
            }
        }
    }
}

#[test]
fn a_gate_that_crashes_leaves_an_error_in_its_junit_file() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("gate.xml");
    let (code, report) = text("exits:RmsNorm", &["gate", "--junit", file.to_str().unwrap()]);
    assert!(code == 1 && report.contains("crashed"), "{report}");
    assert!(std::fs::read_to_string(file).unwrap().contains("crashed"));
}

#[test]
fn a_timeout_of_0_runs_the_check_in_the_process_itself() {
    let status = command("segfaults:Add", &["conform", "--op", "Add", "--timeout", "0"]).output().unwrap().status;
    assert_eq!(std::os::unix::process::ExitStatusExt::signal(&status), Some(11));
}

#[test]
fn a_child_that_hangs_does_not_outlive_its_parent() {
    // The warning of a fallback shows that the child has begun.
    let mut parent = command("hangs:Add", &["gate", "embedded:tiny-odd", "--disable", "RmsNorm:*"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stderr = parent.stderr.take().unwrap();
    stderr.read_exact(&mut [0]).unwrap();
    parent.kill().unwrap();
    parent.wait().unwrap();
    // The pipe ends only when the child has gone too.
    stderr.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn a_hang_between_calls_gets_a_verdict_too() {
    for fault in ["hangs-in-free:SiluAndMul", "hangs-in-cache:all"] {
        for check in ["gate", "diff"] {
            let (code, report) = text(fault, &[check, "--timeout", "3"]);
            assert!(code == 1 && report.contains("no answer for 3 s"), "{fault}: {report}");
        }
    }
}
