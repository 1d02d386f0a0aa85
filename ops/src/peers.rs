//! The door between a context and the other ranks, where every byte that it gives them is counted.

use std::cell::{Cell, RefCell};

use crate::{Call, Context, Device, Error, Ranks, Result};

type Exchange = fn(&Ranks, &[u8]) -> Result<Vec<Vec<u8>>>;

#[derive(Default)]
pub(crate) struct Peers {
    pub(crate) bytes: Cell<u64>,
    /// In a conformance case, this rank and the values of each. They stand in for the ranks of a context that has none.
    pub(crate) known: RefCell<Option<(usize, Vec<Vec<f32>>)>>,
}

impl Context {
    /// The ranks that its models are split over, if they are.
    pub fn ranks(&self) -> Option<&Ranks> {
        self.0.options.ranks.as_ref()
    }

    /// Every rank's `values` on rank 0, and nothing on the others. They are counted.
    pub fn answers(&self, values: &[f32]) -> Result<Vec<Vec<f32>>> {
        self.with_peers(values, Ranks::answers)
    }

    /// Every rank's `values`, on every rank. They are counted.
    pub(crate) fn gather(&self, values: &[f32]) -> Result<Vec<Vec<f32>>> {
        self.with_peers(values, Ranks::gather)
    }

    /// The same for a check, which must not draw the other ranks into an exchange that they do not expect.
    pub(crate) fn known_parts(&self, values: &[f32]) -> Result<Vec<Vec<f32>>> {
        match (self.0.peers.known.borrow().clone(), self.ranks()) {
            (Some((rank, mut parts)), _) => {
                values.clone_into(&mut parts[rank]);
                Ok(parts)
            }
            (None, None) => Ok(vec![values.to_vec()]),
            (None, Some(_)) => Err(Error::input("only `conform` can check a collective across ranks")),
        }
    }

    fn count_to_peers(&self, values: &[f32]) -> Result<()> {
        self.0.peers.bytes.update(|total| total + size_of_val(values) as u64);
        self.door().map(drop)
    }

    fn with_peers(&self, values: &[f32], exchange: Exchange) -> Result<Vec<Vec<f32>>> {
        self.count_to_peers(values)?;
        let Some(ranks) = self.ranks() else { return self.known_parts(values) };
        let floats = |bytes: Vec<u8>| bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect();
        Ok(exchange(ranks, bytemuck::cast_slice(values))?.into_iter().map(floats).collect())
    }
}

impl<D: Device> Call<'_, D> {
    /// Replaces `values` by their sum over the ranks, and counts them. It is for a device whose memory the host reads in
    /// place.
    pub fn sum_over_ranks(&self, values: &mut [f32]) -> Result<()> {
        self.context.count_to_peers(values)?;
        if let Some(ranks) = self.context.ranks() {
            return ranks.sum(values);
        }
        let parts = self.context.known_parts(values)?;
        values.iter_mut().enumerate().for_each(|(at, value)| *value = parts.iter().map(|part| part[at]).sum());
        Ok(())
    }

    /// Every rank's `values`, in their order. This rank's are counted.
    pub fn gather_from_ranks(&self, values: &[f32]) -> Result<Vec<Vec<f32>>> {
        self.context.gather(values)
    }
}
