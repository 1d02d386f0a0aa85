//! How an op's reference reaches its arguments.

use crate::conformance::ShadowKv;
use crate::{Context, HostTensor, HostWeight, KvBlock, KvCache, Precision, Result, Tensor, Weight};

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
    /// In a check, each tensor that was read.
    pub(crate) inputs: Vec<Tensor>,
    /// In a check, each weight that was read.
    pub(crate) weights: Vec<HostWeight>,
}

impl<'a> Host<'a> {
    pub(crate) fn new(context: &'a Context, access: Access<'a>) -> Self {
        Self { context, access, precision: context.device_precision(), inputs: Vec::new(), weights: Vec::new() }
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
                self.inputs.push(tensor.share());
                self.context.download_uncounted(tensor)
            }
        }
    }

    /// A weight as the checkpoint stores it, whatever the device made of it.
    pub fn weight<'w>(&mut self, weight: &'w Weight) -> &'w HostWeight {
        self.precision = self.precision.max(weight.precision);
        if let Access::Check(_) = self.access {
            self.weights.push(weight.host().clone());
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
            Access::Fallback => self.context.count_to_host(block_bytes(cache)),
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
            Access::Fallback => self.context.count_to_device(block_bytes(cache)),
            Access::Resident => {}
        }
        self.context.write_kv_uncounted(cache, block, &data)
    }
}

fn block_bytes(cache: &KvCache) -> u64 {
    (2 * cache.layout().block_len() * cache.layout().dtype.size()) as u64
}
