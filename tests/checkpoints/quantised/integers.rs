//! GPTQ, AWQ and the integer formats of compressed-tensors.

use half::f16;
use serde_json::{Value, json};

use super::DOWN;
use super::twins::{Quantised, Twins, mistral, raw, with};
use crate::form::{CONFIG, Tensor};

/// A matrix as `(code - zero) * scale`, row by row.
struct Codes {
    rows: usize,
    cols: usize,
    bits: usize,
    groups: usize,
    codes: Vec<u32>,
    zeros: Vec<u32>,
    scales: Vec<f32>,
}

impl Codes {
    /// Without symmetry the zero points vary around the middle, and some are 0.
    fn of(tensor: &Tensor, bits: usize, group_size: usize, is_symmetric: bool) -> Self {
        let (values, [rows, cols]) = (tensor.values(), tensor.shape[..].try_into().unwrap());
        let (size, middle) = (group_size.min(cols), 1 << (bits - 1));
        let largest = |group: &[f32]| group.iter().fold(0f32, |top, value| value.abs().max(top));
        let scales = Vec::from_iter(values.chunks(size).map(|it| f16::from_f32(largest(it) / middle as f32).to_f32()));
        let zero = |at: u32| if at % 61 == 7 { 0 } else { middle + at % 5 - 2 };
        let zeros = Vec::from_iter((0..scales.len() as u32).map(|at| if is_symmetric { middle } else { zero(at) }));
        let code = |at: usize| (values[at] / scales[at / size] + zeros[at / size] as f32).round() as u32;
        let codes = (0..values.len()).map(|at| code(at).min(2 * middle - 1)).collect();
        Self { rows, cols, bits, groups: cols / size, codes, zeros, scales }
    }

    fn values(&self) -> Vec<f32> {
        let group = |at: usize| at / (self.cols / self.groups);
        let value = |at: usize| (self.codes[at] as f32 - self.zeros[group(at)] as f32) * self.scales[group(at)];
        (0..self.codes.len()).map(value).collect()
    }

    /// Words whose fields, lowest first, are `field(row, col, place)`, less `less` from each whole word.
    fn words(&self, [rows, cols]: [usize; 2], less: u32, field: impl Fn(usize, usize, usize) -> u32) -> Tensor {
        let word =
            |at: usize| (0..32 / self.bits).map(|k| field(at / cols, at % cols, k) << (k * self.bits)).sum::<u32>();
        raw("I32", &[rows, cols], (0..rows * cols).flat_map(|at| word(at).wrapping_sub(less).to_le_bytes()))
    }

    fn turned_scales(&self) -> Tensor {
        let scale = |at: usize| self.scales[at % self.rows * self.groups + at / self.rows];
        Tensor::new("F16", &[self.groups, self.rows], (0..).map(scale))
    }

    fn gptq(&self, is_first_version: bool) -> Quantised {
        let Self { rows, cols, groups, .. } = *self;
        let (n, ones) = if self.bits == 4 { (8, 0x1111_1111) } else { (4, 0x0101_0101) };
        let less = if is_first_version { ones } else { 0 };
        let parts = vec![
            (".qweight", self.words([cols / n, rows], 0, |word, row, k| self.codes[row * cols + word * n + k])),
            (
                ".qzeros",
                self.words([groups, rows / n], less, |group, word, k| self.zeros[(word * n + k) * groups + group]),
            ),
            (".scales", self.turned_scales()),
            (".g_idx", order(cols, |input| input / (cols / groups))),
        ];
        (parts, self.values())
    }

    fn awq(&self) -> Quantised {
        let Self { rows, cols, groups, .. } = *self;
        let order: &[usize] = if self.bits == 4 { &[0, 2, 4, 6, 1, 3, 5, 7] } else { &[0, 2, 1, 3] };
        let (words, row) = (rows / order.len(), |word: usize, k: usize| word * order.len() + order[k]);
        let parts = vec![
            (".qweight", self.words([cols, words], 0, |col, word, k| self.codes[row(word, k) * cols + col])),
            (".qzeros", self.words([groups, words], 0, |group, word, k| self.zeros[row(word, k) * groups + group])),
            (".scales", self.turned_scales()),
        ];
        (parts, self.values())
    }

