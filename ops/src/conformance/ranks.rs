//! The inputs of a collective's cases.

use super::Trial;
use crate::{Result, Tensor};

/// A context that has no ranks plays each of this many in turn.
const STAND_INS: usize = 3;

impl Trial<'_> {
    /// This rank's input, and the width of each rank's, which `cols` gives. Every rank draws them all, so a check knows
    /// the right result without asking.
    pub(crate) fn across_ranks(&mut self, rows: usize, cols: impl Fn(usize) -> usize) -> Result<(Tensor, Vec<u32>)> {
        let (rank, size) =
            self.context.ranks().map_or((self.round() % STAND_INS, STAND_INS), |it| (it.rank(), it.size()));
        let dtype = self.activation_dtype();
        let part =
            |rank| Vec::from_iter(self.values(rows * cols(rank), 1.0).into_iter().map(|value| dtype.round(value)));
        let parts: Vec<_> = (0..size).map(part).collect();
        let own = self.tensor_of(rows, cols(rank), parts[rank].clone())?;
        self.context.0.peers.known.replace(Some((rank, parts)));
        Ok((own, (0..size).map(|rank| cols(rank) as u32).collect()))
    }
}
