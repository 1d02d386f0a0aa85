//! `opsel profile`, on the CPU and on a device with planted providers.
//!
//! Those providers must be linked into the command, so this program is both: it runs itself with [`AS_OPSEL`] set.

use std::cell::RefCell;
use std::process::{Command, ExitCode};
use std::time::Duration;

use opsel::ops::*;
use serde_json::{Value, json};

const AS_OPSEL: &str = "RUN_AS_OPSEL";
const SMALL: &str = "--prefill 5 --decode 2 --ceilings 10,100 --json";

/// Keeps everything on the host, and has providers for two ops.
struct Planted;

impl Device for Planted {
    const NAME: &'static str = "planted";
    type Tensor = HostTensor;
    type Weight = ();
    type KvCache = RefCell<Vec<KvBlock>>;

    fn open(_: &DeviceOptions) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::StandIn, "the host")
    }

    fn precision(&self) -> Precision {
        Precision::Full
    }

    fn upload(&self, tensor: &HostTensor) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn download(&self, tensor: &HostTensor, _: Shape) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn prepare_weight(&self, _: &HostWeight, _: WeightRole) -> Result<()> {
        Ok(())
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Self::KvCache> {
        Ok(vec![KvBlock::filled(layout, 0.0); layout.blocks].into())
    }

    fn read_kv(&self, cache: &Self::KvCache, block: usize) -> Result<KvBlock> {
        Ok(cache.borrow()[block].clone())
    }

    fn write_kv(&self, cache: &mut Self::KvCache, block: usize, data: &KvBlock) -> Result<()> {
        cache.get_mut()[block] = data.clone();
        Ok(())
    }
}

register_device!(Planted);

/// `a + FACTOR * b`, for calls of up to `ROWS` rows, after a nap of `MILLIS`.
struct Sum<const FACTOR: u8, const ROWS: usize, const MILLIS: u64>;

impl<const FACTOR: u8, const ROWS: usize, const MILLIS: u64> Provider<Add> for Sum<FACTOR, ROWS, MILLIS> {
    type Device = Planted;
    const NAME: &'static str = match (FACTOR, ROWS) {
        (2, _) => "doubles",
        (_, 1) => "one-row",
        _ => "sleeps",
    };
    const PRIORITY: i32 = MILLIS as i32;
    const SPECIALIST: bool = ROWS == 1;

    fn accepts(_: &Planted, args: &AddArgs<'_>) -> Result<(), Decline> {
        Decline::unless(args.a.rows() <= ROWS, "more than one row")
    }

    fn run(call: &Call<'_, Planted>, args: &AddArgs<'_>) -> Result<HostTensor> {
        // The planted crash, in a provider that no step calls.
        if FACTOR == 2 && args.a.rows() == 7 {
            std::process::abort();
        }
        std::thread::sleep(Duration::from_millis(MILLIS));
        let (a, b) = (call.tensor(args.a)?.floats(), call.tensor(args.b)?.floats());
        HostTensor::from_f32(args.a.shape(), a.iter().zip(&*b).map(|(a, b)| a + f32::from(FACTOR) * b).collect())
    }
}

register_provider!(Sum<1, 99, 20>: Add);
register_provider!(Sum<1, 1, 0>: Add);
register_provider!(Sum<2, 99, 0>: Add);

struct Store<const WRITES: bool>;

impl<const WRITES: bool> Provider<ReshapeAndCache> for Store<WRITES> {
    type Device = Planted;
    const NAME: &'static str = if WRITES { "writes" } else { "forgets" };
    const PRIORITY: i32 = WRITES as i32;

    fn run(call: &Call<'_, Planted>, args: &ReshapeAndCacheArgs<'_>) -> Result<()> {
        let (cache, layout) = (call.kv(args.cache)?, args.cache.layout());
        let (keys, values, width) =
            (call.tensor(args.keys)?.floats(), call.tensor(args.values)?.floats(), layout.width());
        for (row, &slot) in args.step.slot_mapping(args.cache.group()).iter().enumerate().filter(|_| WRITES) {
            let (block, at) = (slot as usize / layout.block_size, slot as usize % layout.block_size * width);
            let block = &mut cache.borrow_mut()[block];
            block.keys[at..][..width].copy_from_slice(&keys[row * width..][..width]);
            block.values[at..][..width].copy_from_slice(&values[row * width..][..width]);
        }
        Ok(())
    }
}

register_provider!(Store<true>: ReshapeAndCache);
register_provider!(Store<false>: ReshapeAndCache);

#[track_caller]
fn opsel(line: &str, exit: i32) -> String {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.env(AS_OPSEL, "1").args(line.split(' ')).args(["--threads", "1"]).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(exit), "{line}: {stdout}{stderr}");
    stdout
}

#[track_caller]
fn document(line: &str, exit: i32) -> Value {
    serde_json::from_str(&opsel(line, exit)).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().unwrap().iter()
}

fn call<'a>(phase: &'a Value, site: &str) -> &'a Value {
    items(&phase["calls"]).find(|call| items(&call["sites"]).any(|it| it == site)).unwrap()
}

fn providers(call: &Value) -> Vec<(&str, bool)> {
    items(&call["providers"]).map(|it| (it["provider"].as_str().unwrap(), it["correct"] == true)).collect()
}

