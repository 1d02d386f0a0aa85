//! A check's two processes, under signals. Linux lists a process's children, which these tests need.
#![cfg(target_os = "linux")]

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::repository::Repository;

const OPSEL: &str = env!("CARGO_BIN_EXE_opsel");

fn recording(repository: &Repository) -> Child {
    let mut command = Command::new(OPSEL);
    command.args(["matrix", "--threads", "1", "--only", "llama"]).current_dir(repository.path(""));
    command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

/// The child of `parent`, as soon as there is one.
fn worker_of(parent: &Child) -> Pid {
    let children = || fs::read_to_string(format!("/proc/{0}/task/{0}/children", parent.id())).unwrap();
    std::iter::repeat_with(children).find_map(|ids| Pid::from_raw(ids.trim().parse().ok()?)).unwrap()
}

/// The pipe ends only when both processes have gone.
fn wait_for_both(mut parent: Child) {
    parent.stderr.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    parent.wait().unwrap();
}

#[test]
fn a_check_whose_parent_is_killed_as_it_starts_writes_no_evidence() {
    let repository = Repository::with_lanes(&["cpu"]);
    let mut parent = recording(&repository);
    let worker = worker_of(&parent);
    kill_process(worker, Signal::STOP).unwrap();
    parent.kill().unwrap();
    let stderr = parent.stderr.take();
    parent.wait().unwrap();
    kill_process(worker, Signal::CONT).unwrap();
    stderr.unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert!(!repository.path("matrix/evidence").exists());
}

#[test]
fn an_ignored_sigchld_runs_a_check_once() {
    let line = "trap '' CHLD; exec \"$0\" conform --op Add --case 33x65-row";
    let output = Command::new("bash").args(["-c", line, OPSEL]).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success() && text.matches("PASS").count() == 1 && !text.contains("warning"), "{text}");
}

#[test]
fn sigterm_while_evidence_is_saved_leaves_no_temporary_file() {
    for micros in [0, 300, 1000, 3000, 10_000] {
        let repository = Repository::with_lanes(&["cpu"]);
        let mut parent = recording(&repository);
        let worker = worker_of(&parent);
        // The gate's report comes just before the files are written.
        assert!(BufReader::new(parent.stderr.as_mut().unwrap()).lines().any(|line| line.unwrap().starts_with("PASS")));
        std::thread::sleep(std::time::Duration::from_micros(micros));
        // The worker may have ended by now.
        let _ = [worker, Pid::from_child(&parent)].map(|process| kill_process(process, Signal::TERM));
        wait_for_both(parent);
        let entries = ["", "matrix/evidence"].into_iter().filter_map(|it| repository.path(it).read_dir().ok());
        let names: Vec<_> = entries.flatten().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        assert!(names.iter().all(|name| !name.starts_with('.')), "{names:?}");
    }
}
