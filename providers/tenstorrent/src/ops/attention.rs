//! Paged attention: one call of TT-NN's paged decode kernel for each 32 rows of the step.
//!
//! That kernel gives each of its users up to 32 query heads, a page table and a mask. Here a user is one query head,
//! and the user's "heads" are 32 tokens. Its pages are those of its KV head in every block that any of the tokens
//! sees, and the mask leaves each token its own keys. So prefill, a chunk, decoding, a ragged batch and a window are
//! the same call, which reads the queries and the pool where they lie.

use std::collections::BTreeMap;

use opsel_ops::{BlockTable, Decline, PagedAttention, PagedAttentionArgs, Provider, Result};

use super::{Call, NAME, Ttnn, once_a_step, upload_indices, upload_tiles};
use crate::device::{Activation, Tenstorrent};
use crate::tiles::{TILE, Tiles, bucket, padded};
use crate::ttnn::{Buffer, Format};

/// Added to the score of a key that a token does not see. It is finite because the kernel subtracts each chunk's
/// largest score, and a token may see nothing in a chunk.
const HIDDEN: f32 = -1e9;
/// A short sequence and a short window each move between one block and two, with no new shape.
const FEWEST_BLOCKS: usize = 2;
/// The kernel's buffers for a chunk of keys grow with it, and must fit a core's L1.
const LARGEST_HEAD_DIM: usize = 256;

/// What 32 rows of the step read.
struct Reach {
    pages: Buffer,
    mask: Buffer,
}

impl Reach {
    /// `tokens` gives each row's position and its sequence's table.
    fn new(call: &Call<'_>, args: &PagedAttentionArgs<'_>, tokens: &[(usize, &BlockTable)]) -> Result<Self> {
        // Blocks stay in the order of their positions, so that no sum depends on where the pool put them.
        let (mut blocks, mut place_of) = (Vec::new(), BTreeMap::new());
        for &(position, table) in tokens {
            for logical in args.visible(position).start / TILE..=position / TILE {
                let block = table.blocks()[logical - table.first()] as usize;
                place_of.entry(block).or_insert_with(|| {
                    blocks.push(block);
                    blocks.len() - 1
                });
            }
        }
        blocks.resize(bucket(blocks.len()).max(FEWEST_BLOCKS), blocks[0]);

        let mut mask = Tiles::filled([TILE, blocks.len() * TILE], HIDDEN);
        for (row, &(position, table)) in tokens.iter().enumerate() {
            for slot in args.visible(position).map(|key| table.slot(key, TILE)) {
                mask.set(row, place_of[&(slot / TILE)] * TILE + slot % TILE, 0.0);
            }
        }
        let (heads, kv_heads) = (args.heads(), args.cache.layout().kv_heads);
        let pages_of = |head| blocks.iter().map(move |block| (block * kv_heads + head / (heads / kv_heads)) as u32);
        let pages: Vec<_> = (0..heads).flat_map(pages_of).collect();
        let pages = upload_indices(call, Format::Int32Rows, &pages, blocks.len())?;
        Ok(Self { pages, mask: upload_tiles(call, &mask)? })
    }

    fn of_step(call: &Call<'_>, args: &PagedAttentionArgs<'_>) -> Result<Vec<Self>> {
        let mut tokens = Vec::new();
        for sequence in args.step.sequences() {
            tokens.extend(sequence.positions().map(|position| (position, sequence.block_table(args.cache.group()))));
        }
        tokens.chunks(TILE).map(|tokens| Self::new(call, args, tokens)).collect()
    }
}

impl Provider<PagedAttention> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn accepts(device: &Tenstorrent, args: &PagedAttentionArgs<'_>) -> Result<(), Decline> {
        let head_dim = args.cache.layout().head_dim;
        Decline::unless(head_dim.is_multiple_of(TILE), "head_dim is not a multiple of 32")?;
        Decline::unless(head_dim <= LARGEST_HEAD_DIM, "head_dim is over 256")?;
        Decline::unless(args.heads() <= device.cores(), "there are more query heads than the chip has cores")
    }

    fn run(call: &Call<'_>, args: &PagedAttentionArgs<'_>) -> Result<Activation> {
        let (pool, layout, heads) = (call.kv(args.cache)?, args.cache.layout(), args.heads());
        let key = (args.cache.group(), args.window, heads, layout.kv_heads);
        let reaches = once_a_step(call, args.step, key, || Reach::of_step(call, args))?;

        let as_pages = [pool.blocks * layout.kv_heads, 1, TILE, layout.head_dim];
        let (keys, values) = (pool.keys.view(as_pages)?, pool.values.view(as_pages)?);
        let (queries, [rows, cols]) = (&call.tensor(args.queries)?.buffer, padded(args.queries.shape()));
        let attend = |queries: &Buffer, Reach { pages, mask }: &Reach| {
            let by_head = queries.view([1, heads, TILE, layout.head_dim])?;
            by_head.paged_attention(&keys, &values, pages, mask, args.scale)?.view([1, 1, TILE, cols])
        };
        if let [reach] = &reaches[..] {
            return attend(queries, reach).map(Activation::floats);
        }
        let part = |(index, reach)| attend(&queries.slice_rows(index * TILE, (index + 1) * TILE)?, reach);
        let mut parts: Vec<_> = reaches.iter().enumerate().map(part).collect::<Result<_>>()?;
        parts.resize(rows / TILE, parts[0].clone());
        Buffer::concat_rows(&parts).map(Activation::floats)
    }
}

opsel_ops::register_provider!(Ttnn: PagedAttention);
