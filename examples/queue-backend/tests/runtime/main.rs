//! The checks, through the command line, against a device that queues, pools, fuses and replays.

mod export;
mod honest;
mod isolation;
mod matrix;
mod mistakes;
mod traffic;

use std::process::{Command, Output};

use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_queue-backend");

/// A command on the device with this `MISTAKE:OP`, or on the honest one.
fn command(fault: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(PROGRAM);
    command.args(arguments).args(["--device", "queue"]).env_remove("GITHUB_STEP_SUMMARY");
    command.args((!fault.is_empty()).then(|| format!("--device-opt=fault={fault}")));
    command
}

/// The exit code, and stdout followed by stderr.
fn text(fault: &str, arguments: &[&str]) -> (i32, String) {
    let Output { status, stdout, stderr } = command(fault, arguments).output().unwrap();
    (status.code().unwrap(), String::from_utf8([stdout, stderr].concat()).unwrap())
}

/// The report, whose verdict the exit code must agree with.
fn json(fault: &str, arguments: &[&str]) -> Value {
    let output = command(fault, arguments).arg("--json").output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let code = ["pass", "fail"].iter().position(|verdict| report["verdict"] == *verdict);
    assert_eq!(code.map(|code| code as i32), output.status.code(), "{report}");
    report
}

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("{value} is no list"))
}

fn failures(report: &Value) -> Vec<&Value> {
    list(&report["results"]).iter().filter(|result| result["status"] == "failed").collect()
}

/// Runs a command that a report printed, and returns its exit code.
fn rerun(line: &Value) -> Option<i32> {
    let words = shlex::split(line.as_str().unwrap()).unwrap();
    Command::new(&words[0]).args(&words[1..]).env_remove("GITHUB_STEP_SUMMARY").output().unwrap().status.code()
}
