//! Writes a step's keys and values in place: whole blocks with TT-NN's fill, and other rows with its update.

use std::collections::BTreeMap;

use opsel_ops::{Provider, ReshapeAndCache, ReshapeAndCacheArgs, Result};

use super::{Call, NAME, Ttnn, once_a_step, upload_indices, upload_row_numbers};
use crate::device::Tenstorrent;
use crate::tiles::{TILE, bucket, padded};
use crate::ttnn::{Buffer, Format};

/// The update kernel keeps `(7 + rows) * tiles` tiles of 2 KB in each core's 1.5 MB of L1. So a long row is cut into
/// pieces of at most this many tiles, each written as a row of its own.
const MOST_TILES_IN_A_PIECE: usize = 16;
const ROWS_IN_AN_UPDATE: usize = 16;
/// The update kernel's -1.
const SKIP: u32 = u32::MAX;

/// When a matrix is viewed with rows `pieces` times shorter, the row that holds a piece of `row`.
fn row_of_piece(row: usize, piece: usize, pieces: usize) -> usize {
    (row / TILE * pieces + piece) * TILE + row % TILE
}

/// Rows to look up in the step's keys or values, and where in the pool they go.
struct Move {
    sources: Buffer,
    targets: Buffer,
}

enum Plan {
    /// Each piece of a lone token already lies at the top of its own tiles, where an update reads it.
    LoneToken {
        targets: Buffer,
    },
    Moves {
        fill: Option<Move>,
        updates: Vec<Move>,
    },
}

impl Plan {
    fn new(call: &Call<'_>, slots: &[u32], pieces: usize) -> Result<Self> {
        let piece_of = |row: usize, piece| row_of_piece(row, piece, pieces) as u32;
        let upload_targets = |targets: &[u32]| upload_indices(call, Format::Int32Rows, targets, targets.len());
        let upload = |sources: &[u32], targets: &[u32]| {
            Ok(Move { sources: upload_row_numbers(call, sources)?, targets: upload_targets(targets)? })
        };
        if let &[slot] = slots
            && pieces <= ROWS_IN_AN_UPDATE
        {
            let targets: Vec<_> = (0..pieces).map(|piece| piece_of(slot as usize, piece)).collect();
            return Ok(Self::LoneToken { targets: upload_targets(&targets)? });
        }

        let mut by_block = BTreeMap::<usize, BTreeMap<usize, usize>>::new();
        for (row, &slot) in slots.iter().enumerate() {
            by_block.entry(slot as usize / TILE).or_default().insert(slot as usize, row);
        }
        let (whole, partial): (Vec<_>, Vec<_>) = by_block.iter().partition(|(_, rows)| rows.len() == TILE);

        // Blocks are written again, with the same rows, to fill the bucket.
        let (mut sources, mut pages) = (Vec::new(), Vec::new());
        for &(block, rows) in whole.iter().cycle().take(bucket(whole.len())) {
            for piece in 0..pieces {
                sources.extend(rows.values().map(|&row| piece_of(row, piece)));
                pages.push((block * pieces + piece) as u32);
            }
        }
        let fill = (!whole.is_empty()).then(|| upload(&sources, &pages)).transpose()?;

        let in_pieces = |(&slot, &row)| (0..pieces).map(move |piece| (piece_of(row, piece), piece_of(slot, piece)));
        let rest: Vec<_> = partial.iter().flat_map(|(_, rows)| rows.iter()).flat_map(in_pieces).collect();
        let update = |moves: &[(u32, u32)]| {
            let (mut sources, mut targets) = ([0; ROWS_IN_AN_UPDATE * TILE], [SKIP; ROWS_IN_AN_UPDATE]);
            for (index, &(source, target)) in moves.iter().enumerate() {
                (sources[index * TILE], targets[index]) = (source, target);
            }
            upload(&sources, &targets)
        };
        Ok(Self::Moves { fill, updates: rest.chunks(ROWS_IN_AN_UPDATE).map(update).collect::<Result<_>>()? })
    }
}

impl Provider<ReshapeAndCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &ReshapeAndCacheArgs<'_>) -> Result<()> {
        let pool = call.kv_mut(args.cache)?;
        let divides_a_row = |tiles: &usize| pool.cols.is_multiple_of(tiles * TILE);
        let width = (1..=MOST_TILES_IN_A_PIECE).rfind(divides_a_row).unwrap_or(1) * TILE;
        let (pieces, rows) = (pool.cols / width, padded(args.keys.shape())[0]);
        let key = (args.cache.group(), pieces);
        let plan = once_a_step(call, args.step, key, || Plan::new(call, args.slot_mapping(), pieces))?;

        for (x, cache) in [(args.keys, &pool.keys), (args.values, &pool.values)] {
            let (x, pages) = (&call.tensor(x)?.buffer, pool.blocks * pieces);
            let as_rows = cache.view([1, 1, pages * TILE, width])?;
            match &*plan {
                Plan::LoneToken { targets } => as_rows.update_rows(&x.view([1, pieces, 1, width])?, targets)?,
                Plan::Moves { fill, updates } => {
                    let x = x.view([1, 1, rows * pieces, width])?.untilize()?;
                    if let Some(Move { sources, targets }) = fill {
                        cache.view([pages, 1, TILE, width])?.fill_pages(&x.lookup(sources)?, targets)?;
                    }
                    for Move { sources, targets } in updates {
                        as_rows.update_rows(&x.lookup(sources)?.view([1, ROWS_IN_AN_UPDATE, 1, width])?, targets)?;
                    }
                }
            }
        }
        Ok(())
    }
}

opsel_ops::register_provider!(Ttnn: ReshapeAndCache);
