//! `--disable` and `--strict` on a real run.

use crate::{opsel, read_json, total};

const RUN: &str = "run fixtures/tiny-mistral --max-tokens 16 --ignore-eos --json --prompt-ids";

#[test]
fn with_an_op_disabled_run_warns_once_strict_fails_and_the_gate_fails() {
    let golden = &read_json("goldens/tiny-mistral/goldens.json")["prompts"][0];
    let run = format!("{RUN} {}", golden["prompt_ids"].to_string().trim_matches(['[', ']']));
    let providers = opsel("ops --device cpu --json").exits(0).json();
    for op in ["Matmul", "ReshapeAndCache", "PagedAttention", "RopeCosSinCache", "GreedyArgmax"] {
        let of_op = providers["providers"].as_array().unwrap().iter().filter(|provider| provider["op"] == op);
        let disable: String =
            of_op.map(|it| format!(" --disable k{op}:{}", it["provider"].as_str().unwrap())).collect();

        let ran = opsel(&format!("{run}{disable}")).exits(0);
        assert_eq!(ran.json()["outputs"][0]["token_ids"], golden["token_ids"]);
        assert_eq!(ran.stderr.matches(&format!("warning: {op} falls back")).count(), 1, "{}", ran.stderr);
        assert!(total(&ran.json(), op, "/fallbacks") > 0 && total(&ran.json(), op, "/selections") == 0);

        opsel(&format!("{run}{disable} --strict")).exits(1).says(op).says("portable is unavailable (disabled)");
        opsel(&format!("gate{disable}")).exits(1).says("16 of 16").says(&format!("missing on the device: {op}\n"));
    }
}

#[test]
fn with_the_faster_tiers_disabled_the_portable_one_keeps_the_proof() {
    let providers = opsel("ops --device cpu --json").exits(0).json();
    let names =
        providers["providers"].as_array().unwrap().iter().map(|provider| provider["provider"].as_str().unwrap());
    let disable: String = names.filter(|&name| name != "portable").map(|name| format!(" --disable {name}")).collect();
    let report = opsel(&format!("gate --json{disable}")).exits(0).json();
    assert!(report["stats"]["ops"].as_array().unwrap().iter().all(|row| row["provider"] == "portable"));
}

#[test]
fn a_mistyped_name_is_bad_usage() {
    opsel("gate --disable avx3").exits(2).says("no such provider");
    opsel("gate --disable Conv:portable").exits(2).says("unknown op `Conv`");
    opsel("gate --device-opt index=1").exits(2).says("no option `index`");
    opsel("conform --op Conv").exits(2).says("unknown op `Conv`");
    opsel("devices --device gup").exits(2).says("unknown device `gup`");
}

#[test]
fn fusion_saves_two_calls_in_five_and_changes_no_count_and_no_result() {
    for model in ["", "fixtures/tiny-qwen3 --goldens goldens/tiny-qwen3 --rope direct"] {
        let [fused, parts] =
            ["", "--no-fuse"].map(|flag| opsel(&format!("gate {model} {flag} --json")).exits(0).json());
        let [sites, sites_of_parts] = [&fused, &parts].map(|report| {
            let rows = report["stats"]["ops"].as_array().unwrap().iter();
            rows.map(|row| (&row["op"], &row["sites"])).collect::<Vec<_>>()
        });
        assert_eq!((sites, &fused["results"]), (sites_of_parts, &parts["results"]));
        let [calls, calls_of_parts] =
            [&fused, &parts].map(|report| report["stats"]["provider_calls"].as_f64().unwrap());
        assert!(calls <= 0.6 * calls_of_parts, "{calls} calls, against {calls_of_parts}");
    }
}

#[test]
fn a_run_mentions_bf16_activations_once_where_the_cpu_could_use_them() {
    let run = |flags: &str| opsel(&format!("{RUN} 1,2,3 {flags}")).exits(0).stderr;
    let could = !run("--device-opt activations=bf16").contains("this CPU has no bf16 instructions");
    let mentions = |flags| run(flags).matches("--device-opt activations=bf16").count();
    assert_eq!([mentions(""), mentions("--device-opt activations=f32")], [usize::from(could), 0]);
}
