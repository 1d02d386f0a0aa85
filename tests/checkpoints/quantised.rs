//! MLX affine checkpoints. Each form stores the values of the 4-bit fixture in another way.

mod floats;
mod integers;
mod twins;

use serde_json::{Value, json};

use crate::expected::{FULL, REDUCED, case};
use crate::form::{CONFIG, Form, SHARDS, Tensor, Tensors, WEIGHTS};

const DOWN: &str = "model.layers.1.mlp.down_proj";
const PARTS: [&str; 3] = ["weight", "scales", "biases"];

fn fixture() -> Form {
    Form::of("mistral-4bit")
}

/// The reference keeps its activations in f32, so it shows the smallest misreading of the weights.
#[track_caller]
fn assert_gives(form: &Form, name: &str) {
    case(name).check(form.run().args(&["--device", "reference"]), FULL);
    case(name).check(form.run().args(&["--strict"]), REDUCED);
}

fn with_scheme(form: Form, scheme: Value) -> Form {
    form.set(json!({"quantization": scheme, "quantization_config": scheme}))
}

fn modules(tensors: &Tensors) -> Vec<String> {
    tensors.keys().filter_map(|name| name.strip_suffix(".scales")).map(str::to_owned).collect()
}

fn take(tensors: &mut Tensors, module: &str) -> [Tensor; 3] {
    PARTS.map(|part| tensors.remove(&format!("{module}.{part}")).unwrap())
}

fn store(tensors: &mut Tensors, module: &str, parts: [Tensor; 3]) {
    tensors.extend(PARTS.iter().map(|part| format!("{module}.{part}")).zip(parts));
}

fn levels(packed: &Tensor) -> impl Iterator<Item = u8> {
    packed.bytes.iter().flat_map(|byte| [byte & 15, byte >> 4])
}

/// Repacks a module exactly. In 8 bits, two groups in three move their levels up, so that every bit is in use.
fn repack(tensors: &mut Tensors, module: &str, group_size: usize, bits: usize) {
    let [mut weight, scales, biases] = take(tensors, module);
    let shift = |group: usize| if bits == 8 { [0, 2, 4][group % 3] } else { 0 };
    if bits == 8 {
        weight.bytes = levels(&weight).enumerate().map(|(at, level)| level << shift(at / group_size)).collect();
        weight.shape[1] *= 2;
    }
    let copies = 64 / group_size;
    let shape = [scales.shape[0], scales.shape[1] * copies];
    let (scales, biases) = (scales.values(), biases.values());
    let scales =
        Tensor::new("BF16", &shape, (0..).map(|group| scales[group / copies] / f32::from(1u8 << shift(group))));
    let biases = Tensor::new("BF16", &shape, (0..).map(|group| biases[group / copies]));
    store(tensors, module, [weight, scales, biases]);
}

fn widen(tensors: &mut Tensors, module: &str) {
    let [weight, scales, biases] = take(tensors, module);
    let (scales, biases) = (scales.values(), biases.values());
    let values = levels(&weight).enumerate().map(|(at, level)| f32::from(level) * scales[at / 64] + biases[at / 64]);
    tensors.insert(format!("{module}.weight"), Tensor::new("F32", &[weight.shape[0], weight.shape[1] * 8], values));
}

#[test]
fn four_bits_match_transformers_on_the_dequantised_weights() {
    let form = fixture();
    let scales = form.tensors()[&format!("{DOWN}.scales")].values();
    assert!(scales.iter().any(|&scale| scale < 0.0) && scales.iter().any(|&scale| scale > 0.0));
    assert_gives(&form, "mistral-4bit");
}

#[test]
fn packed_weights_load_at_any_alignment() {
    for misalignment in [0, 1, 2, 3] {
        assert_gives(&fixture().misalign(misalignment), "mistral-4bit");
    }
}

#[test]
fn the_early_layout_loads_with_f16_scales_and_no_mode() {
    let form = fixture().unset("quantization_config").set(json!({"quantization": {"group_size": 64, "bits": 4}}));
    assert_gives(&form.cast("F16").rename(WEIGHTS, "weights.00.safetensors"), "mistral-4bit");
}

#[test]
fn the_parts_of_a_module_may_lie_in_different_shards() {
    assert_gives(&fixture().shard(SHARDS), "mistral-4bit");
}

#[test]
fn eight_bits_and_groups_of_32_load() {
    for (group_size, bits) in [(64, 8), (32, 8), (32, 4)] {
        let form = fixture().edit_tensors(|tensors| {
            modules(tensors).iter().for_each(|module| repack(tensors, module, group_size, bits));
        });
        assert_gives(&with_scheme(form, json!({"group_size": group_size, "bits": bits})), "mistral-4bit");
    }
}

