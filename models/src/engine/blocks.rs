//! The KV block allocator, and each sequence's table of blocks.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

/// Hands out the lowest free block, so a device that commits memory lazily commits only the peak in use.
#[derive(Debug)]
pub(super) struct BlockPool {
    capacity: u32,
    /// Blocks from here on have never been used. Lowest-first makes this the peak as well.
    untouched: u32,
    returned: BinaryHeap<Reverse<u32>>,
}

impl BlockPool {
    pub fn new(capacity: u32) -> Self {
        Self { capacity, untouched: 0, returned: BinaryHeap::new() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// The most blocks that were ever in use at once.
    pub fn peak(&self) -> usize {
        self.untouched as usize
    }

    /// Takes every block back. The tables that held them must be dropped.
    pub fn reset(&mut self) {
        self.returned = (0..self.untouched).map(Reverse).collect();
    }

    fn take(&mut self) -> Option<u32> {
        if let Some(Reverse(block)) = self.returned.pop() {
            return Some(block);
        }
        (self.untouched < self.capacity).then(|| {
            self.untouched += 1;
            self.untouched - 1
        })
    }

    fn give_back(&mut self, blocks: impl Iterator<Item = u32>) {
        self.returned.extend(blocks.map(Reverse));
    }
}

/// How a group of layers pages its keys and values.
#[derive(Clone, Copy, Debug)]
pub(super) struct Paging {
    pub block_size: usize,
    pub window: Option<usize>,
}

impl Paging {
    /// The most blocks that a sequence holds while `len` tokens are fed, at most `chunk` of them a step.
    pub fn peak_blocks(self, len: usize, chunk: usize) -> usize {
        let whole = len.div_ceil(self.block_size);
        // A step needs its own tokens and the `window - 1` before them, and the first of those may end a block.
        let span = |window: usize| (window.saturating_add(chunk) - 2).div_ceil(self.block_size).saturating_add(1);
        self.window.map_or(whole, |window| whole.min(span(window)))
    }
}

/// The blocks that a sequence holds: those of its logical blocks `first..first + blocks.len()`.
#[derive(Debug, Default)]
pub(super) struct HeldBlocks {
    first: usize,
    blocks: VecDeque<u32>,
}

impl HeldBlocks {
    pub fn first(&self) -> usize {
        self.first
    }

    pub fn blocks(&self) -> impl ExactSizeIterator<Item = u32> {
        self.blocks.iter().copied()
    }

    /// Returns the blocks that no query from `position` on can see.
    pub fn slide_to(&mut self, position: usize, paging: Paging, pool: &mut BlockPool) {
        let Some(window) = paging.window else { return };
        let first_visible = (position + 1).saturating_sub(window) / paging.block_size;
        let behind = first_visible.saturating_sub(self.first).min(self.blocks.len());
        pool.give_back(self.blocks.drain(..behind));
        self.first += behind;
    }

    /// Takes blocks until every position below `len` has one. False if the pool ran out.
    #[must_use]
    pub fn grow_to(&mut self, len: usize, paging: Paging, pool: &mut BlockPool) -> bool {
        while (self.first + self.blocks.len()) * paging.block_size < len {
            match pool.take() {
                Some(block) => self.blocks.push_back(block),
                None => return false,
            }
        }
        true
    }

    pub fn release(self, pool: &mut BlockPool) {
        pool.give_back(self.blocks.into_iter());
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const SEQUENCES: usize = 4;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        /// An action feeds some tokens to one sequence, or with 0 ends it.
        #[test]
        fn no_block_is_leaked_or_held_twice(
            block_size in 1..20_usize,
            window in proptest::option::of(1..50_usize),
            capacity in 0..60_u32,
            actions in proptest::collection::vec((0..SEQUENCES, 0..24_usize), 0..200),
        ) {
            let paging = Paging { block_size, window };
            let mut pool = BlockPool::new(capacity);
            let mut sequences: [(usize, HeldBlocks); SEQUENCES] = Default::default();
            let mut peak = 0;
            for (sequence, tokens) in actions {
                let (len, held) = &mut sequences[sequence];
                held.slide_to(*len, paging, &mut pool);
                if tokens == 0 {
                    std::mem::take(&mut sequences[sequence]).1.release(&mut pool);
                } else if held.grow_to(*len + tokens, paging, &mut pool) {
                    *len += tokens;
                } else {
                    prop_assert_eq!(sequences.iter().map(|(_, held)| held.blocks.len()).sum::<usize>(), pool.capacity());
                }

                let mut all: Vec<u32> = sequences.iter().flat_map(|(_, held)| held.blocks()).collect();
                peak = peak.max(all.len());
                prop_assert_eq!(pool.peak(), peak);
                all.extend(pool.returned.iter().map(|block| block.0).chain(pool.untouched..capacity));
                all.sort_unstable();
                prop_assert_eq!(all, (0..capacity).collect::<Vec<_>>());
            }
        }

        #[test]
        fn a_sequence_holds_just_what_it_sees_and_never_more_than_was_planned(
            block_size in 1..20_usize,
            window in proptest::option::of(1..50_usize),
            steps in proptest::collection::vec(1..24_usize, 1..100),
        ) {
            let paging = Paging { block_size, window };
            let planned = paging.peak_blocks(steps.iter().sum(), *steps.iter().max().unwrap());
            let mut pool = BlockPool::new(planned as u32);
            let (mut len, mut held) = (0, HeldBlocks::default());
            for tokens in steps {
                held.slide_to(len, paging, &mut pool);
                prop_assert!(held.grow_to(len + tokens, paging, &mut pool));
                let seen = |&key: &usize| key >= len || window.is_none_or(|window| len - key < window);
                let needed: BTreeSet<usize> = (0..len + tokens).filter(seen).map(|key| key / block_size).collect();
                prop_assert_eq!(needed, (held.first..held.first + held.blocks.len()).collect::<BTreeSet<_>>());
                len += tokens;
            }
        }
    }

    #[test]
    fn the_lowest_free_block_goes_out_first() {
        let mut pool = BlockPool::new(5);
        assert_eq!([pool.take(), pool.take(), pool.take()], [Some(0), Some(1), Some(2)]);
        pool.give_back([2, 0].into_iter());
        assert_eq!([pool.take(), pool.take(), pool.take()], [Some(0), Some(2), Some(3)]);
    }
}
