//! The `cpu` device.

use std::fmt;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::sync::Arc;

use opsel_ops::{
    DType, Device, DeviceInfo, DeviceOptions, Error, GgmlType, HostTensor, HostWeight, KvBlock, KvLayout, Platform,
    Precision, Result, Shape, WeightRole,
};

use crate::activations::Activations;
use crate::buffer::Recycler;
use crate::ggml_panels::Layout;
use crate::matrix::Matrix;
use crate::pages::Arena;
use crate::panels::{Format, Panels};
use crate::repacker::Repacker;
use crate::{CpuKvCache, CpuTensor, ThreadPool, kv, simd};

/// More threads than this is a mistake, and starting them could exhaust the machine.
const MAX_THREADS: usize = 1024;

/// The host's processor, as the device `cpu`.
///
/// Activations are `f32`, and keys and values `f16`, or `f32` for a model that asks. Unless told a number of
/// threads, it uses as many as the process's affinity mask and its container's CPU quota allow.
///
/// With the option `activations=bf16`, products with bf16 weights round their activations to bf16, which is faster on a
/// CPU with bf16 instructions and puts the device in the reduced class.
pub struct Cpu {
    activations: Activations,
    pool: ThreadPool,
    repacker: Repacker,
    recycler: Rc<Recycler>,
    kv_arena: Arena,
}

impl Cpu {
    /// The device's threads.
    #[inline]
    pub fn pool(&self) -> &ThreadPool {
        &self.pool
    }

    /// Storage for `len` floats. It is recycled and holds arbitrary values, so write every element.
    #[inline]
    pub fn floats(&self, len: usize) -> Result<CpuTensor> {
        self.recycler.take(len, false)
    }

    /// Storage for `len` ids. It is recycled and holds arbitrary values, so write every element.
    #[inline]
    pub fn ids(&self, len: usize) -> Result<CpuTensor> {
        self.recycler.take(len, true)
    }

    pub(crate) fn rounds_to_bf16(&self) -> bool {
        self.activations == Activations::Bf16
    }

    pub(crate) fn kv_arena(&self) -> &Arena {
        &self.kv_arena
    }
}

/// A weight as the [`Cpu`] has prepared it.
pub struct CpuWeight(Prepared);

enum Prepared {
    Vector(Vec<f32>),
    Matrix(Arc<Matrix>),
    /// Read where the checkpoint has it, so only the rows that are used enter memory.
    InPlace,
}

impl CpuWeight {
    /// The elements of a weight in the role [`WeightRole::Vector`].
    ///
    /// The layout of other roles is private: read those through [`Weight::host`](opsel_ops::Weight::host).
    #[inline]
    pub fn vector(&self) -> Result<&[f32]> {
        match &self.0 {
            Prepared::Vector(values) => Ok(values),
            _ => Err(Error::input("the weight was not prepared in the role Vector")),
        }
    }

    #[inline]
    pub(crate) fn matrix(&self) -> Result<&Matrix> {
        match &self.0 {
            Prepared::Matrix(matrix) => Ok(matrix),
            _ => Err(Error::input("the weight was not prepared in the role Matmul")),
        }
    }
}

impl Device for Cpu {
    const NAME: &'static str = "cpu";
    const OPTIONS: &'static [&'static str] = &[Activations::OPTION];

    type Tensor = CpuTensor;
    type Weight = CpuWeight;
    type KvCache = CpuKvCache;

    fn open(options: &DeviceOptions) -> Result<Self> {
        let threads = match options.threads() {
            None => std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN),
            Some(threads) => NonZeroUsize::new(threads).filter(|_| threads <= MAX_THREADS).ok_or_else(|| {
                Error::input(format!("{threads} threads were asked for, expected 1 to {MAX_THREADS}"))
            })?,
        };
        let no_threads = |error| Error::device(format!("cannot start {threads} threads: {error}"));
        Ok(Self {
            activations: Activations::of(options)?,
            pool: ThreadPool::new(threads).map_err(no_threads)?,
            repacker: Repacker::new(threads.get() > 1, simd::has_wide_vectors()).map_err(no_threads)?,
            recycler: Recycler::new(),
            kv_arena: Arena::new(16 << 20),
        })
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::Hardware, format!("{} CPU", std::env::consts::ARCH))
    }

    fn precision(&self) -> Precision {
        if self.rounds_to_bf16() { Precision::Reduced } else { Precision::Full }
    }

    fn reads_ggml(&self, kind: GgmlType) -> bool {
        kind == GgmlType::FP8 || Layout::of(kind).is_some()
    }

    fn weight_precision(&self, weight: &HostWeight, role: WeightRole) -> Precision {
        match (Format::of(weight), role) {
            (Some(Format::Affine { .. } | Format::Ggml(_)), WeightRole::Matmul) => Precision::Reduced,
            _ => self.precision(),
        }
    }

    fn kv_dtype(&self) -> DType {
        DType::F16
    }

    fn offers_f32_kv(&self) -> bool {
        true
    }

    fn kv_block_size(&self) -> usize {
        kv::BLOCK
    }

    fn upload(&self, tensor: &HostTensor) -> Result<CpuTensor> {
        let mut out = self.recycler.take(tensor.shape().elements(), !tensor.dtype().is_float())?;
        if out.holds_ids() {
            out.ids_mut().copy_from_slice(&tensor.ids()?);
        } else {
            out.values_mut().copy_from_slice(&tensor.floats());
        }
        Ok(out)
    }

    fn download(&self, tensor: &CpuTensor, shape: Shape) -> Result<HostTensor> {
        if tensor.holds_ids() {
            HostTensor::from_u32(shape, tensor.ids().to_vec())
        } else {
            HostTensor::from_f32(shape, tensor.values().to_vec())
        }
    }

    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<CpuWeight> {
        if role == WeightRole::Vector {
            return Ok(CpuWeight(Prepared::Vector(weight.floats())));
        }
        if role == WeightRole::Matmul
            && let Some(panels) = Panels::new(weight)
        {
            self.activations.suggest_bf16_for(panels.format);
            return Ok(CpuWeight(Prepared::Matrix(self.repacker.add(panels)?)));
        }
        Ok(CpuWeight(Prepared::InPlace))
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<CpuKvCache> {
        CpuKvCache::new(layout, &self.kv_arena)
    }

    fn read_kv(&self, cache: &CpuKvCache, block: usize) -> Result<KvBlock> {
        Ok(cache.read(block))
    }

    fn write_kv(&self, cache: &mut CpuKvCache, block: usize, data: &KvBlock) -> Result<()> {
        cache.write(self, block, data)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![("threads", self.pool.threads() as u64), ("tensor_allocations", self.recycler.allocations())]
    }
}

opsel_ops::register_device!(Cpu);

impl fmt::Debug for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cpu").field("pool", &self.pool).finish_non_exhaustive()
    }
}

impl fmt::Debug for CpuWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Prepared::Vector(values) => write!(f, "vector of {}", values.len()),
            Prepared::Matrix(matrix) => write!(f, "{:?} panels of {}", matrix.panels.format, matrix.panels.shape),
            Prepared::InPlace => f.write_str("in place"),
        }
    }
}
