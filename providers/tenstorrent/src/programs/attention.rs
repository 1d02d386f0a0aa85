//! Paged attention: one program for a whole step, and a second where it has split long sequences among cores.
//!
//! An item is 32 rows of the query heads that share a KV head, so each block is read once for all of them. A [`Plan`]
//! lists the blocks that those rows see. So prefill, chunks, decoding, ragged batches and windows are the same launch,
//! and only the plan changes from one decoding step to the next.
//!
//! TT-NN's own attention kernels approximate the exponential whatever their settings, and its paged prefill takes no
//! window and no ragged batch.

use std::ops::Range;

use opsel_ops::{KvLayout, Result, Shape};

use super::streams::{Stream, Streams};
use super::{Launch, Mover, Words, bf16_ring, exact_ring, f32_ring, largest_divisor, source};
use crate::kv::KvPool;
use crate::matrix::Matrix;
use crate::tiles::TILE;
use crate::ttnn::{Buffer, Format};

/// Two chunks of keys and of values lie in each core's L1.
pub const LARGEST_HEAD_DIM: usize = 16 * TILE;
/// As `attention.hpp` has it.
const CHUNK: usize = 4;
const PAGE_WORDS: usize = 4 * CHUNK;
const MOST_SPLITS: usize = 16;

/// A block, and what one sequence's share of 32 rows sees of it.
#[derive(Clone)]
pub struct Block {
    pub block: u32,
    pub rows: Range<usize>,
    /// Row `r` sees the keys from `r + oldest` to `r + newest`, counted from the block's first.
    pub oldest: i64,
    pub newest: i64,
}

impl Block {
    /// For a split with nothing to do.
    const UNSEEN: Self = Self { block: 0, rows: 0..0, oldest: 0, newest: 0 };

    fn words(&self) -> [u32; 4] {
        let near = |offset: i64| offset.clamp(-2 * TILE as i64, 2 * TILE as i64) as u32;
        [self.block, (self.rows.end << 16 | self.rows.start) as u32, near(self.oldest), near(self.newest)]
    }
}

/// The table that `attention_reader.cpp` follows: a page for each split of each 32 rows, and then their chunks.
#[derive(Clone, Copy, PartialEq)]
pub struct Plan {
    tile_rows: usize,
    most_blocks: usize,
    splits: usize,
}

impl Plan {
    pub fn size(&self) -> [usize; 2] {
        [self.tile_rows * (2 * self.splits + self.most_blocks.div_ceil(CHUNK)), PAGE_WORDS]
    }

    /// The table for these blocks of each 32 rows.
    pub fn words(&self, blocks: &[Vec<Block>]) -> Vec<u32> {
        let mut words = vec![0; self.tile_rows * self.splits * PAGE_WORDS];
        for (tile_row, blocks) in blocks.iter().enumerate() {
            let mut shares = blocks.chunks(blocks.len().div_ceil(self.splits).next_multiple_of(CHUNK));
            for split in tile_row * self.splits..(tile_row + 1) * self.splits {
                let (share, first_page) = (shares.next().unwrap_or(&[Block::UNSEEN]), words.len() / PAGE_WORDS);
                words[split * PAGE_WORDS..][..2].copy_from_slice(&[first_page as u32, share.len() as u32]);
                words.extend(share.iter().flat_map(Block::words));
                words.resize(words.len().next_multiple_of(PAGE_WORDS), 0);
            }
        }
        words.resize(words.len().max(self.size().iter().product()), 0);
        words
    }
}

/// How a call is cut into items.
pub struct Attention<'a> {
    queries: &'a Matrix,
    head_tiles: usize,
    /// The query heads of an item: all that share a KV head, unless they would not fit in L1.
    heads: usize,
    items_for_a_kv_head: usize,
    items_in_a_row: usize,
    pub plan: Plan,
}

impl<'a> Attention<'a> {
    /// No 32 rows see more than `most_blocks`.
    pub fn new(queries: &'a Matrix, layout: &KvLayout, most_blocks: usize) -> Self {
        let (head_tiles, group) = (layout.head_dim / TILE, queries.shape().cols() / layout.width());
        let heads = largest_divisor(group, (64 / head_tiles).min(16));
        let (tile_rows, items_in_a_row) = (queries.tiles()[0], layout.kv_heads * group / heads);
        let idle = queries.chip().cores() / (tile_rows * items_in_a_row);
        let plan = Plan { tile_rows, most_blocks, splits: idle.min(most_blocks / CHUNK).clamp(1, MOST_SPLITS) };
        Self { queries, head_tiles, heads, items_for_a_kv_head: group / heads, items_in_a_row, plan }
    }