fn every_call_of_a_step_is_timed_on_every_provider_with_its_work() {
    let report = document(&format!("profile fixtures/tiny-llama --batch 3 --no-fuse {SMALL}"), 0);
    let listed = document("ops --device cpu --json", 0);
    for (phase, rows) in [(&report["prefill"], 5), (&report["decode"], 3)] {
        // Two layers of 16 calls, then the embedding, the rows for logits, the norm, the head and the argmax.
        assert_eq!(items(&phase["calls"]).map(|call| call["count"].as_u64().unwrap()).sum::<u64>(), 37);
        let shares: f64 = items(&phase["calls"]).map(|call| call["providers"][0]["share"].as_f64().unwrap()).sum();
        assert!((shares - 1.0).abs() < 1e-9);
        for call in items(&phase["calls"]) {
            let available = items(&listed["providers"]).filter(|it| it["op"] == call["op"] && it["available"] == true);
            assert_eq!(providers(call).len() + call["refusals"].as_object().unwrap().len(), available.count());
        }
        let down = call(phase, "layers.1.down_proj");
        assert_eq!(down["flops"], 2 * rows * 256 * 128);
        assert_eq!(down["bytes"], 2 * 256 * 128 + 4 * rows * (256 + 128));
        assert_eq!(call(phase, "embed_tokens")["bytes"], rows * 128 * (2 + 4));
        let [seconds, rate] = ["seconds", "gb_per_second"].map(|key| down["providers"][0][key].as_f64().unwrap());
        assert!((seconds * rate * 1e9 / down["bytes"].as_f64().unwrap() - 1.0).abs() < 1e-9);
    }
    // Five queries of 256 features see 15 keys in all.
    assert_eq!(call(&report["prefill"], "layers.0.attention")["flops"], 4 * 15 * 256);
}

fn a_fused_call_is_timed_beside_its_parts() {
    let report = document(&format!("profile fixtures/tiny-qwen3 {SMALL}"), 0);
    let fused = call(&report["decode"], "layers.0.q_proj+k_proj+v_proj");
    assert_eq!((providers(fused).last(), &fused["flops"]), (Some(&("parts", true)), &json!(2 * 128 * 512)));
    assert!(items(&report["decode"]["calls"]).any(|call| call["op"] == "SiluAndMul" && call["count"] == 0));
}

fn a_slower_pick_a_wrong_result_and_a_fallback_are_each_shown() {
    let report = document(&format!("profile fixtures/tiny-llama --device planted {SMALL}"), 1);
    let [prefill, decode] = ["prefill", "decode"].map(|phase| call(&report[phase], "layers.0.mlp_residual"));
    assert_eq!(providers(prefill), [("sleeps", true), ("doubles", false)]);
    assert_eq!((&prefill["refusals"], &prefill["faster"]), (&json!({ "one-row": "more than one row" }), &Value::Null));
    assert_eq!(providers(decode), [("sleeps", true), ("doubles", false), ("one-row", true)]);
    assert_eq!(decode["faster"], "one-row");
    assert_eq!(providers(call(&report["decode"], "layers.0.kv_write")), [("writes", true), ("forgets", false)]);
    assert_eq!(providers(call(&report["decode"], "lm_head")), [("host", true)]);

    let line = "profile fixtures/tiny-llama --device planted --prefill 0 --disable doubles --disable forgets";
    let text = opsel(&format!("{line} --decode 1"), 0);
    for part in ["unknown GFLOP/s", "█", "decode, Add 2×[1,128]: sleeps takes", "every result is within tolerance"] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}

fn a_crash_is_a_failure_that_names_its_call_and_provider() {
    let report = document("profile fixtures/tiny-llama --device planted --prefill 7 --decode 0 --json", 1);
    let error = report["error"].as_str().unwrap();
    assert!(
        error.contains("SIGABRT") && error.contains("during Add at layers.0.") && error.contains("on doubles"),
        "{error}"
    );
}

fn no_call_gets_a_share_of_a_ceiling_that_it_is_above() {
    let line = "profile fixtures/tiny-llama --prefill 0 --decode 1 --ceilings 0.000001,100";
    let report = document(&format!("{line} --json"), 0);
    let mut ways = items(&report["decode"]["calls"]).flat_map(|call| items(&call["providers"]));
    assert!(ways.all(|way| way["of_ceiling"].is_null() && way["unbounded"] == true), "{report}");
    assert!(opsel(line, 0).contains("n/a: no ceiling bounds this call"));
}

fn work_that_cannot_run_is_refused() {
    for flags in ["--prefill 0 --decode 0", "--prefill 32768", "--batch 0", "--ceilings 10", "--ceilings 0,nan"] {
        opsel(&format!("profile fixtures/tiny-llama {flags}"), 2);
    }
}

fn main() -> ExitCode {
    if std::env::var_os(AS_OPSEL).is_some() {
        return opsel::cli::main();
    }
    macro_rules! trials {
        ($($test:ident),*) => { vec![$(libtest_mimic::Trial::test(stringify!($test), || { $test(); Ok(()) })),*] };
    }
    let trials = trials![
        every_call_of_a_step_is_timed_on_every_provider_with_its_work,
        a_fused_call_is_timed_beside_its_parts,
        a_slower_pick_a_wrong_result_and_a_fallback_are_each_shown,
        a_crash_is_a_failure_that_names_its_call_and_provider,
        no_call_gets_a_share_of_a_ceiling_that_it_is_above,
        work_that_cannot_run_is_refused
    ];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials).exit_code()
}
