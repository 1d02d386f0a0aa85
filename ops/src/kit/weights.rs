//! One copy of a weight that is prepared for two roles.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::{Rc, Weak};

use crate::{HostWeight, Result};

/// A device's weight `W`, which several [`Weight`](crate::Weight)s may stand for.
pub struct Shared<W> {
    /// Keeps the addresses that identify it from being given to other bytes.
    host: HostWeight,
    weight: W,
}

impl<W> Deref for Shared<W> {
    type Target = W;

    fn deref(&self) -> &W {
        &self.weight
    }
}

/// Lets [`Device::prepare_weight`](crate::Device::prepare_weight) tell that it has seen a weight, as it has when a
/// model's head is tied to its embedding. It keeps no weight alive.
pub struct SharedWeights<W> {
    /// By the address of their first bytes.
    known: RefCell<HashMap<*const u8, Weak<Shared<W>>>>,
}

impl<W> Default for SharedWeights<W> {
    fn default() -> Self {
        Self { known: RefCell::default() }
    }
}

impl<W> SharedWeights<W> {
    /// What `prepare` made for the same bytes of the checkpoint, if that is still in use, or else what it makes now.
    pub fn get_or_prepare(&self, host: &HostWeight, prepare: impl FnOnce() -> Result<W>) -> Result<Rc<Shared<W>>> {
        let address = host.address();
        let known = self.known.borrow().get(&address).and_then(Weak::upgrade);
        if let Some(known) = known.filter(|known| known.host.is_same(host)) {
            return Ok(known);
        }
        let shared = Rc::new(Shared { weight: prepare()?, host: host.clone() });
        self.known.borrow_mut().insert(address, Rc::downgrade(&shared));
        Ok(shared)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bytes, DType, HostTensor, Shape};

    #[test]
    fn only_the_same_bytes_read_the_same_way_share_a_copy() {
        let (weights, bytes) = (SharedWeights::default(), Bytes::new(vec![0u16; 8]));
        let prepare = |bytes: &Bytes, rows, dtype, copy: u8| {
            let host = HostWeight::Dense(HostTensor::new(Shape::new(rows, 8 / rows), dtype, bytes.clone()).unwrap());
            weights.get_or_prepare(&host, || Ok(copy)).unwrap()
        };
        let first = prepare(&bytes, 2, DType::F16, 0);
        assert_eq!(**prepare(&bytes, 2, DType::F16, 1), **first);
        assert_eq!(**prepare(&Bytes::new(vec![1u16; 8]), 2, DType::F16, 2), 2);
        let other_type = prepare(&bytes, 2, DType::BF16, 3);
        assert_eq!([**other_type, **prepare(&bytes, 4, DType::BF16, 4)], [3, 4]);
    }
}
