//! The MLX providers on whole models. `OPSEL_MLX_DEVICE=metal` runs these on the GPU instead of `mlx-cpu`.

#[cfg(feature = "metal")]
mod numbers;
#[cfg(feature = "metal")]
mod own_op;

use std::process::{Command, Output};

use serde_json::Value;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures");

fn opsel(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_opsel"));
    // The binary must find MLX without the library paths that cargo sets for a test.
    command.env_remove("LD_LIBRARY_PATH").env_remove("DYLD_FALLBACK_LIBRARY_PATH");
    command.current_dir(FIXTURES).args(arguments.split_whitespace()).output().unwrap()
}

#[track_caller]
fn report(arguments: &str) -> Value {
    let output = opsel(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn assert_refused(arguments: &str, exit: i32, cause: &str) {
    let output = opsel(arguments);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(exit) && message.contains(cause), "{arguments}: {}: {message}", output.status);
}

#[cfg(not(feature = "metal"))]
#[test]
fn a_device_that_was_left_out_of_the_build_is_unavailable_and_not_listed() {
    for device in ["metal", "mlx-cpu"] {
        for command in ["gate", "conform", "devices", "run tiny-llama --prompt-ids 1"] {
            assert_refused(&format!("{command} --device {device}"), 3, "--features metal");
        }
        assert!(report("devices")["devices"].as_array().unwrap().iter().all(|listed| listed["name"] != device));
    }
    assert_refused("gate --device metl", 2, "unknown device");
}

#[cfg(feature = "metal")]
mod with_mlx {
    use std::sync::{Mutex, MutexGuard, PoisonError};

    use opsel::models::{Checkpoint, Engine, EngineOptions, Request};
    use opsel::ops::{Context, ContextOptions, DType, HostTensor, HostWeight, Shape, WeightRole};

    use super::*;

    /// What may differ between two orders of the same sums in f32, in nats.
    const ROUNDING: f64 = 0.01;

    pub fn device() -> String {
        std::env::var("OPSEL_MLX_DEVICE").unwrap_or("mlx-cpu".to_owned())
    }

    /// MLX's CPU stream compiles fused kernels into a folder that processes share without a lock.
    pub fn one_at_a_time() -> MutexGuard<'static, ()> {
        static TURN: Mutex<()> = Mutex::new(());
        TURN.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[track_caller]
    pub fn on_device(arguments: &str) -> Value {
        let _turn = one_at_a_time();
        report(&format!("{arguments} --device {} --strict", device()))
    }

    pub fn open() -> Context {
        Context::open(&ContextOptions::new(device()).strict(true)).unwrap()
    }

    pub fn counter(run: &Value, name: &str) -> u64 {
        run["stats"]["device_counters"][name].as_u64().unwrap()
    }

    fn prompt(ids: impl IntoIterator<Item = u64>) -> String {
        format!(" --prompt-ids {}", ids.into_iter().map(|id| id.to_string()).collect::<Vec<_>>().join(","))
    }

    fn scattered(len: u64) -> String {
        prompt((0..len).map(|index| (len + index * index * 7 + index * 31) % 320))
    }

    #[track_caller]
    fn assert_same_best_token(found: &Value, expected: &Value, place: &str) {
        let logprob = |step: &Value| step[0]["logprob"].as_f64().unwrap();
        let is_same = found[0]["id"] == expected[0]["id"] && (logprob(found) - logprob(expected)).abs() <= ROUNDING;
        assert!(is_same, "{place}: {found} against {expected}");
    }

    #[test]
    fn decoding_equals_recomputation_across_the_windows_edge() {
        // bf16 would hide an error of a tenth of a nat.
        let run = |rest: &str| {
            let run = format!("run tiny-mistral --device-opt dtype=f32 --ignore-eos --logprobs 1 {rest}");
            on_device(&run)["outputs"].take()
        };
        let decoded = run("--prompt-ids 7 --max-tokens 80")[0].take();
        let generated = decoded["token_ids"].as_array().unwrap().iter().map(|id| id.as_u64().unwrap());
        let sequence: Vec<_> = [7].into_iter().chain(generated).collect();
        let prefixes: String = (1..=80).map(|len| prompt(sequence[..len].iter().copied())).collect();
        for chunk in [5, 8, 512] {
            let recomputed = run(&format!("{prefixes} --max-tokens 1 --prefill-chunk {chunk}"));
            for step in 0..80 {
                let place = format!("chunk {chunk}, step {step}");
                assert_same_best_token(&recomputed[step]["logprobs"][0], &decoded["logprobs"][step], &place);
            }
        }
    }

    #[test]
    fn a_ragged_batch_that_outgrows_the_caches_first_size_matches_the_reference() {
        let prompts = [150, 1, 17, 33].map(scattered).concat();
        for model in ["tiny-mistral-4bit", "tiny-qwen3 --rope direct"] {
            let run = format!("run {model} {prompts} --max-tokens 40 --ignore-eos --logprobs 1 --prefill-chunk 64");
            let expected = report(&format!("{run} --device reference"));
            let found = on_device(&format!("{run} --device-opt dtype=f32"));
            for (sequence, step) in (0..4).flat_map(|sequence| (0..40).map(move |step| (sequence, step))) {
                let [found, expected] = [&found, &expected].map(|run| &run["outputs"][sequence]["logprobs"][step]);
                assert_same_best_token(found, expected, &format!("{model}, sequence {sequence}, step {step}"));
            }
            assert!(counter(&found, "attention_gathered") > 0, "{model}");
            assert_eq!(counter(&found, "kv_copies"), 0, "{model}");
        }
    }

    #[test]
    fn greedy_decoding_evaluates_once_a_step_slices_its_cache_and_returns_only_ids() {
        for model in ["tiny-mistral", "tiny-mistral-no-window"] {
            // Blocks that are kept for reuse would spread this tiny window's ring too far for a slice.
            let flags = "--prefill-chunk 16 --max-tokens 50 --ignore-eos --no-prefix-cache";
            let run = on_device(&format!("run {model} {} {flags}", scattered(40)));
            let (passes, layers) = (3 + 49, 2);
            assert_eq!(run["stats"]["bytes_to_host"], 50 * size_of::<u32>(), "{model}");
            let counters = ["evaluations", "attention_sliced", "attention_gathered", "kv_copies"];
            assert_eq!(counters.map(|name| counter(&run, name)), [passes, passes * layers, 0, 0], "{model}");
        }
    }

    #[test]
    fn memory_is_flat_over_2000_windowed_tokens() {
        // The direct path has no table with a row for each position.
        let peak = |tokens: usize| {
            let run = format!("run tiny-mistral --prompt-ids 7 --max-tokens {tokens} --ignore-eos --rope direct");
            counter(&on_device(&run), "peak_array_bytes")
        };
        let (early, late) = (peak(200), peak(2000));
        // Keeping the keys and values of the tokens between would take 1.8 MB.
        assert!(late < early + 200_000, "{early} bytes, then {late}");
    }

    #[test]
    fn a_large_pool_costs_nothing_until_it_is_used() {
        let _turn = one_at_a_time();
        let (context, checkpoint) = (open(), Checkpoint::open(format!("{FIXTURES}/tiny-mistral-no-window")).unwrap());
        // A pool of 490 MB.
        let planned = vec![Request::new(vec![7], 30_000); 16];
        let options = EngineOptions::default().rope(opsel::models::RopePath::Direct);
        let mut engine = Engine::load(&context, &checkpoint, &options, &planned).unwrap();
        engine.generate(&[Request::new(vec![7], 40)], |_| {}).unwrap();
        let counters = context.stats().device_counters;
        assert!(counters["peak_array_bytes"] < 20_000_000 && counters["kv_copies"] == 0, "{counters:?}");
    }

    #[test]
    fn a_tied_table_is_copied_once() {
        const BYTES: u64 = 8 << 20;
        let _turn = one_at_a_time();
        let context = open();
        let values = std::iter::repeat_n(1.0, BYTES as usize / 2);
        let table = HostWeight::Dense(HostTensor::from_floats(Shape::new(4096, 1024), DType::BF16, values).unwrap());
        let _roles =
            [WeightRole::Embedding, WeightRole::Matmul].map(|role| context.weight(table.clone(), role).unwrap());
        let peak = context.stats().device_counters["peak_array_bytes"];
        assert!((BYTES..2 * BYTES).contains(&peak), "{peak}");
    }

    #[test]
    fn contexts_on_two_threads_give_the_tokens_of_one_alone() {
        let _turn = one_at_a_time();
        let generate = || {
            let (checkpoint, work) =
                (Checkpoint::open(format!("{FIXTURES}/tiny-mistral")), [Request::new(vec![7], 300)]);
            let mut engine = Engine::load(&open(), &checkpoint.unwrap(), &EngineOptions::default(), &work).unwrap();
            engine.generate(&work, |_| {}).unwrap()
        };
        let alone = generate();
        let together = [generate; 2].map(std::thread::spawn).map(|thread| thread.join().unwrap());
        assert_eq!(together, [alone.clone(), alone]);
    }

    #[test]
    fn a_fallback_reads_and_writes_the_cache_that_the_providers_use() {
        let _turn = one_at_a_time();
        let run = format!("run tiny-mistral {} --max-tokens 30 --ignore-eos", scattered(20));
        let expected = report(&format!("{run} --device reference"))["outputs"][0]["token_ids"].take();
        for op in ["ReshapeAndCache", "PagedAttention", "RopeCosSinCache"] {
            let found = report(&format!("{run} --device {} --device-opt dtype=f32 --disable {op}:*", device()));
            assert_eq!(found["outputs"][0]["token_ids"], expected, "{op}");
        }
    }

    #[test]
    fn another_crates_provider_conforms_and_is_the_one_in_the_docs() {
        let _turn = one_at_a_time();
        let report = opsel::proof::conform(&open(), &opsel::proof::ConformOptions::default().op("SoftCap")).unwrap();
        assert_eq!((report.passed, report.failed), (1, 0), "{report}");
        let source = include_str!("own_op.rs");
        assert!(include_str!("../../docs/metal.md").contains(&source[source.find("struct Capper").unwrap()..]));
    }

    #[test]
    fn joined_weights_change_no_token_and_are_not_held_twice() {
        for model in ["tiny-mistral", "tiny-mistral-4bit"] {
            let run = format!(
                "run {model} --prompt-ids 7,8 --max-tokens 20 --ignore-eos --rope direct --device-opt dtype=f32"
            );
            let (fused, apart) = (on_device(&run), on_device(&format!("{run} --no-fuse")));
            assert_eq!(fused["outputs"], apart["outputs"], "{model}");
            let calls = |run: &Value| run["stats"]["provider_calls"].as_f64().unwrap();
            assert!(calls(&fused) < 0.7 * calls(&apart), "{model}");
            // More than half of the weights are joined, and the largest group is a fifth of them.
            let [fused, apart] = [fused, apart].map(|run| counter(&run, "peak_array_bytes"));
            assert!(fused < apart + apart / 4, "{model}: {fused} bytes against {apart}");
        }
    }

    #[test]
    fn a_mixture_is_routed_on_the_device_in_one_evaluation_a_step() {
        let run = on_device("run tiny-mixtral --prompt-ids 7,8,9 --max-tokens 10 --ignore-eos");
        assert_eq!((run["stats"]["bytes_to_host"].as_u64(), counter(&run, "evaluations")), (Some(40), 10));
    }

    #[test]
    fn the_cpu_stream_is_never_called_metal() {
        let _turn = one_at_a_time();
        let listed = report("devices --device mlx-cpu")["devices"][0].take();
        assert_eq!(listed["platform"], "stand-in");
        for report in [listed, report("run tiny-llama --prompt-ids 7 --max-tokens 2 --device mlx-cpu")] {
            assert!(!report.to_string().to_lowercase().contains("metal"), "{report}");
        }
    }

    #[test]
    fn an_unknown_dtype_is_bad_usage() {
        assert_refused("gate --device mlx-cpu --device-opt dtype=f8", 2, "expected bf16 or f32");
    }

    #[cfg(not(target_os = "macos"))]
    #[test]
    fn metal_is_unavailable_off_a_mac() {
        for command in ["gate", "conform", "run tiny-llama --prompt-ids 1"] {
            assert_refused(&format!("{command} --device metal"), 3, "Metal needs macOS");
        }
    }
}
