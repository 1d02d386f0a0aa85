//! The providers, through the public interface of a context.

use std::collections::BTreeSet;
use std::ops::Range;

use opsel_ops::conformance::Outcome;
use opsel_ops::*;

mod fused;
mod sequences;
mod weights;

#[test]
fn every_tier_passes_every_conformance_case() {
    // Three threads split most shapes unevenly.
    let context = Context::open(&ContextOptions::new("cpu").threads(3)).unwrap();
    // As on a simulator, the large cases would take too long.
    let (is_emulated, mut failures) = (std::env::var_os("OPSEL_EMULATED").is_some(), Vec::new());
    for op in registry::ops() {
        let cases = op.cases();
        assert!(!cases.is_empty(), "{} has no cases", op.name());
        for case in cases.into_iter().filter(|case| !(is_emulated && case.is_large())) {
            let outcomes = case.run(op.name(), &context);
            assert!(outcomes.iter().any(|(provider, _)| *provider == "portable"), "{} did not run", op.name());
            let failed = outcomes.into_iter().filter(|(_, outcome)| !matches!(outcome, Outcome::Passed(_)));
            failures.extend(failed.map(|(tier, outcome)| format!("{} {} {tier}: {outcome:?}", op.name(), case.id())));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

/// A context for each tier that this machine has, with the others disabled.
fn each_tier(threads: usize) -> Vec<Context> {
    each_tier_with(threads, "f32")
}

fn each_tier_with(threads: usize, activations: &str) -> Vec<Context> {
    let options = ContextOptions::new("cpu").threads(threads).strict(true).device_option("activations", activations);
    let providers = Context::open(&options).unwrap().providers();
    let tiers: BTreeSet<_> = providers.iter().filter(|status| status.available).map(|status| status.provider).collect();
    let only = |tier| tiers.iter().filter(|&other| other != tier).fold(options.clone(), |o, other| o.disable(*other));
    tiers.iter().map(|tier| Context::open(&only(tier)).unwrap()).collect()
}

fn words(seed: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(seed), |word| Some(word.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))).skip(1)
}

fn noise(seed: u32, len: usize) -> Vec<f32> {
    words(seed).take(len).map(|word| word.cast_signed() as f32 / i32::MAX as f32).collect()
}

fn upload(context: &Context, cols: usize, values: &[f32]) -> Tensor {
    context.upload(&HostTensor::from_f32(Shape::new(values.len() / cols, cols), values.to_vec()).unwrap()).unwrap()
}

fn result_of<O: Op<Output = Tensor>>(context: &Context, args: O::Args<'_>) -> Vec<f32> {
    context.download(&context.site::<O>("test").unwrap().call(args).unwrap()).unwrap().floats().into_owned()
}

/// The same tensor at an odd address.
fn misaligned(tensor: HostTensor) -> HostTensor {
    let bytes = Bytes::new([&[0u8][..], tensor.bytes()].concat());
    HostTensor::new(tensor.shape(), tensor.dtype(), bytes.slice(1..bytes.len()).unwrap()).unwrap()
}

fn floats(seed: u32, shape: Shape, dtype: DType) -> HostTensor {
    misaligned(HostTensor::from_floats(shape, dtype, noise(seed, shape.elements())).unwrap())
}

fn affine(shape: Shape, bits: usize, group: usize, dtype: DType, codes: impl Iterator<Item = u32>) -> HostWeight {
    let (packed, groups) =
        (Shape::new(shape.rows(), shape.cols() * bits / 32), Shape::new(shape.rows(), shape.cols() / group));
    let codes = misaligned(HostTensor::from_u32(packed, codes.take(packed.elements()).collect()).unwrap());
    HostWeight::Affine(
        AffineWeight::new(codes, floats(2, groups, dtype), floats(3, groups, dtype), bits, group).unwrap(),
    )
}

fn product(context: &Context, x: &[f32], weight: &Weight) -> Vec<f32> {
    result_of::<Matmul>(context, MatmulArgs::new(&upload(context, weight.shape().cols(), x), weight))
}

/// The reduced class allows for rounded activations, which could hide a small fault. These need no rounding.
#[test]
fn quantised_products_are_exact_when_activations_fit_eight_bits() {
    let shape = Shape::new(37, 256);
    let byte = |(at, word): (usize, u32)| if at % 32 == 5 { -127.0 } else { ((word >> 16) % 255) as f32 - 127.0 };
    let mut x: Vec<f32> = words(1).take(11 * 256).enumerate().map(byte).collect();
    // With codes of all zeros or all ones, these rows give the largest sums that a tier's integers must hold.
    x[..256].fill(127.0);
    x[256..512].fill(-127.0);
    let reference = Context::open(&ContextOptions::new("reference")).unwrap();
    let tiers = each_tier(2);
    for (bits, group) in [4, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group| (bits, group))) {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let host = affine(shape, bits, group, dtype, [0; 64].into_iter().chain([u32::MAX; 64]).chain(words(4)));
            let on =
                |context: &Context| product(context, &x, &context.weight(host.clone(), WeightRole::Matmul).unwrap());
            let expected = on(&reference);
            let limit = 1e-6 * (127 * 256 * (1 << bits)) as f32;
            for found in tiers.iter().map(on) {
                let close = found.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= limit);
                assert!(close, "{host:?} with {dtype} scales");
            }
        }
    }
}

