//! The two devices, which differ only in their stream.

use std::cell::{Cell, RefCell};
use std::env::consts::{ARCH, OS};
use std::rc::Rc;

use opsel_ops::{
    Bytes, DType, Device, DeviceInfo, DeviceOptions, Error, GgmlType, HostTensor, HostWeight, KvBlock, KvLayout,
    PlannedWeight, Platform, Precision, Result, Shape, StateLayout, StateStore, WeightRole, register_device,
};

use crate::form::Form;
use crate::kv::Cache;
use crate::mlx::{self, Array, Stream};
use crate::state::States;
use crate::weight::{Weight, Weights};

/// MLX keeps freed buffers for reuse by size. Those that grow with a sequence are never reused, so they are given
/// back this often, and after each chunk in the middle of a prompt.
const STEPS_BETWEEN_TRIMS: u64 = 256;

/// The device `metal` with `GPU`, and otherwise `mlx-cpu`. A tensor is a two-dimensional [`Array`] of ids, or of floats
/// in the type [`Device::activation_dtype`]. Logits are `f32`.
pub struct Mlx<const GPU: bool> {
    pub(crate) stream: Rc<Stream>,
    /// The type of activations, dense weights and scales: MLX's kernels take one type for all inputs.
    dtype: Cell<DType>,
    /// Whether the user named that type.
    is_dtype_chosen: bool,
    pub(crate) counters: Counters,
    info: DeviceInfo,
    weights: Weights,
    /// The caches with writes that have not been evaluated.
    written: RefCell<Vec<Rc<Cache>>>,
    /// The recurrent states that have not been evaluated.
    states: RefCell<Vec<Array>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    /// Attention over one sequence in one layer, reading the cache where it is.
    pub attention_sliced: Cell<u64>,
    /// The same, reading a gathered copy.
    pub attention_gathered: Cell<u64>,
    /// Graphs that ended a step.
    evaluations: Cell<u64>,
    /// Steps in which MLX copied a layer's cache to write to it.
    kv_copies: Cell<u64>,
}

register_device!(Mlx<true>);
register_device!(Mlx<false>);

impl<const GPU: bool> Mlx<GPU> {
    /// The stream that providers add their operations to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Has the end of the step evaluate `cache`, which no output may depend on.
    pub(crate) fn note_write(&self, cache: &Rc<Cache>) {
        self.written.borrow_mut().push(cache.clone());
    }

    /// The same for a sequence's new state.
    pub(crate) fn note_state(&self, state: &Array) {
        self.states.borrow_mut().push(state.clone());
    }

    /// `array` in the type of the activations.
    pub(crate) fn narrow(&self, array: &Array) -> Result<Array> {
        self.stream.astype(array, self.dtype.get())
    }

    fn evaluate(&self, outputs: &[&Array]) -> Result<()> {
        let caches = self.written.take();
        let arrays: Vec<_> = caches.iter().flat_map(|cache| cache.arrays()).chain(self.states.take()).collect();
        self.stream.eval(outputs.iter().copied().chain(&arrays))?;
        let copies = caches.iter().filter(|cache| cache.has_moved()).count();
        self.counters.kv_copies.update(|total| total + copies as u64);
        Ok(())
    }
}

