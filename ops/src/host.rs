//! How an op's reference reaches its arguments.

use crate::unstable::ShadowKv;
use crate::{
    Context, Cost, HostTensor, HostWeight, KvBlock, KvCache, Precision, Result, StateCache, StateSlots, Tensor, Weight,
};

/// Why the reference is running, which decides where its data comes from.
pub(crate) enum Access<'a> {
    /// As the provider of the `reference` device: nothing is transferred.
    Resident,
    /// In place of a device: every transfer is counted, and cache writes go back to the device.
    Fallback,
    /// To check a device: nothing is counted, and caches are the checker's own.
    Check(&'a mut ShadowKv),
}

/// Gives an op's reference its arguments as host data, wherever they are.
pub struct Host<'a> {
    pub(crate) context: &'a Context,
    access: Access<'a>,
    /// The class of the device with the weights read so far.
    pub(crate) precision: Precision,
    /// In a check, each tensor and weight that was read.
    reads: Cost,
    /// The rows of the output for which the contract allows more than one result.
    pub(crate) open_rows: Vec<usize>,
}

impl<'a> Host<'a> {
    pub(crate) fn new(context: &'a Context, access: Access<'a>) -> Self {
        Self { context, access, precision: context.device_precision(), reads: Cost::default(), open_rows: Vec::new() }
    }

    pub(crate) fn take_reads(&mut self) -> Cost {
        std::mem::take(&mut self.reads)
    }

    /// The values of a tensor.
    pub fn tensor(&mut self, tensor: &Tensor) -> Result<HostTensor> {
        if let Some(staged) = tensor.as_staged() {
            return Ok(staged.values.clone());
        }
        match self.access {
            Access::Fallback => self.context.download(tensor),
            Access::Resident => self.context.download_uncounted(tensor),
            Access::Check(_) => {
                self.reads.tensors.push(tensor.share());
                self.context.download_uncounted(tensor)
            }
        }
    }

    /// The values that each [rank](crate::Ranks) has in this call, in their order.
    pub fn tensor_of_each_rank(&mut self, tensor: &Tensor) -> Result<Vec<Vec<f32>>> {
        let own = self.tensor(tensor)?;
        match self.access {
            Access::Check(_) => self.context.known_parts(&own.floats()),
            Access::Fallback | Access::Resident => self.context.gather(&own.floats()),
        }
    }

    /// A weight as the checkpoint stores it, whatever the device made of it.
    pub fn weight<'w>(&mut self, weight: &'w Weight) -> &'w HostWeight {
        self.precision = self.precision.max(weight.precision);
        if let Access::Check(_) = self.access {
            self.reads.weights.push(weight.host().clone());
        }
        weight.host()
    }

    /// One block of a cache.
    pub fn read_kv(&mut self, cache: &KvCache, block: usize) -> Result<KvBlock> {
        match &mut self.access {
            Access::Check(shadow) => {
                shadow.adopt(self.context, cache, block)?;
                return Ok(shadow.read(cache, block));
            }
            Access::Fallback => self.context.count_to_host(cache.layout().block_bytes()),
            Access::Resident => {}
        }
        self.context.read_kv_uncounted(cache, block)
    }

    /// Replaces one block of a cache.
    pub fn write_kv(&mut self, cache: &KvCache, block: usize, data: KvBlock) -> Result<()> {
        match &mut self.access {
            Access::Check(shadow) => {
                shadow.write(cache, block, data, cache.layout().dtype);
                return Ok(());
            }
            Access::Fallback => self.context.count_to_device(cache.layout().block_bytes()),
            Access::Resident => {}
        }
        self.context.write_kv_uncounted(cache, block, &data)
    }

    /// The state that a sequence starts from, row by row.
    pub fn read_state(&mut self, cache: &StateCache, slots: StateSlots) -> Result<Vec<f32>> {
        let filled = |value| vec![value; cache.layout().shape.elements()];
        let Some(slot) = slots.from else { return Ok(filled(0.0)) };
        match &mut self.access {
            Access::Check(shadow) => {
                if shadow.starts_as_device {
                    shadow.state.adopt(self.context, cache, slot)?;
                }
                return Ok(shadow.state.get(cache, slot).cloned().unwrap_or_else(|| filled(f32::NAN)));
            }
            Access::Fallback => self.context.count_to_host(cache.layout().slot_bytes()),
            Access::Resident => {}
        }
        self.context.read_state_uncounted(cache, slot)
    }

    /// Stores the state that a sequence ends with.
    pub fn write_state(&mut self, cache: &StateCache, slots: StateSlots, values: Vec<f32>) -> Result<()> {
        match &mut self.access {
            Access::Check(shadow) => {
                if shadow.starts_as_device {
                    shadow.state.adopt(self.context, cache, slots.to)?;
                }
                shadow.state.write(cache, slots.to, values);
                return Ok(());
            }
            Access::Fallback => self.context.count_to_device(cache.layout().slot_bytes()),
            Access::Resident => {}
        }
        self.context.write_state_uncounted(cache, slots.to, &values)
    }
}
