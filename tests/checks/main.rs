//! The checking commands, through the `opsel` binary.

mod devices;
mod far;
mod files;
mod fusion;
mod gate;
mod goldens;
mod known;
mod lanes;
mod matrix;
mod mixtures;
mod model_author;
mod npu;
mod perplexity;
mod processes;
mod ranks;
mod reports;
mod repository;
mod rounding;
mod selection;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

struct Ran {
    code: i32,
    stdout: String,
    stderr: String,
}

/// Runs `opsel` with the words of `line`, where `{}` stands for `path`.
fn opsel_at(line: &str, path: &Path) -> Ran {
    let words = line.split_whitespace().map(|word| word.replace("{}", path.to_str().unwrap()));
    let output = Command::new(env!("CARGO_BIN_EXE_opsel")).args(words).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { code: output.status.code().unwrap(), stdout, stderr }
}

fn opsel(line: &str) -> Ran {
    opsel_at(line, Path::new(""))
}

impl Ran {
    #[track_caller]
    fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{}{}", self.stdout, self.stderr);
        assert!(code == 0 || !self.stdout.contains("PASS"), "{}", self.stdout);
        self
    }

    #[track_caller]
    fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in {}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap()
    }
}

fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// The sum of a field over the rows of `op` in a document's stats.
fn total(document: &Value, op: &str, pointer: &str) -> u64 {
    let rows = document["stats"]["ops"].as_array().unwrap().iter().filter(|row| row["op"] == op);
    rows.filter_map(|row| row.pointer(pointer)?.as_u64()).sum()
}
