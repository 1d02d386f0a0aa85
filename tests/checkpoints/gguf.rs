//! GGUF files. The quantised types are in `fixtures/tiny-llama.gguf`, which the gate holds to its own goldens.

use std::{fs, iter};

use serde_json::json;

use crate::command::Run;
use crate::expected::{FULL, REDUCED, case};
use crate::form::{Form, Tensor};
use crate::gguf_file::{FILE, Gguf, code, q8_0};

const UP: &str = "blk.1.ffn_up.weight";
const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/tiny-llama.gguf");

fn llama() -> Gguf {
    Gguf::of(Form::of("llama"))
}

#[test]
fn each_family_gives_what_its_safetensors_give() {
    for name in ["llama", "mistral", "mistral-no-window", "qwen3"] {
        Gguf::of(Form::of(name)).assert_gives(name);
    }
}

/// The gate holds these folders to `transformers`.
#[test]
fn biases_and_stacked_experts_give_the_same_bits_as_in_a_folder() {
    let logprobs = |run: Run| run.prompt_ids(&[1, 17, 203, 88, 45]).steps(6).output().logprobs;
    for name in ["qwen2", "mixtral", "qwen3-moe"] {
        let form = || Form::of(name).set(json!({"norm_topk_prob": true}));
        assert_eq!(Gguf::of(form()).with_run(logprobs), logprobs(form().run()), "{name}");
    }
}

#[test]
fn quantised_experts_give_what_their_values_give() {
    let logprobs = |run: Run| run.prompt_ids(&[1, 17, 203, 88, 45]).steps(1).output().logprobs.remove(0);
    for name in ["mixtral", "qwen3-moe"] {
        let (mut packed, mut dense) = (Gguf::of(Form::of(name)), Gguf::of(Form::of(name)));
        for (name, tensor) in dense.tensors.iter_mut().filter(|(name, _)| name.contains("_exps")) {
            *tensor = Tensor::new(
                "BF16",
                &tensor.shape,
                tensor.values().into_iter().map(|value| f32::from(code(value)) / 128.0),
            );
            packed = packed.put(name, q8_0(tensor));
        }
        let on_reference = |run: Run| logprobs(run.args(&["--device", "reference"]));
        let expected = dense.with_run(on_reference);
        assert_eq!(packed.with_run(on_reference), expected, "{name}");
        let found = packed.with_run(|run| logprobs(run.args(&["--strict"])));
        let best = found.iter().find(|entry| entry.id == expected[0].id).unwrap();
        assert!((best.logprob - expected[0].logprob).abs() < REDUCED, "{name}: {best:?}, {expected:?}");
    }
}

#[test]
fn each_float_type_loads_at_the_stated_alignment() {
    for (dtype, alignment) in [("F32", 8), ("F16", 4096)] {
        Gguf::of(Form::of("llama").cast(dtype)).set(json!({"general.alignment": alignment})).assert_gives("llama");
    }
}

#[test]
fn an_older_file_without_a_head_size_loads() {
    let gguf = Gguf::of(Form::of("llama").with_heads(4, 2, 32));
    gguf.set(json!({"llama.attention.key_length": null})).assert_gives("llama-heads-4-2-32");
}

#[test]
fn a_scaled_rope_is_read_from_the_metadata() {
    let llama = || llama().set(json!({"llama.context_length": 512}));
    let scaled = |kind| llama().set(json!({"llama.rope.scaling.type": kind, "llama.rope.scaling.factor": 4.0}));
    let yarn = || scaled("yarn").set(json!({"llama.rope.scaling.original_context_length": 128}));
    scaled("linear").assert_gives("rope-linear");
    llama().set(json!({"llama.rope.scale_linear": 4.0})).assert_gives("rope-linear");
    yarn().assert_gives("rope-yarn");
    yarn().set(json!({"llama.rope.scaling.yarn_attn_factor": 0.5})).assert_gives("rope-yarn");
    let magnitude = json!({"llama.rope.scaling.attn_factor": 0.9 / (1.0 + 0.1 * 4f64.ln())});
    yarn().set(magnitude).assert_gives("rope-yarn-attention-factor");
    yarn().set(json!({"llama.rope.scaling.yarn_truncate": false})).assert_gives("rope-yarn-untruncated");
    let betas = json!({"llama.rope.scaling.yarn_beta_fast": 8.0, "llama.rope.scaling.yarn_beta_slow": 2.0});
    yarn().set(betas).assert_gives("rope-yarn-betas");
}

