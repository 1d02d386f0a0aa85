//! One layer's paged cache of keys and values.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use crate::context::ContextId;
use crate::monitor::Held;
use crate::{DType, Error, Result, Step};

/// The logical size of a cache. Slot `s` is row `s % block_size` of block `s / block_size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct KvLayout {
    /// Blocks in the pool.
    pub blocks: usize,
    /// Tokens in a block: the device's own choice.
    pub block_size: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Features in a head.
    pub head_dim: usize,
    /// The type of its keys and values: the device's own, or `f32` if the device offers that and the model asks.
    pub dtype: DType,
}

impl KvLayout {
    /// Elements in one token's key, and in its value.
    #[inline]
    pub fn width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Elements in one block's keys, and in its values.
    #[inline]
    pub fn block_len(&self) -> usize {
        self.block_size * self.width()
    }

    /// The size of one block's keys and values.
    pub fn block_bytes(&self) -> u64 {
        (2 * self.block_len() * self.dtype.size()) as u64
    }
}

/// One block on the host, in logical order: keys and values are each `[block_size, kv_heads * head_dim]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct KvBlock {
    /// The keys.
    pub keys: Vec<f32>,
    /// The values.
    pub values: Vec<f32>,
}

impl KvBlock {
    /// A block of these keys and values.
    pub fn new(keys: Vec<f32>, values: Vec<f32>) -> Self {
        Self { keys, values }
    }

    /// A block of `layout` with every element equal to `value`.
    pub fn filled(layout: &KvLayout, value: f32) -> Self {
        Self::new(vec![value; layout.block_len()], vec![value; layout.block_len()])
    }
}

/// One layer's cache on a device. Only this and a [`StateCache`](crate::StateCache) may be changed by an op.
pub struct KvCache(pub(crate) Rc<KvState>);

pub(crate) struct KvState {
    pub(crate) owner: ContextId,
    pub(crate) id: u64,
    pub(crate) layout: KvLayout,
    pub(crate) group: usize,
    pub(crate) storage: Held<RefCell<Box<dyn Any>>>,
}

impl KvCache {
    /// Its logical size.
    #[inline]
    pub fn layout(&self) -> &KvLayout {
        &self.0.layout
    }

    /// Which of a step's block tables and slot mappings address it. Layers that are alike share a group.
    #[inline]
    pub fn group(&self) -> usize {
        self.0.group
    }

    /// Checks that `step` addresses this cache and stays inside it. For an op's validation.
    #[inline]
    pub fn check_step(&self, step: &Step) -> Result<()> {
        let layout = self.layout();
        match step.max_block(self.group()) {
            Some(block) if (block as usize) < layout.blocks && step.block_size() == layout.block_size => Ok(()),
            Some(block) => Err(Error::input(format!(
                "the step names block {block} in blocks of {} tokens, but the cache has {} blocks of {}",
                step.block_size(),
                layout.blocks,
                layout.block_size
            ))),
            None => Err(Error::input(format!("the step has no block tables for KV group {}", self.group()))),
        }
    }

    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }
}

impl fmt::Debug for KvCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let KvLayout { blocks, block_size, kv_heads, head_dim, .. } = self.layout();
        write!(f, "kv[{blocks}, {block_size}, {kv_heads}, {head_dim}]")
    }
}
