//! The TT-NN providers on whole models. The tests that are not ignored run on a card, the simulator and the mock
//! cluster alike; `on_the_mock` and `with_numbers` each need their platform, and fail on another.
#![cfg(feature = "tenstorrent")]

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Output};
use std::sync::{Mutex, MutexGuard, PoisonError};

use opsel::models::{Checkpoint, Engine, EngineOptions, Request, RopePath};
use opsel::ops::{Context, ContextOptions, ErrorKind, HostTensor, Platform, Shape};
use serde_json::{Value, json};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");
const SHORT_RUN: &str = "run tiny-mistral --prompt-ids 7 --max-tokens 2 --ignore-eos";

/// A card serves one process at a time, and a process one context.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn open() -> Context {
    Context::open(&ContextOptions::new("tenstorrent").strict(true)).unwrap()
}

fn fixture(name: &str) -> Checkpoint {
    Checkpoint::open(Path::new(FIXTURES).join(name)).unwrap()
}

fn opsel(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
    // The binary must find TT-NN without the library path that cargo sets for a test.
    command.env_remove("LD_LIBRARY_PATH").current_dir(FIXTURES);
    command.args(arguments.split_whitespace()).args(["--device", "tenstorrent"]);
    command
}

#[track_caller]
fn expect_exit(command: &mut Command, code: i32, message: &str) -> Output {
    let output = {
        let _turn = take_turn();
        command.output().unwrap()
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && stderr.contains(message), "{command:?}: {}: {stderr}", output.status);
    output
}

#[track_caller]
fn report(command: &mut Command) -> Value {
    serde_json::from_slice(&expect_exit(command.arg("--json"), 0, "").stdout).unwrap()
}

#[test]
fn a_run_keeps_vendor_output_off_stdout_and_out_of_the_working_folder() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = opsel("run --prompt-ids 7 --max-tokens 2 --ignore-eos --json");
    command.arg(Path::new(FIXTURES).join("tiny-mistral")).current_dir(&folder);
    let output = expect_exit(command.env("TT_LOGGER_LEVEL", "info").env_remove("TT_METAL_LOGS_PATH"), 0, "Metal");
    let run: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(run["outputs"][0]["token_ids"].as_array().unwrap().len(), 2);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_run_that_fails_midway_exits_with_its_own_code() {
    // The layers have run by then, so tensors, weights and caches are live.
    expect_exit(&mut opsel(&format!("{SHORT_RUN} --strict --disable GreedyArgmax:*")), 1, "GreedyArgmax");
}

#[test]
fn twenty_runs_in_a_row_exit_cleanly() {
    for _ in 0..20 {
        expect_exit(&mut opsel(SHORT_RUN), 0, "");
    }
}

#[test]
fn a_chip_that_does_not_exist_is_bad_usage() {
    expect_exit(&mut opsel("devices --device-opt index=999"), 2, "index=999");
    expect_exit(&mut opsel("devices --device-opt index=-1"), 2, "index=-1");
}

#[test]
fn greedy_decoding_returns_only_ids_and_adds_no_program_after_its_first_step() {
    const TOKENS: u64 = 44;
    let _turn = take_turn();
    for rope in [RopePath::Cache, RopePath::Direct] {
        // It crosses into a second block, and then leaves the first behind its window.
        let (context, work) = (open(), [Request::forced(vec![7], vec![9; TOKENS as usize])]);
        let options = EngineOptions::default().rope(rope);
        let mut engine = Engine::load(&context, &fixture("tiny-mistral"), &options, &work).unwrap();
        let mut programs = Vec::new();
        engine.generate(&work, |_| programs.push(context.stats().device_counters["programs"])).unwrap();
        assert!(programs[0] > 0 && programs == [programs[0]; TOKENS as usize], "{programs:?}");
        assert_eq!(context.stats().bytes_to_host, TOKENS * size_of::<u32>() as u64);
        context.close().unwrap();
    }
}

#[test]
fn the_device_opens_once_at_a_time_and_its_tensors_may_outlive_it() {
    let _turn = take_turn();
    let ones = HostTensor::from_f32(Shape::new(1, 2), vec![1.0; 2]).unwrap();
    let first = open();
    let old = first.upload(&ones).unwrap();
    let refusal = Context::open(&ContextOptions::new("tenstorrent")).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::Unavailable, "{refusal}");
    first.close().unwrap();

    let second = open();
    let new = second.upload(&ones).unwrap();
    drop((first, old));
    assert_eq!(second.download(&new).unwrap().shape(), ones.shape());
}

#[test]
fn only_the_listed_architectures_run_unasked() {
    let listed = ["LlamaForCausalLM", "MistralForCausalLM", "Qwen3ForCausalLM"];
    assert_eq!(report(&mut opsel("devices"))["devices"][0]["architectures"], json!(listed));
    let _turn = take_turn();
    let (context, options) = (open(), EngineOptions::default());
    assert!(options.check(&context, "MixtralForCausalLM").unwrap_err().to_string().contains("--allow-unlisted"));
    options.allow_unlisted(true).check(&context, "MixtralForCausalLM").unwrap();
}

mod on_the_mock {
    use super::*;

    fn require_the_mock() {
        assert_eq!(report(&mut opsel("devices"))["devices"][0]["platform"], "mock");
    }

