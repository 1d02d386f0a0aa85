//! The arguments of `streams.cpp`, the reader and writer of most programs.

use std::ops::Range;

use opsel_ops::{Error, Result};

use super::{Mover, Words};
use crate::matrix::Matrix;
use crate::tiles::TILE;
use crate::ttnn::{Format, Ring};

/// Tiles of one matrix that pass through one ring. All sizes are in tiles.
pub struct Stream {
    pub ring: &'static str,
    pub matrix: Matrix,
    /// Where the first item starts, past the matrix's first column.
    pub skip: usize,
    /// From one row of items to the next, from one item to the next, and from one round to the next.
    pub strides: [usize; 3],
    pub batch: usize,
    pub rounds: Range<usize>,
}

impl Stream {
    /// Each item takes the next `tiles` of a row of tiles, `batch` in each round.
    pub fn new(ring: &'static str, matrix: &Matrix, tiles: usize, batch: usize) -> Self {
        let (strides, rounds) = ([matrix.stride(), tiles, batch], 0..tiles / batch);
        Self { ring, matrix: matrix.clone(), skip: 0, strides, batch, rounds }
    }

    /// Every row of items reads the first row of tiles.
    pub fn repeated(mut self) -> Self {
        self.strides[0] = 0;
        self
    }

    /// It starts when `rounds` are over.
    pub fn after(self, rounds: usize) -> Self {
        Self { rounds: rounds..rounds + self.rounds.len(), ..self }
    }
}

pub struct Streams {
    items_in_a_row: usize,
    streams: Vec<Stream>,
}

impl Streams {
    pub fn of(items_in_a_row: usize, streams: impl IntoIterator<Item = Stream>) -> Mover {
        Mover::Streams(Self { items_in_a_row, streams: streams.into_iter().collect() })
    }

    pub fn words(&self, rings: &[Ring]) -> Result<Words> {
        let rounds = self.streams.iter().map(|stream| stream.rounds.end).max().unwrap_or(0);
        let mut words = Words::default().sizes(&[self.items_in_a_row, rounds, self.streams.len()])?;
        // A program takes as many arguments at each launch.
        for Stream { ring, matrix, skip, strides, batch, rounds } in self.streams.iter().cycle().take(3) {
            let index = rings.iter().position(|known| known.name == *ring);
            let index = index.ok_or_else(|| Error::device(format!("the program has no ring {ring}")))?;
            // The padding of a weight in bfp8 is copied as it is, and no sum takes in that of an f32 matrix.
            let is_cleared = matrix.buffer.format() == Format::Bf16Tiles;
            let last_columns = if is_cleared { (matrix.shape().cols() - 1) % TILE + 1 } else { TILE };
            words = words
                .sizes(&[index])?
                .word(matrix.buffer.address()?)
                .sizes(&[matrix.buffer.format().tile_bytes(), matrix.first + skip])?
                .sizes(strides)?
                .sizes(&[*batch, rounds.start, rounds.end, last_columns])?;
        }
        Ok(words)
    }
}
