//! The memory of sequences: KV blocks and state slots that are forked, extended, truncated and freed.
//!
//! It only hands out numbers, and knows no device.

mod pool;
mod prefix;

use std::collections::VecDeque;

use opsel_ops::{BlockTable, Sequence, StateSlots};
use serde::{Deserialize, Serialize};

use pool::Pool;
pub(super) use prefix::{Key, Prefix};
use prefix::{NodeId, PrefixIndex};

/// How a group of layers pages its keys and values.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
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

    /// The first block that a query at `position` sees.
    fn first_visible(self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / self.block_size)
    }
}

/// The sizes of the pools.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Layout {
    pub block_size: usize,
    /// Layers with the same window share a group, and so a block table: its paging, and the blocks of its pool.
    pub groups: Vec<(Paging, usize)>,
    /// Two for each sequence that may run, or none for a model without state.
    pub state_slots: usize,
}

impl Layout {
    /// The length of the longest sequence that fits, which is `positions` at most.
    pub fn longest(&self, positions: usize) -> usize {
        let too_small = self.groups.iter().filter(|(paging, blocks)| paging.peak_blocks(positions, 1) > *blocks);
        too_small.map(|(_, blocks)| blocks * self.block_size).fold(positions, usize::min)
    }
}

/// What one sequence holds.
#[derive(Debug)]
pub(super) struct Held {
    len: usize,
    /// For each group, the logical index of its first block, and its blocks.
    tables: Vec<(usize, VecDeque<u32>)>,
    /// The slot with its state after `len` tokens.
    state: Option<u32>,
    /// The slot that the step under way writes.
    next_state: Option<u32>,
    /// Its last full block in the prefix index.
    tip: Prefix,
    /// The lengths at which its state is kept for others.
    snapshots: [usize; 2],
}

impl Held {
    /// The tokens that it has fed.
    pub fn len(&self) -> usize {
        self.len
    }
}

/// What the prefix index knows of some tokens.
pub(super) struct Match {
    root: Prefix,
    /// The nodes of their leading blocks.
    nodes: Vec<NodeId>,
    /// How many of those a sequence can start after.
    reusable: usize,
    /// The full blocks among the tokens.
    blocks: usize,
    /// The first of these that it does not know.
    pub unknown: Option<Key>,
}

/// A block of a group, or a state slot.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Place {
    Block { group: usize, block: u32 },
    Slot(u32),
}

pub(super) struct Memory {
    block_size: usize,
    pagings: Vec<Paging>,
    /// One for each group, and then that of the state slots.
    pools: Vec<Pool>,
    index: PrefixIndex,
    reuses: bool,
}

impl Memory {
    pub fn new(layout: &Layout, reuses: bool) -> Self {
        let sizes = layout.groups.iter().map(|&(_, blocks)| blocks).chain([layout.state_slots]);
        let (pagings, pools) =
            (layout.groups.iter().map(|&(paging, _)| paging).collect(), sizes.map(Pool::new).collect());
        Self { block_size: layout.block_size, pagings, pools, index: PrefixIndex::default(), reuses }
    }

    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// Finds the longest start of `tokens` that needs no computing: every block that a query after it sees must still be
    /// there, and so must the state at its end.
    pub fn find(&self, root: Prefix, tokens: &[u32]) -> Match {
        let blocks = if self.reuses { tokens.len() / self.block_size } else { 0 };
        let mut found = Match { root: root.clone(), nodes: Vec::new(), reusable: 0, blocks, unknown: None };
        // In each group, the first block after the last gap.
        let (mut tip, mut whole_from) = (root, vec![0; self.pagings.len()]);
        for (count, tokens) in (1..=blocks).zip(tokens.chunks(self.block_size)) {
            let key = Key { after: tip, tokens: tokens.into() };
            let Some(node) = self.index.find(&key) else { return Match { unknown: Some(key), ..found } };
            let mut is_whole = !self.has_state() || self.index.unit(node, self.state_pool()).is_some();
            for (group, paging) in self.pagings.iter().enumerate() {
                if self.index.unit(node, group).is_none() {
                    whole_from[group] = count;
                }
                is_whole &= whole_from[group] <= paging.first_visible(count * self.block_size);
            }
            found.nodes.push(node);
            (found.reusable, tip) = (if is_whole { count } else { found.reusable }, Prefix::Node(node));
        }
        found
    }

