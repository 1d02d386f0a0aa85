//! Chooses how attention reads one sequence's keys, from its block table alone.

use std::ops::Range;

use opsel_ops::BlockTable;

use super::is_run;
use crate::mlx::{Mask, Selection};

/// The slots that a sequence's queries read, and which of them each one sees.
#[derive(Debug, PartialEq)]
pub(super) struct Visibility {
    pub slots: Selection<Vec<u32>>,
    pub mask: Mask<Vec<bool>>,
}

impl Visibility {
    /// For the queries at `positions`, each of which sees the positions that `visible` gives.
    pub fn new(
        table: &BlockTable,
        block_size: usize,
        positions: Range<usize>,
        visible: impl Fn(usize) -> Range<usize>,
    ) -> Self {
        let seen = visible(positions.start).start..positions.end;
        let slot = |position: usize| table.slot(position, block_size);
        let explicit = |width: usize, column: &dyn Fn(usize) -> usize| {
            let mut sees = vec![false; positions.len() * width];
            for (row, position) in sees.chunks_mut(width).zip(positions.clone()) {
                visible(position).for_each(|key| row[column(key)] = true);
            }
            Mask::Explicit(sees)
        };
        let mask_in_order = || match positions.len() {
            1 => Mask::All,
            _ if visible(positions.end - 1).start == seen.start => Mask::Causal,
            _ => explicit(seen.len(), &|key| key - seen.start),
        };

        let index = |position: usize| position / block_size - table.first();
        if is_run(&table.blocks()[index(seen.start)..=index(seen.end - 1)]) {
            return Self { slots: Selection::Run(slot(seen.start)..slot(seen.end - 1) + 1), mask: mask_in_order() };
        }

        // A window's blocks are reused in a ring, so they are out of order but close together. Attention does not
        // depend on the order of its keys, and masking the few slots between them costs less than copying all.
        let slots: Vec<_> = seen.clone().map(|position| slot(position) as u32).collect();
        let (low, high) = slots.iter().fold((u32::MAX, 0), |(low, high), &slot| (low.min(slot), high.max(slot)));
        let span = low as usize..high as usize + 1;
        if span.len() <= seen.len() + (seen.len() / 4).max(2 * block_size) {
            let mask = explicit(span.len(), &|key| slots[key - seen.start] as usize - span.start);
            return Self { slots: Selection::Run(span), mask };
        }
        Self { slots: Selection::Indices(slots), mask: mask_in_order() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In blocks of two tokens.
    fn of(first: usize, blocks: &[u32], positions: Range<usize>, window: usize) -> Visibility {
        let visible = |position: usize| (position + 1).saturating_sub(window)..position + 1;
        Visibility::new(&BlockTable::new(first, blocks.to_vec()), 2, positions, visible)
    }

    fn explicit(rows: &[&str]) -> Mask<Vec<bool>> {
        Mask::Explicit(rows.concat().chars().map(|mark| mark == 'x').collect())
    }

    #[test]
    fn contiguous_blocks_are_sliced_with_a_mask_only_where_the_window_cuts() {
        assert_eq!(of(0, &[5, 6, 7], 4..5, 99), Visibility { slots: Selection::Run(10..15), mask: Mask::All });
        assert_eq!(of(0, &[5, 6, 7], 4..5, 2), Visibility { slots: Selection::Run(13..15), mask: Mask::All });
        assert_eq!(of(0, &[5, 6, 7], 2..5, 5), Visibility { slots: Selection::Run(10..15), mask: Mask::Causal });
        let mask = explicit(&["xxx.", ".xxx"]);
        assert_eq!(of(0, &[5, 6, 7], 3..5, 3), Visibility { slots: Selection::Run(11..15), mask });
    }

    #[test]
    fn a_ring_of_blocks_is_sliced_with_its_stale_slots_masked() {
        assert_eq!(of(1, &[1, 2, 0], 6..7, 4), Visibility { slots: Selection::Run(0..6), mask: explicit(&["x..xxx"]) });
    }

    #[test]
    fn blocks_far_apart_are_gathered_in_order() {
        let slots = Selection::Indices(vec![80, 81, 6]);
        assert_eq!(of(0, &[40, 3], 1..3, 99), Visibility { slots, mask: Mask::Causal });
    }
}
