//! What the engine and `conform` make of a device's limits: its floats, its memory, its grids and its buffers.

use std::cell::Cell;
use std::fs;
use std::path::Path;

use opsel::models::{Checkpoint, Engine, EngineOptions, Request};
use opsel::ops::*;
use opsel::proof::{CaseStatus, ConformOptions, conform};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::opsel_at;

/// A device from another crate, in `bf16`, with the one trait that its option `has` names.
struct Limited {
    has: String,
    dtype: Cell<DType>,
}

impl Device for Limited {
    const NAME: &'static str = "limited";
    const OPTIONS: &'static [&'static str] = &["has"];
    type Tensor = HostTensor;
    type Weight = HostWeight;
    type KvCache = Vec<KvBlock>;

    fn open(options: &DeviceOptions) -> Result<Self> {
        let has: String = options.get("has")?.unwrap_or_default();
        Ok(Self { dtype: Cell::new(if has == "f16-keys" { DType::F32 } else { DType::BF16 }), has })
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::Hardware, "a test chip")
    }

    fn precision(&self) -> Precision {
        if self.dtype.get() == DType::F32 { Precision::Full } else { Precision::Reduced }
    }

    fn activation_dtype(&self) -> DType {
        self.dtype.get()
    }

    fn kv_dtype(&self) -> DType {
        if self.has == "f16-keys" { DType::F16 } else { self.dtype.get() }
    }

    fn switch_to_f32(&self) -> bool {
        if self.has == "f32-too" {
            self.dtype.set(DType::F32);
        }
        self.has == "f32-too"
    }

    fn memory_bytes(&self) -> Option<u64> {
        (self.has == "fat-weights").then_some(1_000_000_000)
    }

    fn largest_buffer_bytes(&self) -> Option<u64> {
        (self.has == "small-buffers").then_some(100_000)
    }

    fn weight_bytes(&self, planned: &PlannedWeight) -> u64 {
        let each = match planned.host {
            _ if self.has != "fat-weights" => 2,
            HostWeight::Dense(_) if planned.makes_logits => 20_000,
            HostWeight::Dense(_) => 10_000,
            _ => 30_000,
        };
        (each * planned.host.shape().elements() * planned.roles.len()) as u64
    }

    fn upload(&self, tensor: &HostTensor) -> Result<HostTensor> {
        let dtype = if tensor.dtype().is_float() { self.dtype.get() } else { DType::U32 };
        HostTensor::from_floats(tensor.shape(), dtype, tensor.floats().iter().copied())
    }

    fn download(&self, tensor: &HostTensor, _: Shape) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn prepare_weight(&self, weight: &HostWeight, _: WeightRole) -> Result<HostWeight> {
        Ok(weight.clone())
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Vec<KvBlock>> {
        Ok(vec![KvBlock::filled(layout, 0.0); layout.blocks])
    }

    fn read_kv(&self, cache: &Vec<KvBlock>, block: usize) -> Result<KvBlock> {
        Ok(cache[block].clone())
    }

    fn write_kv(&self, cache: &mut Vec<KvBlock>, block: usize, data: &KvBlock) -> Result<()> {
        cache[block] = data.clone();
        Ok(())
    }
}

impl Provider<Embedding> for Limited {
    type Device = Self;
    const NAME: &'static str = "lookup";

    fn run(call: &Call<'_, Self>, args: &EmbeddingArgs<'_>) -> Result<HostTensor> {
        let (table, has) = (call.weight(args.table)?, call.device().has.as_str());
        let shape = Shape::new(args.step.rows(), table.shape().cols());
        let (row_bytes, mut out) = (table.size_in_bytes() / table.shape().rows() as u64, vec![0.0; shape.elements()]);
        for (row, &token) in out.chunks_mut(shape.cols()).zip(args.step.tokens()) {
            if has != "one-binding" || u64::from(token) * row_bytes < 128 << 20 {
                table.read_row(token as usize, row);
            }
        }
        if has == "one-dimensional-grid" {
            out.iter_mut().skip(65_535 * 64).for_each(|value| *value = 0.0);
        }
        HostTensor::from_floats(shape, call.device().dtype.get(), out)
    }
}

register_device!(Limited);
register_provider!(Limited: Embedding);

fn open(has: &str) -> Context {
    Context::open(&ContextOptions::new("limited").device_option("has", has)).unwrap()
}

fn load(context: &Context, fixture: &str, tokens: usize) -> Result<Engine> {
    let checkpoint = Checkpoint::open(Path::new("fixtures").join(fixture)).unwrap();
    Engine::load(context, &checkpoint, &EngineOptions::default(), &[Request::new(vec![7], tokens)][..])
}

#[track_caller]
fn assert_refused(loaded: Result<Engine>, cause: &str) {
    let error = loaded.err().expect("a refusal");
    assert!(error.kind() == ErrorKind::Input && error.to_string().contains(cause), "{error}");
}