/// Blocks of all zeros, then of all ones, then of noise. Every scale and offset is near 1.
fn ggml(shape: Shape, kind: GgmlType) -> HostWeight {
    let row_bytes = shape.cols() / kind.block_len() * kind.block_bytes();
    let noise = words(4).map(|word| (word >> 24) as u8);
    let extremes = [0, 255].into_iter().flat_map(|byte| std::iter::repeat_n(byte, row_bytes));
    let mut bytes: Vec<u8> = extremes.chain(noise).take(shape.rows() * row_bytes).collect();
    for block in bytes.chunks_mut(kind.block_bytes()) {
        let high_bytes: &[usize] = match kind {
            GgmlType::Q2_K => &[81, 83],
            GgmlType::Q3_K => &[109],
            GgmlType::Q6_K => &[209],
            GgmlType::Q4_1 | GgmlType::Q5_1 | GgmlType::Q4_K | GgmlType::Q5_K => &[1, 3],
            GgmlType::MXFP4 | GgmlType::FP8 => &[],
            _ => &[1],
        };
        high_bytes.iter().for_each(|&at| block[at] = block[at] & 0x83 | 0x3c);
        if kind == GgmlType::MXFP4 {
            block[0] = 126 + block[0] % 4;
        } else if kind == GgmlType::FP8 {
            block[3] = block[3] & 0x80 | 0x3f;
            block[4..].iter_mut().filter(|code| **code & 127 == 127).for_each(|code| *code -= 1);
        }
    }
    HostWeight::Ggml(GgmlWeight::new(kind, shape, Bytes::new(bytes)).unwrap())
}

#[test]
fn ggml_products_are_exact_when_activations_fit_eight_bits_and_keep_a_nan_in_its_row() {
    let (reference, tiers) = (Context::open(&ContextOptions::new("reference")).unwrap(), each_tier(2));
    for &kind in GgmlType::ALL {
        let cols = 3 * kind.block_len();
        let byte = |(at, word): (usize, u32)| if at % 32 == 5 { -127.0 } else { ((word >> 16) % 255) as f32 - 127.0 };
        let mut x: Vec<f32> = words(1).take(11 * cols).enumerate().map(byte).collect();
        x[..cols].fill(127.0);
        x[cols..2 * cols].fill(-127.0);
        x[10 * cols + 20] = f32::NAN;
        let host = ggml(Shape::new(37, cols), kind);
        let limit = 1e-6 * 127.0 * cols as f32 * host.floats().iter().fold(0f32, |most, w| most.max(w.abs()));
        let on = |context: &Context| product(context, &x, &context.weight(host.clone(), WeightRole::Matmul).unwrap());
        let expected = on(&reference);
        for found in tiers.iter().map(on) {
            let (finite, rest) = found.split_at(10 * 37);
            assert!(finite.iter().zip(&expected).all(|(found, expected)| (found - expected).abs() <= limit), "{kind}");
            assert!(rest.iter().all(|value| value.is_nan()), "{kind}");
        }
    }
}

