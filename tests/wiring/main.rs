//! The diff by module, on a model with planted mistakes. Expected values are `transformers`' activations.

mod model;

use opsel::models::{Checkpoint, EngineOptions};
use opsel::ops::{Context, ContextOptions};
use opsel::proof::{Activations, ModuleDiffReport, Verdict, diff_modules};

use model::{Mistake, PLANTED, WEIGHTS, Weights};

const ALL_WEIGHTS: [Weights; 3] = [Weights::Stored, Weights::Rebuilt, Weights::Folded];

fn diff(planted: Option<(Mistake, usize)>, weights: Weights) -> ModuleDiffReport {
    PLANTED.set(planted);
    WEIGHTS.set(weights);
    let checkpoint = Checkpoint::open("fixtures/tiny-qwen2").unwrap();
    let activations = Activations::open("goldens/tiny-qwen2".as_ref()).unwrap();
    let context = Context::open(&ContextOptions::new("cpu").threads(1)).unwrap();
    diff_modules(&context, &checkpoint, &activations, &EngineOptions::default()).unwrap()
}

#[test]
fn a_separate_bias_a_tied_head_and_rebuilt_weights_are_no_difference() {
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
            // In a layer that is wrong, nothing tells a folded factor from the mistake.
            if weights != Weights::Folded {
                assert_eq!(wrong.module, format!("model.layers.{layer}{module}"), "{mistake:?}, {weights:?}: {report}");
            }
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
}