/// Stores the top `bits` bits of each level, or all four moved up by turns, with scales to match.
fn with_width(bits: usize) -> Form {
    let form = fixture().edit_tensors(|tensors| {
        for module in modules(tensors) {
            let [mut weight, scales, biases] = take(tensors, &module);
            let up = |group: usize| if bits < 4 { bits as i32 - 4 } else { (group % (bits - 3)) as i32 };
            let code = |(at, level): (usize, u8)| (f32::from(level) * 2f32.powi(up(at / 64))) as u8;
            let stream: Vec<u8> = levels(&weight)
                .enumerate()
                .map(code)
                .flat_map(|code| (0..bits).map(move |bit| code >> bit & 1))
                .collect();
            weight.bytes =
                stream.chunks(8).map(|bits| bits.iter().rev().fold(0, |byte, bit| byte << 1 | bit)).collect();
            weight.shape[1] = weight.shape[1] * bits / 4;
            let values = scales.values().into_iter().enumerate().map(|(group, scale)| scale / 2f32.powi(up(group)));
            store(tensors, &module, [weight, Tensor::new("BF16", &scales.shape, values), biases]);
        }
    });
    with_scheme(form, json!({"group_size": 64, "bits": bits}))
}

#[test]
fn five_and_six_bits_load() {
    [5, 6].into_iter().for_each(|bits| assert_gives(&with_width(bits), "mistral-4bit"));
}

#[test]
fn two_and_three_bits_equal_four_with_the_low_bits_cleared() {
    for (bits, mask) in [(2, 0xcc), (3, 0xee)] {
        let cleared = fixture().edit_tensors(|tensors| {
            let codes = tensors.values_mut().filter(|tensor| tensor.dtype == "U32");
            codes.flat_map(|tensor| &mut tensor.bytes).for_each(|byte| *byte &= mask);
        });
        let logprobs = |form: Form| form.run().args(&["--strict"]).prompt_ids(&[1, 5, 9]).steps(3).output().logprobs;
        assert_eq!(logprobs(with_width(bits)), logprobs(cleared));
    }
}

#[test]
fn a_module_may_have_a_scheme_of_its_own() {
    for module in [DOWN, "model.layers.0.self_attn.k_proj", "model.embed_tokens", "lm_head"] {
        let form = fixture().edit_tensors(|tensors| repack(tensors, module, 32, 8));
        let scheme = json!({"group_size": 64, "bits": 4, module: {"group_size": 32, "bits": 8}});
        assert_gives(&with_scheme(form, scheme), "mistral-4bit");
    }
}

#[test]
fn a_module_without_scales_is_dense_with_or_without_an_entry() {
    for module in [DOWN, "model.embed_tokens", "lm_head"] {
        let form = fixture().edit_tensors(|tensors| widen(tensors, module));
        assert_gives(&form, "mistral-4bit");
        assert_gives(&with_scheme(form, json!({"group_size": 64, "bits": 4, module: false})), "mistral-4bit");
    }
}

#[test]
fn a_quantised_embedding_serves_as_the_tied_head() {
    let form = fixture().set(json!({"tie_word_embeddings": true})).edit_tensors(|tensors| {
        let head = take(tensors, "lm_head");
        store(tensors, "model.embed_tokens", head);
    });
    assert_gives(&form, "mistral-4bit-tied");
}

#[test]
fn other_schemes_are_refused() {
    with_scheme(fixture(), json!({"group_size": 64, "bits": 7})).assert_refused(&[CONFIG, "bits"]);
    with_scheme(fixture(), json!({"group_size": 0, "bits": 4})).assert_refused(&[CONFIG, "group_size"]);
    with_scheme(fixture(), json!({"group_size": 32, "bits": 4, "mode": "nvfp4"})).assert_refused(&[CONFIG, "nvfp4"]);
}

#[test]
fn a_scheme_that_does_not_fit_the_tensors_is_refused() {
    with_scheme(fixture(), json!({"group_size": 64, "bits": 8})).assert_refused(&["model.embed_tokens", "shape"]);
    with_scheme(fixture(), json!({"group_size": 32, "bits": 4})).assert_refused(&["model.embed_tokens", "shape"]);
    fixture().unset("quantization").unset("quantization_config").assert_refused(&["quantization"]);
}

#[test]
fn a_module_that_lacks_a_part_is_refused() {
    for part in PARTS {
        fixture().take_out(&format!("{DOWN}.{part}")).assert_refused(&[DOWN]);
    }
}