#[test]
fn a_row_of_a_product_is_the_same_bits_in_any_batch() {
    let (shape, x) = (Shape::new(150, 128), noise(1, 110 * 128));
    let dense = [DType::F32, DType::F16, DType::BF16].map(|dtype| HostWeight::Dense(floats(5, shape, dtype)));
    let hosts: Vec<_> =
        dense.into_iter().chain([4, 8].map(|bits| affine(shape, bits, 64, DType::F16, words(4)))).collect();
    let rounding = each_tier_with(3, "bf16").into_iter().map(|context| (context, &hosts[2..3]));
    for (context, hosts) in each_tier(3).into_iter().map(|context| (context, &hosts[..])).chain(rounding) {
        for host in hosts {
            let weight = context.weight(host.clone(), WeightRole::Matmul).unwrap();
            let whole = product(&context, &x, &weight);
            for rows in 1..=17 {
                assert!(
                    product(&context, &x[(110 - rows) * 128..], &weight) == whole[(110 - rows) * 150..],
                    "{host:?}"
                );
            }
        }
    }
}

/// A tier may unpack a weight for many rows, and does so from the checkpoint in a first call and from panels in a second.
#[test]
fn a_row_of_a_quantised_product_is_the_same_bits_alone_and_among_many() {
    let affine = [(4, 32, DType::F32), (4, 64, DType::BF16), (8, 128, DType::F16)]
        .map(|(bits, group, dtype)| affine(Shape::new(70, 3 * 128), bits, group, dtype, words(4)));
    // Eleven runs leave a short last group in the types that pair them.
    let cols = |kind: GgmlType| if kind.block_len() == 32 { 11 * 32 } else { 512 };
    let hosts: Vec<_> =
        GgmlType::ALL.iter().map(|&kind| ggml(Shape::new(70, cols(kind)), kind)).chain(affine).collect();
    for (context, host) in each_tier(3).iter().flat_map(|context| hosts.iter().map(move |host| (context, host))) {
        let (weight, cols) = (context.weight(host.clone(), WeightRole::Matmul).unwrap(), host.shape().cols());
        let x = noise(1, 41 * cols);
        let whole = product(context, &x, &weight);
        for rows in [41, 33, 7, 2, 1] {
            assert!(product(context, &x[(41 - rows) * cols..], &weight) == whole[(41 - rows) * 70..], "{host:?}");
        }
    }
}

#[test]
fn fp8_with_a_scale_for_each_tile_is_of_the_full_class_and_keeps_a_nan_weight_to_its_output() {
    let (shape, x) = (Shape::new(37, 160), noise(1, 9 * 160));
    let mut codes: Vec<_> =
        words(4).map(|word| (word >> 24) as u8).filter(|code| code & 127 != 127).take(37 * 160).collect();
    codes[20 * 160 + 131] = 0xff;
    let weight = GgmlWeight::fp8(shape, Bytes::new(codes), Bytes::new(noise(2, 3 * 2)), Shape::new(16, 128)).unwrap();
    let host = HostWeight::Ggml(weight);
    let on = |context: &Context| product(context, &x, &context.weight(host.clone(), WeightRole::Matmul).unwrap());
    let expected = on(&Context::open(&ContextOptions::new("reference")).unwrap());
    for found in each_tier(2).iter().map(on) {
        for (at, (found, expected)) in found.iter().zip(&expected).enumerate() {
            assert!(if at % 37 == 20 { found.is_nan() } else { (found - expected).abs() < 2e-3 }, "{found} at {at}");
        }
    }
    let cpu = crate::Cpu::open(&DeviceOptions::default()).unwrap();
    assert_eq!(cpu.weight_precision(&host, WeightRole::Matmul), Precision::Full);
}

