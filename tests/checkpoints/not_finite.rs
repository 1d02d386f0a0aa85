//! Numbers that no token may be chosen from.

use crate::expected::case;
use crate::form::{Form, Tensor};

const CAUSE: &str = "NaN or not finite";

fn edit(form: Form, name: &str, change: impl Fn(usize, f32) -> f32) -> Form {
    let tensor = &form.tensors()[name];
    let values = tensor.values().into_iter().enumerate().map(|(index, value)| change(index, value));
    form.put(name, Tensor::new("BF16", &tensor.shape, values))
}

#[test]
fn one_bad_weight_fails_each_way_of_decoding() {
    for (name, bad) in [
        ("model.layers.0.mlp.down_proj.weight", f32::NAN),
        ("model.layers.0.self_attn.k_proj.weight", f32::NAN),
        ("model.layers.1.self_attn.v_proj.weight", f32::INFINITY),
        ("lm_head.weight", f32::NAN),
    ] {
        let form = edit(Form::of("mistral"), name, |index, value| if index == 1000 { bad } else { value });
        for flags in [&[][..], &["--device", "reference"], &["--logprobs", "1"], &["--temperature", "1"]] {
            form.run().prompt_ids(&[1, 5, 9]).args(flags).assert_fails(CAUSE);
        }
    }
}

/// A power of two moves from one projection to another, which in f32 leaves the model as it is.
#[test]
fn keys_and_values_beyond_f16_fail_and_those_within_it_do_not() {
    let shifted = |pair: [&str; 2], factor: f32| {
        let [up, down] = pair.map(|name| format!("model.layers.0.self_attn.{name}_proj.weight"));
        edit(edit(Form::of("mistral"), &up, |_, value| value * factor), &down, |_, value| value / factor)
    };
    for pair in [["v", "o"], ["k", "q"]] {
        shifted(pair, 4096.0).assert_gives("mistral");
        shifted(pair, 65536.0).run().prompt_ids(&case("mistral").prompt_ids).assert_fails(CAUSE);
    }
}
