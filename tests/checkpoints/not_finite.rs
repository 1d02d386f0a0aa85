//! Numbers that no token may be chosen from.

use crate::expected::case;
use crate::form::{Form, Tensor};
use crate::gguf_file::{Gguf, q8_0};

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

/// Rounding activations to 8 bits, or choosing experts, could lose a NaN.
#[test]
fn a_nan_passes_through_quantised_products() {
    let spoilt = |family, name| edit(Form::of(family), name, |index, value| if index == 5 { f32::NAN } else { value });
    let packed = |form| {
        let mut gguf = Gguf::of(form);
        gguf.tensors.values_mut().filter(|tensor| tensor.shape.len() > 1).for_each(|tensor| *tensor = q8_0(tensor));
        gguf
    };
    let norm = "model.layers.0.post_attention_layernorm.weight";
    let mut bad_scale = packed(Form::of("mistral"));
    bad_scale.tensors.get_mut("blk.0.ffn_up.weight").unwrap().bytes[..2].fill(0xff);
    for prompt in [&[5][..], &[5; 40]] {
        spoilt("mistral-4bit", norm).run().prompt_ids(prompt).assert_fails(CAUSE);
        for gguf in [&packed(spoilt("mistral", norm)), &bad_scale] {
            gguf.with_run(|run| run.prompt_ids(prompt).assert_fails(CAUSE));
        }
    }
}

/// Its expert might never be chosen, and then nothing would show.
#[test]
fn a_nan_in_a_router_is_refused() {
    for (family, name) in [
        ("mixtral", "block_sparse_moe.gate.weight"),
        ("qwen3-moe", "mlp.gate.weight"),
        ("gpt-oss", "mlp.router.bias"),
        ("deepseek-v3", "mlp.gate.e_score_correction_bias"),
    ] {
        let spoil = |index, value| if index == 1 { -f32::NAN } else { value };
        let form = edit(Form::of(family), &format!("model.layers.1.{name}"), spoil);
        form.run().prompt_ids(&[5]).assert_refused(&["router", CAUSE]);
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
