//! Starts the ranks, and reads what they said.

use std::process::Command;

use serde_json::Value;

use crate::AS_OPSEL;

/// A job that has not ended by then hangs, and `timeout` gives it the exit code [`HUNG`].
const LIMIT_SECONDS: &str = "900";
const HUNG: i32 = 124;
/// Nothing leaves this machine: the ranks share memory, and the launcher stays on loopback.
const ON_THIS_MACHINE: &str = "--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo";

pub struct Ended {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// The launcher, with `options` for it. Each of `ranks` is one rank's arguments, after any `NAME=value` of its environment.
pub fn mpirun(before: &[&str], options: &str, ranks: &[&str]) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--foreground", "--kill-after=10", LIMIT_SECONDS]).args(before).arg("mpirun").env(AS_OPSEL, "1");
    command.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]).args(options.split_whitespace());
    for (rank, line) in ranks.iter().enumerate() {
        let words = Vec::from_iter(line.split_whitespace());
        let (variables, arguments) = words.split_at(words.iter().take_while(|word| word.contains('=')).count());
        command.args((rank > 0).then_some(":")).args(["-n", "1", "-x", AS_OPSEL]);
        command.args(variables.iter().flat_map(|variable| ["-x", variable]));
        command.arg(std::env::current_exe().unwrap()).args(arguments);
    }
    command
}

pub fn local(ranks: &[&str]) -> Command {
    mpirun(&[], ON_THIS_MACHINE, ranks)
}

/// The same command on every rank.
pub fn split(ranks: usize, line: &str) -> Ended {
    Ended::of(&mut local(&vec![&*format!("{line} --tensor-parallel {ranks}"); ranks]))
}

/// The command in one process, with no launcher.
pub fn alone(line: &str) -> Ended {
    Ended::of(Command::new(std::env::current_exe().unwrap()).env(AS_OPSEL, "1").args(line.split_whitespace()))
}

impl Ended {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), stdout, stderr }
    }

    /// The one document on stdout of a job that succeeded.
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        serde_json::from_str(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn passes_on(&self, ranks: usize) {
        let report = self.json();
        assert_eq!((report["verdict"].as_str(), report["ranks"].as_u64()), (Some("pass"), Some(ranks as u64)));
    }

    #[track_caller]
    pub fn fails_with(&self, causes: &[&str]) {
        let said = format!("{}{}", self.stdout, self.stderr);
        assert!(![0, HUNG].contains(&self.code) && !said.contains("PASS"), "exit {}: {said}", self.code);
        causes.iter().for_each(|cause| assert!(said.contains(cause), "no {cause:?} in {said}"));
    }
}
