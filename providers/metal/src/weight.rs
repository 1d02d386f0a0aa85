//! Weights in MLX's memory. Packed ones stay packed.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use opsel_ops::{DType, Decline, Error, HostTensor, HostWeight, Result, WeightRole};

use crate::joined::Joined;
use crate::mlx::{Affine, Array, Stream};

const UNKNOWN_FORMAT: &str = "the weight is not dense, affine or ggml's";

/// A weight in MLX's memory.
pub struct Weight {
    /// Keeps the bytes that it was copied from, so that their address names no other weight.
    pub(crate) source: HostWeight,
    /// `None` for a format that the providers decline.
    pub(crate) form: RefCell<Option<Form>>,
    /// The matrix that its form is a view of, if any, and its place among the parts of that.
    pub(crate) part_of: RefCell<Option<(Rc<Joined>, usize)>>,
}

#[derive(Clone)]
pub(crate) enum Form {
    /// `[rows, cols]`, or `[cols]` in the role of a vector.
    Dense(Array),
    Affine(Affine),
}

impl Form {
    /// Its arrays, each with a row for each of the matrix's.
    pub fn arrays(&self) -> Vec<&Array> {
        match self {
            Self::Dense(array) => vec![array],
            Self::Affine(affine) => vec![&affine.codes, &affine.scales, &affine.biases],
        }
    }

    /// The same format, with what `change` makes of each array and its index.
    pub fn map(&self, change: impl Fn(usize, &Array) -> Result<Array>) -> Result<Self> {
        Ok(match self {
            Self::Dense(array) => Self::Dense(change(0, array)?),
            Self::Affine(it) => {
                let (codes, scales, biases) = (change(0, &it.codes)?, change(1, &it.scales)?, change(2, &it.biases)?);
                Self::Affine(Affine { codes, scales, biases, ..*it })
            }
        })
    }

    /// `x` times its transpose.
    pub fn apply(&self, stream: &Stream, x: &Array) -> Result<Array> {
        match self {
            Self::Dense(weight) => stream.matmul(x, &stream.transpose(weight)?),
            Self::Affine(weight) => stream.quantized_matmul(x, weight),
        }
    }
}

impl Weight {
    /// Its values in the device's type: `[rows, cols]`, or `[cols]` in the role of a vector. A packed one is an error.
    pub fn dense(&self) -> Result<Array> {
        match self.form()? {
            Form::Dense(array) => Ok(array),
            Form::Affine(_) => Err(Error::device("the weight is packed, expected a dense one")),
        }
    }

    /// `x · weightᵀ`, for a dense or a packed matrix.
    pub fn apply(&self, stream: &Stream, x: &Array) -> Result<Array> {
        self.form()?.apply(stream, x)
    }

    pub(crate) fn accepts(weight: &HostWeight) -> Result<(), Decline> {
        let is_known = matches!(weight, HostWeight::Dense(_) | HostWeight::Affine(_) | HostWeight::Ggml(_));
        Decline::unless(is_known, UNKNOWN_FORMAT)
    }

    pub(crate) fn form(&self) -> Result<Form> {
        self.form.borrow().clone().ok_or_else(|| Error::device(UNKNOWN_FORMAT))
    }
}

/// The matrices of a device, so that a tied table has one copy for both its roles.
#[derive(Default)]
pub(crate) struct Weights(RefCell<Vec<Weak<Weight>>>);

impl Weights {
    pub fn prepare(&self, source: &HostWeight, role: WeightRole, stream: &Stream, dtype: DType) -> Result<Rc<Weight>> {
        if role == WeightRole::Vector {
            return copy(source, true, stream, dtype);
        }
        let mut matrices = self.0.borrow_mut();
        matrices.retain(|matrix| matrix.strong_count() > 0);
        if let Some(tied) = matrices.iter().filter_map(Weak::upgrade).find(|known| is_same(&known.source, source)) {
            return Ok(tied);
        }
        copy(source, false, stream, dtype).inspect(|matrix| matrices.push(Rc::downgrade(matrix)))
    }
}

fn copy(source: &HostWeight, is_vector: bool, stream: &Stream, dtype: DType) -> Result<Rc<Weight>> {
    let part = |tensor: &HostTensor| {
        let shape = [tensor.shape().rows(), tensor.shape().cols()];
        let array = Array::new(tensor.bytes(), &shape[usize::from(is_vector)..], tensor.dtype())?;
        if tensor.dtype() == dtype || !tensor.dtype().is_float() {
            return Ok(array);
        }
        // Converted now, so that the model is never in memory in both types.
        let converted = stream.astype(&array, dtype)?;
        stream.eval([&converted]).map(|()| converted)
    };
    let converted = match source {
        HostWeight::Ggml(ggml) => match ggml.to_affine() {
            Some(affine) => HostWeight::Affine(affine),
            None => HostWeight::Dense(HostTensor::from_f32(source.shape(), source.floats())?),
        },
        _ => source.clone(),
    };
    let form = match &converted {
        HostWeight::Dense(tensor) => Some(Form::Dense(part(tensor)?)),
        HostWeight::Affine(affine) => Some(Form::Affine(Affine {
            codes: part(affine.codes())?,
            scales: part(affine.scales())?,
            biases: part(affine.biases())?,
            group_size: affine.group_size(),
            bits: affine.bits(),
        })),
        _ => None,
    };
    source.release();
    Ok(Rc::new(Weight { source: source.clone(), form: RefCell::new(form), part_of: RefCell::default() }))
}

/// Whether both read the same memory in the same way.
fn is_same(a: &HostWeight, b: &HostWeight) -> bool {
    let same = |a: &HostTensor, b: &HostTensor| {
        (a.bytes().as_ptr(), a.shape(), a.dtype()) == (b.bytes().as_ptr(), b.shape(), b.dtype())
    };
    match (a, b) {
        (HostWeight::Dense(a), HostWeight::Dense(b)) => same(a, b),
        (HostWeight::Affine(a), HostWeight::Affine(b)) => {
            let parts = [(a.codes(), b.codes()), (a.scales(), b.scales()), (a.biases(), b.biases())];
            a.bits() == b.bits() && parts.into_iter().all(|(a, b)| same(a, b))
        }
        (HostWeight::Ggml(a), HostWeight::Ggml(b)) => {
            let same_row = |row| std::ptr::eq(a.row(row), b.row(row));
            (a.kind(), a.shape()) == (b.kind(), b.shape()) && (0..a.shape().rows()).all(same_row)
        }
        _ => false,
    }
}