    /// Starts a sequence that shares what `found` can reuse.
    pub fn fork(&mut self, found: Match) -> Held {
        let (nodes, len) = (&found.nodes[..found.reusable], found.reusable * self.block_size);
        let tip = nodes.last().map_or(found.root, |&node| Prefix::Node(node));
        self.index.retain(&tip);
        let state_pool = self.state_pool();
        let mut share =
            |node: &NodeId, pool: usize| self.index.unit(*node, pool).inspect(|&it| self.pools[pool].share(it));
        let table = |(group, paging): (usize, &Paging)| {
            let first = paging.first_visible(len);
            (first, nodes[first..].iter().filter_map(|node| share(node, group)).collect())
        };
        let tables = self.pagings.iter().enumerate().map(table).collect();
        let state = nodes.last().and_then(|node| share(node, state_pool));
        // Where it parts from the sequences before it, and where its own tokens end, others are likely to start.
        let snapshots = [found.nodes.len(), found.blocks].map(|blocks| blocks * self.block_size);
        Held { len, tables, state, next_state: None, tip, snapshots: if self.has_state() { snapshots } else { [0; 2] } }
    }

    /// Whether the pools could take `held` to `len` tokens, in chunks of `chunk`, without preempting anyone.
    pub fn has_room(&self, held: &Held, len: usize, chunk: usize) -> bool {
        let mut groups = self.pagings.iter().zip(&self.pools).zip(&held.tables);
        groups.all(|((paging, pool), (_, blocks))| {
            paging.peak_blocks(len, chunk).min(pool.capacity()) <= blocks.len() + pool.available()
        })
    }

    /// The furthest that one step may take `held`, even with the pools to itself.
    pub fn reach(&self, held: &Held) -> usize {
        let of_group =
            |(paging, pool): (&Paging, &Pool)| (paging.first_visible(held.len) + pool.capacity()) * self.block_size;
        let snapshots = held.snapshots.into_iter().filter(|&len| len > held.len);
        self.pagings.iter().zip(&self.pools).map(of_group).chain(snapshots).min().unwrap_or(usize::MAX)
    }

    /// The block that `held` will complete next, if the first `end` of its `tokens` fill it.
    pub fn next_key(&self, held: &Held, tokens: &[u32], end: usize) -> Option<Key> {
        let start = held.len / self.block_size * self.block_size;
        let tokens = tokens[..end].get(start..start + self.block_size).filter(|_| self.reuses)?;
        Some(Key { after: held.tip.clone(), tokens: tokens.into() })
    }

    /// Gives back the blocks that have left a window, and takes what a step to `end` needs, unless the pools lack it.
    /// With `may_undo` the step leaves the state as it is, and writes another slot.
    #[must_use]
    pub fn extend(&mut self, held: &mut Held, end: usize, may_undo: bool) -> bool {
        let (needed, mut fits) = (end.div_ceil(self.block_size), true);
        for ((paging, pool), (first, blocks)) in self.pagings.iter().zip(&mut self.pools).zip(&mut held.tables) {
            let behind = paging.first_visible(held.len) - *first;
            blocks.drain(..behind).for_each(|block| pool.release(block));
            *first += behind;
            fits &= needed <= *first + blocks.len() + pool.available();
        }
        if !fits {
            return false;
        }
        for (group, (first, blocks)) in held.tables.iter_mut().enumerate() {
            blocks.extend((*first + blocks.len()..needed).filter_map(|_| self.take(group)));
        }
        if self.has_state() {
            let own = held.state.filter(|&slot| !may_undo && self.pools[self.state_pool()].is_private(slot));
            held.next_state = own.or_else(|| self.take(self.state_pool()));
        }
        true
    }

    /// The share of a step in which an extended sequence feeds `tokens`.
    pub fn address(&self, held: &Held, tokens: Vec<u32>) -> Sequence {
        let table = |(first, blocks): &(usize, VecDeque<u32>)| {
            let (front, back) = blocks.as_slices();
            BlockTable::new(*first, [front, back].concat())
        };
        let sequence = Sequence::new(tokens, held.len).with_block_tables(held.tables.iter().map(table).collect());
        match held.next_state {
            Some(to) => sequence.with_state(StateSlots { from: held.state, to }),
            None => sequence,
        }
    }

