//! `opsel matrix` on the CPU, and on evidence from elsewhere.

use std::fs;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::read_json;
use crate::repository::{Repository, model};

const PASSED: &str = "| llama | ✅ hardware (16/16, served) |";
const STALE: &str = "| llama | ⌛ stale |";

#[test]
fn runs_side_by_side_add_to_the_evidence_until_the_sources_change() {
    let (repository, names) = (Repository::with_lanes(&["cpu"]), ["llama", "b", "c"]);
    repository.edit_plan(|plan| plan["models"] = json!(names.map(model)));
    // Held here, the lock lets all three reach their save before any has made it.
    fs::create_dir(repository.path("matrix/evidence")).unwrap();
    let lock = fs::File::open(repository.path("matrix/evidence")).unwrap();
    lock.lock().unwrap();
    let mut runs = names.map(|name| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
        command.args(["matrix", "--threads", "1", "--only", name]).current_dir(repository.path(""));
        command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
    });
    for run in &mut runs {
        let log = std::io::BufReader::new(run.stderr.as_mut().unwrap());
        assert!(std::io::BufRead::lines(log).any(|line| line.unwrap().starts_with("PASS")));
    }
    assert!(!repository.path("matrix/evidence/cpu.json").exists());
    lock.unlock().unwrap();
    assert!(runs.iter_mut().all(|run| run.wait().unwrap().success()));
    assert_eq!(repository.read("matrix.md").matches("✅ hardware (16/16, served)").count(), 3);

    repository.write("cpu/lib.rs", "kernels\r\n");
    repository.shows(PASSED);
    repository.write("cpu/lib.rs", "faster kernels\n");
    repository.shows(STALE);
    repository.matrix("--only b").exits(0);
    repository.shows("| llama | not run |\n| b | ✅ hardware (16/16, served) |");
}

#[test]
fn each_input_of_a_gate_makes_its_cell_stale() {
    let repository = Repository::with_lanes(&["cpu"]);
    repository.matrix("--only llama").exits(0);
    let plan = repository.read("matrix/lanes.json");
    for (file, content) in [
        ("matrix/lanes.json", plan.replace("\"fixtures\"", "\"someone/another-model\"")),
        ("matrix/lanes.json", plan.replace("\"fixtures\"", "\"fixtures\", \"rope\": \"direct\"")),
        ("fixtures/model.safetensors", "other weights".to_owned()),
        ("goldens/goldens.json", "other goldens".to_owned()),
        ("goldens/our_ids_cpu.npy", "a pair".to_owned()),
    ] {
        let before = fs::read(repository.path(file));
        repository.write(file, content);
        repository.shows(STALE);
        before.map_or_else(|_| fs::remove_file(repository.path(file)).unwrap(), |it| repository.write(file, it));
        repository.shows(PASSED);
    }
    repository.write("goldens/our_ids_npu.npy", "another lane's pair");
    repository.shows(PASSED);
}

#[test]
fn a_part_of_a_lane_is_no_pass_and_nor_is_one_that_differs_or_now_passes() {
    let repository = Repository::with_lanes(&["cpu"]);
    repository.matrix("--render").exits(0);
    repository.matrix("--check").exits(3).says("has no evidence");
    repository.matrix("--only llama").exits(0);
    repository.edit_plan(|plan| plan["lanes"][0]["known_failures"] = json!([{ "model": "llama", "reason": "drift" }]));
    repository.matrix("--check").exits(1).says("there is no evidence of conform").says("llama no longer fails");
}

#[test]
fn a_module_named_target_is_a_source_and_cargos_folder_is_not() {
    let repository = Repository::with_lanes(&["cpu"]);
    ["cpu/Cargo.toml", "cpu/src/target/mod.rs"].iter().for_each(|file| repository.write(file, ""));
    repository.matrix("--only llama").exits(0);
    repository.write("cpu/target/debug/x", "built");
    repository.shows(PASSED);
    repository.write("cpu/src/target/mod.rs", "other kernels");
    repository.shows(STALE);
}

#[test]
fn damaged_evidence_of_any_lane_is_found_before_the_run() {
    for lane in ["cpu", "npu"] {
        let repository = Repository::with_lanes(&["cpu", "npu"]);
        repository.write(&format!("matrix/evidence/{lane}.json"), "<<<<<<< HEAD");
        let ran = repository.matrix("--only llama").exits(2).says(&format!("{lane}.json")).says("delete it");
        assert!(!ran.stderr.contains("lane cpu: llama"), "{}", ran.stderr);
    }
}

#[test]
fn a_path_that_cannot_be_written_is_found_before_the_run() {
    let repository = Repository::with_lanes(&["cpu"]);
    let below_a_file = repository.path("cpu/lib.rs/x");
    repository.matrix(&format!("--only llama --html {}", below_a_file.display())).exits(2).says("cannot write here");
    assert!(!repository.path("matrix/evidence").exists());
    for check in ["conform", "diff"] {
        crate::opsel_at(&format!("{check} --export {{}}"), &below_a_file).exits(2).says("cannot write here");
    }
}

#[test]
fn a_binary_older_than_the_sources_records_nothing() {
    let repository = Repository::with_lanes(&["cpu"]);
    fs::write(repository.path("cpu/lib.rs"), "kernels, edited just now\n").unwrap();
    repository.matrix("--only llama").exits(2).says("cpu/lib.rs is newer than this binary");
    assert!(!repository.path("matrix/evidence").exists());
}

