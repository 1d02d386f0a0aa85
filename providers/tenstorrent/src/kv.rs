//! One layer's keys and values, each a tiled `[slots, kv_heads * head_dim]` matrix. A block is one row of tiles.

use opsel_ops::{KvBlock, KvLayout, Result, Shape};

use crate::tiles::{TILE, Tiles, bucket};
use crate::ttnn::{Buffer, Chip, Format};

/// The pool's size is compiled into kernels, so all short runs get this many blocks.
const FEWEST_BLOCKS: usize = 16;

pub struct KvPool {
    pub keys: Buffer,
    pub values: Buffer,
    /// The blocks that it has room for.
    pub blocks: usize,
    /// The length of a row, in whole tiles.
    pub cols: usize,
    width: usize,
}

impl KvPool {
    pub fn new(chip: &Chip, layout: &KvLayout) -> Result<Self> {
        let (blocks, width) = (bucket(layout.blocks).max(FEWEST_BLOCKS), layout.width());
        let cols = width.next_multiple_of(TILE);
        // A mask does not hide a NaN that an earlier tensor left in DRAM.
        let zeros = Tiles::filled([blocks * TILE, cols], 0.0);
        Ok(Self { keys: zeros.upload(chip)?, values: zeros.upload(chip)?, blocks, cols, width })
    }

    pub fn read(&self, block: usize) -> Result<KvBlock> {
        let read = |pool: &Buffer| -> Result<_> {
            let tiles = Tiles::read(&pool.slice_rows(block * TILE, (block + 1) * TILE)?, self.cols)?;
            Ok(tiles.to_rows(Shape::new(TILE, self.width)))
        };
        Ok(KvBlock::new(read(&self.keys)?, read(&self.values)?))
    }

    pub fn write(&self, chip: &Chip, block: usize, data: &KvBlock) -> Result<()> {
        let page = chip.upload(Format::Int32Rows, [1, 1], &[block as u32])?;
        for (pool, rows) in [(&self.keys, &data.keys), (&self.values, &data.values)] {
            let tiles = Tiles::from_rows([TILE, self.cols], rows, self.width).upload(chip)?;
            pool.view([self.blocks, 1, TILE, self.cols])?.fill_pages(&tiles, &page)?;
        }
        Ok(())
    }
}
