//! Which part of a model is one rank's.

use std::ops::Range;

/// One rank's place among those that a model is split over. The default is the whole model.
///
/// Parts are as even as their units allow, and the first ranks get the larger ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Share {
    rank: usize,
    ranks: usize,
}

impl Default for Share {
    fn default() -> Self {
        Self { rank: 0, ranks: 1 }
    }
}

impl Share {
    /// Kernels work in tiles, so a cut between two of this many is best where there is the choice.
    const TILE: usize = 32;

    pub(crate) fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, ranks }
    }

    /// Whether the model is split at all.
    pub fn is_split(self) -> bool {
        self.ranks > 1
    }

    /// Whether this is the rank that adds what must enter a sum only once.
    pub fn is_first(self) -> bool {
        self.rank == 0
    }

    /// The number of ranks.
    pub fn ranks(self) -> usize {
        self.ranks
    }

    /// Every rank's, in their order.
    pub fn all(self) -> impl Iterator<Item = Self> {
        (0..self.ranks).map(move |rank| Self { rank, ..self })
    }

    /// Its part of `total` features. They are cut only every `grain`, unless that leaves a rank without any. `None` when
    /// there are fewer than ranks.
    pub fn features(self, total: usize, grain: usize) -> Option<Range<usize>> {
        let grain = if total / grain < self.ranks { 1 } else { grain };
        let tile = least_multiple(grain, Self::TILE);
        let unit = if total.is_multiple_of(tile) && total / tile >= self.ranks { tile } else { grain };
        self.units(total / unit).map(|units| units.start * unit..units.end * unit)
    }

    /// Its heads of queries and of keys, with the features of all query heads cut as [`Share::features`] does. When the ranks
    /// outnumber the KV heads, several have the same one. `None` when there are too few heads for the ranks.
    pub fn heads(self, heads: [usize; 2], head_dim: usize, grain: usize) -> Option<[Range<usize>; 2]> {
        self.heads_in_runs(heads, least_multiple(grain, head_dim) / head_dim).or_else(|| self.heads_in_runs(heads, 1))
    }

    fn heads_in_runs(self, [heads, kv_heads]: [usize; 2], fewest: usize) -> Option<[Range<usize>; 2]> {
        let group = heads / kv_heads;
        let unit = least_multiple(group, fewest);
        if let Some(units) = self.units(heads.div_ceil(unit)) {
            let own = units.start * unit..(units.end * unit).min(heads);
            return Some([own.clone(), own.start / group..own.end / group]);
        }
        // The ranks are dealt out to the KV heads as heads were to the ranks, and each takes a part of its head's group.
        if unit != group || self.ranks.div_ceil(kv_heads) > group / fewest {
            return None;
        }
        let crews = (0..kv_heads).filter_map(|head| Some((head, Self::new(head, kv_heads).units(self.ranks)?)));
        let (kv_head, crew) = crews.into_iter().find(|(_, crew)| crew.contains(&self.rank))?;
        let units = Self::new(self.rank - crew.start, crew.len()).units(group / fewest)?;
        let first = kv_head * group;
        Some([first + units.start * fewest..first + units.end * fewest, kv_head..kv_head + 1])
    }

    fn units(self, count: usize) -> Option<Range<usize>> {
        let start = |rank: usize| rank * (count / self.ranks) + rank.min(count % self.ranks);
        (count >= self.ranks).then(|| start(self.rank)..start(self.rank + 1))
    }
}

fn least_multiple(a: usize, b: usize) -> usize {
    (1..b).map(|times| times * a).find(|multiple| multiple.is_multiple_of(b)).unwrap_or(a * b)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn heads(ranks: usize, heads: [usize; 2], head_dim: usize, grain: usize) -> Option<Vec<[Range<usize>; 2]>> {
        Share::new(0, ranks).all().map(|share| share.heads(heads, head_dim, grain)).collect()
    }

    #[test]
    fn features_are_cut_between_groups_and_unevenly_where_they_must() {
        let parts = |total, grain| Option::from_iter(Share::new(0, 3).all().map(|share| share.features(total, grain)));
        assert_eq!(parts(1024, 256), Some(vec![0..512, 512..768, 768..1024]));
        assert_eq!(parts(128, 1), Some(vec![0..64, 64..96, 96..128]));
        assert_eq!(parts(50257, 1), Some(vec![0..16753, 16753..33505, 33505..50257]));
        assert_eq!(parts(512, 256), Some(vec![0..192, 192..352, 352..512]));
        assert_eq!(parts(2, 1), None::<Vec<_>>);
    }

    #[test]
    fn heads_stay_with_their_kv_head_which_is_repeated_when_ranks_outnumber_them() {
        assert_eq!(heads(2, [9, 3], 64, 64), Some(vec![[0..6, 0..2], [6..9, 2..3]]));
        assert_eq!(heads(3, [8, 2], 64, 1), Some(vec![[0..2, 0..1], [2..4, 0..1], [4..8, 1..2]]));
        assert_eq!(heads(2, [12, 12], 64, 256), Some(vec![[0..8, 0..8], [8..12, 8..12]]));
        assert_eq!(heads(4, [8, 2], 128, 256), Some(vec![[0..2, 0..1], [2..4, 0..1], [4..6, 1..2], [6..8, 1..2]]));
        assert_eq!(heads(2, [4, 2], 32, 128), Some(vec![[0..2, 0..1], [2..4, 1..2]]));
        assert_eq!([heads(9, [8, 2], 128, 256), heads(2, [1, 1], 64, 1)], [None, None]);
    }
}
