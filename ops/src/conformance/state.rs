//! State under a check: dirty slots for cases, a checker's own copy, and the comparison with it.

use std::collections::{BTreeMap, HashMap};

use rand::seq::SliceRandom;

use super::compare::largest_magnitude;
use super::paging::POISON;
use super::{Deviation, Trial};
use crate::{Context, Result, Sequence, Shape, StateCache, StateSlots, Step};

/// What each slot should hold, written by the references alone. A slot that none has written is not compared.
#[derive(Default)]
pub(crate) struct ShadowState {
    slots: HashMap<(u64, u32), Vec<f32>>,
    /// The writes of the call being checked, each with what its slot held before.
    pub(crate) journal: Vec<(StateCache, u32, Option<Vec<f32>>)>,
}

impl ShadowState {
    pub(crate) fn get(&self, cache: &StateCache, slot: u32) -> Option<&Vec<f32>> {
        self.slots.get(&(cache.0.id, slot))
    }

    /// Takes a slot that it does not know from the device.
    pub(crate) fn adopt(&mut self, context: &Context, cache: &StateCache, slot: u32) -> Result<()> {
        if self.get(cache, slot).is_none() {
            self.slots.insert((cache.0.id, slot), context.read_state_uncounted(cache, slot)?);
        }
        Ok(())
    }

    pub(crate) fn write(&mut self, cache: &StateCache, slot: u32, values: Vec<f32>) {
        let before = self.slots.insert((cache.0.id, slot), values);
        self.journal.push((cache.share(), slot, before));
    }

    pub(super) fn before_the_call(&self, cache: &StateCache, slot: u32) -> Option<&Vec<f32>> {
        let write = self.journal.iter().find(|(written, at, _)| written.0.id == cache.0.id && *at == slot);
        write.map_or_else(|| self.get(cache, slot), |(.., before)| before.as_ref())
    }

    /// The caches that the call wrote to.
    pub(super) fn written(&self) -> impl Iterator<Item = &StateCache> {
        self.journal.iter().map(|(cache, ..)| (cache.0.id, cache)).collect::<BTreeMap<_, _>>().into_values()
    }

    /// Takes back the call's writes.
    pub(super) fn undo(&mut self) {
        for (cache, slot, before) in self.journal.drain(..).rev() {
            match before {
                Some(before) => self.slots.insert((cache.0.id, slot), before),
                None => self.slots.remove(&(cache.0.id, slot)),
            };
        }
    }

    /// Compares every known slot of `cache`, since a stray write can land in any.
    pub(super) fn compare(&self, context: &Context, cache: &StateCache, worst: &mut Deviation) -> Result<()> {
        let cols = cache.layout().shape.cols();
        for slot in 0..cache.layout().slots as u32 {
            let Some(expected) = self.get(cache, slot) else { continue };
            let found = context.read_state_uncounted(cache, slot)?;
            for (row, (expected, found)) in expected.chunks(cols).zip(found.chunks(cols)).enumerate() {
                let place = |col| format!("state element [{row}, {col}] of slot {slot}");
                worst.take_worst_of_row(expected, found, largest_magnitude(expected), place);
            }
        }
        Ok(())
    }
}

impl Trial<'_> {
    /// A cache of states of this shape, and a step over it of sequences given as their first position and number of
    /// tokens.
    ///
    /// A sequence at position 0 starts in a slot full of poison. The others have random states of deviation 1, which
    /// every second one must leave as they are, for it ends in another slot. Two slots belong to nobody.
    pub fn state_step(&mut self, shape: Shape, spans: &[(usize, usize)]) -> Result<(StateCache, Step)> {
        let is_fork = |index: usize| spans[index].0 > 0 && (index + self.round()) % 2 == 1;
        let forks: Vec<_> = (0..spans.len()).map(is_fork).collect();
        let slots = spans.len() + forks.iter().filter(|&&is_fork| is_fork).count() + 2;
        let (cache, mut order) = (self.context.state_cache(slots, shape)?, Vec::from_iter(0..slots as u32));
        order.shuffle(&mut self.rng);

        let (mut sequences, mut spare) = (Vec::new(), order[spans.len()..].iter().copied());
        for ((&(first, len), &own), is_fork) in spans.iter().zip(&order).zip(forks) {
            let to = is_fork.then(|| spare.next()).flatten().unwrap_or(own);
            let slots = StateSlots { from: (first > 0).then_some(own), to };
            sequences.push(Sequence::new(vec![0; len], first).with_state(slots));
        }
        // The activations' type holds these exactly, as it holds the inputs that a convolution keeps.
        let dtype = self.activation_dtype();
        for slot in order {
            let values = match sequences.iter().any(|sequence| sequence.state().from == Some(slot)) {
                true => self.values(shape.elements(), 1.0).into_iter().map(|value| dtype.round(value)).collect(),
                false => vec![POISON; shape.elements()],
            };
            self.fill_slot(&cache, slot, values)?;
        }
        Ok((cache, Step::new(sequences, self.block_size())?))
    }

    pub(super) fn fill_slot(&mut self, cache: &StateCache, slot: u32, values: Vec<f32>) -> Result<()> {
        self.context.write_state_uncounted(cache, slot, &values)?;
        self.shadow.state.write(cache, slot, values);
        Ok(())
    }
}