#[test]
fn version_1_opens_whole_and_shows_as_stale() {
    let repository = Repository::empty();
    repository.write("matrix/lanes.json", include_str!("version-1/lanes.json"));
    let file = "matrix/evidence/tenstorrent-simulator.json";
    repository.write(file, include_str!("version-1/tenstorrent-simulator.json"));
    repository.shows(
        "| `tenstorrent` | Blackhole simulator, 8×4 cores (simulator) | TT-NN with UMD 0.76.0 | 2026-12-25, stale",
    );
    // 12 ops, 4 models and the legend.
    assert_eq!(repository.read("matrix.md").matches("| ⌛ stale |").count(), 17);
    repository.matrix("--html {}/page.html").exits(0);
    let (page, stored) = (repository.read("page.html"), read_json(repository.path(file)));
    let decline = stored["ops"]["PagedAttention"]["decline_reasons"][0].as_str().unwrap();
    assert!(page.contains(decline) && page.contains("16 of 16 passed: 3 strict, 13 near-tie"), "{page}");

    repository.write("matrix/evidence/cpu.json", stored.to_string());
    repository.matrix("--render").exits(2).says("is the evidence of lane `tenstorrent-simulator`");
}

#[test]
fn a_stale_lane_that_cannot_run_here_fails_the_check_only_by_its_failures_and_a_name_stays_text() {
    let (repository, name) = (Repository::with_lanes(&["npu", "far"]), "<img src=x>\nPASS|*a*");
    let op = |passed: u8, failed: u8, declined: u8, real: u8| {
        json!({
            "providers": ["far"], "passed": passed, "failed": failed, "declined": declined,
            "declined_at_real_shapes": real, "decline_reasons": ["<img>"], "cases_not_run": [],
        })
    };
    repository.edit_plan(|plan| {
        plan["models"][0]["name"] = json!(name);
        (plan["lanes"][0]["models"], plan["lanes"][1]["name"]) = (json!([]), json!("far-simulator"));
    });
    repository.open().record(&opsel::ops::ContextOptions::new("npu"), &[]).unwrap();
    let mut evidence = read_json(repository.path("matrix/evidence/npu.json"));
    // The hash is that of "far/lib.rs 8\nkernels\n".
    let changes = json!({
        "lane": "far-simulator", "device": "far", "platform": "simulator", "runs_on": "<img>", "sources_sha256": "3d7695cd0ada0cfef2e38e977ffeb914aaaa05745a518f3a29081447cf5f740c",
        "ops": { "A": op(5, 0, 0, 0), "B": op(5, 0, 2, 0), "C": op(5, 0, 2, 1), "D": op(5, 1, 0, 0) },
    });
    evidence.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    repository.write("matrix/evidence/far-simulator.json", evidence.to_string());
    repository.shows("| A | not run | 🧪 simulator |");
    repository.shows("| B | not run | 🧪 simulator (2 declined) |\n| C | not run | ↩️ declined (2 declined) |");
    repository.shows("| &lt;img src=x&gt;\\\\nPASS\\|\\*a\\* | not run | not run |");
    repository.matrix("--html {}/page.html").exits(0);
    assert!(!repository.read("page.html").contains("<img") && !repository.read("matrix.md").contains("<img"));

    repository.write("far/lib.rs", "faster kernels\n");
    repository.shows("| D | not run | ⌛ stale (had failed) |");
    let check = || repository.open().check(|device| Some(opsel::ops::ContextOptions::new(device))).unwrap();
    assert_eq!(check().problems, ["lane `far-simulator`: op D is Failed"]);
    repository.edit("matrix/evidence/far-simulator.json", |evidence| evidence["ops"]["D"]["failed"] = json!(0));
    repository.matrix("--render").exits(0);
    let report = check();
    assert!(report.verdict == opsel::proof::Verdict::Pass && report.not_run[0].0 == "far-simulator", "{report}");
}

#[test]
fn init_gives_a_plan_that_records_with_nothing_to_copy_and_fills_the_job_summary() {
    let repository = Repository::empty();
    repository.matrix("--init").exits(2).says("has no crate");
    for file in
        ["Cargo.toml", "src/main.rs", "sys/Cargo.toml", "sys/src/lib.rs", "target/x/Cargo.toml", "target/x/src/a"]
    {
        repository.write(file, "");
    }
    for (link, target) in [("dangling", "nowhere"), ("sys/above", "..")] {
        std::os::unix::fs::symlink(target, repository.path(link)).unwrap();
    }
    repository.matrix("--init").exits(0).says("matrix --device cpu --root ");
    assert_eq!(read_json(repository.path("matrix/lanes.json"))["lanes"][0]["sources"], json!(["src", "sys/src"]));
    repository.matrix("--init").exits(2).says("is there already");

    let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
    command.args(["matrix", "--only", "tiny-mistral"]).current_dir(repository.path(""));
    assert!(command.env("GITHUB_STEP_SUMMARY", "summary.md").output().unwrap().status.success());
    let rows = "| tiny-mistral | ✅ hardware (16/16, served) |\n| tiny-mistral-rope-direct | not run |";
    assert!(repository.read("matrix.md").contains(rows) && repository.read("summary.md").contains(rows));
}

#[test]
fn a_missing_plan_an_unknown_part_or_a_disabled_provider_is_bad_input() {
    Repository::empty().matrix("").exits(2).says("lanes.json: is missing");
    let repository = Repository::with_lanes(&["cpu"]);
    repository.matrix("--only mistral").exits(2).says("it has: conform, llama");
    for flags in ["--only llama --disable Add:*", "--check --disable Add:*", "--check --no-fuse", "--check --no-replay"]
    {
        repository.matrix(flags).exits(2).says("none can be disabled");
    }
}
