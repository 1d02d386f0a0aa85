//! Seeded inputs for cases. Activations use all the bits of the device's type and no more: an upload is exact, and a
//! kernel that rounds further shows.

use std::fmt;

use rand::{Rng, RngCore, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::Trial;
use crate::{
    AffineWeight, Bytes, DType, GgmlType, HostTensor, HostWeight, Result, Sequence, Shape, Step, Tensor, Weight,
    WeightRole,
};

/// A weight of this many elements is drawn once for all rounds and providers of its case.
const SHARED_FROM: usize = 1 << 19;

/// A way that a checkpoint stores a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightFormat {
    /// Floats of this type.
    Dense(DType),
    /// Codes of so many bits, in groups of so many, with scales and biases of this type.
    #[non_exhaustive]
    Affine(usize, usize, DType),
    /// Blocks of this type, which a device that does not read them meets as `f32`.
    Ggml(GgmlType),
}

impl WeightFormat {
    /// Codes of `bits` bits in groups of `group_size`, with scales and biases of the type `scales`.
    pub const fn affine(bits: usize, group_size: usize, scales: DType) -> Self {
        Self::Affine(bits, group_size, scales)
    }

    /// Each of ggml's types, MXFP4 and FP8 among them, with the length of its block.
    pub fn blocks() -> impl Iterator<Item = (Self, usize)> {
        GgmlType::ALL.iter().map(|&kind| (Self::Ggml(kind), kind.block_len()))
    }

    /// The form of most checkpoints.
    pub const BF16: Self = Self::Dense(DType::BF16);
    /// The form of most quantised checkpoints.
    pub const Q4: Self = Self::Affine(4, 64, DType::BF16);
    /// Each dense type.
    pub const DENSE: &[Self] = &[Self::Dense(DType::F32), Self::Dense(DType::F16), Self::BF16];
    /// Each code width at each group size, and each type of scale.
    pub const AFFINE: &[Self] = &[
        Self::Affine(4, 32, DType::F16),
        Self::Q4,
        Self::Affine(4, 128, DType::F32),
        Self::Affine(8, 32, DType::BF16),
        Self::Affine(8, 64, DType::F16),
        Self::Affine(8, 128, DType::BF16),
    ];
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dense(dtype) => dtype.fmt(f),
            Self::Affine(bits, group_size, dtype) => write!(f, "q{bits}g{group_size}{dtype}"),
            Self::Ggml(kind) => f.write_str(&kind.to_string().to_lowercase()),
        }
    }
}

