//! Looks inside a call that has just run.

use std::rc::Rc;

use super::{Archive, ShadowKv};
use crate::conformance::{self, Deviation};
use crate::{CallEvent, Cost, HostTensor, Result, Shape, Tensor, TensorSpec};

/// Tells a tensor from every other that is alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(usize);

impl TensorId {
    /// That of `tensor`.
    pub fn of(tensor: &Tensor) -> Self {
        Self(Rc::as_ptr(&tensor.storage).addr())
    }
}

/// The checks' own methods of a [`CallEvent`].
pub trait InspectCall {
    /// What it read, and the work that it took.
    fn cost(&self) -> Result<Cost>;

    /// The values of the tensors in its cost. These transfers are not counted.
    fn inputs(&self) -> Result<Vec<HostTensor>>;

    /// The identities of the tensors that [`CallEvent::outputs`] gives the values of.
    fn output_ids(&self) -> impl Iterator<Item = TensorId>;

    /// Runs the reference on the device's own input tensors, with the checkpoint's weights and the caches of `shadow`,
    /// and finds the element where the device is furthest from it. None of these transfers is counted.
    fn compare(&self, shadow: &mut ShadowKv) -> Result<Deviation>;

    /// The call as plain data, once [`InspectCall::compare`] has seen it with this `shadow`.
    fn archive(&self, shadow: &mut ShadowKv) -> Result<Archive>;

    /// Leaves dirt in the free memory that later outputs of these shapes will get, unless `done` has the shape already.
    fn soil(&self, done: &mut Vec<Shape>) -> Result<()>;
}

impl InspectCall for CallEvent<'_> {
    fn cost(&self) -> Result<Cost> {
        self.call.cost(self.context)
    }

    fn inputs(&self) -> Result<Vec<HostTensor>> {
        self.cost()?.tensors.iter().map(|tensor| self.context.download_uncounted(tensor)).collect()
    }

    fn output_ids(&self) -> impl Iterator<Item = TensorId> {
        self.outputs.iter().map(|tensor| TensorId::of(tensor))
    }

    fn compare(&self, shadow: &mut ShadowKv) -> Result<Deviation> {
        self.call.expected(self.context, shadow)?.compare(self.context, self.outputs, shadow)
    }

    fn archive(&self, shadow: &mut ShadowKv) -> Result<Archive> {
        self.call.archive(self.context, self.outputs, shadow)
    }

    fn soil(&self, done: &mut Vec<Shape>) -> Result<()> {
        let new = self.outputs.iter().filter(|tensor| tensor.dtype.is_float() && !done.contains(&tensor.shape));
        let specs: Vec<_> = new.map(|tensor| TensorSpec::floats(tensor.shape)).collect();
        done.extend(specs.iter().map(|spec| spec.shape));
        conformance::soil(self.context, &specs)
    }
}
