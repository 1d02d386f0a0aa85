//! The device. With this file alone, every model runs on it by fallback.

use opsel::ops::*;

use crate::chip::Buffer;

pub struct Toy;

impl Device for Toy {
    const NAME: &'static str = "toy";
    /// The chip has only floats, so a tensor remembers whether they stand for ids.
    type Tensor = (Buffer, DType);
    type Weight = Buffer;
    /// Each block's keys and values.
    type KvCache = Vec<[Buffer; 2]>;

    fn open(_: &DeviceOptions) -> Result<Self> {
        Ok(Self)
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::StandIn, "a toy chip, in host memory")
    }

    fn precision(&self) -> Precision {
        Precision::Full
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Self::Tensor> {
        let dtype = if tensor.dtype().is_float() { DType::F32 } else { DType::U32 };
        Ok((Buffer::write(tensor.shape().cols(), &tensor.floats()), dtype))
    }

    fn download(&self, (buffer, dtype): &Self::Tensor, shape: Shape) -> Result<HostTensor> {
        HostTensor::from_floats(shape, *dtype, buffer.read())
    }

    fn prepare_weight(&self, weight: &HostWeight, _: WeightRole) -> Result<Buffer> {
        Ok(Buffer::write(weight.shape().cols(), &weight.floats()))
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Self::KvCache> {
        let zeros = || Buffer::write(1, &vec![0.0; layout.block_len()]);
        Ok((0..layout.blocks).map(|_| [zeros(), zeros()]).collect())
    }

    fn read_kv(&self, cache: &Self::KvCache, block: usize) -> Result<KvBlock> {
        Ok(KvBlock::new(cache[block][0].read(), cache[block][1].read()))
    }

    fn write_kv(&self, cache: &mut Self::KvCache, block: usize, data: &KvBlock) -> Result<()> {
        cache[block] = [Buffer::write(1, &data.keys), Buffer::write(1, &data.values)];
        Ok(())
    }
}

register_device!(Toy);
