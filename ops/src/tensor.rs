//! Tensors: opaque ones on a device, and plain ones on the host.

use std::any::Any;
use std::borrow::Cow;
use std::cell::OnceCell;
use std::fmt;
use std::rc::Rc;

use half::{bf16, f16};

use crate::context::ContextId;
use crate::monitor::Held;
use crate::{Bytes, Context, Error, Result, TensorSpec};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    BF16,
    /// Token ids, and the words of packed weights.
    U32,
}

impl DType {
    /// Bytes in one element.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        !matches!(self, Self::U32)
    }

    /// The nearest value that this type holds.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::BF16 => bf16::from_f32(value).to_f32(),
            Self::U32 => value as u32 as f32,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::U32 => "u32",
        })
    }
}

/// Rows and columns. Activations are `[tokens, features]`, weights `[outputs, inputs]`, and a vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    rows: usize,
    cols: usize,
}

impl Shape {
    /// `[rows, cols]`.
    pub const fn new(rows: usize, cols: usize) -> Self {
        Self { rows, cols }
    }

    /// The number of rows.
    pub const fn rows(self) -> usize {
        self.rows
    }

    /// The length of a row.
    pub const fn cols(self) -> usize {
        self.cols
    }

    /// The number of elements.
    pub const fn elements(self) -> usize {
        self.rows.saturating_mul(self.cols)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}, {}]", self.rows, self.cols)
    }
}

/// A value on a device, never empty and never changed. Only that device understands its storage.
pub struct Tensor {
    pub(crate) owner: ContextId,
    pub(crate) shape: Shape,
    pub(crate) dtype: DType,
    pub(crate) storage: Held<Rc<dyn Any>>,
}

impl Tensor {
    /// Its logical shape, without any padding that the device keeps.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.shape.rows
    }

    /// The length of a row.
    #[inline]
    pub fn cols(&self) -> usize {
        self.shape.cols
    }

    /// The device's activation type, or [`DType::U32`] for ids. Logits may be `f32` on any device.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// What a download of it adds to the stats.
    pub fn size_in_bytes(&self) -> u64 {
        (self.shape.elements() * self.dtype.size()) as u64
    }

    /// Its shape, or an error naming `argument` when it holds ids. For an op's validation.
    #[inline]
    pub fn float_shape(&self, argument: &'static str) -> Result<Shape> {
        if self.dtype.is_float() { Ok(self.shape) } else { Err(Error::shape(argument, self.shape, "floats, not ids")) }
    }

    pub(crate) fn share(&self) -> Self {
        Self { storage: self.storage.clone(), ..*self }
    }

    pub(crate) fn staged(context: &Context, values: HostTensor) -> Self {
        TensorSpec::of(values.shape, values.dtype).tensor(context, Rc::new(Staged { values, placed: OnceCell::new() }))
    }

    pub(crate) fn as_staged(&self) -> Option<&Staged> {
        self.storage.downcast_ref()
    }

    /// The device's storage.
    pub(crate) fn stored(&self) -> &dyn Any {
        &**self.as_staged().and_then(|staged| staged.placed.get()).unwrap_or(self).storage
    }
}

/// The storage of a tensor whose values the host knows: what passes between the references of a fused op, and a
/// case's input, which reaches the device only just before the call.
pub(crate) struct Staged {
    pub(crate) values: HostTensor,
    pub(crate) placed: OnceCell<Tensor>,
}

impl Staged {
    /// Whether `tensor` has these values on the device.
    pub(crate) fn is_held_by(&self, context: &Context, tensor: &Tensor) -> Result<bool> {
        let found = context.download_uncounted(tensor)?;
        // The bytes make a NaN equal to itself, and the floats one zero to the other.
        Ok(**found.bytes() == **self.values.bytes() || found.floats() == self.values.floats())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}

/// A row-major, little-endian tensor in host memory, never empty and cheap to clone.
#[derive(Clone)]
pub struct HostTensor {
    shape: Shape,
    dtype: DType,
    bytes: Bytes,
}

impl HostTensor {
    /// A tensor over `bytes`, which must be exactly as long as the shape and type say.
    pub fn new(shape: Shape, dtype: DType, bytes: Bytes) -> Result<Self> {
        if shape.elements() == 0 {
            return Err(Error::shape("tensor", shape, "at least one element"));
        }
        let expected = shape.elements().saturating_mul(dtype.size());
        if bytes.size() != expected {
            return Err(Error::input(format!("{dtype}{shape} takes {expected} bytes, found {}", bytes.size())));
        }
        Ok(Self { shape, dtype, bytes })
    }

    /// An `f32` tensor.
    pub fn from_f32(shape: Shape, values: Vec<f32>) -> Result<Self> {
        Self::new(shape, DType::F32, Bytes::new(values))
    }

    /// A `u32` tensor.
    pub fn from_u32(shape: Shape, values: Vec<u32>) -> Result<Self> {
        Self::new(shape, DType::U32, Bytes::new(values))
    }

    /// `values`, each converted to the nearest value of `dtype`.
    pub fn from_floats(shape: Shape, dtype: DType, values: impl IntoIterator<Item = f32>) -> Result<Self> {
        let values = values.into_iter();
        let bytes = match dtype {
            DType::F32 => Bytes::new(values.collect::<Vec<_>>()),
            DType::F16 => Bytes::new(values.map(f16::from_f32).collect::<Vec<_>>()),
            DType::BF16 => Bytes::new(values.map(bf16::from_f32).collect::<Vec<_>>()),
            DType::U32 => Bytes::new(values.map(|value| value as u32).collect::<Vec<_>>()),
        };
        Self::new(shape, dtype, bytes)
    }

    /// Its shape.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Its bytes, which may be unaligned.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// All elements as `f32`, borrowed when that is what they are.
    pub fn floats(&self) -> Cow<'_, [f32]> {
        if let (DType::F32, Ok(values)) = (self.dtype, bytemuck::try_cast_slice(&self.bytes)) {
            return Cow::Borrowed(values);
        }
        let mut values = vec![0.0; self.shape.elements()];
        self.read(0, &mut values);
        Cow::Owned(values)
    }

    /// All elements of a `u32` tensor.
    pub fn ids(&self) -> Result<Vec<u32>> {
        if self.dtype != DType::U32 {
            return Err(Error::input(format!("expected u32 ids, found {self:?}")));
        }
        Ok(self.bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect())
    }

    /// Fills `out` with the elements from index `start` on.
    pub(crate) fn read(&self, start: usize, out: &mut [f32]) {
        fn widen<const N: usize>(bytes: &[u8], out: &mut [f32], convert: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &element)| *value = convert(element));
        }
        let size = self.dtype.size();
        let bytes = &self.bytes[start * size..(start + out.len()) * size];
        match self.dtype {
            DType::F32 => widen(bytes, out, f32::from_le_bytes),
            DType::F16 => widen(bytes, out, |half| f16::from_le_bytes(half).to_f32()),
            DType::BF16 => widen(bytes, out, |half| f32::from_bits(u32::from(u16::from_le_bytes(half)) << 16)),
            DType::U32 => widen(bytes, out, |word| u32::from_le_bytes(word) as f32),
        }
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.dtype, self.shape)
    }
}
