//! Weights: as the checkpoint stores them, and as a device has prepared them.

use std::any::Any;
use std::fmt;

use crate::context::ContextId;
use crate::monitor::Held;
use crate::{Bytes, DType, Error, GgmlWeight, HostTensor, Precision, Result, Shape};

/// The op that will read a weight, so that a device can pick its layout. A tied table is prepared once for each role.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WeightRole {
    /// The `[outputs, inputs]` matrix of [`Matmul`](crate::Matmul).
    Matmul,
    /// The `[vocabulary, features]` table of [`Embedding`](crate::Embedding).
    Embedding,
    /// One dense row, such as the scale of [`RmsNorm`](crate::RmsNorm).
    Vector,
}

/// A matrix in MLX's affine quantisation: an element is `code * scale + bias`, with a scale and a bias for each group
/// of a row. Scales can be negative.
#[derive(Clone)]
pub struct AffineWeight {
    codes: HostTensor,
    scales: HostTensor,
    biases: HostTensor,
    bits: usize,
    group_size: usize,
}

impl AffineWeight {
    /// Checks that the three tensors describe one matrix. `bits` is 4 or 8, and `group_size` 32, 64 or 128.
    pub fn new(
        codes: HostTensor,
        scales: HostTensor,
        biases: HostTensor,
        bits: usize,
        group_size: usize,
    ) -> Result<Self> {
        if ![4, 8].contains(&bits) || ![32, 64, 128].contains(&group_size) {
            return Err(Error::input(format!(
                "{bits} bits in groups of {group_size} are not supported: expected 4 or 8 bits in groups of 32, 64 or 128"
            )));
        }
        if codes.dtype() != DType::U32 || !scales.dtype().is_float() || scales.dtype() != biases.dtype() {
            return Err(Error::input(format!(
                "expected u32 codes with scales and biases of one float type, found {codes:?}, {scales:?} and {biases:?}"
            )));
        }
        let cols = codes.shape().cols() * (32 / bits);
        if !cols.is_multiple_of(group_size) {
            return Err(Error::shape(
                "weight",
                codes.shape(),
                format!("whole groups of {group_size} {bits}-bit codes"),
            ));
        }
        let groups = Shape::new(codes.shape().rows(), cols / group_size);
        for (argument, found) in [("scales", scales.shape()), ("biases", biases.shape())] {
            if found != groups {
                return Err(Error::shape(
                    argument,
                    found,
                    format!("{groups} for {bits} bits in groups of {group_size}"),
                ));
            }
        }
        Ok(Self { codes, scales, biases, bits, group_size })
    }

    /// The shape of the matrix that it stands for.
    pub fn shape(&self) -> Shape {
        Shape::new(self.codes.shape().rows(), self.scales.shape().cols() * self.group_size)
    }

    /// `u32` words, `[rows, cols * bits / 32]`, each with its first code in the lowest bits.
    pub fn codes(&self) -> &HostTensor {
        &self.codes
    }

    /// `[rows, cols / group_size]`.
    pub fn scales(&self) -> &HostTensor {
        &self.scales
    }

    /// `[rows, cols / group_size]`, in the type of the scales.
    pub fn biases(&self) -> &HostTensor {
        &self.biases
    }

    /// Bits in a code.
    pub fn bits(&self) -> usize {
        self.bits
    }

    /// Elements that share a scale and a bias.
    pub fn group_size(&self) -> usize {
        self.group_size
    }

    fn read_row(&self, row: usize, out: &mut [f32]) {
        let groups = self.scales.shape().cols();
        let group_bytes = self.group_size * self.bits / 8;
        let codes = self.codes.bytes()[row * groups * group_bytes..].chunks(group_bytes);
        for (group, (out, codes)) in out.chunks_mut(self.group_size).zip(codes).enumerate() {
            let (mut scale, mut bias) = ([0.0], [0.0]);
            self.scales.read(row * groups + group, &mut scale);
            self.biases.read(row * groups + group, &mut bias);
            let value = |code: u8| f32::from(code) * scale[0] + bias[0];
            if self.bits == 8 {
                out.iter_mut().zip(codes).for_each(|(out, &code)| *out = value(code));
            } else {
                let pairs = out.as_chunks_mut().0.iter_mut();
                pairs.zip(codes).for_each(|(pair, &byte)| *pair = [value(byte & 15), value(byte >> 4)]);
            }
        }
    }
}

