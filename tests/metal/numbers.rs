//! What bf16 must not cost: the bits of logits, a family that needs f32, a NaN, and a true plan of the memory.

use std::fs;
use std::path::Path;

use opsel::ops::*;

use crate::with_mlx::{counter, device, on_device, one_at_a_time, open};
use crate::{FIXTURES, assert_refused};

#[test]
fn logits_keep_the_bits_that_bf16_would_lose() {
    let _turn = one_at_a_time();
    let context = open();
    let x = context.upload(&HostTensor::from_f32(Shape::new(1, 2), vec![1.0; 2]).unwrap()).unwrap();
    let table = HostTensor::from_floats(Shape::new(2, 2), DType::BF16, [1024.0, 0.25, 1024.0, 0.5]).unwrap();
    let head = context.weight(HostWeight::Dense(table), WeightRole::Matmul).unwrap();
    let product = context.site::<Matmul>("head").unwrap();

    let logits = product.call(MatmulArgs::new(&x, &head).for_logits()).unwrap();
    let halved =
        context.site::<extended::Scale>("scale").unwrap().call(extended::ScaleArgs::new(&logits, 0.5)).unwrap();
    let best = context.site::<GreedyArgmax>("argmax").unwrap().call(GreedyArgmaxArgs::new(&halved)).unwrap();
    assert_eq!(*context.download(&halved).unwrap().floats(), [512.125, 512.25]);
    assert_eq!(context.stats().bytes_to_host, 8);
    assert_eq!(context.download(&best).unwrap().ids().unwrap(), [1]);
    assert_eq!(product.call(MatmulArgs::new(&x, &head)).unwrap().dtype(), DType::BF16);
}

#[test]
fn a_models_logits_come_back_in_f32() {
    for model in ["tiny-llama", "tiny-mistral-4bit", "tiny-gpt2"] {
        let run = on_device(&format!("run {model} --prompt-ids 7 --max-tokens 1 --logprobs 1"));
        assert_eq!(run["stats"]["bytes_to_host"], (1 + 320) * 4, "{model}");
    }
}

#[test]
fn a_family_that_needs_f32_gets_it_unasked_and_is_refused_bf16() {
    let gate = on_device("gate tiny-gpt-neox --goldens ../goldens/tiny-gpt-neox");
    assert_eq!((&gate["verdict"], &gate["precision"]), (&"pass".into(), &"full".into()));
    let run = format!("run tiny-gpt-neox --prompt-ids 7 --device {} --device-opt dtype=bf16", device());
    assert_refused(&run, 2, "less than f32");
}

#[test]
fn one_nan_in_a_weight_ends_greedy_decoding() {
    let _turn = one_at_a_time();
    for (model, tensor) in [
        ("tiny-mistral", "model.layers.0.mlp.down_proj.weight"),
        ("tiny-mistral", "lm_head.weight"),
        ("tiny-qwen3-moe", "model.layers.1.post_attention_layernorm.weight"),
    ] {
        let (source, folder) = (Path::new(FIXTURES).join(model), tempfile::tempdir().unwrap());
        let mut file = fs::read(source.join("model.safetensors")).unwrap();
        let data = 8 + u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        let header: serde_json::Value = serde_json::from_slice(&file[8..data]).unwrap();
        // All ones are a NaN in every float type.
        file[data + header[tensor]["data_offsets"][0].as_u64().unwrap() as usize..][..4].fill(0xff);
        fs::write(folder.path().join("model.safetensors"), file).unwrap();
        fs::copy(source.join("config.json"), folder.path().join("config.json")).unwrap();
        let run = format!("run {} --prompt-ids 7,8 --device {}", folder.path().display(), device());
        assert_refused(&run, 1, "not finite");
    }
}

#[test]
fn the_plan_gives_each_format_the_size_that_it_takes_here() {
    let _turn = one_at_a_time();
    let (context, shape) = (open(), Shape::new(4, 256));
    let planned = |kind: GgmlType, roles: &[WeightRole], vocabulary: usize| {
        let bytes = Bytes::new(vec![0u8; shape.elements() / kind.block_len() * kind.block_bytes()]);
        let weight = HostWeight::Ggml(GgmlWeight::new(kind, shape, bytes).unwrap());
        let load = |dry: &Context| roles.iter().try_for_each(|&role| dry.weight(weight.clone(), role).map(drop));
        context.plan_weights(vocabulary, load).unwrap()
    };
    // Q6_K becomes bf16. The others get 4 or 8 bits, and for each 32 two bf16 values or, in MXFP4, one byte.
    for (kind, bytes) in [(GgmlType::Q6_K, 2048), (GgmlType::Q4_K, 640), (GgmlType::Q5_K, 1152), (GgmlType::MXFP4, 544)]
    {
        assert_eq!(planned(kind, &[WeightRole::Matmul], 100), bytes, "{kind}");
    }
    // A tied table has one copy, in f32 for the logits.
    assert_eq!(planned(GgmlType::Q6_K, &[WeightRole::Embedding, WeightRole::Matmul], 4), 4096);
}

#[test]
fn a_recurrent_model_stays_on_the_device_in_one_evaluation_a_step_and_in_flat_memory() {
    let run = |tokens: u64| {
        let run = on_device(&format!("run tiny-qwen3.5 --prompt-ids 7,8,9 --max-tokens {tokens} --ignore-eos"));
        assert_eq!((run["stats"]["bytes_to_host"].as_u64(), counter(&run, "evaluations")), (Some(4 * tokens), tokens));
        counter(&run, "peak_array_bytes")
    };
    // Both stay within the first size of the attention layers' caches, and only the RoPE table grows.
    let (early, late) = (run(20), run(200));
    assert!(late < early + 200_000, "{early} bytes, then {late}");
}

#[test]
fn every_module_of_the_families_with_ops_of_their_own_agrees_with_the_oracles() {
    for family in [
        "deepseek-v3",
        "gemma2",
        "gemma4",
        "gemma4-moe",
        "glm4-moe",
        "gpt-oss",
        "lfm2",
        "ministral3",
        "qwen3-next",
        "qwen3.5",
        "qwen3.5-moe",
    ] {
        let diff = on_device(&format!("diff tiny-{family} --goldens ../goldens/tiny-{family}"));
        assert_eq!(diff["verdict"], "pass", "{family}");
    }
}
