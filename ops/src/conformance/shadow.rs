//! A checker's own copy of the caches.

use std::collections::{BTreeMap, HashMap};

use super::state::ShadowState;
use crate::{Context, DType, KvBlock, KvCache, Result};

/// What each cache should hold, written by the references alone. A check that read the device's cache instead would
/// take a bad write for the truth.
///
/// A slot that no reference has written holds NaN here, and is not compared.
#[derive(Default)]
pub struct ShadowKv {
    blocks: HashMap<(u64, usize), KvBlock>,
    /// The writes of the call being checked.
    pub(crate) journal: Vec<Write>,
    pub(crate) state: ShadowState,
    /// Takes each block from the device when it is first read, for a check that has not seen the earlier writes.
    pub(crate) starts_as_device: bool,
}

pub(crate) struct Write {
    pub(crate) cache: KvCache,
    pub(crate) block: usize,
    pub(crate) before: Option<KvBlock>,
}

impl ShadowKv {
    pub(crate) fn adopt(&mut self, context: &Context, cache: &KvCache, block: usize) -> Result<()> {
        if self.starts_as_device && self.get(cache, block).is_none() {
            self.blocks.insert((cache.0.id, block), context.read_kv_uncounted(cache, block)?);
        }
        Ok(())
    }

    pub(super) fn get(&self, cache: &KvCache, block: usize) -> Option<&KvBlock> {
        self.blocks.get(&(cache.0.id, block))
    }

    pub(crate) fn read(&self, cache: &KvCache, block: usize) -> KvBlock {
        self.get(cache, block).cloned().unwrap_or_else(|| KvBlock::filled(cache.layout(), f32::NAN))
    }

    pub(super) fn before_the_call(&self, cache: &KvCache, block: usize) -> KvBlock {
        match self.journal.iter().find(|write| write.cache.0.id == cache.0.id && write.block == block) {
            Some(write) => write.before.clone().unwrap_or_else(|| KvBlock::filled(cache.layout(), f32::NAN)),
            None => self.read(cache, block),
        }
    }

    /// The caches that the call wrote to.
    pub(super) fn written(&self) -> impl Iterator<Item = &KvCache> {
        self.journal.iter().map(|write| (write.cache.0.id, &write.cache)).collect::<BTreeMap<_, _>>().into_values()
    }

    /// Takes back the call's writes.
    pub(crate) fn undo(&mut self) {
        self.state.undo();
        for Write { cache, block, before } in self.journal.drain(..).rev() {
            match before {
                Some(before) => self.blocks.insert((cache.0.id, block), before),
                None => self.blocks.remove(&(cache.0.id, block)),
            };
        }
    }

    /// Stores `data` as a cache of `dtype` would.
    pub(crate) fn write(&mut self, cache: &KvCache, block: usize, mut data: KvBlock, dtype: DType) {
        data.keys.iter_mut().chain(&mut data.values).for_each(|value| *value = dtype.round(*value));
        let before = self.blocks.insert((cache.0.id, block), data);
        self.journal.push(Write { cache: cache.share(), block, before });
    }
}