/// A weight as its checkpoint stores it. More formats will come: a device declines the ones that it does not know, or
/// widens them with [`HostWeight::floats`].
#[derive(Clone)]
#[non_exhaustive]
pub enum HostWeight {
    /// `f32`, `f16` or `bf16` elements.
    Dense(HostTensor),
    /// Packed 4-bit or 8-bit codes.
    Affine(AffineWeight),
    /// Blocks from a GGUF file, or MXFP4 or FP8 from safetensors, for a device that
    /// [reads them](crate::Device::reads_ggml).
    Ggml(GgmlWeight),
}

impl HostWeight {
    /// The shape of the matrix that it stands for.
    pub fn shape(&self) -> Shape {
        match self {
            Self::Dense(tensor) => tensor.shape(),
            Self::Affine(affine) => affine.shape(),
            Self::Ggml(ggml) => ggml.shape(),
        }
    }

    /// The bytes that the checkpoint spends on it.
    pub fn size_in_bytes(&self) -> u64 {
        match self {
            Self::Ggml(ggml) => ggml.size_in_bytes(),
            _ => self.parts().iter().map(|part| part.size() as u64).sum(),
        }
    }

    /// Writes the values of one row to `out`.
    ///
    /// # Panics
    /// When the row does not exist, or `out` is not as long as a row.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.shape().rows() && out.len() == self.shape().cols(), "no such row of {self:?}");
        match self {
            Self::Dense(tensor) => tensor.read(row * out.len(), out),
            Self::Affine(affine) => affine.read_row(row, out),
            Self::Ggml(ggml) => ggml.read_row(row, out),
        }
    }

    /// The whole matrix, widened to `f32`.
    pub fn floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.shape().elements()];
        values.chunks_mut(self.shape().cols()).enumerate().for_each(|(row, out)| self.read_row(row, out));
        values
    }

    /// Lets its mapped pages leave memory, once a device has its own copy. It stays readable.
    pub fn release(&self) {
        self.parts().iter().for_each(|part| part.release());
    }

    /// The same matrix in `f32`. It takes memory only once it is read.
    pub(crate) fn widened(&self) -> Result<Self> {
        let (source, shape) = (self.clone(), self.shape());
        let bytes = Bytes::deferred(shape.elements(), move || {
            let values = source.floats();
            source.release();
            values
        });
        HostTensor::new(shape, DType::F32, bytes).map(Self::Dense)
    }

    fn parts(&self) -> Vec<&Bytes> {
        match self {
            Self::Dense(tensor) => vec![tensor.bytes()],
            Self::Affine(affine) => vec![affine.codes.bytes(), affine.scales.bytes(), affine.biases.bytes()],
            Self::Ggml(ggml) => ggml.parts(),
        }
    }
}

impl fmt::Debug for HostWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(tensor) => tensor.fmt(f),
            Self::Affine(affine) => write!(f, "q{}/{}{}", affine.bits, affine.group_size, affine.shape()),
            Self::Ggml(ggml) => ggml.fmt(f),
        }
    }
}

/// A weight that a device has prepared. It keeps the checkpoint's form too, which fallbacks and checks read.
pub struct Weight {
    pub(crate) owner: ContextId,
    pub(crate) host: HostWeight,
    pub(crate) shape: Shape,
    pub(crate) role: WeightRole,
    pub(crate) precision: Precision,
    pub(crate) storage: Held<Box<dyn Any>>,
}

impl Weight {
    /// The shape of the matrix that it stands for.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The checkpoint's form, for a provider to see the format before it accepts.
    #[inline]
    pub fn host(&self) -> &HostWeight {
        &self.host
    }

    /// Its shape, or an error naming `argument` when it was prepared for another role. For an op's validation.
    #[inline]
    pub fn shape_for(&self, argument: &'static str, role: WeightRole) -> Result<Shape> {
        if self.role == role {
            return Ok(self.shape);
        }
        Err(Error::input(format!("`{argument}` was prepared for the role {:?}, expected {role:?}", self.role)))
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.host.fmt(f)
    }
}
