//! The forms in which MLX holds a matrix, and which of them each of a checkpoint's formats becomes.

use opsel_ops::{
    AffineWeight, Bytes, DType, GgmlType, GgmlWeight, HostTensor, HostWeight, PlannedWeight, Result, Shape, WeightRole,
};

use crate::mlx::{Array, Packed, Stream};

/// Elements that share a scale in MXFP4.
const MXFP4_GROUP: usize = 32;

#[derive(Clone)]
pub(crate) enum Form {
    /// `[rows, cols]`, or `[cols]` in the role of a vector.
    Dense(Array),
    Packed(Packed),
}

impl Form {
    /// A copy of `source` with its floats in `dtype`, or `None` for a format that the providers decline.
    pub fn copy(source: &HostWeight, stream: &Stream, dtype: DType) -> Result<Option<Self>> {
        let part = |tensor: &HostTensor| {
            let array = Array::new(tensor.bytes(), &[tensor.shape().rows(), tensor.shape().cols()], tensor.dtype())?;
            if tensor.dtype() == dtype || !tensor.dtype().is_float() {
                return Ok(array);
            }
            // Converted now, so that the model is never in memory in both types.
            let converted = stream.astype(&array, dtype)?;
            stream.eval([&converted]).map(|()| converted)
        };
        let affine = |it: &AffineWeight| -> Result<Self> {
            let (codes, scales, biases) = (part(it.codes())?, part(it.scales())?, Some(part(it.biases())?));
            Ok(Self::Packed(Packed { codes, scales, biases, group_size: it.group_size(), bits: it.bits() }))
        };
        let form = match source {
            HostWeight::Dense(tensor) => Self::Dense(part(tensor)?),
            HostWeight::Affine(weight) => affine(weight)?,
            HostWeight::Ggml(ggml) if ggml.kind() == GgmlType::MXFP4 => Self::Packed(mxfp4(ggml)?),
            HostWeight::Ggml(ggml) => match ggml.to_affine() {
                Some(weight) => affine(&weight)?,
                None => Self::Dense(part(&HostTensor::from_f32(source.shape(), source.floats())?)?),
            },
            _ => return Ok(None),
        };
        source.release();
        Ok(Some(form))
    }

    /// What a weight will take on a device whose activations are in `dtype`.
    pub fn planned_bytes(planned: &PlannedWeight, dtype: DType) -> u64 {
        let (elements, f32) = (planned.host.shape().elements(), size_of::<f32>());
        let float = if planned.makes_logits { f32 } else { dtype.size() };
        let affine = |it: &AffineWeight| elements * it.bits() / 8 + elements / it.group_size() * 2 * float;
        let bytes = match &planned.host {
            _ if planned.roles == [WeightRole::Vector] => elements * (f32 + float),
            HostWeight::Dense(_) => elements * float,
            HostWeight::Affine(weight) => affine(weight),
            HostWeight::Ggml(ggml) if ggml.kind() == GgmlType::MXFP4 => elements / 2 + elements / MXFP4_GROUP,
            HostWeight::Ggml(ggml) => affine_block(ggml.kind()).as_ref().map_or(elements * float, affine),
            _ => 0,
        };
        bytes as u64
    }

    /// Its arrays, each with a row for each of the matrix's.
    pub fn arrays(&self) -> Vec<&Array> {
        match self {
            Self::Dense(array) => vec![array],
            Self::Packed(packed) => [&packed.codes, &packed.scales].into_iter().chain(&packed.biases).collect(),
        }
    }

    /// Whether it has floats of less than 32 bits.
    pub fn is_narrow(&self) -> bool {
        self.arrays().iter().any(|array| matches!(array.dtype(), Ok(DType::BF16)))
    }

    /// The same format, with what `change` makes of each array and its index.
    pub fn map(&self, change: impl Fn(usize, &Array) -> Result<Array>) -> Result<Self> {
        Ok(match self {
            Self::Dense(array) => Self::Dense(change(0, array)?),
            Self::Packed(it) => {
                let biases = it.biases.as_ref().map(|biases| change(2, biases)).transpose()?;
                Self::Packed(Packed { codes: change(0, &it.codes)?, scales: change(1, &it.scales)?, biases, ..*it })
            }
        })
    }

    /// `x` times its transpose, in the type of `x`. A stack of matrices takes a stack of as many.
    pub fn apply(&self, stream: &Stream, x: &Array) -> Result<Array> {
        let product = match self {
            Self::Dense(weight) => stream.matmul(x, &stream.swap_last_axes(weight)?),
            Self::Packed(weight) => stream.quantized_matmul(x, weight),
        };
        stream.astype(&product?, x.dtype()?)
    }
}

/// The affine form of one block of this type, if it has one.
fn affine_block(kind: GgmlType) -> Option<AffineWeight> {
    GgmlWeight::new(kind, Shape::new(1, kind.block_len()), Bytes::new(vec![0u8; kind.block_bytes()])).ok()?.to_affine()
}

/// A block of ggml's is its scale, and then bytes whose low halves are its first 16 codes. MLX has the scales apart,
/// and each byte holds two neighbours.
fn mxfp4(weight: &GgmlWeight) -> Result<Packed> {
    let (rows, cols) = (weight.shape().rows(), weight.shape().cols());
    let (mut codes, mut scales) = (Vec::with_capacity(rows * cols / 2), Vec::with_capacity(rows * cols / MXFP4_GROUP));
    for row in (0..rows).map(|row| weight.blocks(row)) {
        for block in row.chunks(GgmlType::MXFP4.block_bytes()) {
            let pairs = block[1..].as_chunks::<2>().0;
            scales.push(block[0]);
            codes.extend(pairs.iter().map(|[first, second]| first & 15 | second << 4));
            codes.extend(pairs.iter().map(|[first, second]| first >> 4 | second & 0xf0));
        }
    }
    let (codes, scales) =
        (Array::new(&codes, &[rows, cols / 8], DType::U32)?, Array::of_bytes(&scales, &[rows, cols / MXFP4_GROUP])?);
    Ok(Packed { codes, scales, biases: None, group_size: MXFP4_GROUP, bits: 4 })
}
