//! The processes that one model is split over, and the messages between them.

use std::fmt;
use std::ops::Range;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::{Error, Result};

/// A sum of fewer floats than this costs more in messages than in bytes.
const SMALL_SUM: usize = 1 << 14;

/// What a message is for. One of another topic than its receiver expects shows that the ranks are out of step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topic {
    /// What rank 0 wants done next. The others wait for that as long as rank 0 is alive.
    Order,
    /// What a rank tells rank 0.
    Answer,
    /// Terms of a sum.
    Sum,
    /// A rank's part of a whole.
    Part,
}

/// Moves bytes between ranks. Messages from one rank to another arrive in the order in which they were sent.
pub trait Communicator: Send + Sync + RefUnwindSafe {
    /// This process's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Sends each of `outgoing` to its rank, and returns the next message from each rank of `from`.
    ///
    /// It never waits for ever: a rank that stalls, or sends another topic, is an error that names it.
    fn exchange(&self, topic: Topic, outgoing: &[(usize, &[u8])], from: &[usize]) -> Result<Vec<Vec<u8>>>;
}

/// This process among its peers. A clone is another handle to the same.
#[derive(Clone)]
pub struct Ranks {
    communicator: Arc<dyn Communicator>,
    is_out_of_step: Arc<AtomicBool>,
}

impl Ranks {
    /// The ranks that `communicator` reaches.
    pub fn new(communicator: Arc<dyn Communicator>) -> Self {
        Self { communicator, is_out_of_step: Arc::default() }
    }

    /// This process's number. Rank 0 schedules, samples and prints.
    pub fn rank(&self) -> usize {
        self.communicator.rank()
    }

    /// How many there are.
    pub fn size(&self) -> usize {
        self.communicator.size()
    }

    /// Says that this rank has stopped in the middle of what all were doing. It sends nothing from now on.
    pub fn fall_out_of_step(&self) {
        self.is_out_of_step.store(true, Ordering::Relaxed);
    }

    /// Whether a message or a pass has failed. The others may then be waiting, so the whole job must be ended.
    pub fn is_out_of_step(&self) -> bool {
        self.is_out_of_step.load(Ordering::Relaxed)
    }

    /// On rank 0, sends `order` to the others.
    pub fn order(&self, order: &[u8]) -> Result<()> {
        self.exchange(Topic::Order, &Vec::from_iter(self.peers().map(|peer| (peer, order))), &[]).map(drop)
    }

    /// On another rank, waits for the next order.
    pub fn next_order(&self) -> Result<Vec<u8>> {
        Ok(self.exchange(Topic::Order, &[], &[0])?.concat())
    }

    /// Every rank's `answer`, in their order, on rank 0. The others get nothing.
    pub fn answers(&self, answer: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.rank() > 0 {
            return self.exchange(Topic::Answer, &[(0, answer)], &[]);
        }
        let others = self.exchange(Topic::Answer, &[], &Vec::from_iter(self.peers()))?;
        Ok([answer.to_vec()].into_iter().chain(others).collect())
    }

    /// Every rank's `part`, in their order, on every rank.
    pub fn gather(&self, part: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.all_to_all(Topic::Part, |_| part)
    }

    /// Replaces `values` by their sum over the ranks. Terms are added in the order of the ranks, so every rank gets the
    /// same bits, and an element's bits do not depend on how many others there are.
    pub fn sum(&self, values: &mut [f32]) -> Result<()> {
        let (len, size) = (values.len(), self.size());
        // With many ranks and values, each adds up one slice, so that it moves twice its values and not `size` times.
        let is_sliced = size > 2 && len >= SMALL_SUM;
        let slice = |rank: usize| if is_sliced { rank * len / size..(rank + 1) * len / size } else { 0..len };
        let terms = self.all_to_all(Topic::Sum, |rank| bytemuck::cast_slice(&values[slice(rank)]))?;
        values[slice(self.rank())].fill(0.0);
        for (rank, term) in terms.iter().enumerate() {
            self.take(rank, term, slice(self.rank()), values, |sum, term| sum + term)?;
        }
        if is_sliced {
            for (rank, sum) in self.gather(bytemuck::cast_slice(&values[slice(self.rank())]))?.iter().enumerate() {
                self.take(rank, sum, slice(rank), values, |_, sum| sum)?;
            }
        }
        Ok(())
    }

    /// Merges the floats that `rank` has sent into a range of `values`.
    fn take(
        &self,
        rank: usize,
        sent: &[u8],
        range: Range<usize>,
        values: &mut [f32],
        merge: impl Fn(f32, f32) -> f32,
    ) -> Result<()> {
        let (found, expected) = (sent.len(), range.len() * size_of::<f32>());
        if found != expected {
            self.fall_out_of_step();
            return Err(Error::device(format!(
                "rank {rank} sent {found} bytes for a sum of {expected}: it is at another call"
            )));
        }
        let pairs = values[range].iter_mut().zip(sent.as_chunks().0);
        pairs.for_each(|(value, &sent)| *value = merge(*value, f32::from_ne_bytes(sent)));
        Ok(())
    }

    fn peers(&self) -> impl Iterator<Item = usize> {
        let own = self.rank();
        (0..self.size()).filter(move |&rank| rank != own)
    }

    /// What each rank has for this one, its own included.
    fn all_to_all<'a>(&self, topic: Topic, for_rank: impl Fn(usize) -> &'a [u8]) -> Result<Vec<Vec<u8>>> {
        let (outgoing, from): (Vec<_>, Vec<_>) = self.peers().map(|peer| ((peer, for_rank(peer)), peer)).unzip();
        let mut all = self.exchange(topic, &outgoing, &from)?;
        all.insert(self.rank(), for_rank(self.rank()).to_vec());
        Ok(all)
    }

    fn exchange(&self, topic: Topic, outgoing: &[(usize, &[u8])], from: &[usize]) -> Result<Vec<Vec<u8>>> {
        if self.is_out_of_step() {
            return Err(Error::device("the ranks are out of step, after an earlier error"));
        }
        self.communicator.exchange(topic, outgoing, from).inspect_err(|_| self.fall_out_of_step())
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}
