//! Inputs of ordinary size: zeros and denormals would not time as real values do.

use opsel_ops::{Context, DType, HostTensor, Result, Shape, Tensor};

/// Copies of an input fill this many bytes, so that a benchmark reads it from memory, as a model does, and not from
/// the last-level cache.
pub const WORKING_SET: usize = 256 << 20;

pub fn words() -> impl Iterator<Item = u32> {
    std::iter::successors(Some(1u32), |word| Some(word.wrapping_mul(1_664_525).wrapping_add(1_013_904_223)))
}

/// Values between -1 and 1.
pub fn floats(shape: Shape, dtype: DType) -> Result<HostTensor> {
    let values = words().take(shape.elements()).map(|word| word.cast_signed() as f32 / i32::MAX as f32);
    HostTensor::from_floats(shape, dtype, values)
}

pub fn activations(context: &Context, rows: usize, cols: usize) -> Result<Tensor> {
    context.upload(&floats(Shape::new(rows, cols), DType::F32)?)
}
