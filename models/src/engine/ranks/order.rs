//! What rank 0 sends to the others.

use opsel_ops::{BlockTable, Error, Ranks, Result, Sequence, Step};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Load;
use crate::engine::memory::Place;
use crate::engine::scheduler::Pass;

/// The numbers are those of engines. The ranks hold only the one that was loaded last.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Load(Load),
    Pass(u64, SentPass),
    Clear(u64, Place),
    Ask(String),
    Finish,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SentPass {
    sequences: Vec<SentSequence>,
    block_size: usize,
    rope_switch: usize,
    needs_logits: bool,
}

/// Its tokens, its first position, its rows that need logits, and its block tables. No model with state is split.
type SentSequence = (Vec<u32>, usize, usize, Vec<(usize, Vec<u32>)>);

impl Order {
    pub fn pass(engine: u64, &Pass { ref step, rope_switch, needs_logits }: &Pass) -> Self {
        let sent = |sequence: &Sequence| {
            let tables = (0..step.kv_groups()).map(|group| sequence.block_table(group));
            let tables = tables.map(|table| (table.first(), table.blocks().to_vec())).collect();
            (step.tokens()[sequence.rows()].to_vec(), sequence.positions().start, sequence.logits(), tables)
        };
        let sequences = step.sequences().iter().map(sent).collect();
        Self::Pass(engine, SentPass { sequences, block_size: step.block_size(), rope_switch, needs_logits })
    }

    pub fn send(&self, ranks: &Ranks) -> Result<()> {
        ranks.order(&encode(self)?)
    }
}

impl SentPass {
    pub fn open(self) -> Result<Pass> {
        let Self { sequences, block_size, rope_switch, needs_logits } = self;
        let sequence = |(tokens, first, logits, tables): SentSequence| {
            let tables = tables.into_iter().map(|(first, blocks)| BlockTable::new(first, blocks)).collect();
            Sequence::new(tokens, first).with_block_tables(tables).with_last_logits(logits)
        };
        Ok(Pass {
            step: Step::new(sequences.into_iter().map(sequence).collect(), block_size)?,
            rope_switch,
            needs_logits,
        })
    }
}

pub(super) fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(message).map_err(|error| Error::device(format!("a message cannot be written: {error}")))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::device(format!("a rank is out of step, or another program: {error}")))
}