    /// `plan` holds the words of [`Self::plan`].
    pub fn run(&self, pool: &KvPool, plan: &Buffer, scale: f32, soft_cap: Option<f32>) -> Result<Matrix> {
        let Self { queries, head_tiles, heads, items_in_a_row, plan: Plan { tile_rows, splits, .. }, .. } = *self;
        let (chip, is_split) = (queries.chip(), splits > 1);
        // Each split has its own row of tiles here, and a tile of its share for each head.
        let rows = if is_split { tile_rows * splits * TILE } else { queries.shape().rows() };
        let out = Matrix::allocate(chip, Shape::new(rows, queries.shape().cols()))?;
        let size = [rows, items_in_a_row * heads * TILE];
        let shares = is_split.then(|| chip.allocate(Format::F32Tiles, size)).transpose()?;
        let shares = shares.map(|buffer| Matrix::new(buffer, Shape::new(size[0], size[1])));

        let reads = Words::default()
            .word(queries.buffer.address()?)
            .sizes(&[queries.first, queries.stride()])?
            .word(pool.keys.buffer.address()?)
            .word(pool.values.buffer.address()?)
            .sizes(&[pool.keys.stride()])?
            .word(plan.address()?)
            .sizes(&[splits, items_in_a_row, self.items_for_a_kv_head, heads, head_tiles])?;
        let factor = soft_cap.unwrap_or(scale);
        let computes =
            Words::default().sizes(&[heads, head_tiles])?.number(factor).word(is_split.into()).number(scale / factor);
        let writes = shares.iter().map(|shares| Stream::new("SHARES", shares, heads, heads).after(heads));
        let launch = Launch {
            name: "attention",
            macros: Vec::from_iter(soft_cap.map(|_| ("SOFT_CAP", ""))),
            rings: vec![
                bf16_ring("QUERIES", heads * head_tiles),
                bf16_ring("KEYS", 2 * CHUNK * head_tiles),
                bf16_ring("VALUES", 2 * CHUNK * head_tiles),
                bf16_ring("MASKS", 2 * CHUNK),
                bf16_ring("SPLIT", 1),
                bf16_ring("BLOCKS", 1),
                bf16_ring("ONES", 1),
                bf16_ring("ZEROS", 1),
                f32_ring("SCORES", CHUNK),
                f32_ring("MAXIMUM", 1),
                f32_ring("MAXIMA", heads),
                bf16_ring("WEIGHTS", CHUNK + 1),
                exact_ring("TOTALS", heads),
                exact_ring("SUMS", heads * head_tiles),
                f32_ring("SHARES", heads),
                bf16_ring("OUT", 2 * head_tiles),
            ],
            items: tile_rows * splits * items_in_a_row,
            reader: Mover::Own(source!("attention.hpp", "attention_reader.cpp"), reads),
            compute: Some((source!("attention.hpp", "attention.cpp"), computes)),
            writer: Streams::of(
                items_in_a_row,
                writes.chain([Stream::new("OUT", &out, heads * head_tiles, head_tiles)]),
            ),
        };
        launch.run(chip)?;
        shares.map_or(Ok(out.clone()), |shares| self.merge(&out, &shares))
    }

    fn merge(&self, parts: &Matrix, shares: &Matrix) -> Result<Matrix> {
        let Self { queries, head_tiles, plan: Plan { tile_rows, splits, .. }, .. } = *self;
        let (out, heads) = (Matrix::allocate(queries.chip(), queries.shape())?, shares.stride());
        let each_split = |ring, matrix: &Matrix, tiles| Stream {
            strides: [splits * matrix.stride(), tiles, matrix.stride()],
            rounds: 0..splits,
            ..Stream::new(ring, matrix, tiles, tiles)
        };
        let launch = Launch {
            name: "merge",
            macros: Vec::new(),
            rings: vec![
                bf16_ring("PARTS", splits * head_tiles),
                exact_ring("SHARES", splits),
                exact_ring("WHOLE", 1),
                f32_ring("WEIGHTS", splits),
                bf16_ring("OUT", head_tiles),
            ],
            items: tile_rows * heads,
            reader: Streams::of(heads, [each_split("PARTS", parts, head_tiles), each_split("SHARES", shares, 1)]),
            compute: Some((source!("merge.cpp"), Words::default().sizes(&[splits, head_tiles])?)),
            writer: Streams::of(heads, [Stream::new("OUT", &out, head_tiles, head_tiles)]),
        };
        launch.run(queries.chip()).map(|()| out)
    }
}
