//! Paged caches and steps for cases.

use rand::seq::SliceRandom;

use super::Trial;
use crate::{BlockTable, Error, KvBlock, KvCache, Result, Sequence, Step};

/// What unused cache slots hold. It is finite, as the stale keys and values of a real run are.
pub(super) const POISON: f32 = 512.0;

/// How a case's sequences lie in one KV group.
#[derive(Clone, Copy, Debug)]
pub struct Paging {
    pub(crate) group: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) window: Option<usize>,
    /// Whether each table is one run of blocks, or wanders through the pool.
    pub(crate) contiguous: bool,
    /// Whether the cache is that of a model which asks for `f32`.
    pub(crate) widest: bool,
}

impl Paging {
    /// KV group 0, with no window, and with tables that wander through the pool.
    pub fn new(kv_heads: usize, head_dim: usize) -> Self {
        Self { group: 0, kv_heads, head_dim, window: None, contiguous: false, widest: false }
    }

    /// Sets the KV group: the cache's place among those that [`Trial::paged_step`] is given.
    pub fn with_group(self, group: usize) -> Self {
        Self { group, ..self }
    }

    /// Sets the sliding window.
    pub fn with_window(self, window: Option<usize>) -> Self {
        Self { window, ..self }
    }
}

/// One KV group of a case: a cache, and each sequence's whole block table.
pub struct PagedCache {
    /// The cache.
    pub cache: KvCache,
    pub(crate) window: Option<usize>,
    tables: Vec<BlockTable>,
}

impl Trial<'_> {
    /// A cache for sequences of these `lengths`. `key_and_value` gives each sequence's position its contents, and every
    /// other slot holds poison. Two blocks belong to nobody.
    pub fn paged_cache(
        &mut self,
        paging: Paging,
        lengths: &[usize],
        mut key_and_value: impl FnMut(&mut Self, usize, usize) -> Option<(Vec<f32>, Vec<f32>)>,
    ) -> Result<PagedCache> {
        let block_size = self.block_size();
        let dtype = if paging.widest { self.context.widest_kv_dtype() } else { self.context.kv_dtype() };
        let blocks = lengths.iter().map(|length| length.div_ceil(block_size)).sum::<usize>() + 2;
        let cache = self.context.kv_cache(dtype, blocks, paging.kv_heads, paging.head_dim, paging.group)?;
        let mut order: Vec<u32> = (0..blocks as u32).collect();
        order.rotate_left(1);
        if !paging.contiguous {
            order.shuffle(&mut self.rng);
        }
        let mut order = order.into_iter();
        let mut table = |length: &usize| BlockTable::new(0, order.by_ref().take(length.div_ceil(block_size)).collect());
        let tables: Vec<_> = lengths.iter().map(&mut table).collect();

        let width = cache.layout().width();
        let mut pool = vec![KvBlock::filled(cache.layout(), POISON); blocks];
        for (sequence, (table, &length)) in tables.iter().zip(lengths).enumerate() {
            for position in 0..length {
                let Some((key, value)) = key_and_value(self, sequence, position) else { continue };
                let slot = table.slot(position, block_size);
                let (block, start) = (&mut pool[slot / block_size], slot % block_size * width);
                for (row, given) in [(&mut block.keys, key), (&mut block.values, value)] {
                    row[start..start + width].iter_mut().zip(given).for_each(|(to, from)| *to = dtype.round(from));
                }
            }
        }
        for (block, data) in pool.into_iter().enumerate() {
            self.fill_block(&cache, block, data)?;
        }
        Ok(PagedCache { cache, window: paging.window, tables })
    }

    pub(super) fn fill_block(&mut self, cache: &KvCache, block: usize, data: KvBlock) -> Result<()> {
        self.context.write_kv_uncounted(cache, block, &data)?;
        self.shadow.write(cache, block, data, cache.layout().dtype);
        Ok(())
    }

    /// `spans`, with each sequence that has begun moved on by the round.
    pub(crate) fn moved(&self, spans: &[(usize, usize)]) -> Vec<(usize, usize)> {
        spans.iter().map(|&(first, len)| (first + if first > 0 { self.round() } else { 0 }, len)).collect()
    }

    /// Caches that hold random keys and values up to where each of `spans` starts, and the step that writes the rest.
    pub(crate) fn caches_to_write(
        &mut self,
        groups: &[Paging],
        spans: &[(usize, usize)],
    ) -> Result<(Vec<PagedCache>, Step)> {
        let spans = &self.moved(spans);
        let lengths: Vec<_> = spans.iter().map(|(first, len)| first + len).collect();
        let cache = |&paging: &Paging| {
            let width = paging.kv_heads * paging.head_dim;
            self.paged_cache(paging, &lengths, |trial, sequence, at| {
                (at < spans[sequence].0).then(|| (trial.values(width, 1.0), trial.values(width, 1.0)))
            })
        };
        let groups = groups.iter().map(cache).collect::<Result<Vec<_>>>()?;
        self.paged_step(spans, &groups).map(|step| (groups, step))
    }

    /// A step over `groups`, of sequences given as their first position and number of tokens. Blocks wholly behind a
    /// group's window are left out, as the engine leaves them out.
    pub fn paged_step(&self, spans: &[(usize, usize)], groups: &[PagedCache]) -> Result<Step> {
        let block_size = self.block_size();
        for (index, (first, len)) in spans.iter().enumerate() {
            let holds = |table: &BlockTable| *len > 0 && first + len <= table.blocks().len() * block_size;
            if !groups.iter().all(|group| group.tables.get(index).is_some_and(holds)) {
                return Err(Error::input(format!("sequence {index} is empty, or longer than its cache was made for")));
            }
        }
        let sequence = |(index, &(first, len)): (usize, &(usize, usize))| {
            let held = |group: &PagedCache| {
                let start = group.window.map_or(0, |window| (first + 1).saturating_sub(window) / block_size);
                BlockTable::new(start, group.tables[index].blocks()[start..(first + len).div_ceil(block_size)].to_vec())
            };
            Sequence::new(vec![0; len], first).with_block_tables(groups.iter().map(held).collect())
        };
        Step::new(spans.iter().enumerate().map(sequence).collect(), block_size)
    }
}
