//! Weights in MLX's memory. Packed ones stay packed.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use opsel_ops::{DType, Decline, Error, HostWeight, Result, WeightRole};

use crate::form::Form;
use crate::joined::Joined;
use crate::mlx::{Array, Stream};

const UNKNOWN_FORMAT: &str = "the weight is not dense, affine or ggml's";

/// A weight in MLX's memory.
pub struct Weight {
    /// Keeps the bytes that it was copied from, so that their address names no other weight.
    pub(crate) source: HostWeight,
    /// `None` for a format that the providers decline.
    pub(crate) form: RefCell<Option<Form>>,
    /// The matrix that its form is a view of, if any, and its place among the parts of that.
    pub(crate) part_of: RefCell<Option<(Rc<Joined>, usize)>>,
    /// In the role of a vector, its values before they were rounded.
    exact: Option<Array>,
}

impl Weight {
    /// Its values in the device's type: `[rows, cols]`, or `[cols]` in the role of a vector. A packed one is an error.
    pub fn dense(&self) -> Result<Array> {
        match self.form()? {
            Form::Dense(array) => Ok(array),
            Form::Packed(_) => Err(Error::device("the weight is packed, expected a dense one")),
        }
    }

    /// The values of a weight in the role of a vector, as `[cols]` in `f32`.
    pub fn exact(&self) -> Result<&Array> {
        self.exact.as_ref().ok_or_else(|| Error::device("the weight is a matrix, expected a vector"))
    }

    /// `x · weightᵀ` in the type of `x`, for a dense or a packed matrix.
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

    /// Keeps its floats in `f32` from now on. A product of MLX's has the type of its inputs, so logits in `f32` need
    /// that, and converting the matrix in each step would cost more than the product.
    pub(crate) fn widen(&self, stream: &Stream) -> Result<()> {
        if self.form()?.is_narrow() {
            self.form.replace(Form::copy(&self.source, stream, DType::F32)?);
            crate::mlx::clear_cache()?;
        }
        Ok(())
    }
}

/// The matrices of a device, so that a tied table has one copy for both its roles.
#[derive(Default)]
pub(crate) struct Weights(RefCell<Vec<Weak<Weight>>>);

impl Weights {
    pub fn prepare(&self, source: &HostWeight, role: WeightRole, stream: &Stream, dtype: DType) -> Result<Rc<Weight>> {
        let weight = |form, exact| {
            Rc::new(Weight { source: source.clone(), form: RefCell::new(form), part_of: RefCell::default(), exact })
        };
        if role == WeightRole::Vector {
            let exact = Array::of_floats(&source.floats(), &[source.shape().cols()])?;
            return Ok(weight(Some(Form::Dense(stream.astype(&exact, dtype)?)), Some(exact)));
        }
        let mut matrices = self.0.borrow_mut();
        matrices.retain(|matrix| matrix.strong_count() > 0);
        if let Some(tied) = matrices.iter().filter_map(Weak::upgrade).find(|known| known.source.is_same(source)) {
            return Ok(tied);
        }
        let matrix = weight(Form::copy(source, stream, dtype)?, None);
        matrices.push(Rc::downgrade(&matrix));
        Ok(matrix)
    }
}