#[test]
fn llama_3_scaling_is_read_from_its_tensor() {
    let factor = |pair: u8| {
        let turns = 128.0 * 10_000f32.powf(-f32::from(pair) / 32.0) / std::f32::consts::TAU;
        let kept = ((turns - 1.0) / 3.0).clamp(0.0, 1.0);
        1.0 / (kept + (1.0 - kept) / 8.0)
    };
    llama().put("rope_freqs.weight", Tensor::new("F32", &[32], (0..32).map(factor))).assert_gives("rope-llama3");
}

pub fn split() -> [(&'static str, Vec<u8>); 2] {
    let mut first = llama().set(json!({"split.count": 2}));
    let second = Gguf { metadata: [].into(), tensors: first.tensors.split_off(UP) };
    [("m-00001-of-00002.gguf", first.bytes()), ("m-00002-of-00002.gguf", second.bytes())]
}

#[test]
fn a_split_file_loads_by_any_part_and_needs_them_all() {
    let [(first, head), (second, tail)] = split();
    let folder = Form::empty().write(first, &head).write(second, tail).write(FILE, head);
    [first, second].iter().for_each(|part| case("llama").check(Run::new(folder.path(part)), FULL));
    let folder = folder.delete(second);
    Run::new(folder.path(first)).prompt_ids(&[1]).assert_refused(&[second]);
    Run::new(folder.path(FILE)).prompt_ids(&[1]).assert_refused(&["split.count", "00001-of-00002"]);
}

#[test]
fn a_file_on_the_hub_loads_from_the_cache() {
    let (home, commit) = (Form::empty(), "0123456789abcdef0123456789abcdef01234567");
    let repository = home.path("hub/models--example--tiny");
    let folder = repository.join("snapshots").join(commit).join("q8");
    [&folder, &repository.join("refs")].iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    fs::write(repository.join("refs/main"), commit).unwrap();
    split().iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
    let by_id = |id| Run::new(id).env("HF_HOME", home.folder()).env("HF_HUB_CACHE", "");
    case("llama").check(by_id("example/tiny:q8/m-00001-of-00002.gguf"), FULL);
    by_id("example/tiny:other.gguf").prompt_ids(&[1]).assert_refused(&["other.gguf", "HF_HUB_OFFLINE"]);
}

#[test]
fn the_content_marks_a_file_that_has_no_extension() {
    let folder = Form::empty().write("sha256-c0ffee", llama().bytes());
    case("llama").check(Run::new(folder.path("sha256-c0ffee")), FULL);
}

#[test]
fn other_types_are_refused_by_name() {
    for (number, name) in [(16, "IQ2_XXS"), (21, "IQ3_S"), (29, "IQ1_M"), (34, "TQ1_0"), (99, "99")] {
        let tensor = Tensor { dtype: number.to_string(), shape: vec![256, 128], bytes: vec![0; 64] };
        llama().put(UP, tensor).assert_refused(&[UP, &format!("{name}, which is not supported"), "Q4_K_M"]);
    }
}

#[test]
fn metadata_of_another_model_is_refused_by_its_key() {
    for (key, value) in [
        ("general.architecture", json!("mamba")),
        ("general.type", json!("adapter")),
        ("general.alignment", json!(48)),
        ("llama.attention.value_length", json!(32)),
        ("llama.attention.causal", json!(false)),
        ("llama.rope.dimension_count", json!(32)),
        ("llama.rope.scaling.type", json!("longrope")),
        ("llama.rope.freq_base", json!(1e300)),
        ("llama.attention.head_count_kv", json!([2, 1])),
        ("llama.attention.key_length_swa", json!(32)),
        ("llama.attention.rope_pattern", json!([true, false])),
        ("llama.attention.max_alibi_bias", json!(8.0)),
        ("llama.embedding_length_out", json!(64)),
        ("llama.embedding_scale", json!(12.0)),
        ("llama.expert_group_count", json!(2)),
        ("llama.nextn_predict_layers", json!(2)),
        ("llama.rope.scaling.alpha", json!(1000.0)),
        ("llama.rope.scaling.attn_factor", json!(1.5)),
        ("llama.rope.scaling.yarn_log_multiplier", json!(1.0)),
        ("prism.hadamard.version", json!(1)),
        ("prism.hadamard.weight_names", json!(["blk.0.attn_q.weight"])),
        ("tokenizer.ggml.metaspace.prepend_scheme", json!("first")),
        ("llama.block_count", json!(null)),
        ("llama.block_count", json!(1)),
        ("llama.expert_weights_norm", json!(false)),
        ("tokenizer.ggml.model", json!("bert")),
        ("tokenizer.ggml.pre", json!("superbpe")),
        ("tokenizer.ggml.merges", json!(["no such"])),
        ("tokenizer.ggml.token_type", json!([1])),
        ("tokenizer.ggml.bos_token_id", json!(320)),
    ] {
        llama().set(json!({key: value})).assert_refused(&[key]);
    }
}

#[test]
fn keys_that_change_nothing_are_taken_and_an_unknown_one_gets_a_warning() {
    let gguf = llama().set(json!({
        "llama.attention.causal": true, "llama.expert_count": 0,
        "llama.rope.scaling.finetuned": true, "llama.rope.scaling.attn_factor": 1.0, "llama.vocab_size": 320,
        "llama.vision.block_count": 7, "llama.attention.sliding_window": 0, "llama.note": "new",
    }));
    let heads = &llama().metadata["llama.attention.head_count_kv"];
    let gguf = gguf.set(json!({"llama.attention.head_count_kv": [heads, heads]}));
    gguf.assert_gives("llama");
    let warnings = gguf.with_run(|run| run.prompt_ids(&[1]).steps(1).warnings());
    assert_eq!((warnings.matches("is not known").count(), warnings.contains("llama.note")), (1, true), "{warnings}");
}

#[test]
fn layers_that_only_draft_tokens_are_left_out() {
    let draft = llama().tensors[UP].clone();
    let gguf = llama().set(json!({"llama.block_count": 3, "llama.nextn_predict_layers": 1}));
    gguf.put("blk.2.ffn_up.weight", draft).assert_gives("llama");
}

/// Q8_0 takes about half the bytes of BF16, and any bytes are valid in it.
#[test]
fn a_wrong_type_is_refused_by_the_gap_that_it_leaves() {
    for name in [UP, "token_embd.weight"] {
        let mut gguf = llama();
        gguf.tensors.get_mut(name).unwrap().dtype = "8".to_owned();
        gguf.assert_refused(&[name, "Q8_0", "a gap"]);
    }
    let mut gguf = llama();
    gguf.tensors.get_mut(UP).unwrap().dtype = "F32".to_owned();
    gguf.assert_refused(&[UP, "an overlap"]);
}

#[test]
fn tensors_that_do_not_fit_the_model_are_named() {
    let zeros = |shape: &[usize]| Tensor::new("F32", shape, iter::repeat(0.0));
    llama().put(UP, zeros(&[128, 256])).assert_refused(&[UP, "[128, 256]", "[256, 128]"]);
    llama().put("blk.0.attn_gate.weight", zeros(&[128])).assert_refused(&["blk.0.attn_gate.weight"]);
    llama().put(UP, Tensor { dtype: "12".to_owned(), ..zeros(&[256, 128]) }).assert_refused(&[UP, "Q4_K blocks"]);
    llama().put("output.bias", zeros(&[320])).assert_refused(&["output.bias"]);
    let mut lacking = llama();
    lacking.tensors.remove(UP);
    lacking.assert_refused(&["layers.1.mlp.up_proj", "missing"]);
}

#[test]
fn a_damaged_header_is_refused_with_its_cause() {
    let whole = fs::read(FIXTURE).unwrap();
    let huge = (1u64 << 60).to_le_bytes();
    let patches: [(usize, &[u8], &str); 7] = [
        (0, b"<!DO", "not a GGUF file"),
        (0, b"version https://git-lfs", "Git LFS"),
        (4, &[1], "version is 1"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, &huge, "1152921504606846976 tensors"),
        (16, &huge, "1152921504606846976 keys"),
        (24, &huge, "1152921504606846976 bytes"),
    ];
    let patched = patches.map(|(at, patch, cause)| ([&whole[..at], patch, &whole[at + patch.len()..]].concat(), cause));
    let cut = [10, 5000, whole.len() - 1].map(|len| (whole[..len].to_vec(), "cut off"));
    for (bytes, cause) in patched.into_iter().chain(cut) {
        let folder = Form::empty().write(FILE, bytes);
        Run::new(folder.path(FILE)).prompt_ids(&[1]).assert_refused(&[FILE, cause]);
    }
}

/// The numbers of the types are those of ggml's header.
#[test]
fn a_file_of_each_low_bit_type_gives_what_its_values_give_in_f32() {
    use opsel::ops::{Bytes, GgmlType, GgmlWeight, HostWeight, Shape};
    let types = [
        (10, GgmlType::Q2_K, &[81, 83][..], 0x14),
        (11, GgmlType::Q3_K, &[109], 0x10),
        (20, GgmlType::IQ4_NL, &[1], 0x10),
        (23, GgmlType::IQ4_XS, &[1], 0x04),
        (39, GgmlType::MXFP4, &[0], 121),
    ];
    for (number, kind, scale_bytes, scale) in types {
        // Rows of 256 hold a block of any type. The experts of the other file are stacked.
        let widened = |mut gguf: Gguf| {
            for (name, tensor) in gguf.tensors.iter_mut().filter(|(name, _)| name.contains("ffn_")) {
                let axis = tensor.shape.len().saturating_sub(if name.contains("down") { 1 } else { 2 });
                if ["gate.", "up.", "down.", "_exps."].iter().any(|part| name.contains(part)) {
                    tensor.shape[axis] = 256;
                    let values = (0..tensor.shape.iter().product()).map(|at: usize| (at as f32).sin() / 8.0);
                    *tensor = Tensor::new("F32", &tensor.shape, values);
                }
            }
            gguf.with(json!({"feed_forward_length": 256}))
        };
        for mut packed in [llama(), Gguf::of(Form::of("mixtral"))].map(widened) {
            let mut dense = packed.clone();
            for (name, tensor) in packed.tensors.iter_mut().filter(|(name, _)| name.contains("ffn_down")) {
                let shape = Shape::new(tensor.shape.iter().product::<usize>() / 256, 256);
                let len = shape.elements() / kind.block_len() * kind.block_bytes();
                let noise = |at: usize| ((at * at).wrapping_mul(2_654_435_761) >> 24) as u8;
                let byte = |at| if scale_bytes.contains(&(at % kind.block_bytes())) { scale } else { noise(at) };
                (tensor.dtype, tensor.bytes) = (number.to_string(), (0..len).map(byte).collect());
                let values = HostWeight::Ggml(GgmlWeight::new(kind, shape, Bytes::new(tensor.bytes.clone())).unwrap());
                dense.tensors.insert(name.clone(), Tensor::new("F32", &tensor.shape, values.floats()));
            }
            let ask =
                |run: Run| run.prompt_ids(&[5, 9, 70]).args(&["--device", "reference"]).steps(8).output().token_ids;
            assert_eq!(packed.with_run(ask), dense.with_run(ask), "{kind}");
        }
    }
}
