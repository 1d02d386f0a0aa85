//! FP8 and MXFP4 in safetensors files.

use half::bf16;
use serde_json::{Value, json};

use super::DOWN;
use super::twins::{Quantised, Twins, mistral, raw};
use crate::expected::FULL;
use crate::form::{CONFIG, Form, Tensor};

/// The code of the nearest float that has this many bits of exponent and of fraction, and its value.
fn nearest(value: f32, exponent_bits: i32, fraction_bits: i32) -> (u8, f32) {
    let (bias, sign) = ((1 << (exponent_bits - 1)) - 1, 1 << (exponent_bits + fraction_bits));
    let exponent = (value.abs().log2().floor() as i32).max(1 - bias);
    let step = 2f32.powi(exponent - fraction_bits);
    let steps = (value.abs() / step).round();
    let code = ((exponent + bias - 1) << fraction_bits) + steps as i32;
    ((code + if value < 0.0 { sign } else { 0 }) as u8, (steps * step).copysign(value))
}

/// The E4M3 codes of each matrix, a scale for each of its tiles, and their values.
fn fp8(tensor: &Tensor, [height, width]: [usize; 2]) -> (Tensor, Vec<f32>, Vec<f32>) {
    let (values, &[rows, cols]) = (tensor.values(), tensor.shape.last_chunk().unwrap());
    let (down, across) = (rows.div_ceil(height), cols.div_ceil(width));
    let tile = |at: usize| (at / (rows * cols) * down + at / cols % rows / height) * across + at % cols / width;
    let mut scales = vec![0f32; tile(values.len() - 1) + 1];
    for (at, value) in values.iter().enumerate() {
        scales[tile(at)] = scales[tile(at)].max(bf16::from_f32(value.abs() / 440.0).to_f32());
    }
    let quantise = |(at, value): (usize, &f32)| {
        let (code, level) = nearest(value / scales[tile(at)], 4, 3);
        (code, level * scales[tile(at)])
    };
    let (codes, values): (Vec<_>, _) = values.iter().enumerate().map(quantise).unzip();
    (raw("F8_E4M3", &tensor.shape, codes), scales, values)
}

/// As DeepSeek and Qwen publish it. A stacked tensor has no `.weight` in its name.
fn in_blocks(tensor: &Tensor, block: [usize; 2]) -> Quantised {
    let ((codes, scales, values), mut grid) = (fp8(tensor, block), tensor.shape.clone());
    grid.iter_mut().rev().zip(block.iter().rev()).for_each(|(len, block)| *len = len.div_ceil(*block));
    let names = if grid.len() == 2 { [".weight", ".weight_scale_inv"] } else { ["", "_scale_inv"] };
    (names.into_iter().zip([codes, Tensor::new("F32", &grid, scales)]).collect(), values)
}

fn block_config(block: [usize; 2]) -> Value {
    json!({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block})
}

/// The E2M1 codes, two in a byte, the exponent of each 32, and their values.
fn mxfp4(tensor: &Tensor) -> (Vec<u8>, Vec<u8>, Vec<f32>) {
    let values = tensor.values();
    let exponent = |run: &[f32]| (run.iter().fold(0f32, |top, value| value.abs().max(top)) / 6.0).log2().ceil();
    let exponents = Vec::from_iter(values.chunks(32).map(exponent));
    let quantise = |(at, value): (usize, &f32)| {
        let (code, level) = nearest(value / exponents[at / 32].exp2(), 2, 1);
        (code, level * exponents[at / 32].exp2())
    };
    let (codes, values): (Vec<_>, _) = values.iter().enumerate().map(quantise).unzip();
    let bytes = codes.chunks(2).map(|pair| pair[0] | pair[1] << 4).collect();
    (bytes, exponents.iter().map(|exponent| (exponent + 127.0) as u8).collect(), values)
}

/// The dimensions of `tensor`, with `last` in place of its columns.
fn ending(tensor: &Tensor, last: impl Fn(usize) -> Vec<usize>) -> Vec<usize> {
    let (&cols, rest) = tensor.shape.split_last().unwrap();
    [rest, &last(cols)].concat()
}

/// A mixture whose experts are in two tensors, as `transformers` can save them.
fn stacked_experts() -> Form {
    Form::of("qwen3-moe").edit_tensors(|tensors| {
        for (name, parts, shape) in [("gate_up", &["gate", "up"][..], [8, 64, 64]), ("down", &["down"], [8, 64, 32])] {
            let names = (0..8).flat_map(|expert| parts.iter().map(move |part| format!("{expert}.{part}_proj.weight")));
            let take = |name| tensors.remove(&format!("model.layers.1.mlp.experts.{name}")).unwrap().values();
            let stack = Tensor::new("BF16", &shape, names.flat_map(take));
            tensors.insert(format!("model.layers.1.mlp.experts.{name}_proj"), stack);
        }
    })
}

