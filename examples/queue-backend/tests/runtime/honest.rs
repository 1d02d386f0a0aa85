//! With no mistake planted.

use queue_backend as _;
use serde_json::Value;

use crate::{json, list};

#[test]
fn every_provider_conforms_without_bias() {
    let report = opsel::proof::assert_conforms("queue");
    // It lists neither of attention's features, so exactly their cases are declined.
    let with_a_feature = report.results.iter().filter(|it| it.case.contains("soft-cap") || it.case.contains("sinks"));
    let expected = (with_a_feature.count(), 0, 0);
    assert_eq!((report.declined, report.biased.len(), report.unreached.len()), expected, "{report}");
    for provider in ["one-row", "fused"] {
        assert!(report.results.iter().any(|result| result.provider == provider), "{report}");
    }
}

#[test]
fn a_seed_draws_other_data_and_the_same_seed_the_same() {
    let worst = |flags: &[&str]| json("", &[&["conform", "--op", "RmsNorm"], flags].concat())["results"].clone();
    assert_eq!(worst(&[]), worst(&[]));
    assert_eq!(worst(&["--seed", "7"]), worst(&["--seed", "7"]));
    assert_ne!(worst(&["--seed", "7"]), worst(&["--seed", "8"]));
}

#[test]
fn a_specialist_that_no_case_reaches_is_named() {
    let scratch = tempfile::tempdir().unwrap();
    let prefill = scratch.path().to_str().unwrap();
    json("wrong:Matmul", &["diff", "--export", prefill]);
    let alone = json("", &["conform", "--from", prefill]);
    assert_eq!((&alone["unreached"][0][1], &alone["declined"]), (&"one-row".into(), &0.into()));
}

fn total(stats: &Value, op: &str, field: &str) -> u64 {
    list(&stats["ops"]).iter().filter(|row| row["op"] == op).map(|row| row[field].as_u64().unwrap()).sum()
}

#[test]
fn fusion_and_replay_change_no_count_and_a_specialist_only_skips() {
    let [fast, unfused, eager] =
        [&[][..], &["--no-fuse"], &["--no-replay"]].map(|flags| json("", &[&["gate"], flags].concat()));
    for report in [&fast, &unfused, &eager] {
        assert_eq!((&report["verdict"], &report["batched"]["passed"]), (&"pass".into(), &16.into()), "{report}");
        assert_eq!(report["proof"]["ops"], fast["proof"]["ops"]);
        assert!(total(&report["stats"], "Matmul", "skips") > 0 && total(&report["stats"], "Matmul", "declines") == 0);
    }
    assert_eq!((&fast["results"], &fast["stats"]["ops"]), (&eager["results"], &eager["stats"]["ops"]));
    assert!(fast["stats"]["replayed_steps"].as_u64() > Some(200) && eager["stats"]["replayed_steps"] == 0);
    assert!(total(&fast["stats"], "Matmul", "fused") > 0 && total(&unfused["stats"], "Matmul", "fused") == 0);
    assert!(fast["stats"]["provider_calls"].as_u64() < unfused["stats"]["provider_calls"].as_u64());
}

#[test]
fn it_passes_the_gate_and_diff_at_odd_sizes_and_on_both_rope_paths() {
    for flags in [&[][..], &["embedded:tiny-odd"], &["--rope", "direct"]] {
        assert_eq!(json("", &[&["gate"], flags].concat())["verdict"], "pass");
        let report = json("", &[&["diff"], flags].concat());
        assert_eq!((&report["verdict"], &report["drift"]), (&"pass".into(), &Value::Null), "{report}");
        let errors: Vec<_> = list(&report["layers"]).iter().map(|layer| layer["error"].as_f64().unwrap()).collect();
        assert!(matches!(errors[..], [first, second] if 1e-3 < first && first < second && second < 0.1), "{errors:?}");
        assert!(list(&report["biased"]).is_empty(), "{report}");
    }
}

#[test]
fn the_guide_shows_this_crates_code() {
    let source = ["providers", "fused", "device", "tables"]
        .map(|name| std::fs::read_to_string(format!("src/{name}.rs")).unwrap());
    let guide = std::fs::read_to_string("../../docs/add-a-backend.md").unwrap();
    let section = guide.split("\n## ").find(|section| section.contains("Make it fast")).unwrap();
    let lines: Vec<_> =
        section.split("```rust").skip(1).flat_map(|block| block.split("```").next().unwrap().lines()).collect();
    assert!(lines.len() > 30);
    for line in lines {
        assert!(source.iter().any(|file| file.contains(line.trim())), "not in the crate: {line}");
    }
}

#[test]
fn its_rounding_is_no_miswiring() {
    for name in ["tiny-mistral", "tiny-qwen3", "tiny-mixtral", "tiny-deepseek-v3"] {
        let [model, goldens] = ["fixtures", "goldens"].map(|kind| format!("../../{kind}/{name}"));
        let report = json("", &["diff", &model, "--goldens", &goldens]);
        assert_eq!((&report["verdict"], &report["precision"]), (&"pass".into(), &"reduced".into()), "{name}");
    }
}