    /// Ends a step that fed `held` up to `end`, of which only `right` is to stay, and offers its full blocks to others.
    /// A state cannot be cut short, so with one the whole step is taken back.
    pub fn truncate(&mut self, held: &mut Held, right: &[u32], end: usize) {
        let (start, state_pool) = (held.len, self.state_pool());
        held.len = if right.len() < end && self.has_state() { start } else { right.len() };
        if held.len == end {
            std::mem::swap(&mut held.state, &mut held.next_state);
        }
        if let Some(other) = held.next_state.take().filter(|&other| Some(other) != held.state) {
            self.pools[state_pool].release(other);
        }
        let kept = held.len.div_ceil(self.block_size);
        for (pool, (first, blocks)) in self.pools.iter_mut().zip(&mut held.tables) {
            blocks.drain(kept - *first..).for_each(|block| pool.release(block));
        }
        for logical in (start / self.block_size..held.len / self.block_size).filter(|_| self.reuses) {
            let key =
                Key { after: held.tip.clone(), tokens: right[logical * self.block_size..][..self.block_size].into() };
            let node = self.index.descend(key, self.pools.len());
            held.tip = Prefix::Node(node);
            let blocks = held.tables.iter().map(|(first, blocks)| blocks[logical - first]);
            let state = held.state.filter(|_| held.snapshots.contains(&end) && (logical + 1) * self.block_size == end);
            for (pool, unit) in blocks.chain(state).enumerate() {
                if self.index.attach(node, pool, unit) {
                    self.pools[pool].set_node(unit, Some(node));
                }
            }
        }
    }

    /// Ends a sequence. Its full blocks stay for reuse until their room is needed, and its last ones leave first.
    pub fn free(&mut self, held: Held) {
        self.units(&held).for_each(|(pool, unit)| self.pools[pool].release(unit));
        self.index.release(&held.tip);
    }

    /// Ends a sequence whose numbers are not finite. Returns the places that were its alone, which nobody will reuse and
    /// the caller must clear.
    pub fn discard(&mut self, held: Held) -> Vec<Place> {
        let own: Vec<_> = self.units(&held).filter(|&(pool, unit)| !self.pools[pool].is_shared(unit)).collect();
        for &(pool, unit) in &own {
            self.pools[pool].set_node(unit, None).into_iter().for_each(|node| self.index.detach(node, pool));
        }
        self.free(held);
        let place = |(group, unit)| {
            if group < self.pagings.len() { Place::Block { group, block: unit } } else { Place::Slot(unit) }
        };
        own.into_iter().map(place).collect()
    }

    /// The KV blocks that are used, cached, and there in all.
    pub fn blocks(&self) -> [usize; 3] {
        [Pool::used, Pool::cached, Pool::capacity].map(|count| self.pools[..self.state_pool()].iter().map(count).sum())
    }

    pub fn peak_blocks(&self) -> usize {
        self.pools[..self.state_pool()].iter().map(Pool::peak).sum()
    }

    /// Whether nothing is held, as it must be when no sequence is left.
    #[cfg(test)]
    pub fn has_no_leftovers(&self) -> bool {
        self.pools.iter().all(|pool| pool.used() == 0) && self.index.has_no_leftovers()
    }

    fn state_pool(&self) -> usize {
        self.pagings.len()
    }

    fn has_state(&self) -> bool {
        self.pools[self.state_pool()].capacity() > 0
    }

    fn take(&mut self, pool: usize) -> Option<u32> {
        let (unit, evicted) = self.pools[pool].take()?;
        evicted.into_iter().for_each(|node| self.index.detach(node, pool));
        Some(unit)
    }

    /// Each unit of `held` with its pool, the last blocks first.
    fn units<'h>(&self, held: &'h Held) -> impl Iterator<Item = (usize, u32)> + use<'h> {
        let blocks = held
            .tables
            .iter()
            .enumerate()
            .flat_map(|(group, (_, blocks))| blocks.iter().rev().map(move |&it| (group, it)));
        let (pool, next) = (self.state_pool(), held.next_state.filter(|&next| Some(next) != held.state));
        blocks.chain(held.state.into_iter().chain(next).map(move |slot| (pool, slot)))
    }
}
