//! One layer's keys and values, each a tiled `[slots, kv_heads * head_dim]` matrix. A block is one row of tiles.

use opsel_ops::{KvBlock, KvLayout, Result, Shape};

use crate::matrix::Matrix;
use crate::programs;
use crate::tiles::{TILE, Tiles};
use crate::ttnn::Chip;

pub struct KvPool {
    pub(crate) keys: Matrix,
    pub(crate) values: Matrix,
}

impl KvPool {
    pub(crate) fn new(chip: &Chip, layout: &KvLayout) -> Result<Self> {
        let shape = Shape::new(layout.blocks * TILE, layout.width());
        // A mask does not hide a NaN that an earlier tensor left in DRAM.
        let zeros = Tiles::zeros([shape.rows(), shape.cols().next_multiple_of(TILE)]);
        Ok(Self { keys: Matrix::new(zeros.upload(chip)?, shape), values: Matrix::new(zeros.upload(chip)?, shape) })
    }

    fn block_shape(&self) -> Shape {
        Shape::new(TILE, self.keys.shape().cols())
    }

    pub(crate) fn read(&self, block: usize) -> Result<KvBlock> {
        let alone = Matrix::allocate(self.keys.chip(), self.block_shape())?;
        let read = |pool: &Matrix| -> Result<_> {
            programs::copy((pool, block), (&alone, 0), 1)?;
            Ok(<Tiles>::read(&alone.buffer)?.to_rows(0, alone.shape()))
        };
        Ok(KvBlock::new(read(&self.keys)?, read(&self.values)?))
    }

    pub(crate) fn write(&self, block: usize, data: &KvBlock) -> Result<()> {
        let alone = Matrix::allocate(self.keys.chip(), self.block_shape())?;
        for (pool, rows) in [(&self.keys, &data.keys), (&self.values, &data.values)] {
            alone.buffer.write(Tiles::from_rows(alone.buffer.size(), rows, alone.shape().cols()).values())?;
            programs::copy((&alone, 0), (pool, block), 1)?;
        }
        Ok(())
    }
}