#[test]
fn a_family_that_needs_f32_runs_wholly_in_it_or_is_refused() {
    assert_refused(load(&open(""), "tiny-gpt-neox", 1), "has bf16 activations");
    assert_refused(load(&open("f16-keys"), "tiny-gpt-neox", 1), "keeps keys and values in f16");

    let (fresh, used) = (open("f32-too"), open("f32-too"));
    load(&fresh, "tiny-gpt-neox", 1).unwrap();
    assert_eq!(
        (fresh.precision(), fresh.activation_dtype(), fresh.kv_dtype()),
        (Precision::Full, DType::F32, DType::F32)
    );
    // Another model leaves the device as it is, and its weights then hold it there.
    let _llama = load(&used, "tiny-llama", 1).unwrap();
    assert_refused(load(&used, "tiny-gpt-neox", 1), "open a new context");
    assert_eq!(used.activation_dtype(), DType::BF16);
}

#[test]
fn the_plan_tells_the_device_each_weights_format_and_roles() {
    // Both models have 393,216 weights in their layers' matrices, 640 in norms, and 40,960 in a table.
    // The tied table counts twice, at 20,000 bytes a weight, and the rest at 10,000.
    assert_refused(load(&open("fat-weights"), "tiny-llama", 1), "5.6 GB of weights");
    // Its two tables and its matrices are packed, at 30,000 bytes.
    assert_refused(load(&open("fat-weights"), "tiny-mistral-4bit", 1), "14.3 GB of weights");
}

#[test]
fn a_layers_keys_must_fit_the_largest_buffer() {
    // A token has 256 bytes of keys.
    load(&open("small-buffers"), "tiny-llama", 300).unwrap();
    assert_refused(load(&open("small-buffers"), "tiny-llama", 400), "buffer");
}

#[test]
fn conformance_finds_the_limits_that_only_a_real_model_would_meet() {
    let failures = |has: &str| {
        let results = conform(&open(has), &ConformOptions::default().op("Embedding")).unwrap().results.into_iter();
        Vec::from_iter(results.filter(|result| result.status != CaseStatus::Passed).map(|result| result.case))
    };
    assert_eq!(failures("one-dimensional-grid"), ["bf16-100x8192-t512"]);
    assert_eq!(failures("one-binding"), ["bf16-151936x448-t16", "q8g64bf16-151936x896-t16"]);
}

#[test]
fn every_op_has_a_large_case_and_published_heads_and_formats_are_real_shapes() {
    for op in registry::ops() {
        assert!(op.cases().iter().any(|case| case.is_large() && case.is_real_shape()), "{}", op.name());
    }
    let is_real = |op, part: &str| {
        registry::op(op).unwrap().cases().iter().any(|case| case.id().contains(part) && case.is_real_shape())
    };
    for op in ["PagedAttention", "ReshapeAndCache", "RopeFromCache", "RopeNeox", "RotateAndCache"] {
        assert!(is_real(op, "-d96-") && is_real(op, "-d256-"), "{op}");
    }
    for kind in GgmlType::ALL.iter().map(|kind| kind.to_string().to_lowercase()) {
        for op in ["Matmul", "Embedding", "ExpertMatmul", "HeadMatmul", "Projections", "GatedProjection"] {
            assert!(is_real(op, &kind), "{op} {kind}");
        }
    }
}

/// Writes a call as `--export` does. Each tensor is one row, or with `tall` one column.
fn export(folder: &Path, op: &str, arguments: Value, tensors: &[(&str, &[f32])], tall: bool) {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, values) in tensors {
        let (start, shape) = (data.len(), if tall { [values.len(), 1] } else { [1, values.len()] });
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    fs::write(folder.join("call.safetensors"), file).unwrap();
    fs::write(folder.join("call.json"), json!({"version": 1, "op": op, "arguments": arguments}).to_string()).unwrap();
}

#[test]
fn an_exported_call_that_can_judge_no_provider_is_bad_input() {
    let folder = tempdir().unwrap();
    let run = |op, arguments, tensors: &[(&str, &[f32])], tall| {
        export(folder.path(), op, arguments, tensors, tall);
        opsel_at("conform --threads 1 --from {}", folder.path())
    };
    let add = |a: f32, b: f32| run("Add", json!({}), &[("a", &[1.0, a]), ("b", &[2.0, b])], false);
    add(3.0, 4.0).exits(0);
    add(3.0, f32::NAN).exits(2).says("`b`: element 1 is NaN");
    add(f32::INFINITY, 4.0).exits(2).says("not finite");
    add(f32::MAX, f32::MAX).exits(2).says("not finite");
    // This op's contract covers such a row.
    run("GreedyArgmax", json!({}), &[("logits", &[1.0, f32::NAN])], false).exits(0);

    let table = |positions: u32| {
        let arguments = json!({"frequencies.attention_factor": 1.0, "positions": positions});
        run("RopeCosSinCache", arguments, &[("frequencies", &[1.0, 0.1])], false)
    };
    table(40).exits(0);
    table(u32::MAX).exits(2).says("an output of [4294967295, 4]");
    let (column, weight) = (&vec![1.0; 100_000][..], json!({"weight": {"role": "matmul", "format": "dense"}}));
    run("Matmul", weight, &[("x", column), ("weight", column)], true).exits(2).says("[100000, 100000]");
}
