//! Fused or not, the CPU makes the same counts.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::{opsel, total};

fn selections(report: &Value) -> BTreeMap<(String, String), u64> {
    let mut all = BTreeMap::new();
    for row in report["stats"]["ops"].as_array().unwrap() {
        for (site, count) in row["sites"].as_object().unwrap() {
            *all.entry((row["op"].to_string(), site.clone())).or_default() += count.as_u64().unwrap();
        }
    }
    all
}

#[test]
fn fusion_keeps_each_sites_selections_and_saves_four_calls_in_ten() {
    let gate = "gate fixtures/tiny-mistral-32-layers --goldens goldens/tiny-mistral-32-layers --json";
    let [fused, unfused] = ["", "--no-fuse"].map(|flag| opsel(&format!("{gate} {flag}")).exits(0).json());
    assert_eq!(selections(&fused), selections(&unfused));
    assert_eq!(
        [total(&fused, "PagedAttention", "/selections"), total(&fused, "GreedyArgmax", "/selections")],
        [8192, 256]
    );
    assert_eq!(total(&unfused, "Matmul", "/fused"), 0);
    let [fused, unfused] = [fused, unfused].map(|report| report["stats"]["provider_calls"].as_u64().unwrap());
    assert!(fused * 10 <= unfused * 6, "{fused} of {unfused}");
}

#[test]
fn a_disabled_op_is_not_run_inside_a_fused_one() {
    let report = opsel("gate --disable SiluAndMul:* --json").exits(1).json();
    assert_eq!([total(&report, "SiluAndMul", "/selections"), total(&report, "SiluAndMul", "/fallbacks")], [0, 512]);
    assert_eq!(report["proof"]["missing"], serde_json::json!(["SiluAndMul"]));
}
