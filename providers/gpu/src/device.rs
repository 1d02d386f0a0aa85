//! The device `gpu`.

use std::rc::Rc;

use opsel_ops::kit::{self, Pool, Refill, Reserved, Shared, SharedWeights};
use opsel_ops::replay::Recording;
use opsel_ops::{
    Bytes, DType, Device, DeviceInfo, DeviceOptions, Error, GgmlType, HostTensor, HostWeight, KvBlock, KvLayout,
    Precision, Result, Shape, StateLayout, StateStore, Step, WeightRole,
};
use wgpu::InstanceFlags;

use crate::adapter::{self, Abilities, Opened};
use crate::cache::{Cache, State};
use crate::kernels::Kernels;
use crate::matrix::{Element, Matrix, Memory};
use crate::stream::{Graph, Stream};
use crate::weight::Packed;
use crate::{format, validation};

/// The least that the option `binding` may be.
const SMALLEST_BINDING: usize = 1024;

/// The default of the option `work`: half a second for a GPU that makes 70 GFLOP/s, and a millisecond for the fastest.
const MOST_WORK: usize = 1 << 34;

/// A GPU, or a software driver that stands in for one. Activations are `f32`, and keys and values `f16`.
pub struct Gpu {
    pub(crate) memory: Memory,
    pub(crate) kernels: Kernels,
    pub(crate) abilities: Abilities,
    info: DeviceInfo,
    /// The matrices, and the vectors.
    weights: [SharedWeights<Packed>; 2],
}

struct Recorded {
    stream: Rc<Stream>,
    graph: Rc<Graph>,
    _buffers: Reserved<wgpu::Buffer>,
}

impl Recording for Recorded {
    fn replay(&self) -> Result<()> {
        self.stream.replay(&self.graph)
    }
}

impl Gpu {
    fn stream(&self) -> &Stream {
        &self.memory.stream
    }

    pub(crate) fn floats(&self, shape: Shape) -> Result<Matrix> {
        self.new_tensor(shape, true)
    }
}

