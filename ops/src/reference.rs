//! The device that runs every op's reference, including ops that other crates add.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::{
    Device, DeviceInfo, DeviceOptions, GgmlType, HostTensor, HostWeight, KvBlock, KvLayout, Platform, Precision,
    Result, Shape, WeightRole,
};

/// The name of the device that runs the references, and of its one provider.
pub const REFERENCE_DEVICE: &str = "reference";

pub(crate) struct Reference {
    /// The weights that have been prepared, while a plan lists them.
    pub(crate) ledger: RefCell<Option<Vec<(HostWeight, WeightRole)>>>,
}

impl Device for Reference {
    const NAME: &'static str = REFERENCE_DEVICE;
    type Tensor = HostTensor;
    type Weight = ();
    type KvCache = (KvLayout, HashMap<usize, KvBlock>);

    fn open(_: &DeviceOptions) -> Result<Self> {
        Ok(Self { ledger: RefCell::default() })
    }

    fn info(&self) -> DeviceInfo {
        DeviceInfo::new(Platform::Hardware, "the ops' scalar references, on the host")
    }

    fn precision(&self) -> Precision {
        Precision::Full
    }

    fn upload(&self, tensor: &HostTensor) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn download(&self, tensor: &HostTensor, _: Shape) -> Result<HostTensor> {
        Ok(tensor.clone())
    }

    fn prepare_weight(&self, weight: &HostWeight, role: WeightRole) -> Result<()> {
        self.ledger.borrow_mut().iter_mut().for_each(|ledger| ledger.push((weight.clone(), role)));
        Ok(())
    }

    fn reads_ggml(&self, _: GgmlType) -> bool {
        true
    }

    fn new_kv(&self, layout: &KvLayout) -> Result<Self::KvCache> {
        Ok((*layout, HashMap::new()))
    }

    fn read_kv(&self, (layout, blocks): &Self::KvCache, block: usize) -> Result<KvBlock> {
        Ok(blocks.get(&block).cloned().unwrap_or_else(|| KvBlock::filled(layout, 0.0)))
    }

    fn write_kv(&self, (_, blocks): &mut Self::KvCache, block: usize, data: &KvBlock) -> Result<()> {
        blocks.insert(block, data.clone());
        Ok(())
    }
}

crate::register_device!(Reference);