impl Trial<'_> {
    /// A bell-shaped value with mean 0 and deviation 1: the sum of four uniform ones.
    fn bell(&mut self) -> f32 {
        let bits = self.rng.next_u64();
        let sum: u64 = [0, 16, 32, 48].iter().map(|shift| (bits >> shift) & 0xffff).sum();
        (sum as f32 / 65535.0 - 2.0) * 3f32.sqrt()
    }

    /// A number below `bound`, which is at least 1.
    pub fn below(&mut self, bound: usize) -> usize {
        self.rng.random_range(0..bound as u64) as usize
    }

    /// `count` values with mean 0 and this deviation.
    pub fn values(&mut self, count: usize, deviation: f32) -> Vec<f32> {
        (0..count).map(|_| self.bell() * deviation).collect()
    }

    /// A tensor of values with mean 0 and this deviation.
    pub fn tensor(&mut self, rows: usize, cols: usize, deviation: f32) -> Result<Tensor> {
        let values = self.values(rows * cols, deviation);
        self.tensor_of(rows, cols, values)
    }

    /// A tensor of these values, rounded to the device's type.
    pub fn tensor_of(&mut self, rows: usize, cols: usize, mut values: Vec<f32>) -> Result<Tensor> {
        let dtype = self.activation_dtype();
        values.iter_mut().for_each(|value| *value = dtype.round(*value));
        self.stage(&HostTensor::from_f32(Shape::new(rows, cols), values)?)
    }

    /// `rows` of `offset` plus `values`, in the form that the device gives a model's logits. It may have more bits than
    /// an upload keeps, so the device's own product makes them, where it has one.
    pub fn logits_of(&mut self, rows: usize, offset: f32, values: &[f32]) -> Result<Tensor> {
        let cols = values.len() / rows;
        // Each row of `x` picks its own column of the weight, and the last one, which holds the offset.
        let picks = (0..rows).flat_map(|row| (0..=rows).map(move |col| f32::from(col == row || col == rows)));
        let x = HostTensor::from_floats(Shape::new(rows, rows + 1), DType::F32, picks)?;
        let weight = (0..cols).flat_map(|col| (0..rows).map(move |row| values[row * cols + col]).chain([offset]));
        let weight = HostTensor::from_floats(Shape::new(cols, rows + 1), DType::BF16, weight)?;
        match self.feeder.logits(&x, HostWeight::Dense(weight)) {
            Some(logits) => Ok(logits),
            None => self.tensor_of(rows, cols, values.iter().map(|value| offset + value).collect()),
        }
    }

    /// A tensor of these ids.
    pub fn ids_of(&mut self, rows: usize, cols: usize, ids: Vec<u32>) -> Result<Tensor> {
        self.stage(&HostTensor::from_u32(Shape::new(rows, cols), ids)?)
    }

    /// The input of a product. One term in a long sum is within rounding, unless it is large: each row's ends are, so
    /// that a dropped end shows.
    pub(crate) fn product_input(&mut self, tokens: usize, inputs: usize) -> Result<Tensor> {
        let values = self.values(tokens * inputs, 1.0);
        self.product_input_of(inputs, values)
    }

    pub(crate) fn product_input_of(&mut self, inputs: usize, mut values: Vec<f32>) -> Result<Tensor> {
        for row in values.chunks_mut(inputs) {
            [0, inputs - 1].into_iter().for_each(|end| row[end] = 4f32.copysign(row[end]));
        }
        self.tensor_of(values.len() / inputs, inputs, values)
    }

    /// The `bf16` scales of a norm, near 1.
    pub(crate) fn norm_weight(&mut self, len: usize) -> Result<Weight> {
        let scales = self.values(len, 0.25).into_iter().map(|value| 1.0 + value).collect();
        self.vector_of(DType::BF16, scales)
    }

    /// A weight of one row in the role [`WeightRole::Vector`], with these values rounded to `dtype`.
    pub fn vector_of(&mut self, dtype: DType, values: Vec<f32>) -> Result<Weight> {
        let row = HostTensor::from_floats(Shape::new(1, values.len()), dtype, values)?;
        self.weight_of(HostWeight::Dense(row), WeightRole::Vector)
    }

    /// A weight whose values have a deviation near 0.05.
    pub fn weight(&mut self, shape: Shape, format: WeightFormat, role: WeightRole) -> Result<Weight> {
        let host = self.host_weight(shape, format)?;
        self.weight_of(host, role)
    }

    /// `host`, prepared by the device.
    pub fn weight_of(&mut self, host: HostWeight, role: WeightRole) -> Result<Weight> {
        self.context.weight(host, role)
    }

    /// A weight whose values have a deviation near 0.05, before the device has seen it.
    pub fn host_weight(&mut self, shape: Shape, format: WeightFormat) -> Result<HostWeight> {
        if shape.elements() < SHARED_FROM {
            return self.draw_weight(shape, format);
        }
        let index = self.shared_weights_used;
        self.shared_weights_used += 1;
        let wanted = format!("{format}{shape}");
        if self.shared_weights.get(index).is_none_or(|(made, _)| *made != wanted) {
            let own =
                std::mem::replace(&mut self.rng, Xoshiro256PlusPlus::seed_from_u64(self.shared_seed ^ index as u64));
            let weight = self.draw_weight(shape, format);
            self.rng = own;
            self.shared_weights.truncate(index);
            self.shared_weights.push((wanted, weight?));
        }
        Ok(self.shared_weights[index].1.clone())
    }

    fn draw_weight(&mut self, shape: Shape, format: WeightFormat) -> Result<HostWeight> {
        let (bits, group_size, dtype) = match format {
            WeightFormat::Affine(bits, group_size, dtype) => (bits, group_size, dtype),
            WeightFormat::Ggml(kind) => return self.ggml_weight(shape, kind),
            WeightFormat::Dense(dtype) => {
                let values = (0..shape.elements()).map(|_| self.bell() * 0.05);
                return Ok(HostWeight::Dense(HostTensor::from_floats(shape, dtype, values)?));
            }
        };
        let words = Shape::new(shape.rows(), shape.cols() * bits / 32);
        let codes = HostTensor::from_u32(words, (0..words.elements()).map(|_| self.rng.next_u32()).collect())?;
        let groups = Shape::new(shape.rows(), shape.cols() / group_size.max(1));
        let top = 2f32.powi(bits as i32) - 1.0;
        let mut spread = |_| self.rng.random_range(0.1..0.25) * if self.rng.random() { 1.0 } else { -1.0 };
        let spreads: Vec<f32> = (0..groups.elements()).map(&mut spread).collect();
        let scales = HostTensor::from_floats(groups, dtype, spreads.iter().map(|spread| spread / top))?;
        let biases = spreads.iter().map(|spread| -spread * self.rng.random_range(0.4..0.6));
        let biases = HostTensor::from_floats(groups, dtype, biases)?;
        Ok(HostWeight::Affine(AffineWeight::new(codes, scales, biases, bits, group_size)?))
    }

    /// A weight whose bytes start at an odd address, as a file's can.
    pub(crate) fn unaligned_weight(&mut self, shape: Shape, format: WeightFormat, role: WeightRole) -> Result<Weight> {
        let shift = |tensor: &HostTensor| {
            let bytes = Bytes::new([&[0u8][..], tensor.bytes()].concat());
            HostTensor::new(tensor.shape(), tensor.dtype(), bytes.slice(1..bytes.len())?)
        };
        let host = match self.host_weight(shape, format)? {
            HostWeight::Dense(tensor) => HostWeight::Dense(shift(&tensor)?),
            unaligned @ HostWeight::Ggml(_) => unaligned,
            HostWeight::Affine(w) => {
                let (codes, scales, biases) = (shift(w.codes())?, shift(w.scales())?, shift(w.biases())?);
                HostWeight::Affine(AffineWeight::new(codes, scales, biases, w.bits(), w.group_size())?)
            }
        };
        self.weight_of(host, role)
    }

    /// Tokens in the device's KV blocks.
    pub fn block_size(&self) -> usize {
        self.context.kv_block_size()
    }

    /// A step with no cache, of sequences given as their first position and number of tokens.
    pub fn step(&self, spans: &[(usize, usize)]) -> Result<Step> {
        Step::new(spans.iter().map(|&(first, len)| Sequence::new(vec![0; len], first)).collect(), self.block_size())
    }

    /// The type that the device's float tensors hold.
    pub fn activation_dtype(&self) -> DType {
        self.context.activation_dtype()
    }
}
