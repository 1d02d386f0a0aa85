//! [`Device`] without its associated types, so that a context can hold any device.

use std::any::Any;
use std::rc::Rc;

use crate::replay::Recording;
use crate::{
    DType, Device, DeviceInfo, Error, GgmlType, HostTensor, HostWeight, KvBlock, KvLayout, PlannedWeight, Precision,
    Result, Shape, StateLayout, StateStore, Step, Tensor, WeightRole,
};

/// The facts about a device that do not change once a model is on it.
#[derive(Clone, Copy)]
pub(crate) struct DeviceTraits {
    pub(crate) precision: Precision,
    pub(crate) activation_dtype: DType,
    pub(crate) kv_dtype: DType,
    pub(crate) offers_f32_kv: bool,
    pub(crate) kv_block_size: usize,
}

impl DeviceTraits {
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let is_wide = self.activation_dtype == DType::F32 && self.kv_dtype != DType::BF16;
        match self {
            Self { kv_block_size: 0, .. } => Err("has KV blocks of 0 tokens"),
            _ if !self.activation_dtype.is_float() || !self.kv_dtype.is_float() => {
                Err("must keep activations and KV in floats")
            }
            Self { precision: Precision::Full, .. } if !is_wide => {
                Err("states the full class, which needs f32 activations and KV in f16 or f32")
            }
            _ => Ok(()),
        }
    }
}

pub(crate) trait AnyDevice: Any {
    fn traits(&self) -> DeviceTraits;
    fn info(&self) -> DeviceInfo;
    fn memory_bytes(&self) -> Option<u64>;
    fn largest_buffer_bytes(&self) -> Option<u64>;
    fn weight_bytes(&self, planned: &PlannedWeight) -> u64;
    fn switch_to_f32(&self) -> bool;
    fn upload(&self, tensor: &HostTensor) -> Result<Rc<dyn Any>>;
    fn download(&self, tensor: &dyn Any, shape: Shape) -> Result<HostTensor>;
    fn reads_ggml(&self, kind: GgmlType) -> bool;
    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<(Box<dyn Any>, Precision)>;
    fn new_kv(&self, layout: &KvLayout) -> Result<Box<dyn Any>>;
    fn read_kv(&self, cache: &dyn Any, block: usize) -> Result<KvBlock>;
    fn write_kv(&self, cache: &mut dyn Any, block: usize, data: &KvBlock) -> Result<()>;
    fn new_state(&self, layout: &StateLayout) -> Result<Box<dyn StateStore>>;
    fn finish_step(&self, outputs: &[&Tensor]) -> Result<()>;
    fn sync(&self) -> Result<()>;
    fn stall(&self) -> Result<()>;
    fn bucket(&self, step: &Step) -> Option<u64>;
    fn record(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>>;
    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Option<f64>>;
    fn counters(&self) -> Vec<(&'static str, u64)>;
    fn close(&self) -> Result<()>;
}

#[cold]
pub(crate) fn foreign() -> Error {
    Error::input("a tensor, weight or cache belongs to another context: make it on the one that uses it")
}

#[inline]
pub(crate) fn typed<T: 'static>(storage: &dyn Any) -> Result<&T> {
    storage.downcast_ref().ok_or_else(foreign)
}

impl<D: Device> AnyDevice for D {
    fn traits(&self) -> DeviceTraits {
        DeviceTraits {
            precision: self.precision(),
            activation_dtype: self.activation_dtype(),
            kv_dtype: self.kv_dtype(),
            offers_f32_kv: self.offers_f32_kv(),
            kv_block_size: self.kv_block_size(),
        }
    }

    fn info(&self) -> DeviceInfo {
        Device::info(self)
    }

    fn memory_bytes(&self) -> Option<u64> {
        Device::memory_bytes(self)
    }

    fn largest_buffer_bytes(&self) -> Option<u64> {
        Device::largest_buffer_bytes(self)
    }

    fn weight_bytes(&self, planned: &PlannedWeight) -> u64 {
        Device::weight_bytes(self, planned)
    }

    fn switch_to_f32(&self) -> bool {
        Device::switch_to_f32(self)
    }

    fn upload(&self, tensor: &HostTensor) -> Result<Rc<dyn Any>> {
        Ok(Rc::new(Device::upload(self, tensor)?))
    }

    fn download(&self, tensor: &dyn Any, shape: Shape) -> Result<HostTensor> {
        Device::download(self, typed(tensor)?, shape)
    }

    fn reads_ggml(&self, kind: GgmlType) -> bool {
        Device::reads_ggml(self, kind)
    }

    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<(Box<dyn Any>, Precision)> {
        Ok((Box::new(Device::prepare_weight(self, weight, role)?), self.weight_precision(weight, role)))
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Box<dyn Any>> {
        Ok(Box::new(Device::new_kv(self, layout)?))
    }

    fn read_kv(&self, cache: &dyn Any, block: usize) -> Result<KvBlock> {
        Device::read_kv(self, typed(cache)?, block)
    }

    fn write_kv(&self, cache: &mut dyn Any, block: usize, data: &KvBlock) -> Result<()> {
        Device::write_kv(self, cache.downcast_mut().ok_or_else(foreign)?, block, data)
    }

    fn new_state(&self, layout: &StateLayout) -> Result<Box<dyn StateStore>> {
        Device::new_state(self, layout)
    }

    fn finish_step(&self, outputs: &[&Tensor]) -> Result<()> {
        let outputs: Vec<_> = outputs.iter().map(|tensor| typed(tensor.stored())).collect::<Result<_>>()?;
        Device::finish_step(self, &outputs)
    }

    fn sync(&self) -> Result<()> {
        Device::sync(self)
    }

    fn stall(&self) -> Result<()> {
        Device::stall(self)
    }

    fn bucket(&self, step: &Step) -> Option<u64> {
        Device::bucket(self, step)
    }

    fn record(&self, pass: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Recording>> {
        Device::record(self, pass)
    }

    fn timed(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Option<f64>> {
        Device::timed(self, work)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Device::counters(self)
    }

    fn close(&self) -> Result<()> {
        Device::close(self)
    }
}
