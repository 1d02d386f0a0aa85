//! The one host value that tells a forward pass what to work on.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::ops::Range;
use std::rc::Rc;

use crate::monitor::Held;
use crate::replay::AnyInput;
use crate::{Error, Result, StateSlots};

/// Where a sequence's tokens are in a cache. Blocks wholly behind a window may be gone from the front.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BlockTable {
    first: usize,
    blocks: Vec<u32>,
}

impl BlockTable {
    /// `blocks[i]` is the cache block that holds logical block `first + i` of the sequence.
    pub fn new(first: usize, blocks: Vec<u32>) -> Self {
        Self { first, blocks }
    }

    /// The logical index of the first block that is still held: it starts at position `first * block_size`.
    #[inline]
    pub fn first(&self) -> usize {
        self.first
    }

    /// The cache blocks that are held, in logical order.
    #[inline]
    pub fn blocks(&self) -> &[u32] {
        &self.blocks
    }

    /// The slot of `position`.
    ///
    /// # Panics
    /// When the table does not hold the position. It holds all that a validated call may read or write.
    #[inline]
    pub fn slot(&self, position: usize, block_size: usize) -> usize {
        self.blocks[position / block_size - self.first] as usize * block_size + position % block_size
    }
}

/// One sequence's share of a step: some tokens at consecutive positions.
#[derive(Clone, Debug)]
pub struct Sequence {
    tokens: Vec<u32>,
    first_position: usize,
    first_row: usize,
    block_tables: Vec<BlockTable>,
    state: Option<StateSlots>,
    /// How many of its last tokens need logits.
    logits: usize,
}

impl Sequence {
    /// `tokens`, of which the first stands at `first_position`.
    pub fn new(tokens: Vec<u32>, first_position: usize) -> Self {
        Self { tokens, first_position, first_row: 0, block_tables: Vec::new(), state: None, logits: 0 }
    }

    /// Sets its block table for each KV group.
    pub fn with_block_tables(self, block_tables: Vec<BlockTable>) -> Self {
        Self { block_tables, ..self }
    }

    /// Sets its slots in the caches of recurrent layers.
    pub fn with_state(self, state: StateSlots) -> Self {
        Self { state: Some(state), ..self }
    }

    /// Says whether its last token needs logits.
    pub fn with_logits(self, wants_logits: bool) -> Self {
        Self { logits: wants_logits.into(), ..self }
    }

    /// Asks for the logits of its last `count` tokens, or of all if it has fewer.
    pub fn with_last_logits(self, count: usize) -> Self {
        Self { logits: count.min(self.tokens.len()), ..self }
    }

    /// How many of its last tokens need logits.
    #[inline]
    pub fn logits(&self) -> usize {
        self.logits
    }

    /// Its rows in the step's activations.
    #[inline]
    pub fn rows(&self) -> Range<usize> {
        self.first_row..self.first_row + self.tokens.len()
    }

    /// The positions of those rows. The end is the sequence's length after this step.
    #[inline]
    pub fn positions(&self) -> Range<usize> {
        self.first_position..self.first_position + self.tokens.len()
    }

    /// Its block table for a KV group.
    ///
    /// # Panics
    /// When the step has no such group. It has the group of each cache in a validated call.
    #[inline]
    pub fn block_table(&self, group: usize) -> &BlockTable {
        &self.block_tables[group]
    }

    /// Its slots in the caches of recurrent layers.
    ///
    /// # Panics
    /// When the step has none. It has them in a validated call that takes a state.
    #[inline]
    pub fn state(&self) -> StateSlots {
        self.state.expect("the step has no state slots")
    }
}

struct KvGroup {
    slot_mapping: Vec<u32>,
    max_block: u32,
}

/// A ragged batch: the sequences' tokens, one after another, are the rows of every activation in the pass.
pub struct Step {
    sequences: Vec<Sequence>,
    block_size: usize,
    tokens: Vec<u32>,
    positions: Vec<u32>,
    logit_rows: Vec<u32>,
    groups: Vec<KvGroup>,
    max_state_slot: Option<u32>,
    max_token: u32,
    max_position: u32,
    /// What providers have made of it.
    pub(crate) derived: Held<RefCell<Vec<Box<dyn Any>>>>,
    pub(crate) inputs: Held<RefCell<Vec<Rc<dyn AnyInput>>>>,
}

