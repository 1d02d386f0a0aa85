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
pub(super) fn soil(context: &Context, specs: &[TensorSpec]) -> Result<()> {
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
    pub(super) fn around(context: &Context, outputs: &[TensorSpec]) -> Result<Self> {
        let (mut guards, mut holes) = (Vec::new(), Vec::new());
        let is_slow = context.info().platform == Platform::Simulator;
        for &spec in outputs {
            // Several holes use up the buffers of this size that were free already, wherever those lie.
            let count = if spec.shape.elements() > SMALL {
                1
            } else if is_slow {
                3
            } else {
                9
            };
            let values = dirt(spec)?;
            for index in 0..count {
                let tensor = context.upload_uncounted(&values)?;
                match count > 1 && index % 2 == 0 {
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
