//! Sets up a device's free memory through uploads alone, so that it works on any device.

use crate::{Context, HostTensor, Platform, Result, Shape, Tensor, TensorSpec};

/// What dirty memory holds: far from any result, finite as a run's stale values are, and exact in every float type.
const DIRT: f32 = 4096.0;
/// A larger tensor gets no guards, and no kernel makes it.
pub(super) const SMALL: usize = 1 << 18;
/// What devices pad rows and columns to.
const TILE: usize = 32;

pub(super) fn dirt(spec: TensorSpec) -> Result<HostTensor> {
    match spec.is_float {
        true => HostTensor::from_f32(spec.shape, vec![DIRT; spec.shape.elements()]),
        false => HostTensor::from_u32(spec.shape, vec![0x4580_0000; spec.shape.elements()]),
    }
}

/// Leaves dirt in the buffers that tensors of `specs` will be given next. An upload pads with zeros, so the last of them
/// are as large as the padding would make the tensor.
pub(crate) fn soil(context: &Context, specs: &[TensorSpec]) -> Result<()> {
    let mut freed = Vec::new();
    for (row_tile, col_tile) in [(1, 1), (1, TILE), (TILE, TILE)] {
        for spec in specs {
            let shape =
                Shape::new(spec.shape.rows().next_multiple_of(row_tile), spec.shape.cols().next_multiple_of(col_tile));
            if shape.elements() <= SMALL {
                freed.push(context.upload_uncounted(&dirt(TensorSpec { shape, ..*spec })?)?);
            }
        }
    }
    context.sync()
}

/// Dirty tensors on both sides of dirty holes, which a call's outputs will fill.
pub(super) struct Fence(Vec<(Tensor, HostTensor)>);

impl Fence {
    /// Several holes use up the buffers of this size that were free already, wherever those lie.
    pub(super) fn around(context: &Context, outputs: &[TensorSpec]) -> Result<Self> {
        Self::with_holes(context, outputs, if context.info().platform == Platform::Simulator { 1 } else { 4 })
    }

    pub(super) fn with_holes(context: &Context, outputs: &[TensorSpec], count: usize) -> Result<Self> {
        let (mut guards, mut holes) = (Vec::new(), Vec::new());
        for &spec in outputs {
            let (values, is_small) = (dirt(spec)?, spec.shape.elements() <= SMALL);
            for index in 0..if is_small { 2 * count + 1 } else { 1 } {
                let tensor = context.upload_uncounted(&values)?;
                match is_small && index % 2 == 0 {
                    true => guards.push((tensor, values.clone())),
                    false => holes.push(tensor),
                }
            }
        }
        context.sync()?;
        Ok(Self(guards))
    }

    pub(super) fn is_intact(&self, context: &Context) -> Result<bool> {
        for (guard, values) in &self.0 {
            if context.download_uncounted(guard)?.floats() != values.floats() {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