    fn compressed(&self, is_symmetric: bool) -> Quantised {
        let (Self { rows, cols, groups, .. }, n) = (self, 32 / self.bits);
        let zeros = self.words([rows / n, *groups], 0, |word, group, k| self.zeros[(word * n + k) * groups + group]);
        let mut parts = vec![
            (".weight_packed", self.words([*rows, cols / n], 0, |row, word, k| self.codes[row * cols + word * n + k])),
            (".weight_scale", Tensor::new("F16", &[*rows, *groups], self.scales.clone())),
            (".weight_shape", raw("I64", &[2], [*rows, *cols].into_iter().flat_map(|len| (len as u64).to_le_bytes()))),
        ];
        parts.extend((!is_symmetric).then_some((".weight_zero_point", zeros)));
        (parts, self.values())
    }
}

fn order(inputs: usize, group: impl Fn(usize) -> usize) -> Tensor {
    raw("I32", &[inputs], (0..inputs).flat_map(|input| (group(input) as u32).to_le_bytes()))
}

fn gptq_config() -> Value {
    json!({"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": true, "desc_act": false})
}

fn gptq() -> Twins {
    Twins::of(mistral, gptq_config(), |_, tensor| Codes::of(tensor, 4, 64, true).gptq(true))
}

fn compressed_config(format: &str, weights: &[Value]) -> Value {
    let group = |(index, weights)| (format!("group_{index}"), json!({"targets": ["Linear"], "weights": weights}));
    let groups: serde_json::Map<_, _> = weights.iter().enumerate().map(group).collect();
    json!({"quant_method": "compressed-tensors", "format": format, "config_groups": groups, "transform_config": {}})
}

fn in_groups(bits: usize, size: usize, is_symmetric: bool) -> Value {
    json!({"num_bits": bits, "type": "int", "strategy": "group", "group_size": size, "symmetric": is_symmetric})
}

#[test]
fn gptq_gives_what_its_values_give() {
    for (bits, size, is_symmetric, format) in
        [(4, 64, true, "gptq"), (4, 32, false, "gptq"), (8, 128, false, "gptq"), (4, -1, false, "gptq_v2")]
    {
        let own = json!({"bits": bits, "group_size": size, "sym": is_symmetric, "checkpoint_format": format});
        let size = usize::try_from(size).unwrap_or(usize::MAX);
        let quantise = |_: &str, tensor: &Tensor| Codes::of(tensor, bits, size, is_symmetric).gptq(format == "gptq");
        Twins::of(mistral, with(gptq_config(), own), quantise).assert_agree();
    }
}

#[test]
fn awq_gives_what_its_values_give() {
    for (bits, size) in [(4, 128), (8, 64)] {
        let config = json!({"quant_method": "awq", "bits": bits, "group_size": size, "version": "gemm"});
        Twins::of(mistral, config, |_, tensor| Codes::of(tensor, bits, size, false).awq()).assert_agree();
    }
}

#[test]
fn packed_compressed_tensors_give_what_their_values_give() {
    for (bits, size, is_symmetric) in [(4, 128, true), (4, 32, false), (8, 64, false)] {
        let config = compressed_config("pack-quantized", &[in_groups(bits, size, is_symmetric)]);
        let quantise = |_: &str, tensor: &Tensor| Codes::of(tensor, bits, size, is_symmetric).compressed(is_symmetric);
        Twins::of(mistral, config, quantise).assert_agree();
    }
}

#[test]
fn signed_bytes_with_a_scale_for_each_row_need_no_scales_of_activations() {
    let config = compressed_config("int-quantized", &[json!({"num_bits": 8, "type": "int", "strategy": "channel"})]);
    let quantise = |_: &str, tensor: &Tensor| {
        let codes = Codes::of(tensor, 8, usize::MAX, true);
        let parts = vec![
            (".weight", raw("I8", &tensor.shape, codes.codes.iter().map(|&code| (code as u8).wrapping_sub(128)))),
            (".weight_scale", Tensor::new("F32", &[codes.rows, 1], codes.scales.clone())),
            (".input_scale", Tensor::new("F32", &[1], [0.03])),
        ];
        (parts, codes.values())
    };
    Twins::of(mistral, config, quantise).assert_agree();
}

