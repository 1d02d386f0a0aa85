//! The fixed-size state that a recurrent layer keeps for each sequence.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use crate::context::{ContextId, unique_id};
use crate::monitor::Held;
use crate::{Context, Error, Result, Shape, Step};

/// The logical size of a [`StateCache`]. Its elements are `f32` on every device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateLayout {
    /// Slots in the pool.
    pub slots: usize,
    /// The shape of the state in one slot.
    pub shape: Shape,
}

impl StateLayout {
    /// The size of one slot.
    pub fn slot_bytes(&self) -> u64 {
        (self.shape.elements() * size_of::<f32>()) as u64
    }
}

/// Where a sequence's state is before a step, and where it goes. The same slots serve every recurrent layer.
///
/// The two are usually equal, so the state changes in place. When they differ, `from` must stay as it is: another
/// sequence shares it, or this one may return to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSlots {
    /// The slot to start from. With `None` the state starts as zeros, whatever `to` holds.
    pub from: Option<u32>,
    /// The slot that takes the state after the sequence's last row.
    pub to: u32,
}

/// A device's storage for one layer's slots, from [`Device::new_state`](crate::Device::new_state).
pub trait StateStore: Any {
    /// Copies one slot to the host, row by row.
    fn read(&self, slot: usize) -> Result<Vec<f32>>;

    /// Replaces one slot from the host.
    fn write(&mut self, slot: usize, values: &[f32]) -> Result<()>;
}

/// Slots in the host's memory, each allocated when it is first written.
pub struct HostState {
    len: usize,
    slots: Vec<Vec<f32>>,
}

impl HostState {
    /// Storage of this size.
    pub fn new(layout: &StateLayout) -> Self {
        Self { len: layout.shape.elements(), slots: vec![Vec::new(); layout.slots] }
    }

    /// Puts the state that each sequence of a validated step starts from into the slot that it ends in, and returns
    /// those slots, in the order of the sequences, for a kernel to update in place.
    pub fn begin(&mut self, step: &Step) -> Vec<&mut [f32]> {
        let moves = || step.sequences().iter().map(|sequence| sequence.state());
        for StateSlots { from, to } in moves() {
            let mut slot = std::mem::take(&mut self.slots[to as usize]);
            if from != Some(to) {
                slot.clear();
                slot.extend(from.iter().flat_map(|&from| &self.slots[from as usize]));
            }
            slot.resize(self.len, 0.0);
            self.slots[to as usize] = slot;
        }
        let mut unclaimed: Vec<_> = self.slots.iter_mut().map(|slot| &mut slot[..]).collect();
        moves().map(|slots| std::mem::take(&mut unclaimed[slots.to as usize])).collect()
    }
}

impl StateStore for HostState {
    fn read(&self, slot: usize) -> Result<Vec<f32>> {
        let mut values = self.slots[slot].clone();
        values.resize(self.len, 0.0);
        Ok(values)
    }

    fn write(&mut self, slot: usize, values: &[f32]) -> Result<()> {
        values.clone_into(&mut self.slots[slot]);
        Ok(())
    }
}

/// One recurrent layer's state for every sequence. It is to that layer what a [`KvCache`](crate::KvCache) is to attention.
pub struct StateCache(pub(crate) Rc<Slots>);

pub(crate) struct Slots {
    pub(crate) owner: ContextId,
    pub(crate) id: u64,
    layout: StateLayout,
    pub(crate) storage: Held<RefCell<Box<dyn StateStore>>>,
}

impl StateCache {
    /// Its logical size.
    #[inline]
    pub fn layout(&self) -> &StateLayout {
        &self.0.layout
    }

    /// Checks that `step` gives each sequence's slots and stays inside this cache. For an op's validation.
    #[inline]
    pub fn check_step(&self, step: &Step) -> Result<()> {
        match step.max_state_slot() {
            Some(slot) if (slot as usize) < self.layout().slots => Ok(()),
            Some(slot) => Err(Error::input(format!("the step names slot {slot}, which {self:?} does not have"))),
            None => Err(Error::input("the step has no state slots")),
        }
    }

    pub(crate) fn share(&self) -> Self {
        Self(self.0.clone())
    }
}

impl fmt::Debug for StateCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let StateLayout { slots, shape } = self.layout();
        write!(f, "state[{slots}, {}, {}]", shape.rows(), shape.cols())
    }
}

impl Context {
    /// Makes one recurrent layer's cache, of `slots` states of this shape.
    pub fn state_cache(&self, slots: usize, shape: Shape) -> Result<StateCache> {
        let layout = StateLayout { slots, shape };
        let elements = [shape.rows(), shape.cols()].into_iter().fold(slots, usize::saturating_mul);
        if elements == 0 || elements > isize::MAX as usize / 8 {
            return Err(Error::input(format!("a state cache cannot have {slots} slots of {shape}")));
        }
        let storage = Held::new(RefCell::new(self.upkeep(|| self.device()?.new_state(&layout))?));
        Ok(StateCache(Rc::new(Slots { owner: self.id(), id: unique_id(), layout, storage })))
    }
}
