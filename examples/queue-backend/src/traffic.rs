//! The planted mistakes that remember earlier steps. They are right until sequences share, return or roll back.

use std::collections::{HashMap, HashSet};

use opsel::ops::{Sequence, Step};

/// What the device has noted since its caches were made, by KV group.
#[derive(Default)]
pub struct Traffic {
    /// Each slot that has been written.
    written: HashSet<(usize, usize)>,
    /// The slots and positions of the last step.
    last: HashMap<usize, Vec<(u32, u32)>>,
    /// The block table at each place of the batch.
    tables: HashMap<usize, Vec<Vec<f32>>>,
}

impl Traffic {
    /// Notes the step, and returns the one before it.
    fn note(&mut self, step: &Step, group: usize) -> Vec<(u32, u32)> {
        let slots = step.slot_mapping(group).iter().copied();
        self.written.extend(slots.clone().map(|slot| (group, slot as usize)));
        self.last.insert(group, slots.zip(step.positions().iter().copied()).collect()).unwrap_or_default()
    }

    /// The slots of [`Mistake::WritesSharedBlock`](crate::Mistake::WritesSharedBlock).
    pub fn restarted(&mut self, step: &Step, group: usize) -> Vec<f32> {
        let (last, size) = (self.note(step, group), step.block_size());
        let slots = |sequence: &Sequence| {
            let (table, positions) = (sequence.block_table(group).clone(), sequence.positions());
            let before = (positions.start > table.first() * size).then(|| table.slot(positions.start - 1, size));
            let joins = before.is_some_and(|slot| {
                self.written.contains(&(group, slot)) && last.iter().all(|&(written, _)| written as usize != slot)
            });
            let start = if joins { table.first() * size } else { positions.start };
            (start..start + positions.len()).map(move |position| table.slot(position, size) as f32)
        };
        step.sequences().iter().flat_map(slots).collect()
    }

    /// The slots of [`Mistake::NeverRollsBack`](crate::Mistake::NeverRollsBack). A row that is not to be stored gets the
    /// slot of its sequence's last row, which is written after it.
    pub fn appended(&mut self, step: &Step, group: usize) -> Vec<f32> {
        let (last, slots) = (self.note(step, group), step.slot_mapping(group));
        let rows = step.sequences().iter().flat_map(|sequence| sequence.rows().map(move |row| (sequence, row)));
        let slot = |(sequence, row): (&Sequence, usize)| {
            let is_stored = sequence.positions().start > 0 && last.contains(&(slots[row], step.positions()[row]));
            slots[if is_stored { sequence.rows().end - 1 } else { row }] as f32
        };
        rows.map(slot).collect()
    }

    /// The table of [`Mistake::KeyedByPlace`](crate::Mistake::KeyedByPlace), from the `right` one. Only the blocks that
    /// the step writes are brought up to date.
    pub fn by_place(&mut self, step: &Step, group: usize, right: Vec<f32>) -> Vec<f32> {
        let (kept, width) = (self.tables.entry(group).or_default(), right.len() / step.sequences().len());
        let begins = step.sequences().iter().any(|sequence| sequence.positions().start == 0);
        let is_new_batch = begins || kept.len() != step.sequences().len();
        kept.resize(step.sequences().len(), Vec::new());
        let rows = step.sequences().iter().zip(kept).zip(right.chunks(width)).flat_map(|((sequence, table), right)| {
            let from = if is_new_batch { 0 } else { sequence.positions().start / step.block_size() };
            table.resize(from, 0.0);
            table.extend(&right[from..]);
            table.clone()
        });
        rows.collect()
    }
}
