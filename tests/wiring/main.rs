//! The diff by module, on a model with planted mistakes. Expected values are `transformers`' activations.

mod model;

use std::fs;

use opsel::models::{Checkpoint, EngineOptions};
use opsel::ops::{Context, ContextOptions};
use opsel::proof::{Activations, ModuleDiffReport, Verdict, diff_modules};
use serde_json::{Value, json};

use model::{Mistake, PLANTED, WEIGHTS, Weights};

const ALL_WEIGHTS: [Weights; 4] = [Weights::Stored, Weights::Rebuilt, Weights::Folded, Weights::Rearranged];

fn diff(planted: Option<(Mistake, usize)>, weights: Weights) -> ModuleDiffReport {
    diff_against(planted, weights, |_| {})
}

/// Against the samples of an oracle that `change` makes of `transformers`' Qwen2.
fn diff_against(planted: Option<(Mistake, usize)>, weights: Weights, change: fn(&mut Value)) -> ModuleDiffReport {
    PLANTED.set(planted);
    WEIGHTS.set(weights);
    let (folder, stored) = (tempfile::tempdir().unwrap(), fs::read("goldens/tiny-qwen2/activations.json").unwrap());
    let mut stored = serde_json::from_slice(&stored).unwrap();
    change(&mut stored);
    fs::write(folder.path().join(Activations::FILE), stored.to_string()).unwrap();
    let checkpoint = Checkpoint::open("fixtures/tiny-qwen2").unwrap();
    let context = Context::open(&ContextOptions::new("cpu").threads(1)).unwrap();
    diff_modules(&context, &checkpoint, &Activations::open(folder.path()).unwrap(), &EngineOptions::default()).unwrap()
}

/// An oracle that multiplies its embeddings by 12 after the table, whose attention owns a tensor of its own, and which
/// has a projection that the model does without.
fn with_other_modules(stored: &mut Value) {
    let mut unscaled = stored["samples"][0].clone();
    unscaled["scales"].as_array_mut().unwrap().iter_mut().for_each(|it| *it = json!(it.as_f64().unwrap() / 12.0));
    stored["samples"].as_array_mut().unwrap().push(unscaled);
    stored["modules"][0]["output"] = json!(stored["samples"].as_array().unwrap().len() - 1);
    let (logits, modules) = (stored["logits"].clone(), stored["modules"].as_array_mut().unwrap());
    let at = modules.iter().position(|it| it["name"] == "model.layers.0.self_attn.o_proj").unwrap();
    let name = "model.layers.0.self_attn";
    let (input, output) = (modules[at - 1]["input"].clone(), modules[at]["output"].clone());
    let parent = json!({ "name": name, "layer": 0, "tensors": [format!("{name}.o_proj.weight")], "input": input, "output": output });
    modules.insert(at + 1, parent);
    modules.insert(
        at,
        json!({ "name": format!("{name}.absorbed"), "layer": 0, "tensors": [], "input": logits, "output": logits }),
    );
}

#[test]
fn a_difference_that_does_not_carry_on_is_none_and_hides_no_later_mistake() {
    for weights in ALL_WEIGHTS {
        let report = diff_against(None, weights, with_other_modules);
        let note = "such as the output of model.embed_tokens, take another form";
        assert!(report.verdict == Verdict::Pass && report.to_string().contains(note), "{weights:?}: {report}");
        let report = diff_against(Some((Mistake::WrongRopeBase, 1)), weights, with_other_modules);
        assert_eq!(report.first_wrong.as_ref().and_then(|it| it.layer), Some(1), "{weights:?}: {report}");
    }
    // The same layer has a folded factor before the mistake.
    let report = diff_against(Some((Mistake::WrongActivation, 0)), Weights::Folded, with_other_modules);
    assert!(report.to_string().ends_with("at the input of model.layers.0.mlp.down_proj\n"), "{report}");
}

#[test]
fn a_separate_bias_a_tied_head_and_rebuilt_split_or_permuted_weights_are_no_difference() {
    for weights in ALL_WEIGHTS {
        let report = diff(None, weights);
        assert_eq!(report.verdict, Verdict::Pass, "{report}");
        assert!(report.modules.iter().any(|module| module.site == "block1/self_attn.v_proj"), "{report}");
    }
}

#[test]
fn each_mistake_is_located_to_its_layer_and_module() {
    let places = [
        (Mistake::SwappedNorms, ".input_layernorm"),
        (Mistake::NoAttentionScale, ".self_attn.o_proj"),
        (Mistake::WrongRopeBase, ".self_attn.o_proj"),
        (Mistake::NoBias, ".self_attn.v_proj"),
        (Mistake::WrongActivation, ".mlp.down_proj"),
        (Mistake::NoResidual, ""),
    ];
    for (mistake, module) in places {
        for (layer, weights) in ALL_WEIGHTS.into_iter().flat_map(|weights| [(0, weights), (1, weights)]) {
            let report = diff(Some((mistake, layer)), weights);
            let wrong = report.first_wrong.as_ref().unwrap_or_else(|| panic!("{mistake:?} passed: {report}"));
            assert_eq!((report.verdict, wrong.layer), (Verdict::Fail, Some(layer)), "{mistake:?}: {report}");
            // An MLP in halves has no call that stands for its last projection, so its mistake shows in the layer's output.
            let module =
                if (mistake, weights) == (Mistake::WrongActivation, Weights::Rearranged) { "" } else { module };
            let module = format!("model.layers.{layer}{module}");
            // Where attention is wrong, nothing tells a folded factor from the mistake, so the hint names both.
            let is_hinted =
                weights == Weights::Folded && wrong.hint.as_ref().is_some_and(|it| it.contains("on purpose"));
            assert!(wrong.module == module || is_hinted, "{mistake:?}, {weights:?}: {report}");
            assert!(wrong.site.starts_with(&format!("block{layer}")), "{mistake:?}, {weights:?}: {report}");
        }
    }
}

#[test]
fn the_hint_says_what_the_difference_looks_like() {
    for (mistake, hint) in [
        (Mistake::NoBias, "as it is when a bias is missing"),
        (Mistake::SwappedNorms, "the oracle's input is that of Add at block0/add"),
        (Mistake::WrongRopeBase, "RopeFromCache at block1/rope, ReshapeAndCache at block1.kv_write"),
        (Mistake::WrongActivation, "agrees are SiluAndMul at block1/activation"),
    ] {
        let report = diff(Some((mistake, 1)), Weights::Stored).to_string();
        assert!(report.contains(hint), "{report}");
    }
    for (weights, hint) in [
        (Weights::Folded, "on purpose, look at the input of model.layers.1.self_attn.o_proj"),
        (Weights::Rearranged, "the model splits or reorders the output of model.layers.1.self_attn.v_proj"),
    ] {
        let report = diff(Some((Mistake::WrongRopeBase, 1)), weights).to_string();
        assert!(report.contains(hint), "{report}");
    }
}