    /// Mistral-7B-v0.3's sizes, with weights that are zeros and take no disk.
    fn write_mistral_7b(folder: &Path, layers: usize) {
        let (hidden, inner, kv, vocabulary) = (4096, 14336, 8 * 128, 32768);
        let config = json!({
            "architectures": ["MistralForCausalLM"], "model_type": "mistral", "hidden_act": "silu",
            "hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary,
            "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 32768,
            "rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": null, "tie_word_embeddings": false,
        });
        fs::write(folder.join("config.json"), config.to_string()).unwrap();

        let (mut header, mut end) = (json!({}), 0);
        let mut add = |module: &str, shape: &[u64]| {
            let start = end;
            end += 2 * shape.iter().product::<u64>();
            header[format!("{module}.weight")] = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, end]});
        };
        add("model.embed_tokens", &[vocabulary, hidden]);
        add("model.norm", &[hidden]);
        add("lm_head", &[vocabulary, hidden]);
        for layer in 0..layers {
            let mut add = |module: &str, shape: &[u64]| add(&format!("model.layers.{layer}.{module}"), shape);
            add("input_layernorm", &[hidden]);
            add("self_attn.q_proj", &[hidden, hidden]);
            add("self_attn.k_proj", &[kv, hidden]);
            add("self_attn.v_proj", &[kv, hidden]);
            add("self_attn.o_proj", &[hidden, hidden]);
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
    fn tt_nn_takes_every_call_of_two_layers_of_mistral_7b() {
        require_the_mock();
        let folder = tempfile::tempdir().unwrap();
        write_mistral_7b(folder.path(), 2);
        // Whole blocks and part of one, in the largest bucket of the default chunk; then one step of decoding.
        let prompt = vec!["7"; 290].join(",");
        let run = format!("run --prompt-ids {prompt} --max-tokens 2 --ignore-eos --strict");
        let stats = report(opsel(&run).arg(folder.path()))["stats"].take();

        let (passes, layers) = (2, 2);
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
}

mod with_numbers {
    use super::*;

    /// The gate's limit on a prompt's mean error in the reduced class, in nats.
    const LIMIT: f32 = 0.25;

    /// Each step's log-probs, in the order that the engine gives them.
    fn logprobs(device: ContextOptions, model: &str, options: &EngineOptions, work: &[Request]) -> Vec<Vec<f32>> {
        let context = Context::open(&device).unwrap();
        assert_ne!(context.info().platform, Platform::Mock);
        let mut steps = Vec::new();
        let mut engine = Engine::load(&context, &fixture(model), options, work).unwrap();
        engine.generate(work, |token| steps.push(token.logprobs.as_ref().unwrap().to_vec())).unwrap();
        context.close().unwrap();
        steps
    }

    /// Holds every step, and not only their mean, to the limit: a wrong key at one position must show.
    #[track_caller]
    fn assert_matches_the_reference(device: ContextOptions, model: &str, chunk: usize, lengths: &[(u32, u32)]) {
        let ids = |count: u32| (0..count).map(|index| (count + index * index * 7 + index * 31) % 320).collect();
        let request = |&(prompt, steps)| Request::forced(ids(prompt), ids(steps)).with_logprobs(true);
        let work: Vec<_> = lengths.iter().map(request).collect();
        let options = EngineOptions::default().prefill_chunk(chunk);
        let _turn = take_turn();
        let [expected, found] =
            [ContextOptions::new("reference"), device].map(|device| logprobs(device, model, &options, &work));
        assert_eq!(found.len() as u32, lengths.iter().map(|(_, steps)| steps).sum::<u32>());
        for (step, (expected, found)) in expected.iter().zip(&found).enumerate() {
            let mut best: Vec<_> = expected.iter().zip(found).collect();
            best.sort_by(|a, b| b.0.total_cmp(a.0));
            let error = best[..5].iter().map(|&(expected, found)| (expected - found).abs()).sum::<f32>() / 5.0;
            assert!(error <= LIMIT, "{model}, step {step}: {error} nats");
        }
    }

    fn strict() -> ContextOptions {
        ContextOptions::new("tenstorrent").strict(true)
    }

    #[test]
    #[ignore = "needs a card or the simulator"]
    fn decoding_is_right_at_every_position_across_two_blocks_with_a_window() {
        assert_matches_the_reference(strict(), "tiny-mistral", 512, &[(1, 74)]);
    }

    #[test]
    #[ignore = "needs a card or the simulator"]
    fn a_ragged_batch_in_chunks_is_right_with_packed_and_with_tied_weights() {
        for model in ["tiny-mistral-4bit", "tiny-llama"] {
            assert_matches_the_reference(strict(), model, 50, &[(3, 7), (110, 3), (31, 4)]);
        }
    }

    #[test]
    #[ignore = "needs a card or the simulator"]
    fn a_fallback_reads_and_writes_what_the_providers_use() {
        for op in ["ReshapeAndCache", "PagedAttention", "RopeCosSinCache", "GreedyArgmax"] {
            let device = ContextOptions::new("tenstorrent").disable(format!("{op}:*"));
            assert_matches_the_reference(device, "tiny-mistral", 512, &[(31, 3)]);
        }
    }
}