#[test]
fn fp8_in_blocks_gives_what_its_values_give_in_the_full_class() {
    // The second leaves short blocks at both edges.
    for block in [[128, 128], [96, 96]] {
        Twins::of(mistral, block_config(block), |_, tensor| in_blocks(tensor, block)).assert_agree_within(FULL);
    }
}

#[test]
fn fp8_keeps_its_scales_when_a_tensor_is_cut_into_projections_or_experts() {
    let block = [48, 32];
    let quantise = |_: &str, tensor: &Tensor| in_blocks(tensor, block);
    Twins::of(|| Form::of("phi3"), block_config(block), quantise).assert_agree_within(FULL);
    Twins::of(stacked_experts, block_config(block), quantise).assert_agree_within(FULL);
}

#[test]
fn fp8_may_have_one_scale_for_a_tensor_as_ministral_3_does() {
    let config = json!({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null});
    let quantise = |_: &str, tensor: &Tensor| {
        let (codes, scales, values) = fp8(tensor, [usize::MAX; 2]);
        let [scale, activations] = [scales[0], 0.02].map(|scale| Tensor::new("BF16", &[], [scale]));
        (vec![(".weight", codes), (".weight_scale_inv", scale), (".activation_scale", activations)], values)
    };
    Twins::of(mistral, config, quantise).assert_agree_within(FULL);
}

#[test]
fn fp8_may_have_a_scale_for_each_row_as_compressed_tensors_does() {
    let weights = json!({"num_bits": 8, "type": "float", "strategy": "channel"});
    let config = json!({
        "quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"all": {"weights": weights}},
    });
    let quantise = |_: &str, tensor: &Tensor| {
        let (codes, scales, values) = fp8(tensor, [1, usize::MAX]);
        (vec![(".weight", codes), (".weight_scale", Tensor::new("BF16", &[scales.len(), 1], scales))], values)
    };
    let Twins { packed, dense } = Twins::of(mistral, config, quantise);
    let packed = packed.put("model.layers.0.self_attn.k_scale", Tensor::new("F32", &[1], [0.1]));
    Twins { packed, dense }.assert_agree_within(FULL);
}

#[test]
fn fp8_whose_scales_are_missing_or_do_not_fit_is_refused() {
    let packed = || Twins::of(mistral, block_config([64, 64]), |_, tensor| in_blocks(tensor, [64, 64])).packed;
    packed().take_out(&format!("{DOWN}.weight_scale_inv")).assert_refused(&[DOWN, "weight_scale_inv", "missing"]);
    packed().set(json!({"quantization_config": block_config([32, 32])})).assert_refused(&["weight_scale_inv", "shape"]);
    packed().set(json!({"quantization_config": block_config([16, 16])})).assert_refused(&[CONFIG, "weight_block_size"]);
    packed().unset("quantization_config").assert_refused(&["F8_E4M3", "quantization_config"]);
}

#[test]
fn mxfp4_experts_in_blocks_give_what_their_values_give() {
    let quantise = |_: &str, tensor: &Tensor| {
        if tensor.shape.len() == 2 {
            return (vec![(".weight", tensor.clone())], tensor.values());
        }
        let (codes, exponents, values) = mxfp4(tensor);
        let blocks = raw("U8", &ending(tensor, |cols| vec![cols / 32, 16]), codes);
        (vec![("_blocks", blocks), ("_scales", raw("U8", &ending(tensor, |cols| vec![cols / 32]), exponents))], values)
    };
    let twins = Twins::of(stacked_experts, json!({"quant_method": "mxfp4"}), quantise);
    twins.assert_agree();
    let scales = "model.layers.1.mlp.experts.down_proj_scales";
    twins.packed.take_out(scales).assert_refused(&[scales, "missing"]);
}

#[test]
fn mxfp4_loads_as_mlx_and_compressed_tensors_store_it() {
    let weights = json!({"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32});
    let compressed = json!({
        "quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized", "config_groups": {"all": {"weights": weights}},
    });
    for (config, names, dtype, per_element) in [
        (json!({"group_size": 32, "bits": 4, "mode": "mxfp4"}), [".weight", ".scales"], "U32", 8),
        (compressed, [".weight_packed", ".weight_scale"], "U8", 2),
    ] {
        let quantise = |_: &str, tensor: &Tensor| {
            let (codes, exponents, values) = mxfp4(tensor);
            let [packed, runs] = [per_element, 32].map(|len| ending(tensor, |cols| vec![cols / len]));
            (names.into_iter().zip([raw(dtype, &packed, codes), raw("U8", &runs, exponents)]).collect(), values)
        };
        Twins::of(mistral, config, quantise).assert_agree();
    }
}