impl Device for Gpu {
    const NAME: &'static str = "gpu";
    const OPTIONS: &'static [&'static str] = &["adapter", "binding", "kernels", "subgroups", "validate", "work"];
    type Tensor = Matrix;
    type Weight = Rc<Shared<Packed>>;
    type KvCache = Cache;

    fn adapters() -> Vec<String> {
        adapter::describe(&adapter::adapters(InstanceFlags::empty()))
    }

    fn open(options: &DeviceOptions) -> Result<Self> {
        let (wanted, folder) = (options.get::<String>("adapter")?, options.get("kernels")?);
        let (subgroups, validates) =
            (options.get("subgroups")?.unwrap_or(true), options.get("validate")? == Some(true));
        let binding = options.get("binding")?.unwrap_or(usize::MAX);
        if binding < SMALLEST_BINDING {
            return Err(Error::input(format!("device option binding={binding}: expected {SMALLEST_BINDING} or more")));
        }
        let most_work = options.get("work")?.unwrap_or(MOST_WORK);
        if validates {
            validation::listen()?;
        }
        // Only with `DEBUG` does wgpu pass on what the layers say.
        let flags = if validates { InstanceFlags::VALIDATION | InstanceFlags::DEBUG } else { InstanceFlags::empty() };
        let adapter = adapter::choose(adapter::adapters(flags), wanted.as_deref())?;
        let Opened { device, queue, info, abilities } = adapter::open(&adapter, subgroups)?;
        if let Some(complaint) = validation::complaint() {
            return Err(Error::unavailable(complaint));
        }
        let binding_bytes = abilities.binding_bytes.min(binding) / 32 * 32;
        let with_receipts = validates || adapter.get_info().backend == wgpu::Backend::Metal;
        let stream = Rc::new(Stream::new(device, queue, most_work, with_receipts));
        let memory = Memory { stream, pool: Pool::default(), binding_bytes };
        let kernels = Kernels::new(abilities.subgroups, folder, validates);
        Ok(Self { memory, kernels, abilities, info, weights: Default::default() })
    }

    fn info(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn precision(&self) -> Precision {
        Precision::Full
    }

    fn kv_dtype(&self) -> DType {
        DType::F16
    }

    fn offers_f32_kv(&self) -> bool {
        true
    }

    fn memory_bytes(&self) -> Option<u64> {
        self.abilities.memory_bytes
    }

    fn reads_ggml(&self, kind: GgmlType) -> bool {
        format::wide_part(kind).is_some()
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Matrix> {
        let matrix = self.new_tensor(tensor.shape(), tensor.dtype().is_float())?;
        self.refill(&matrix, tensor).map(|()| matrix)
    }

    fn download(&self, matrix: &Matrix, shape: Shape) -> Result<HostTensor> {
        let (mut bytes, len) = (matrix.read(self.stream(), 0..matrix.rows)?, 4 * shape.cols());
        for row in 1..matrix.rows {
            bytes.copy_within(row * matrix.row_bytes..row * matrix.row_bytes + len, row * len);
        }
        bytes.truncate(matrix.rows * len);
        HostTensor::new(
            shape,
            if matrix.element == Element::Float { DType::F32 } else { DType::U32 },
            Bytes::new(bytes),
        )
    }

    fn prepare_weight(&self, host: &HostWeight, role: WeightRole) -> Result<Self::Weight> {
        let is_vector = role == WeightRole::Vector;
        self.weights[usize::from(is_vector)].get_or_prepare(host, || Packed::new(&self.memory, host, is_vector))
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Cache> {
        Cache::new(&self.memory, layout)
    }

    fn read_kv(&self, cache: &Cache, block: usize) -> Result<KvBlock> {
        cache.read(self.stream(), block)
    }

    fn write_kv(&self, cache: &mut Cache, block: usize, data: &KvBlock) -> Result<()> {
        cache.write(self.stream(), block, data)
    }

    fn new_state(&self, layout: &StateLayout) -> Result<Box<dyn StateStore>> {
        Ok(Box::new(State::new(&self.memory, layout)?))
    }

    fn finish_step(&self, outputs: &[&Matrix]) -> Result<()> {
        // A download submits the step together with its own copy.
        if outputs.is_empty() { self.stream().submit() } else { Ok(()) }
    }

    fn sync(&self) -> Result<()> {
        self.stream().wait()
    }

    fn bucket(&self, step: &Step) -> Option<u64> {
        kit::decode_bucket(step)
    }

    fn record(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>> {
        let (graph, buffers) = self.memory.pool.capture(|| self.stream().capture(pass));
        Ok(Box::new(Recorded { stream: self.memory.stream.clone(), graph: graph?, _buffers: buffers }))
    }

    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Option<f64>> {
        self.stream().timed(work)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let counts = &self.stream().counts;
        let mut counters = vec![
            ("bind_groups", counts.bind_groups.get()),
            ("buffers", counts.buffers.get()),
            ("dispatches", counts.dispatches.get()),
            ("issuing_microseconds", counts.issuing.get().as_micros() as u64),
            ("kernels", self.kernels.count() as u64),
            ("submissions", counts.submissions.get()),
            ("waiting_microseconds", counts.waiting.get().as_micros() as u64),
        ];
        // Metal allocates each buffer by itself, and wgpu keeps no account of that.
        let report = self.stream().device.generate_allocator_report();
        counters.extend(report.map(|it| ("reserved_bytes", it.total_reserved_bytes)));
        counters
    }

    fn close(&self) -> Result<()> {
        self.sync()
    }
}

impl Refill for Gpu {
    fn new_tensor(&self, shape: Shape, is_float: bool) -> Result<Matrix> {
        self.memory.tensor(shape, if is_float { Element::Float } else { Element::Word })
    }

    fn refill(&self, matrix: &Matrix, values: &HostTensor) -> Result<()> {
        let floats = values.dtype().is_float().then(|| values.floats());
        let (bytes, len) =
            (floats.as_deref().map_or(&**values.bytes(), bytemuck::cast_slice), 4 * values.shape().cols());
        matrix.write(self.stream(), 0..matrix.rows, |row, out| out[..len].copy_from_slice(&bytes[row * len..][..len]))
    }
}

opsel_ops::register_device!(Gpu);

#[cfg(test)]
mod tests {
    use super::*;

    fn open() -> Gpu {
        Gpu::open(&DeviceOptions::default()).unwrap()
    }

    #[test]
    fn a_lost_device_is_an_error_from_then_on() {
        let (gpu, values) = (open(), HostTensor::from_f32(Shape::new(1, 2), vec![1.0, 2.0]).unwrap());
        let tensor = gpu.upload(&values).unwrap();
        gpu.stream().device.destroy();
        for error in [gpu.download(&tensor, values.shape()).err(), gpu.upload(&values).err(), gpu.sync().err()] {
            let message = error.unwrap().to_string();
            assert!(message.starts_with("the GPU was lost"), "{message}");
        }
    }
}
