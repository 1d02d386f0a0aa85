//! What an author of a branch is told when it is wrong. Each mistake shows as the checkpoint opens.

use opsel::models::blocks::SelfAttention;
use opsel::models::decoder::{Branch, Decoder, Family, Forward, Layer, Needs, Scope};
use opsel::models::{Checkpoint, KvSpec, OpCounts, Stored, register_architecture};
use opsel::ops::{Error, Result, Shape, WeightRole};
use serde_json::json;

use crate::form::Form;

/// A mixer for `fixtures/tiny-smollm3`, with the mistake of this name.
#[derive(Debug, PartialEq)]
struct Miswired(String);

register_architecture!("MiswiredForCausalLM", "miswired", |config| {
    let mistake: String = config.get("mistake")?.unwrap_or_default();
    Decoder::parse_with(&config.without(&["no_rope_layers"]), Family::default(), |layer| {
        Ok(Layer::new(Miswired(mistake.clone()), layer.mlp()?))
    })
});

impl Branch for Miswired {
    fn needs(&self) -> Needs {
        Needs::new(OpCounts::default()).with_kv(KvSpec::new(1, 32))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let (loader, queries, square) = (scope.loader(), scope.module("self_attn.q_proj"), Shape::new(64, 64));
        match self.0.as_str() {
            "role" => drop(loader.matrix(&queries, square, WeightRole::Vector)?),
            "matrix as a norm" => drop(loader.norm_of("odd_norm", &loader.stored_matrix(&queries, square)?, 1e-6)?),
            "state" => drop(scope.state(0)?),
            "later cache" => drop(scope.kv_layer_of(1)?),
            "uneven split" => drop(scope.projection("self_attn.q_proj", 64, 64, false)?.split([16, 32])?),
            _ => {
                let input = |name, outputs| scope.input(&format!("self_attn.{name}_proj"), outputs, false);
                let norm = |site, width| loader.norm_of(site, &Stored::constant(Shape::new(1, width), 1.0)?, 1e-6);
                let qkv = [input("q", 64)?, input("k", 32)?, input("v", 32)?];
                let norms = [norm("q_norm", 32)?, norm("k_norm", 16)?];
                let attention = loader.attention(scope.site_prefix(), scope.kv_layer()?)?;
                SelfAttention::new(qkv, Some(norms), None, attention, input("o", 64)?)?;
            }
        }
        Err(Error::input("the mistake went unnoticed"))
    }
}

#[test]
fn a_mistake_in_a_branch_names_its_tensor_or_its_site() {
    for (mistake, causes) in [
        ("role", ["model.layers.0.self_attn.q_proj.weight", "role Vector"]),
        ("matrix as a norm", ["model.layers.0.self_attn.q_proj.weight", "odd_norm"]),
        ("state", ["layers.0", "declares no state 0"]),
        ("later cache", ["layers.0", "cache of layer 1"]),
        ("uneven split", ["q_proj.weight", "[16, 32]"]),
        ("narrow norm", ["k_norm has 16 weights", "32 for a head"]),
    ] {
        let form = Form::of("smollm3").set(json!({"architectures": ["MiswiredForCausalLM"], "mistake": mistake}));
        let error = Checkpoint::open(form.folder()).unwrap_err().to_string();
        assert!(causes.iter().all(|cause| error.contains(cause)), "{mistake}: {error}");
    }
}
