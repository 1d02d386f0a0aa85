//! The files and streams that checks write to, when they are odd, full or gone.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{FileTypeExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::{opsel_at, read_json};

const OPSEL: &str = env!("CARGO_BIN_EXE_opsel");
const QUICK: &str = "conform --op Add --case 33x65-row";
const SHORT_RUN: &str = "run fixtures/tiny-llama --prompt-ids 1,2 --max-tokens 2";

/// Runs a shell line in which `$0` is the binary and `$1` the folder, and in which no file can grow.
fn on_a_full_disk(line: &str, folder: &Path) -> std::process::Output {
    let script = format!("trap '' XFSZ; ulimit -f 0; exec \"$0\" {line}");
    Command::new("sh").args(["-c", &script, OPSEL]).arg(folder).output().unwrap()
}

#[test]
fn no_early_end_leaves_an_old_pass_in_the_junit_file() {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("j.xml");
    opsel_at(&format!("{QUICK} --junit {{}}"), &file).exits(0);
    let pass = fs::read_to_string(&file).unwrap();
    let mut ends = vec![
        ("gate --no-such-flag --junit {}", 2),
        ("gate --junit={} --threads 0", 2),
        ("gate --junit {} --device npu", 2),
        ("conform --junit {} --expect absent.json", 2),
    ];
    ends.extend(cfg!(not(feature = "metal")).then_some(("gate --junit {} --device metal", 3)));
    for (line, code) in ends {
        fs::write(&file, &pass).unwrap();
        opsel_at(line, &file).exits(code);
        assert!(fs::read_to_string(&file).unwrap().contains("errors=\"1\""), "{line}");
    }

    fs::write(&file, &pass).unwrap();
    opsel_at("gate --junit {} --help", &file).exits(0);
    assert_eq!(fs::read_to_string(&file).unwrap(), pass);
    assert_eq!(on_a_full_disk("gate --junit \"$1\"/j.xml", folder.path()).status.code(), Some(2));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_link_and_a_pipe_are_written_through_once() {
    for (line, mark) in
        [(format!("{QUICK} --junit {{}}"), "<?xml"), (format!("{SHORT_RUN} --trace {{}}"), "traceEvents")]
    {
        let folder = TempDir::new().unwrap();
        let [link, target, pipe] = ["link", "target", "pipe"].map(|name| folder.path().join(name));
        symlink("target", &link).unwrap();
        for _dangling_and_then_not in 0..2 {
            opsel_at(&line, &link).exits(0);
            assert!(link.is_symlink());
            assert_eq!(fs::read_to_string(&target).unwrap().matches(mark).count(), 1);
        }

        assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
        let reader = std::thread::spawn({
            let pipe = pipe.clone();
            || fs::read_to_string(pipe).unwrap()
        });
        opsel_at(&line, &pipe).exits(0);
        let text = reader.join().unwrap();
        assert!(text.matches(mark).count() == 1 && !text.contains("did not finish"), "{text}");
        assert!(pipe.metadata().unwrap().file_type().is_fifo());
    }
}

#[test]
fn a_closed_or_full_stderr_changes_no_result() {
    // Each fallback is a warning.
    let line = format!("{SHORT_RUN} --disable Add:* --stats --json");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let closed = Command::new(OPSEL).args(line.split(' ')).stderr(writer).output().unwrap();
    let folder = TempDir::new().unwrap();
    let full = on_a_full_disk(&format!("{line} 2>\"$1\"/log"), folder.path());
    let usual = opsel_at(&line, folder.path()).exits(0).says("warning: ").json();
    for output in [closed, full] {
        assert_eq!(output.status.code(), Some(0));
        assert_eq!(serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["outputs"], usual["outputs"]);
    }
}

#[test]
fn a_signal_during_a_trace_leaves_no_file() {
    for signal in ["-INT", "-TERM", "-KILL"] {
        let folder = TempDir::new().unwrap();
        let line = "run fixtures/tiny-mistral --prompt-ids 7 --max-tokens 30000 --ignore-eos --disable Add:* --trace";
        let mut command = Command::new(OPSEL);
        command.args(line.split(' ')).arg(folder.path().join("t.json"));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // The first fallback's warning comes from a call, so the trace has begun.
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("Add")));
        // A shell's background job ignores SIGINT, and so do its children, so SIGKILL follows.
        for signal in [signal, "-KILL"] {
            Command::new("sh").args(["-c", &format!("kill {signal} {}", child.id())]).status().unwrap();
        }
        assert_eq!(child.wait().unwrap().code(), None);
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0, "{signal}");
    }
}

#[test]
fn odd_paths_stay_text_in_xml_and_in_printed_commands() {
    let folder = TempDir::new().unwrap();
    opsel_at("gate {}/a\u{ffff}\u{1}<b> --junit {}/j.xml", folder.path()).exits(2);
    let xml = fs::read_to_string(folder.path().join("j.xml")).unwrap();
    assert!(xml.contains("a\u{fffd}&lt;b&gt;") && !xml.contains(['\u{ffff}', '\u{1}']), "{xml}");

    let odd = folder.path().join("$(echo x) it's");
    let ran = opsel_at("gate --bootstrap --goldens {}", &odd).exits(3);
    let next = ran.stdout.lines().find_map(|line| line.strip_prefix("next: ")).unwrap();
    let words = Command::new("sh").args(["-c", &format!("printf '%s\\n' {next}")]).output().unwrap().stdout;
    assert!(String::from_utf8(words).unwrap().lines().any(|word| Path::new(word) == odd), "{next}");
}

#[test]
fn a_printed_command_joins_a_path_with_a_leading_hyphen_to_its_flag() {
    let folder = TempDir::new().unwrap();
    let output =
        Command::new(OPSEL).args(["gate", "--bootstrap", "--goldens=-x"]).current_dir(&folder).output().unwrap();
    assert!(String::from_utf8(output.stdout).unwrap().contains("pair MODEL --goldens=-x --lane cpu"));
}

#[test]
fn goldens_over_the_limit_are_refused_unread_and_utf_16_is_read() {
    let folder = TempDir::new().unwrap();
    let (file, gate) = (folder.path().join("goldens.json"), "gate --goldens {}");
    File::create(&file).unwrap().set_len(1_500_000_000).unwrap();
    opsel_at(gate, folder.path()).exits(2).says("1500000000 bytes, over the limit of 100 MB");

    let text = format!("\u{feff}{}", read_json("goldens/tiny-mistral/goldens.json"));
    fs::write(&file, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    opsel_at(gate, folder.path()).exits(0);
}

#[test]
fn under_github_actions_each_check_adds_its_report_to_the_summary() {
    let folder = TempDir::new().unwrap();
    let summary = folder.path().join("summary.md");
    for line in [&format!("{QUICK} --json"), "gate no/such/```", SHORT_RUN] {
        Command::new(OPSEL).args(line.split(' ')).env("GITHUB_STEP_SUMMARY", &summary).output().unwrap();
    }
    let text = fs::read_to_string(summary).unwrap();
    assert!(
        text.starts_with("```text\n$ ") && text.contains("nearest to its limit") && text.contains("PASS"),
        "{text}"
    );
    assert!(
        text.contains("````text") && text.contains("error: no/such/```") && !text.contains("--max-tokens"),
        "{text}"
    );
}