#[test]
fn modules_may_differ_in_their_settings() {
    let codes = |module: &str, tensor: &Tensor| match module.contains("mlp") {
        true => Codes::of(tensor, 8, 32, false),
        false => Codes::of(tensor, 4, 64, true),
    };
    let dynamic = json!({"dynamic": {r"+:.*\.mlp\..*": {"bits": 8, "group_size": 32, "sym": false}, "-:lm_head": {}}});
    Twins::of(mistral, with(gptq_config(), dynamic), |module, tensor| codes(module, tensor).gptq(true)).assert_agree();
    let config = compressed_config("mixed-precision", &[in_groups(4, 64, true), in_groups(8, 32, false)]);
    Twins::of(mistral, config, |module, tensor| codes(module, tensor).compressed(!module.contains("mlp")))
        .assert_agree();
}

#[test]
fn a_bias_that_the_model_lacks_may_be_stored_only_as_zeros() {
    let (Twins { packed, dense }, name) = (gptq(), format!("{DOWN}.bias"));
    let twins = Twins { packed: packed.put(&name, Tensor::new("F16", &[128], [0.0; 128])), dense };
    twins.assert_agree();
    twins.packed.put(&name, Tensor::new("F16", &[128], [0.5; 128])).assert_refused(&[&name]);
}

#[test]
fn activation_order_is_refused_only_where_it_moves_an_input() {
    let Twins { packed, dense } = gptq();
    let config = json!({"quantization_config": with(gptq_config(), json!({"desc_act": true, "static_groups": true}))});
    let twins = Twins { packed: packed.set(config), dense };
    twins.assert_agree();
    let shuffled = || order(256, |input| input % 4);
    twins.packed.put(&format!("{DOWN}.g_idx"), shuffled()).assert_refused(&[DOWN, "activation order", "desc_act"]);

    let config = compressed_config("pack-quantized", &[in_groups(4, 64, true)]);
    let packed = Twins::of(mistral, config, |_, tensor| Codes::of(tensor, 4, 64, true).compressed(true)).packed;
    packed.put(&format!("{DOWN}.weight_g_idx"), shuffled()).assert_refused(&[DOWN, "activation order", "actorder"]);
}

#[test]
fn settings_that_would_be_misread_are_refused_by_name() {
    let awq = json!({"quant_method": "awq", "bits": 4, "group_size": 128});
    let compressed = compressed_config("pack-quantized", &[in_groups(4, 64, true)]);
    for (config, fields, cause) in [
        (gptq_config(), json!({"bits": 3}), "bits"),
        (gptq_config(), json!({"group_size": 16}), "group_size"),
        (gptq_config(), json!({"checkpoint_format": "marlin"}), "marlin"),
        (gptq_config(), json!({"is_marlin_format": true}), "is_marlin_format"),
        (gptq_config(), json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        (awq.clone(), json!({"version": "gemv"}), "gemv"),
        (awq, json!({"backend": "llm-awq"}), "llm-awq"),
        (compressed.clone(), json!({"format": "nvfp4-pack-quantized"}), "nvfp4"),
        (compressed.clone(), json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24"),
        (compressed, json!({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}), "transform_config"),
    ] {
        mistral().set(json!({"quantization_config": with(config, fields)})).assert_refused(&[CONFIG, cause]);
    }
}

#[test]
fn tensors_that_do_not_fit_the_settings_are_refused() {
    let set = |fields| gptq().packed.set(json!({"quantization_config": with(gptq_config(), fields)}));
    set(json!({"bits": 8})).assert_refused(&["qweight", "shape"]);
    set(json!({"group_size": 32})).assert_refused(&["scales", "shape"]);
    gptq().packed.unset("quantization_config").assert_refused(&["qweight", "quantization_config"]);
    for part in ["qweight", "qzeros", "scales"] {
        gptq().packed.take_out(&format!("{DOWN}.{part}")).assert_refused(&[DOWN, "missing"]);
    }
    let config = compressed_config("pack-quantized", &[in_groups(4, 64, false)]);
    let packed = Twins::of(mistral, config, |_, tensor| Codes::of(tensor, 4, 64, false).compressed(true)).packed;
    packed.assert_refused(&["weight_zero_point", "missing"]);
}
