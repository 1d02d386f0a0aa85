//! A small repository with a lane that runs here and one that does not.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Ran, opsel_at, read_json};

struct Repository(TempDir);

impl Repository {
    fn new() -> Self {
        let repository = Self(TempDir::new().unwrap());
        let model = |name: &str| {
            let folder = |kind: &str| Path::new(env!("CARGO_MANIFEST_DIR")).join(kind).join(format!("tiny-{name}"));
            json!({ "name": name, "model": folder("fixtures"), "goldens": folder("goldens") })
        };
        let lanes = json!([
            { "name": "cpu", "device": "cpu", "sources": ["cpu"] },
            { "name": "npu-simulator", "device": "npu", "sources": ["npu"] },
        ]);
        let plan = json!({ "version": 1, "models": [model("llama"), model("qwen3")], "lanes": lanes });
        repository.write("matrix/lanes.json", &plan.to_string());
        for source in ["cpu/lib.rs", "npu/lib.rs"] {
            repository.write(source, "kernels\n");
        }
        repository
    }

    fn write(&self, name: &str, text: &str) {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }

    fn matrix(&self, flags: &str) -> Ran {
        opsel_at(&format!("matrix --root {{}} {flags}"), self.0.path())
    }

    fn evidence(&self) -> Value {
        read_json(self.0.path().join("matrix/evidence/cpu.json"))
    }

    #[track_caller]
    fn shows(&self, row: &str) {
        let page = fs::read_to_string(self.0.path().join("matrix.md")).unwrap();
        assert!(page.contains(row), "no {row:?} in {page}");
    }
}

#[test]
fn a_lane_adds_to_its_evidence_until_its_sources_change() {
    let repository = Repository::new();
    repository.matrix("--only llama").exits(0);
    repository.shows("| llama | ✅ hardware (16/16) | not run |\n| qwen3 | not run | not run |");
    repository.matrix("--only qwen3 --disable Add:*").exits(2).says("none can be disabled");
    repository.matrix("--only qwen3").exits(0);
    repository.shows("| llama | ✅ hardware (16/16) | not run |\n| qwen3 | ✅ hardware (16/16) | not run |");

    let mut plan = read_json(repository.0.path().join("matrix/lanes.json"));
    plan["models"][1]["rope"] = json!("direct");
    repository.write("matrix/lanes.json", &plan.to_string());
    repository.matrix("--render").exits(0);
    repository.shows("| llama | ✅ hardware (16/16) | not run |\n| qwen3 | ⌛ stale | not run |");
    repository.matrix("--check").exits(1).says("lane `cpu` is stale");

    repository.write("cpu/lib.rs", "faster kernels\n");
    repository.matrix("--check").exits(1).says("matrix.md differs").says("lane `cpu` is stale");
    repository.matrix("--render").exits(0);
    repository.shows("| llama | ⌛ stale | not run |");
    repository.matrix("--only qwen3").exits(0);
    repository.shows("| llama | not run | not run |\n| qwen3 | ✅ hardware (16/16) | not run |");
    repository.write("cpu/lib.rs", "faster kernels\r\n");
    repository.matrix("--check").exits(0).says("ran here: cpu");
}

#[test]
fn the_check_fails_on_an_edited_page_and_on_a_lane_that_no_longer_gives_its_evidence() {
    let repository = Repository::new();
    repository.matrix("--render").exits(0);
    repository.matrix("--check").exits(3);
    repository.matrix("--only llama").exits(0);
    repository
        .matrix("--check --disable Matmul:*")
        .exits(1)
        .says("model llama is Passed in the evidence, and Declined");
    repository.write("matrix.md", "everything works\n");
    repository.matrix("--check").exits(1).says("matrix.md differs");
}

#[test]
fn evidence_from_another_machine_is_rendered_and_not_rerun() {
    let repository = Repository::new();
    let op = |passed: u8, failed: u8, declined: u8, real: u8| {
        json!({
            "providers": ["npu"], "passed": passed, "failed": failed, "declined": declined,
            "declined_at_real_shapes": real, "decline_reasons": [], "cases_not_run": [],
        })
    };
    // Version 1 as it was first written. The hash is that of "npu/lib.rs 8\nkernels\n".
    let evidence = json!({
        "version": 1, "lane": "npu-simulator", "device": "npu", "platform": "simulator", "runs_on": "npusim",
        "sdk": "NPU 3.1", "date": "2026-01-02", "sources_sha256": "7acbe4606e83e89bc91a4e8c52ad422323db96b302aeda9819477e080118066f",
        "ops": { "A": op(5, 0, 0, 0), "B": op(5, 0, 2, 0), "C": op(5, 0, 2, 1), "D": op(5, 1, 0, 0), "E": op(0, 0, 0, 0) },
        "models": { "llama": { "status": "failed", "gate": null, "problems": ["it hung"] } },
    });
    repository.write("matrix/evidence/npu-simulator.json", &evidence.to_string());
    repository.matrix("--render").exits(0);
    repository.matrix("--check").exits(3).says("0 lanes ran here");
    repository.matrix("--only llama").exits(0);
    for row in [
        "| npu-simulator | `npu` | npusim (simulator) | NPU 3.1 | 2026-01-02 |",
        "| A | not run | 🧪 simulator |",
        "| B | not run | 🧪 simulator (2 declined) |",
        "| C | not run | ↩️ declined (2 declined) |",
        "| D | not run | ❌ failed |",
        "| E | not run | no provider |",
        "| llama | ✅ hardware (16/16) | ❌ failed |",
    ] {
        repository.shows(row);
    }
    repository.matrix("--check").exits(0).says("not run here: npu-simulator");

    repository.write("matrix/evidence/npu-simulator.json", &repository.evidence().to_string());
    repository.matrix("--check").exits(2).says("is the evidence of lane `cpu`");
}

#[test]
fn a_missing_plan_or_an_unknown_part_is_bad_input() {
    opsel_at("matrix --root {}", TempDir::new().unwrap().path()).exits(2).says("lanes.json: is missing");
    Repository::new().matrix("--only mistral").exits(2).says("it has: conform, llama, qwen3");
}
