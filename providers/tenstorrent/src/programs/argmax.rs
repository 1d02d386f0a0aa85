//! The best column of each row of logits.
//!
//! On tiles TT-NN's own argmax scans on one core, which takes milliseconds for a large vocabulary. On untilised rows it
//! uses them all, but says nothing of a NaN. These programs read the tiles where they lie, a share for each core.

use opsel_ops::{Result, Shape};

use super::{Launch, Mover, Words, bf16_ring, f32_ring, source};
use crate::matrix::Matrix;
use crate::tiles::TILE;
use crate::ttnn::{Format, Ring};

/// The tiles that a core asks DRAM for before it waits.
const BATCH: usize = 16;
/// The words of `Best` in `argmax.hpp`.
const BEST_WORDS: usize = 2 * TILE;
/// One core holds the results of all shares.
const MOST_SHARES: usize = 128;

pub fn argmax(logits: &Matrix) -> Result<Matrix> {
    logits.expect_floats()?;
    let (chip, shape, [tile_rows, width]) = (logits.chip(), logits.shape(), logits.tiles());
    let share_tiles = width.div_ceil((chip.cores() / tile_rows).clamp(1, MOST_SHARES));
    let shares = width.div_ceil(share_tiles);
    let bests = chip.allocate(Format::Uint32Rows, [tile_rows * shares, BEST_WORDS])?;
    let ids = chip.allocate(Format::Uint32Rows, [1, shape.rows()])?;
    // One kernel reads, compares and writes.
    let launch = |name, source, macros, room: Ring, items, words| {
        let (reader, writer) = (Mover::Own(source, words), Mover::Own("void kernel_main() {}", Words::default()));
        Launch { name, macros, rings: vec![room, bf16_ring("RESULT", 1)], items, reader, compute: None, writer }
            .run(chip)
    };

    let element = vec![("ELEMENT", if logits.holds_f32() { "uint32_t" } else { "uint16_t" })];
    let words = Words::default()
        .word(logits.buffer.address()?)
        .sizes(&[logits.first, logits.stride(), shape.rows(), shape.cols(), shares, share_tiles, BATCH])?
        .word(bests.address()?);
    let source = source!("argmax.hpp", "argmax_scan.cpp");
    launch("argmax_scan", source, element, f32_ring("TILES", BATCH), tile_rows * shares, words)?;

    let room = f32_ring("BESTS", MOST_SHARES * BEST_WORDS / (TILE * TILE));
    let words = Words::default().word(bests.address()?).sizes(&[shares, shape.rows()])?.word(ids.address()?);
    launch("argmax_pick", source!("argmax.hpp", "argmax_pick.cpp"), Vec::new(), room, tile_rows, words)?;
    Ok(Matrix::new(ids, Shape::new(shape.rows(), 1)))
}
