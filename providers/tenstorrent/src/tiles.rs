//! How a matrix lies on the chip: in 32 × 32 tiles of bf16 (logits in f32), one row of tiles after another.
//!
//! A row of tiles is 32 tokens with their heads side by side, so `[32, heads * d]` and `[heads, 32, d]` are the same
//! bytes. The kernels rely on that to work by head without moving anything.

use bytemuck::Pod;
use half::bf16;
use opsel_ops::{Result, Shape};

use crate::ttnn::{Buffer, Chip, Format};

/// The side of a tile, and the tokens in a KV block.
pub const TILE: usize = 32;
/// A tile is stored as four row-major faces of this side.
const FACE: usize = 16;

/// The size that stands for `count` tiles. TT-NN compiles kernels for each new shape, so there are few: powers of
/// two, and then steps that waste little memory.
fn bucket(count: usize) -> usize {
    const STEP: usize = 64;
    if count <= STEP { count.next_power_of_two() } else { count.next_multiple_of(STEP) }
}

/// The rows and columns that the chip keeps for an activation. The extra columns are zero. The extra rows hold
/// anything, since no op lets one row reach another.
pub fn padded(shape: Shape) -> [usize; 2] {
    [bucket(shape.rows().div_ceil(TILE)) * TILE, shape.cols().next_multiple_of(TILE)]
}

/// A tiled matrix on the host.
pub struct Tiles<T = bf16> {
    size: [usize; 2],
    values: Vec<T>,
}

impl<T: Pod + Into<f32>> Tiles<T> {
    pub fn read(buffer: &Buffer) -> Result<Self> {
        Ok(Self { size: buffer.size(), values: buffer.read()? })
    }

    #[inline]
    fn index(&self, row: usize, col: usize) -> usize {
        let tile = row / TILE * (self.size[1] / TILE) + col / TILE;
        let face = row % TILE / FACE * 2 + col % TILE / FACE;
        ((tile * 4 + face) * FACE + row % FACE) * FACE + col % FACE
    }

    /// Its first rows, from the column `first` on.
    pub fn to_rows(&self, first: usize, shape: Shape) -> Vec<f32> {
        let row = |row| (0..shape.cols()).map(move |col| self.values[self.index(row, first + col)].into());
        (0..shape.rows()).flat_map(row).collect()
    }
}

impl Tiles {
    /// Both sides of `size` are whole tiles.
    pub fn zeros(size: [usize; 2]) -> Self {
        Self { size, values: vec![bf16::ZERO; size[0] * size[1]] }
    }

    /// Rows of `cols` values each, with zeros around them.
    pub fn from_rows(size: [usize; 2], values: &[f32], cols: usize) -> Self {
        let mut tiles = Self::zeros(size);
        for (row, values) in values.chunks(cols).enumerate() {
            values.iter().enumerate().for_each(|(col, &value)| tiles.set(row, col, value));
        }
        tiles
    }

    #[inline]
    pub fn set(&mut self, row: usize, col: usize, value: f32) {
        let index = self.index(row, col);
        self.values[index] = bf16::from_f32(value);
    }

    pub fn values(&self) -> &[bf16] {
        &self.values
    }

    pub fn upload(&self, chip: &Chip) -> Result<Buffer> {
        chip.upload(Format::Bf16Tiles, self.size, &self.values)
    }
}