impl Step {
    /// Checks that no sequence is empty, that the tables hold every position written, and that no slot is written
    /// twice.
    pub fn new(mut sequences: Vec<Sequence>, block_size: usize) -> Result<Self> {
        if sequences.is_empty() || block_size == 0 {
            return Err(Error::input("a step needs at least one sequence and a block size above 0"));
        }
        let group_count = sequences[0].block_tables.len();
        let (mut tokens, mut positions, mut logit_rows) = (Vec::new(), Vec::new(), Vec::new());
        for (index, sequence) in sequences.iter_mut().enumerate() {
            let refuse = |what: &str| Err(Error::input(format!("sequence {index} of the step {what}")));
            if sequence.tokens.is_empty() {
                return refuse("has no tokens");
            }
            if sequence.first_position.saturating_add(sequence.tokens.len()) > u32::MAX as usize {
                return refuse("has positions that do not fit 32 bits");
            }
            if sequence.block_tables.len() != group_count {
                return refuse("does not have as many block tables as the first");
            }
            sequence.first_row = tokens.len();
            tokens.extend(&sequence.tokens);
            positions.extend(sequence.positions().map(|position| position as u32));
            logit_rows.extend((tokens.len() - sequence.logits..tokens.len()).map(|row| row as u32));
        }
        Ok(Self {
            groups: (0..group_count).map(|group| map_slots(&sequences, group, block_size)).collect::<Result<_>>()?,
            max_state_slot: check_state(&sequences)?,
            max_token: tokens.iter().copied().max().unwrap_or(0),
            max_position: positions.iter().copied().max().unwrap_or(0),
            derived: Held::default(),
            inputs: Held::default(),
            sequences,
            block_size,
            tokens,
            positions,
            logit_rows,
        })
    }

    /// Tokens in the step: the rows of its activations.
    #[inline]
    pub fn rows(&self) -> usize {
        self.tokens.len()
    }

    /// Each row's token id.
    #[inline]
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Each row's position in its sequence.
    #[inline]
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    /// The rows that need logits. There are none in the middle of a long prompt.
    #[inline]
    pub fn logit_rows(&self) -> &[u32] {
        &self.logit_rows
    }

    /// The sequences, in the order of their rows.
    #[inline]
    pub fn sequences(&self) -> &[Sequence] {
        &self.sequences
    }

    /// Tokens in a KV block.
    #[inline]
    pub fn block_size(&self) -> usize {
        self.block_size
    }

    /// The slot that takes each row's key and value, in the caches of a KV group.
    ///
    /// # Panics
    /// When the step has no such group. It has the group of each cache in a validated call.
    #[inline]
    pub fn slot_mapping(&self, group: usize) -> &[u32] {
        &self.groups[group].slot_mapping
    }

    /// The highest block that the tables of a KV group name, if the step has that group.
    #[inline]
    pub fn max_block(&self, group: usize) -> Option<u32> {
        self.groups.get(group).map(|group| group.max_block)
    }

    /// The number of KV groups that it has block tables for.
    #[inline]
    pub fn kv_groups(&self) -> usize {
        self.groups.len()
    }

    /// The highest state slot that its sequences name, if they have any.
    #[inline]
    pub fn max_state_slot(&self) -> Option<u32> {
        self.max_state_slot
    }

    /// The highest position.
    #[inline]
    pub fn max_position(&self) -> u32 {
        self.max_position
    }

    #[inline]
    pub(crate) fn max_token(&self) -> u32 {
        self.max_token
    }
}

fn map_slots(sequences: &[Sequence], group: usize, block_size: usize) -> Result<KvGroup> {
    let mut slot_mapping = Vec::new();
    let mut max_block = 0;
    for (index, sequence) in sequences.iter().enumerate() {
        let (table, positions) = (sequence.block_table(group), sequence.positions());
        let held = table.first..table.first.saturating_add(table.blocks.len());
        if !held.contains(&(positions.start / block_size)) || !held.contains(&((positions.end - 1) / block_size)) {
            return Err(Error::input(format!(
                "sequence {index} writes positions {positions:?}, but its table holds only blocks {held:?} of \
                 {block_size} tokens"
            )));
        }
        max_block = table.blocks.iter().copied().fold(max_block, u32::max);
        if (max_block as usize + 1).saturating_mul(block_size) > u32::MAX as usize {
            return Err(Error::input(format!("the slots of block {max_block} do not fit 32 bits")));
        }
        slot_mapping.extend(positions.map(|position| table.slot(position, block_size) as u32));
    }
    let mut sorted = slot_mapping.clone();
    sorted.sort_unstable();
    if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        return Err(Error::input(format!("the step writes slot {} of KV group {group} twice", pair[0])));
    }
    Ok(KvGroup { slot_mapping, max_block })
}

/// Returns the highest slot. Sequences may run in any order, so none may write a slot that another uses.
fn check_state(sequences: &[Sequence]) -> Result<Option<u32>> {
    let slots = || sequences.iter().filter_map(|sequence| sequence.state);
    let mut written: Vec<_> = slots().map(|slots| slots.to).collect();
    if !written.is_empty() && written.len() != sequences.len() {
        return Err(Error::input("only some sequences of the step have state slots"));
    }
    written.sort_unstable();
    let read = || slots().filter_map(|slots| slots.from.filter(|&from| from != slots.to));
    let twice = written.windows(2).find(|pair| pair[0] == pair[1]).map(|pair| pair[0]);
    match twice.or_else(|| read().find(|from| written.binary_search(from).is_ok())) {
        Some(slot) => {
            Err(Error::input(format!("one sequence of the step writes state slot {slot}, which another uses")))
        }
        None => Ok(written.last().copied().into_iter().chain(read()).max()),
    }
}

impl fmt::Debug for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("positions ")?;
        f.debug_list().entries(self.sequences.iter().map(Sequence::positions)).finish()
    }
}
