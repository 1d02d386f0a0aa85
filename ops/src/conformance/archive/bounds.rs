//! What makes a call from a file bad input, before any provider can be blamed for it.

use std::any::TypeId;

use super::{Archive, malformed};
use crate::conformance::{Expected, ShadowKv};
use crate::{Error, GreedyArgmax, Op, Result, TensorSpec};

/// An output may always have this many elements, so that a call's sizes can be edited by hand.
const ANY_OUTPUT: usize = 1 << 24;

#[derive(Clone, Copy)]
pub(in crate::conformance) struct Bounds {
    output_elements: usize,
}

impl Bounds {
    /// Refuses an argument that holds a NaN, unless the op's contract says what becomes of one.
    pub(super) fn of<O: Op>(archive: &Archive) -> Result<Self> {
        let mut output_elements = ANY_OUTPUT;
        // An array that is no tensor of floats or ids is its argument's to judge.
        for (name, tensor) in archive.arrays.keys().filter_map(|name| Some((name, archive.tensor(name).ok()?))) {
            if name.starts_with("expected.") || name.starts_with("found.") {
                output_elements = output_elements.max(tensor.shape().elements());
            } else if TypeId::of::<O>() != TypeId::of::<GreedyArgmax>()
                && let Some(at) = tensor.floats().iter().position(|value| value.is_nan())
            {
                return Err(malformed(name, format!("element {at} is NaN, so the mistake lies before this call")));
            }
        }
        Ok(Self { output_elements })
    }

    /// A few numbers in a small file can ask for any amount of memory.
    pub(in crate::conformance) fn check_outputs(self, outputs: &[TensorSpec]) -> Result<()> {
        match outputs.iter().find(|output| output.shape.elements() > self.output_elements) {
            None => Ok(()),
            Some(TensorSpec { shape, .. }) => Err(Error::input(format!(
                "the call's sizes give an output of {shape}, which is larger than any result that was exported with it"
            ))),
        }
    }

    /// No provider can agree with a reference that has overflowed, in its outputs or in the cache's type.
    pub(in crate::conformance) fn check_result(expected: &Expected, shadow: &ShadowKv) -> Result<()> {
        let has_bad_output = expected.outputs.iter().any(|it| it.floats().iter().any(|value| !value.is_finite()));
        let mut written = shadow.journal.iter().filter_map(|write| shadow.get(&write.cache, write.block));
        if has_bad_output || written.any(|block| block.keys.iter().chain(&block.values).any(|it| it.is_infinite())) {
            return Err(Error::input(
                "the reference's own result is not finite, so these arguments can judge no provider",
            ));
        }
        Ok(())
    }
}
