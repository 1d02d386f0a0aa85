//! The one door between host and device, where every byte is counted.

use std::cell::Cell;

use crate::erased::AnyDevice;
use crate::{Context, Error, HostTensor, KvBlock, KvCache, Result, StateCache, Tensor, TensorSpec};

#[derive(Default)]
pub(crate) struct Door {
    pub(crate) bytes_to_host: Cell<u64>,
    pub(crate) bytes_to_device: Cell<u64>,
    /// Shut while a step is recorded: a replay would not repeat a transfer.
    pub(crate) shut: Cell<bool>,
}

impl Context {
    /// Copies a tensor to the device, and counts it.
    pub fn upload(&self, tensor: &HostTensor) -> Result<Tensor> {
        let tensor = self.upload_uncounted(tensor)?;
        self.count_to_device(tensor.size_in_bytes());
        Ok(tensor)
    }

    /// Copies a tensor to the host, and counts its [`Tensor::size_in_bytes`].
    pub fn download(&self, tensor: &Tensor) -> Result<HostTensor> {
        self.count_to_host(tensor.size_in_bytes());
        self.download_uncounted(tensor)
    }

    /// The device, for a transfer.
    pub(crate) fn door(&self) -> Result<&dyn AnyDevice> {
        if self.0.door.shut.get() {
            return Err(Error::device("it moves data between host and device, which only a `StepInput` may"));
        }
        self.device()
    }

    pub(crate) fn bytes_to_host(&self) -> u64 {
        self.0.door.bytes_to_host.get()
    }

    pub(crate) fn count_to_device(&self, bytes: u64) {
        self.0.door.bytes_to_device.update(|total| total + bytes);
    }

    pub(crate) fn count_to_host(&self, bytes: u64) {
        self.0.door.bytes_to_host.update(|total| total + bytes);
    }

    pub(crate) fn upload_uncounted(&self, tensor: &HostTensor) -> Result<Tensor> {
        Ok(TensorSpec::of(tensor.shape(), tensor.dtype()).tensor(self, self.waiting(|| self.door()?.upload(tensor))?))
    }

    pub(crate) fn download_uncounted(&self, tensor: &Tensor) -> Result<HostTensor> {
        self.check_owner(tensor.owner)?;
        let host = self.waiting(|| self.door()?.download(tensor.stored(), tensor.shape))?;
        if TensorSpec::of(host.shape(), host.dtype()) != TensorSpec::of(tensor.shape, tensor.dtype) {
            return Err(Error::device(format!("the device returned {host:?} for the tensor {tensor:?}")));
        }
        Ok(host)
    }

    pub(crate) fn read_kv_uncounted(&self, cache: &KvCache, block: usize) -> Result<KvBlock> {
        self.check_block(cache, block)?;
        let data = self.waiting(|| self.door()?.read_kv(&**cache.0.storage.borrow(), block))?;
        check_block_len(cache, &data).map_err(Error::device)?;
        Ok(data)
    }

    pub(crate) fn write_kv_uncounted(&self, cache: &KvCache, block: usize, data: &KvBlock) -> Result<()> {
        self.check_block(cache, block)?;
        check_block_len(cache, data).map_err(Error::input)?;
        self.waiting(|| self.door()?.write_kv(&mut **cache.0.storage.borrow_mut(), block, data))
    }

    pub(crate) fn read_state_uncounted(&self, cache: &StateCache, slot: u32) -> Result<Vec<f32>> {
        self.check_slot(cache, slot)?;
        let values = self.waiting(|| cache.0.storage.borrow().read(slot as usize))?;
        check_slot_len(cache, &values).map_err(Error::device)?;
        Ok(values)
    }

    pub(crate) fn write_state_uncounted(&self, cache: &StateCache, slot: u32, values: &[f32]) -> Result<()> {
        self.check_slot(cache, slot)?;
        check_slot_len(cache, values).map_err(Error::input)?;
        self.waiting(|| cache.0.storage.borrow_mut().write(slot as usize, values))
    }

    fn check_slot(&self, cache: &StateCache, slot: u32) -> Result<()> {
        self.check_owner(cache.0.owner)?;
        if slot as usize >= cache.layout().slots {
            return Err(Error::input(format!("{cache:?} has no slot {slot}")));
        }
        self.door().map(drop)
    }

    fn check_block(&self, cache: &KvCache, block: usize) -> Result<()> {
        self.check_owner(cache.0.owner)?;
        if block < cache.layout().blocks {
            Ok(())
        } else {
            Err(Error::input(format!("{cache:?} has no block {block}")))
        }
    }
}

fn check_block_len(cache: &KvCache, data: &KvBlock) -> Result<(), String> {
    let (expected, keys, values) = (cache.layout().block_len(), data.keys.len(), data.values.len());
    if keys == expected && values == expected {
        return Ok(());
    }
    Err(format!("a block of {cache:?} has {expected} elements of keys and of values, found {keys} and {values}"))
}

fn check_slot_len(cache: &StateCache, values: &[f32]) -> Result<(), String> {
    let (expected, found) = (cache.layout().shape.elements(), values.len());
    if found == expected { Ok(()) } else { Err(format!("a slot of {cache:?} has {expected} elements, found {found}")) }
}
