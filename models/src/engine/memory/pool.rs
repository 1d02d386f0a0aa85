//! A pool of KV blocks or of state slots, each counted by the sequences that hold it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::prefix::NodeId;

/// A unit is *used* while a sequence holds it, *cached* while only the prefix index knows it, and otherwise free.
#[derive(Debug)]
pub(super) struct Pool {
    capacity: usize,
    /// Those that have ever been used. Handing out the lowest first lets a device commit memory only as it is needed.
    units: Vec<Unit>,
    free: BinaryHeap<Reverse<u32>>,
    /// By when they were last used.
    cached: BTreeMap<u64, u32>,
    clock: u64,
    peak: usize,
}

#[derive(Debug, Default)]
struct Unit {
    holders: usize,
    node: Option<NodeId>,
    released_at: u64,
}

impl Pool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, units: Vec::new(), free: BinaryHeap::new(), cached: BTreeMap::new(), clock: 0, peak: 0 }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn used(&self) -> usize {
        self.units.len() - self.free.len() - self.cached.len()
    }

    pub fn cached(&self) -> usize {
        self.cached.len()
    }

    /// How many can be taken, if cached ones are given up.
    pub fn available(&self) -> usize {
        self.capacity - self.used()
    }

    /// The most that were ever used at once.
    pub fn peak(&self) -> usize {
        self.peak
    }

    /// Takes a free unit, or else the cached one that has gone unused for longest, with the node that has now lost it.
    pub fn take(&mut self) -> Option<(u32, Option<NodeId>)> {
        let unit = match self.free.pop() {
            Some(Reverse(unit)) => unit,
            None if self.units.len() < self.capacity => {
                self.units.push(Unit::default());
                self.units.len() as u32 - 1
            }
            None => self.cached.pop_first()?.1,
        };
        self.peak = self.peak.max(self.used());
        let before = std::mem::replace(&mut self.units[unit as usize], Unit { holders: 1, ..Unit::default() });
        Some((unit, before.node))
    }

    /// Adds a holder to a unit that is used or cached.
    pub fn share(&mut self, unit: u32) {
        let entry = &mut self.units[unit as usize];
        if entry.holders == 0 {
            self.cached.remove(&entry.released_at);
        }
        entry.holders += 1;
        self.peak = self.peak.max(self.used());
    }

    pub fn release(&mut self, unit: u32) {
        let entry = &mut self.units[unit as usize];
        entry.holders -= 1;
        match (entry.holders, entry.node) {
            (0, None) => self.free.push(Reverse(unit)),
            (0, Some(_)) => {
                (entry.released_at, self.clock) = (self.clock, self.clock + 1);
                self.cached.insert(entry.released_at, unit);
            }
            _ => {}
        }
    }

    /// Says which node of the prefix index knows a used unit, and returns the one that did.
    pub fn set_node(&mut self, unit: u32, node: Option<NodeId>) -> Option<NodeId> {
        std::mem::replace(&mut self.units[unit as usize].node, node)
    }

    pub fn is_shared(&self, unit: u32) -> bool {
        self.units[unit as usize].holders > 1
    }

    /// Whether its one holder may write over it.
    pub fn is_private(&self, unit: u32) -> bool {
        !self.is_shared(unit) && self.units[unit as usize].node.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_free_unit_goes_out_first_and_then_the_least_recently_used() {
        let mut pool = Pool::new(5);
        assert_eq!([(); 4].map(|()| pool.take().unwrap().0), [0, 1, 2, 3]);
        pool.set_node(1, Some(11));
        pool.set_node(3, Some(13));
        [1, 2, 3, 0].into_iter().for_each(|unit| pool.release(unit));
        pool.share(1);
        pool.release(1);
        let taken = [(); 6].map(|()| pool.take());
        assert_eq!(taken[..5], [(0, None), (2, None), (4, None), (3, Some(13)), (1, Some(11))].map(Some));
        assert_eq!((taken[5], pool.peak()), (None, 5));
    }
}
