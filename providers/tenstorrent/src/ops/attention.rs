//! Paged attention: which blocks each 32 rows of a step see.

use std::cell::Cell;

use opsel_ops::replay::StepInput;
use opsel_ops::{Decline, Feature, PagedAttention, PagedAttentionArgs, Provider, Result, Step};

use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::inputs;
use crate::matrix::Matrix;
use crate::programs::{Attention, Block, LARGEST_HEAD_DIM, Plan};
use crate::tiles::TILE;
use crate::ttnn::{Buffer, Format};

#[derive(PartialEq)]
struct Reach {
    group: usize,
    window: Option<usize>,
    plan: Plan,
}

impl Reach {
    /// Blocks stay in the order of their positions, so that no sum depends on where the pool put them.
    fn blocks(&self, step: &Step) -> Vec<Vec<Block>> {
        let mut blocks = vec![Vec::new(); step.rows().div_ceil(TILE)];
        // How far back a token sees. No position needs more than 32 bits.
        let behind = self.window.map_or(usize::MAX, |window| window - 1).min(u32::MAX as usize);
        for sequence in step.sequences() {
            let (all, table) = (sequence.rows(), sequence.block_table(self.group));
            let position = |row: usize| sequence.positions().start + row - all.start;
            for top in (all.start / TILE * TILE..all.end).step_by(TILE) {
                let (first, end) = (all.start.max(top), all.end.min(top + TILE));
                for logical in position(first).saturating_sub(behind) / TILE..=position(end - 1) / TILE {
                    let newest = position(first) as i64 - (first - top + logical * TILE) as i64;
                    let (block, rows) = (table.blocks()[logical - table.first()], first - top..end - top);
                    blocks[top / TILE].push(Block { block, rows, oldest: newest - behind as i64, newest });
                }
            }
        }
        blocks
    }
}

impl StepInput<Tenstorrent> for Reach {
    type Buffer = Buffer;

    fn allocate(&self, call: &Call<'_>, _: &Step) -> Result<Buffer> {
        call.device().chip.allocate(Format::Uint32Rows, self.plan.size())
    }

    fn write(&self, call: &Call<'_>, step: &Step, buffer: &Buffer) -> Result<()> {
        inputs::write(call, buffer, &self.plan.words(&self.blocks(step)))
    }
}

/// A layer attends once, so the programs from one call to the next are a layer's.
fn count_layer(call: &Call<'_>, step: &Step) -> Result<()> {
    let (device, last) = (call.device(), call.per_step(step, NAME, || Ok(Cell::new(None)))?);
    let now = device.chip.traffic().launches;
    let most = last.get().map(|(then, most): (u64, Option<u64>)| most.unwrap_or(0).max(now - then));
    most.inspect(|&most| device.tally.layer_programs.set(most));
    last.set(Some((now, most)));
    Ok(())
}

impl Provider<PagedAttention> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;
    const FEATURES: &'static [Feature] = &[PagedAttention::SOFT_CAP];

    fn accepts(_: &Tenstorrent, args: &PagedAttentionArgs<'_>) -> Result<(), Decline> {
        let head_dim = args.cache.layout().head_dim;
        Decline::unless(head_dim.is_multiple_of(TILE), "head_dim is not a multiple of 32")?;
        Decline::unless(head_dim <= LARGEST_HEAD_DIM, "head_dim is over 512")
    }

    fn run(call: &Call<'_>, args: &PagedAttentionArgs<'_>) -> Result<Matrix> {
        count_layer(call, args.step)?;
        let (group, window) = (args.cache.group(), args.window);
        let queries = call.tensor(args.queries)?.narrowed()?;
        let attention = Attention::new(&queries, args.cache.layout(), inputs::most_blocks(args.step, group));
        let plan = call.step_input(args.step, Reach { group, window, plan: attention.plan })?;
        attention.run(&*call.kv(args.cache)?, &plan, args.scale, args.soft_cap)
    }
}

opsel_ops::register_provider!(Ttnn: PagedAttention);
