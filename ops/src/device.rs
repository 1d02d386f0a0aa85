//! What a backend implements before it has any kernel.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::replay::Recording;
use crate::{
    DType, Error, GgmlType, HostState, HostTensor, HostWeight, KvBlock, KvLayout, PlannedWeight, Result, Shape,
    StateLayout, StateStore, Step, WeightRole,
};

/// How exactly a device computes, which decides the limits that its results are held to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Precision {
    /// `f32` activations, with keys and values in `f16` or wider.
    Full,
    /// `bf16` activations, or activations rounded to 8 bits.
    Reduced,
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "full",
            Self::Reduced => "reduced",
        })
    }
}

/// What really runs the work of an open device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Platform {
    /// The chip that the providers are written for.
    Hardware,
    /// A simulation of that chip, with real numbers.
    Simulator,
    /// Other hardware behind the same API, with real numbers.
    StandIn,
    /// Something that takes calls but computes nothing, so no check of numbers can run.
    Mock,
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Hardware => "hardware",
            Self::Simulator => "simulator",
            Self::StandIn => "stand-in",
            Self::Mock => "mock",
        })
    }
}

/// What an open device says about itself. Reports and evidence repeat it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Hardware, or what stands in for it.
    pub platform: Platform,
    /// The chip or program, in a few words.
    pub runs_on: String,
    /// The vendor library and its version.
    pub sdk: Option<String>,
}

impl DeviceInfo {
    /// A device that needs no vendor library.
    pub fn new(platform: Platform, runs_on: impl Into<String>) -> Self {
        Self { platform, runs_on: runs_on.into(), sdk: None }
    }

    /// Names the vendor library and its version.
    pub fn with_sdk(self, sdk: impl Into<String>) -> Self {
        Self { sdk: Some(sdk.into()), ..self }
    }
}

/// What the user asked of a device: `--threads` and each `--device-opt`.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    pub(crate) threads: Option<usize>,
    pub(crate) values: BTreeMap<String, String>,
}

impl DeviceOptions {
    /// The number of host threads, at least 1, when the user chose one.
    pub fn threads(&self) -> Option<usize> {
        self.threads
    }

    /// The value of one of [`Device::OPTIONS`], when the user gave it.
    pub fn get<T: FromStr<Err: fmt::Display>>(&self, key: &str) -> Result<Option<T>> {
        let parse = |text: &String| text.parse().map_err(|e| Error::input(format!("device option {key}={text}: {e}")));
        self.values.get(key).map(parse).transpose()
    }
}