#[test]
fn a_nan_survives_the_rounding_of_activations_and_stays_in_its_row() {
    let mut x = noise(1, 3 * 64);
    x[7] = f32::NAN;
    x[128..].fill(0.0);
    for context in each_tier(1) {
        let weight =
            context.weight(affine(Shape::new(4, 64), 4, 64, DType::F16, words(4)), WeightRole::Matmul).unwrap();
        let out = product(&context, &x, &weight);
        assert!(out[..4].iter().all(|value| value.is_nan()) && out[4..8].iter().all(|value| value.is_finite()));
        assert_eq!(out[8..], [0.0; 4]);
    }
}

fn step(positions: Range<usize>) -> Step {
    let table = BlockTable::new(0, (0..positions.end.div_ceil(16) as u32).collect());
    Step::new(vec![Sequence::new(vec![0; positions.len()], positions.start).with_block_tables(vec![table])], 16)
        .unwrap()
}

fn cache_of(context: &Context, head_dim: usize, keys: &[f32], values: &[f32]) -> KvCache {
    let (keys, values) = (upload(context, head_dim, keys), upload(context, head_dim, values));
    let cache = context.kv_cache(context.kv_dtype(), keys.rows().div_ceil(16), 1, head_dim, 0).unwrap();
    let site = context.site::<ReshapeAndCache>("test").unwrap();
    site.call(ReshapeAndCacheArgs::new(&keys, &values, &cache, &step(0..keys.rows()))).unwrap();
    cache
}

#[test]
fn a_row_of_attention_is_the_same_bits_at_any_chunk_size() {
    let (tokens, head_dim, cols) = (530, 24, 72);
    let queries = noise(1, tokens * cols);
    for context in each_tier(3) {
        let cache = cache_of(&context, head_dim, &noise(2, tokens * head_dim), &noise(3, tokens * head_dim));
        for window in [None, Some(3), Some(290)] {
            let in_chunks = |chunk: usize| {
                let attend = |(index, queries): (usize, &[f32])| {
                    let queries = upload(&context, cols, queries);
                    let step = step(index * chunk..index * chunk + queries.rows());
                    result_of::<PagedAttention>(
                        &context,
                        PagedAttentionArgs::new(&queries, &cache, &step, 1.0).with_window(window),
                    )
                };
                queries.chunks(chunk * cols).enumerate().flat_map(attend).collect::<Vec<_>>()
            };
            let whole = in_chunks(tokens);
            for chunk in [1, 7] {
                assert!(in_chunks(chunk) == whole, "chunks of {chunk} with window {window:?}");
            }
        }
    }
}

#[test]
fn keys_and_values_beyond_f16_make_attention_nan() {
    for context in each_tier(1) {
        let attend = |key: [f32; 2], value: [f32; 2]| {
            let cache = cache_of(&context, 2, &key, &value);
            let (queries, step) = (upload(&context, 2, &[1.0, 1.0]), step(0..1));
            result_of::<PagedAttention>(&context, PagedAttentionArgs::new(&queries, &cache, &step, 1.0))
        };
        assert_eq!(attend([0.0; 2], [65535.0, -65504.0]), [65504.0, -65504.0]);
        assert!(attend([0.0; 2], [65536.0, -1e9]).iter().all(|value| value.is_nan()));
        assert!(attend([-1e9, 0.0], [1.0; 2]).iter().all(|value| value.is_nan()));
    }
}

#[test]
fn direct_rope_keeps_two_sets_of_frequencies_apart_in_one_step() {
    let context = Context::open(&ContextOptions::new("cpu").threads(1)).unwrap();
    let (x, step) = (upload(&context, 2, &[1.0, 0.0]), step(1..2));
    for angle in [0.5f32, 0.25, 0.5] {
        let frequencies = RopeFrequencies::new(vec![angle], 1.0).unwrap();
        let out = result_of::<RopeNeox>(&context, RopeNeoxArgs::new(&x, &frequencies, &step));
        assert!((out[0] - angle.cos()).abs() < 1e-6 && (out[1] - angle.sin()).abs() < 1e-6, "{out:?} at {angle}");
    }
}

#[test]
fn an_absurd_thread_count_is_bad_input() {
    let error = Context::open(&ContextOptions::new("cpu").threads(100_000)).err().unwrap();
    assert_eq!((error.kind(), error.to_string().contains("100000 threads")), (ErrorKind::Input, true));
}
