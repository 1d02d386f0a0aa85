//! What a decoding step costs, in counts that are the same on any GPU.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use opsel::models::{Checkpoint, Engine, EngineOptions, Request};
use opsel::ops::{Context, ContextOptions};
use serde_json::{Map, json};

/// The features of the stream and of the MLP, the heads and KV heads, and the vocabulary.
type Sizes = [usize; 5];
const MISTRAL_7B: Sizes = [4096, 14336, 32, 8, 32768];
/// Its MLP has matrices of just over 128 MiB. The vocabulary is cut short.
const QWEN_7B: Sizes = [3584, 18944, 28, 4, 16384];
const SMALL: Sizes = [128, 128, 4, 1, 4096];

/// Writes a Mistral of zeros as a sparse file, and returns the file's size.
fn write_checkpoint(folder: &Path, sizes: Sizes, layers: usize, is_4_bit: bool, is_tied: bool) -> u64 {
    let [hidden, inner, heads, kv_heads, vocabulary] = sizes;
    let mut config = json!({
        "architectures": ["MistralForCausalLM"], "model_type": "mistral", "hidden_size": hidden,
        "intermediate_size": inner, "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary, "num_hidden_layers": layers, "sliding_window": null, "tie_word_embeddings": is_tied,
    });
    if is_4_bit {
        config["quantization"] = json!({ "bits": 4, "group_size": 64 });
    }
    fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let kv = hidden / heads * kv_heads;
    let in_layer = [
        ("input_layernorm", vec![hidden]),
        ("self_attn.q_proj", vec![hidden, hidden]),
        ("self_attn.k_proj", vec![kv, hidden]),
        ("self_attn.v_proj", vec![kv, hidden]),
        ("self_attn.o_proj", vec![hidden, hidden]),
        ("post_attention_layernorm", vec![hidden]),
        ("mlp.gate_proj", vec![inner, hidden]),
        ("mlp.up_proj", vec![inner, hidden]),
        ("mlp.down_proj", vec![hidden, inner]),
    ];
    let mut modules = vec![("model.norm".to_owned(), vec![hidden])];
    let tables = &["model.embed_tokens", "lm_head"][..2 - usize::from(is_tied)];
    modules.extend(tables.iter().map(|name| (name.to_string(), vec![vocabulary, hidden])));
    for layer in 0..layers {
        modules.extend(in_layer.iter().map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape.clone())));
    }

    let (mut header, mut end) = (Map::new(), 0);
    let mut add = |name: String, dtype: &str, shape: &[usize]| {
        let start = end;
        end += shape.iter().product::<usize>() * if dtype == "U32" { 4 } else { 2 };
        header.insert(name, json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
    };
    for (module, shape) in modules {
        match shape[..] {
            [rows, cols] if is_4_bit => {
                add(format!("{module}.weight"), "U32", &[rows, cols / 8]);
                add(format!("{module}.scales"), "BF16", &[rows, cols / 64]);
                add(format!("{module}.biases"), "BF16", &[rows, cols / 64]);
            }
            _ => add(format!("{module}.weight"), "BF16", &shape),
        }
    }
    let (header, mut file) = (json!(header).to_string(), File::create(folder.join("model.safetensors")).unwrap());
    file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    let size = (8 + header.len() + end) as u64;
    file.set_len(size).unwrap();
    size
}

/// What a replayed step adds to each count.
type Counts = BTreeMap<&'static str, u64>;

/// Decodes after a prompt of this length, and checks each replayed step. Returns those steps' counts, and all the memory
/// that the driver has then given out, over the file's size.
fn decode(
    sizes: Sizes,
    layers: usize,
    [is_4_bit, is_tied]: [bool; 2],
    prompt: usize,
    steps: usize,
) -> (Vec<Counts>, Option<f64>) {
    let folder = tempfile::tempdir().unwrap();
    let file_bytes = write_checkpoint(folder.path(), sizes, layers, is_4_bit, is_tied);
    let context = Context::open(&ContextOptions::new("gpu").strict(true)).unwrap();
    let (checkpoint, work) = (Checkpoint::open(folder.path()).unwrap(), [Request::new(vec![1; prompt], 3 + steps)]);
    let mut engine = Engine::load(&context, &checkpoint, &EngineOptions::default(), &work).unwrap();

    let (mut totals, mut in_engine, mut resumed) = (Vec::new(), Duration::ZERO, Instant::now());
    let note = |_: &_| {
        in_engine += resumed.elapsed();
        let stats = context.stats();
        let own = [
            ("replayed_steps", stats.replayed_steps),
            ("bytes_to_host", stats.bytes_to_host),
            ("microseconds", in_engine.as_micros() as u64),
        ];
        totals.push(stats.device_counters.into_iter().chain(own).collect::<Counts>());
        resumed = Instant::now();
    };
    engine.generate(&work, note).unwrap();
    let added =
        |[before, after]: &[Counts; 2]| after.iter().map(|(&name, n)| (name, n.saturating_sub(before[name]))).collect();
    let steps: Vec<Counts> = totals[2..].array_windows().map(added).collect();
    let names = ["replayed_steps", "submissions", "buffers", "bind_groups", "kernels", "bytes_to_host"];
    steps.iter().for_each(|step| assert_eq!(names.map(|name| step[name]), [1, 1, 0, 0, 0, 4], "{names:?}"));
    (steps, totals[3].get("reserved_bytes").map(|&bytes| bytes as f64 / file_bytes as f64))
}

/// Metal gives no figure.
#[track_caller]
fn assert_takes_its_file(memory: Option<f64>) {
    println!("the driver has given out {memory:?} times the file");
    assert!(memory.map_or(cfg!(target_vendor = "apple"), |memory| (0.99..=1.05).contains(&memory)), "{memory:?}");
}

#[test]
fn a_layer_of_mistral_7b_decodes_in_eight_dispatches_and_a_replayed_step_makes_nothing() {
    for is_4_bit in [false, true] {
        let [(one, _), (two, memory)] = [1, 2].map(|layers| decode(MISTRAL_7B, layers, [is_4_bit, false], 1, 1));
        assert_eq!(two[0]["dispatches"] - one[0]["dispatches"], 8);
        assert_takes_its_file(memory);
    }
}

#[test]
fn a_long_context_adds_one_dispatch() {
    let [one, two] = [1, 2].map(|layers| decode(SMALL, layers, [false, false], 300, 1).0[0]["dispatches"]);
    assert_eq!(two - one, 9);
}

#[test]
fn a_tied_table_is_held_once_and_matrices_of_an_awkward_size_waste_no_block() {
    assert_takes_its_file(decode(QWEN_7B, 1, [false, true], 1, 1).1);
}

/// In a release build, with `--nocapture`, this shows the host's time for a step: all but its wait for the GPU.
#[test]
fn a_step_of_32_layers_is_still_one_submission() {
    let (steps, _) = decode(SMALL, 32, [false, false], 1, 11);
    assert_eq!(steps[0]["dispatches"], 32 * 8 + 6);
    let mut times =
        Vec::from_iter(steps.iter().map(|step| step["microseconds"].saturating_sub(step["waiting_microseconds"])));
    times.sort_unstable();
    println!("the host takes {times:?} µs");
}