/// A place where tensors live. With only the required methods it runs any model, every op by fallback to the host.
///
/// Register it with [`register_device!`](crate::register_device). Only a [`Context`](crate::Context) should call these
/// methods: it checks their arguments and counts their bytes. Nothing here needs to be `Send`.
pub trait Device: Sized + 'static {
    /// The name that `--device` takes.
    const NAME: &'static str;
    /// The keys that `--device-opt` takes. Others are refused before [`Device::open`].
    const OPTIONS: &'static [&'static str] = &[];
    /// The architectures that it supports, by exact name, or `None` for any.
    const ARCHITECTURES: Option<&'static [&'static str]> = None;

    /// The storage of a tensor. Whatever an upload or a provider makes, a download and every provider must take.
    type Tensor: 'static;
    /// A weight in the device's own layout.
    type Weight: 'static;
    /// One layer's keys and values.
    type KvCache: 'static;

    /// Where this machine has several that an option chooses among, a line about each, for `opsel devices`.
    fn adapters() -> Vec<String> {
        Vec::new()
    }

    /// Opens the device, or returns [`Error::unavailable`] when this machine has none.
    fn open(options: &DeviceOptions) -> Result<Self>;

    /// What really runs the work.
    fn info(&self) -> DeviceInfo;

    /// Its precision class.
    fn precision(&self) -> Precision;

    /// Copies floats of any type, or ids, to the device.
    fn upload(&self, tensor: &HostTensor) -> Result<Self::Tensor>;

    /// Copies a tensor of this logical shape to the host: floats in any float type, ids as `u32`.
    fn download(&self, tensor: &Self::Tensor, shape: Shape) -> Result<HostTensor>;

    /// Puts a weight in the device's own layout, once, at load. A format that the providers will decline needs no
    /// copy here, since a fallback reads the checkpoint.
    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<Self::Weight>;

    /// Makes a cache whose slots hold any finite values. Blocks come into use lowest first, so a device that can
    /// should commit memory only as they do.
    fn new_kv(&self, layout: &KvLayout) -> Result<Self::KvCache>;

    /// Copies one block to the host, in logical order.
    fn read_kv(&self, cache: &Self::KvCache, block: usize) -> Result<KvBlock>;

    /// Replaces one block from the host.
    fn write_kv(&self, cache: &mut Self::KvCache, block: usize, data: &KvBlock) -> Result<()>;

    /// Makes a recurrent layer's slots, which hold any finite values. By default they are on the host, where a fallback
    /// needs them. A device with providers for such layers keeps them in its own memory.
    fn new_state(&self, layout: &StateLayout) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(HostState::new(layout)))
    }

    /// Whether it takes [`HostWeight::Ggml`] of this type. If not, such a weight reaches it as dense `f32`.
    fn reads_ggml(&self, _kind: GgmlType) -> bool {
        false
    }

    /// The class of calls that read `weight`, for a device whose quantised kernels round their activations.
    fn weight_precision(&self, _weight: &HostWeight, _role: WeightRole) -> Precision {
        self.precision()
    }

    /// The type of its float tensors.
    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    /// Whether this tensor holds `f32` although its activations are narrower, as a product does that follows
    /// [`MatmulArgs::makes_logits`](crate::MatmulArgs::makes_logits). Ops that work on each element keep such a type.
    fn holds_f32(_tensor: &Self::Tensor) -> bool {
        false
    }

    /// The type of its cached keys and values.
    fn kv_dtype(&self) -> DType {
        self.activation_dtype()
    }

    /// Whether it keeps keys and values in `f32` for a model that asks, as [`KvLayout::dtype`] then says.
    fn offers_f32_kv(&self) -> bool {
        self.kv_dtype() == DType::F32
    }

    /// Moves to the full class, with `f32` activations, keys and values, for a model that runs in nothing less. It is
    /// asked before any weight or tensor is on the device. A device that says no, or was told to use a narrower type,
    /// is refused that model.
    fn switch_to_f32(&self) -> bool {
        false
    }

    /// Tokens in a KV block.
    fn kv_block_size(&self) -> usize {
        16
    }

    /// The memory that a model may fill, or `None` when that is all of the host's.
    fn memory_bytes(&self) -> Option<u64> {
        None
    }

    /// The most that one tensor, or one layer's keys, may take, if less than all of that memory. A weight may be larger:
    /// the device splits it, or refuses it in [`Device::prepare_weight`].
    fn largest_buffer_bytes(&self) -> Option<u64> {
        None
    }

    /// What a weight will take in that memory, in all its roles together. By default it is the size that it comes in.
    fn weight_bytes(&self, planned: &PlannedWeight) -> u64 {
        planned.host.size_in_bytes()
    }

    /// Ends a forward pass, of which `outputs` will be downloaded. A lazy device evaluates here, KV writes included.
    fn finish_step(&self, _outputs: &[&Self::Tensor]) -> Result<()> {
        Ok(())
    }

    /// Waits for all work that has been issued.
    fn sync(&self) -> Result<()> {
        Ok(())
    }

    /// Which steps one recording can stand for, or `None` to run this one eagerly. See [`replay`](crate::replay).
    ///
    /// Steps share a recording only when they also have as many rows, sequences and rows that need logits. So the
    /// bucket covers whatever else sizes a launch or a [`StepInput`](crate::replay::StepInput), such as a table's width.
    fn bucket(&self, _step: &Step) -> Option<u64> {
        None
    }

    /// Captures the work that `pass` issues, which has just run eagerly and need not run again. When `pass` fails, the
    /// device ends the capture, returns the error, and stays usable.
    ///
    /// A device that has its own [`Device::new_state`] must not run the work again, which would advance the state twice.
    fn record(&self, _pass: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>> {
        Err(Error::device("the device has buckets, but does not implement `Device::record`"))
    }

    /// Holds up the work that follows for some milliseconds, without waiting itself. `conform` then sees more surely an
    /// op that overtakes the queue: without this it can only put a few products ahead.
    fn stall(&self) -> Result<()> {
        Ok(())
    }

    /// Runs `work`, and gives the seconds that the device spent on what it issued, if it has a clock of its own.
    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Option<f64>> {
        work().map(|()| None)
    }

    /// Figures of its own for the stats, such as kernels compiled.
    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }

    /// Releases the device. It is called once, and only drops follow it.
    fn close(&self) -> Result<()> {
        Ok(())
    }
}
