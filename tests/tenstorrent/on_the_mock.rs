//! Models of real sizes, on the mock P150.

use std::fs::File;
use std::io::Write;

use super::*;

fn require_the_mock() {
    assert_eq!(report(&mut opsel("devices"))["devices"][0]["platform"], "mock");
}

struct Sizes {
    hidden: u64,
    inner: u64,
    vocabulary: u64,
    heads: u64,
    kv_heads: u64,
    head_dim: u64,
}

const MISTRAL_7B: Sizes =
    Sizes { hidden: 4096, inner: 14336, vocabulary: 32768, heads: 32, kv_heads: 8, head_dim: 128 };

/// Its weights are zeros, and take no disk.
fn write_mistral(folder: &Path, sizes: Sizes, layers: usize, in_4_bits: bool) {
    let Sizes { hidden, inner, vocabulary, heads, kv_heads, head_dim } = sizes;
    let (queries, kv) = (heads * head_dim, kv_heads * head_dim);
    let mut config = json!({
        "architectures": ["MistralForCausalLM"], "model_type": "mistral", "hidden_act": "silu",
        "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim,
        "max_position_embeddings": 32768, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null,
        "tie_word_embeddings": false,
    });
    if in_4_bits {
        config["quantization"] = json!({"bits": 4, "group_size": 64});
    }
    fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let (mut header, mut end) = (json!({}), 0);
    let mut store = |name: String, (dtype, size): (&str, u64), shape: &[u64]| {
        let start = end;
        end += size * shape.iter().product::<u64>();
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
    };
    let mut add = |module: &str, shape: &[u64]| match *shape {
        [rows, cols] if in_4_bits => {
            store(format!("{module}.weight"), ("U32", 4), &[rows, cols / 8]);
            store(format!("{module}.scales"), ("BF16", 2), &[rows, cols / 64]);
            store(format!("{module}.biases"), ("BF16", 2), &[rows, cols / 64]);
        }
        _ => store(format!("{module}.weight"), ("BF16", 2), shape),
    };
    add("model.embed_tokens", &[vocabulary, hidden]);
    add("model.norm", &[hidden]);
    add("lm_head", &[vocabulary, hidden]);
    for layer in 0..layers {
        let mut add = |module: &str, shape: &[u64]| add(&format!("model.layers.{layer}.{module}"), shape);
        add("input_layernorm", &[hidden]);
        add("self_attn.q_proj", &[queries, hidden]);
        add("self_attn.k_proj", &[kv, hidden]);
        add("self_attn.v_proj", &[kv, hidden]);
        add("self_attn.o_proj", &[hidden, queries]);
        add("post_attention_layernorm", &[hidden]);
        add("mlp.gate_proj", &[inner, hidden]);
        add("mlp.up_proj", &[inner, hidden]);
        add("mlp.down_proj", &[hidden, inner]);
    }
    let (header, mut file) = (header.to_string(), File::create(folder.join("model.safetensors")).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    file.set_len(8 + header.len() as u64 + end).unwrap();
}

#[test]
#[ignore = "needs the mock cluster"]
fn two_layers_of_mistral_7b_compile_and_run_in_both_weight_formats() {
    require_the_mock();
    ["bf16", "bfp8"].into_iter().for_each(run_two_layers_of_mistral_7b);
}

fn run_two_layers_of_mistral_7b(weights: &str) {
    let folder = tempfile::tempdir().unwrap();
    write_mistral(folder.path(), MISTRAL_7B, 2, false);
    // Whole blocks and part of one, in the largest bucket of the default chunk; then decoding.
    let prompt = vec!["7"; 290].join(",");
    let run = format!("run --prompt-ids {prompt} --max-tokens 3 --ignore-eos --strict --device-opt weights={weights}");
    let stats = report(opsel(&run).arg(folder.path()))["stats"].take();

    let (passes, layers) = (3, 2);
    let expected = json!({
        "Embedding": passes, "GatherRows": passes, "GreedyArgmax": passes, "RopeCosSinCache": 1,
        "RmsNorm": passes * (2 * layers + 1), "Matmul": passes * (7 * layers + 1), "Add": passes * 2 * layers,
        "RopeFromCache": passes * 2 * layers, "ReshapeAndCache": passes * layers,
        "PagedAttention": passes * layers, "SiluAndMul": passes * layers,
    });
    let mut found = json!({});
    for row in stats["ops"].as_array().unwrap() {
        assert!(row["provider"] == "ttnn" && row["declines"] == 0 && row["fallbacks"] == 0, "{row}");
        found[row["op"].as_str().unwrap()] = row["selections"].clone();
    }
    assert_eq!(found, expected);
    assert_eq!(stats["bytes_to_host"], passes * size_of::<u32>());
    assert_eq!([&stats["replayed_steps"], &stats["device_counters"]["programs_in_a_layer"]], [0, 10]);
}

/// TT-Metal refuses a program whose circular buffers exceed a core's L1, and TT-NN a shape beyond a call's limits.
#[test]
#[ignore = "needs the mock cluster"]
fn the_largest_sizes_that_the_providers_accept_fit_the_chip() {
    require_the_mock();
    let widest = Sizes { hidden: 16384, inner: 64, vocabulary: 64, heads: 4, kv_heads: 1, head_dim: 512 };
    let most_heads = Sizes { hidden: 64, vocabulary: 262_144, heads: 16, head_dim: 128, ..widest };
    for sizes in [widest, most_heads] {
        let folder = tempfile::tempdir().unwrap();
        write_mistral(folder.path(), sizes, 1, false);
        // Decoding then splits attention as often as it can.
        let prompt = vec!["7"; 1056].join(",");
        let run = format!("run --prompt-ids {prompt} --max-tokens 3 --ignore-eos --strict");
        assert_eq!(report(opsel(&run).arg(folder.path()))["stats"]["bytes_to_host"], 3 * size_of::<u32>());
    }
}

#[test]
#[ignore = "needs the mock cluster"]
fn the_plan_counts_weights_at_their_size_on_the_chip() {
    require_the_mock();
    // A layer has 218,103,808 weights, and each table 134,217,728. In bfp8, 16 weights take 17 bytes.
    for (layers, weights, size) in [(80, "bf16", "35.5 GB of weights"), (160, "bfp8", "37.6 GB of weights")] {
        let folder = tempfile::tempdir().unwrap();
        write_mistral(folder.path(), MISTRAL_7B, layers, true);
        expect_exit(opsel(&format!("run --prompt-ids 7 --device-opt weights={weights}")).arg(folder.path()), 2, size);
    }
}

#[test]
#[ignore = "needs the mock cluster"]
fn no_check_of_numbers_passes() {
    require_the_mock();
    for check in ["gate", "conform", "diff"] {
        expect_exit(&mut opsel(check), 3, "mock");
    }
}

#[test]
#[ignore = "needs a machine with no card"]
fn without_a_chip_the_device_is_unavailable() {
    let mut gate = opsel("gate");
    gate.env_remove("TT_METAL_MOCK_CLUSTER_DESC_PATH").env_remove("TT_METAL_SIMULATOR");
    expect_exit(&mut gate, 3, "it needs a card");
}

#[test]
#[ignore = "needs the mock cluster"]
fn the_families_with_ops_of_their_own_compile_and_stay_on_the_chip() {
    require_the_mock();
    for model in ["tiny-gemma2", "tiny-granite", "tiny-ministral3"] {
        let run = report(&mut opsel(&format!("run {model} --prompt-ids 7,8 --max-tokens 2 --ignore-eos --strict")));
        assert_eq!(run["stats"]["bytes_to_host"], 2 * size_of::<u32>(), "{model}");
    }
    expect_exit(&mut opsel("run tiny-gpt-neox --prompt-ids 7 --allow-unlisted"), 2, "less than f32");
}
