//! A device in `f32` or `bf16`, whose options turn on one planted fault.

use std::cell::Cell;

use opsel_ops::*;

pub struct Rig {
    pub dtype: DType,
    /// The name of the planted provider that is available.
    pub planted: String,
    pub calls: Cell<usize>,
}

pub struct Cache {
    pub layout: KvLayout,
    pub keys: Vec<f32>,
    pub values: Vec<f32>,
}

impl Rig {
    pub fn store(&self, shape: Shape, values: impl IntoIterator<Item = f32>) -> Result<HostTensor> {
        HostTensor::from_floats(shape, self.dtype, values)
    }
}

impl Device for Rig {
    const NAME: &'static str = "rig";
    const OPTIONS: &'static [&'static str] = &["bf16", "planted"];
    type Tensor = HostTensor;
    type Weight = Vec<f32>;
    type KvCache = Cache;

    fn open(options: &DeviceOptions) -> Result<Self> {
        let dtype = if options.get("bf16")?.unwrap_or(false) { DType::BF16 } else { DType::F32 };
        Ok(Self { dtype, planted: options.get("planted")?.unwrap_or_default(), calls: Cell::new(0) })
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::Simulator, "a test rig")
    }

    fn precision(&self) -> Precision {
        if self.dtype == DType::F32 { Precision::Full } else { Precision::Reduced }
    }

    fn activation_dtype(&self) -> DType {
        self.dtype
    }

    fn upload(&self, tensor: &HostTensor) -> Result<HostTensor> {
        if tensor.dtype().is_float() {
            self.store(tensor.shape(), tensor.floats().to_vec())
        } else {
            Ok(tensor.clone())
        }
    }

    fn download(&self, tensor: &HostTensor, _: Shape) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn prepare_weight(&self, weight: &HostWeight, _: WeightRole) -> Result<Vec<f32>> {
        Ok(weight.floats().into_iter().map(|value| self.dtype.round(value)).collect())
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Cache> {
        let zeros = vec![0.0; layout.blocks * layout.block_len()];
        Ok(Cache { layout: *layout, keys: zeros.clone(), values: zeros })
    }

    fn read_kv(&self, cache: &Cache, block: usize) -> Result<KvBlock> {
        let len = cache.layout.block_len();
        Ok(KvBlock::new(cache.keys[block * len..][..len].to_vec(), cache.values[block * len..][..len].to_vec()))
    }

    fn write_kv(&self, cache: &mut Cache, block: usize, data: &KvBlock) -> Result<()> {
        let len = cache.layout.block_len();
        cache.keys[block * len..][..len].copy_from_slice(&data.keys);
        cache.values[block * len..][..len].copy_from_slice(&data.values);
        Ok(())
    }
}

register_device!(Rig);