impl<const GPU: bool> Device for Mlx<GPU> {
    const NAME: &'static str = if GPU { "metal" } else { "mlx-cpu" };
    const OPTIONS: &'static [&'static str] = &["dtype"];

    type Tensor = Array;
    type Weight = Rc<Weight>;
    type KvCache = Rc<Cache>;

    fn open(options: &DeviceOptions) -> Result<Self> {
        let chosen = options.get::<String>("dtype")?;
        let dtype = match chosen.as_deref() {
            None | Some("bf16") => DType::BF16,
            Some("f32") => DType::F32,
            Some(other) => return Err(Error::input(format!("device option dtype={other}: expected bf16 or f32"))),
        };
        let (built_for, loaded) = mlx::versions()?;
        // A library built from source has a suffix after its three numbers.
        if !loaded.split('.').take(3).eq(built_for.split('.')) {
            return Err(Error::unavailable(format!(
                "this program was built for MLX {built_for}, but loaded MLX {loaded}: install {built_for} again"
            )));
        }
        let info = match GPU {
            true => DeviceInfo::new(Platform::Hardware, mlx::metal_gpu()?.ok_or_else(no_gpu)?),
            false => DeviceInfo::new(Platform::StandIn, format!("MLX's CPU stream on {ARCH} {OS}")),
        };
        Ok(Self {
            stream: Rc::new(Stream::open(GPU)?),
            dtype: Cell::new(dtype),
            is_dtype_chosen: chosen.is_some(),
            counters: Counters::default(),
            info: info.with_sdk(format!("MLX {loaded}")),
            weights: Weights::default(),
            written: RefCell::default(),
            states: RefCell::default(),
        })
    }

    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn precision(&self) -> Precision {
        if self.dtype.get() == DType::F32 { Precision::Full } else { Precision::Reduced }
    }

    fn activation_dtype(&self) -> DType {
        self.dtype.get()
    }

    fn holds_f32(array: &Array) -> bool {
        matches!(array.dtype(), Ok(DType::F32))
    }

    fn switch_to_f32(&self) -> bool {
        if !self.is_dtype_chosen {
            self.dtype.set(DType::F32);
        }
        !self.is_dtype_chosen
    }

    fn memory_bytes(&self) -> Option<u64> {
        GPU.then(mlx::gpu_limits).and_then(|[working_set, _]| working_set)
    }

    fn largest_buffer_bytes(&self) -> Option<u64> {
        GPU.then(mlx::gpu_limits).and_then(|[_, largest_buffer]| largest_buffer)
    }

    fn weight_bytes(&self, planned: &PlannedWeight) -> u64 {
        Form::planned_bytes(planned, self.dtype.get())
    }

    fn offers_f32_kv(&self) -> bool {
        true
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Array> {
        let array = Array::new(tensor.bytes(), &[tensor.shape().rows(), tensor.shape().cols()], tensor.dtype())?;
        if tensor.dtype().is_float() { self.narrow(&array) } else { Ok(array) }
    }

    fn download(&self, array: &Array, shape: Shape) -> Result<HostTensor> {
        let dtype = array.dtype()?;
        let mut bytes = vec![0u8; shape.elements() * dtype.size()];
        self.stream.read(array, &mut bytes)?;
        HostTensor::new(shape, dtype, Bytes::new(bytes))
    }

    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<Rc<Weight>> {
        self.weights.prepare(weight, role, &self.stream, self.dtype.get())
    }

    fn reads_ggml(&self, _: GgmlType) -> bool {
        true
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Rc<Cache>> {
        Cache::new(&self.stream, *layout).map(Rc::new)
    }

    fn read_kv(&self, cache: &Rc<Cache>, block: usize) -> Result<KvBlock> {
        cache.read_block(&self.stream, block)
    }

    fn write_kv(&self, cache: &mut Rc<Cache>, block: usize, data: &KvBlock) -> Result<()> {
        self.note_write(cache);
        cache.write_block(&self.stream, block, data)
    }

    fn new_state(&self, layout: &StateLayout) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(States::new(self.stream.clone(), layout)))
    }

    fn finish_step(&self, outputs: &[&Array]) -> Result<()> {
        self.evaluate(outputs)?;
        self.counters.evaluations.update(|count| count + 1);
        let trim = outputs.is_empty() || self.counters.evaluations.get().is_multiple_of(STEPS_BETWEEN_TRIMS);
        if trim { mlx::clear_cache() } else { Ok(()) }
    }

    fn sync(&self) -> Result<()> {
        self.evaluate(&[])
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters { attention_sliced, attention_gathered, evaluations, kv_copies } = &self.counters;
        vec![
            ("attention_sliced", attention_sliced.get()),
            ("attention_gathered", attention_gathered.get()),
            ("evaluations", evaluations.get()),
            ("kv_copies", kv_copies.get()),
            ("peak_array_bytes", mlx::peak_memory()),
        ]
    }
}

fn no_gpu() -> Error {
    let why = match OS {
        "macos" => "MLX finds no Metal GPU on this Mac".to_owned(),
        _ => format!("Metal needs macOS on Apple silicon, and this is {OS}"),
    };
    Error::unavailable(format!("{why}; `--device mlx-cpu` runs the same providers on the CPU"))
}
