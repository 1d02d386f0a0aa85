//! What an op returns, in each of the forms that it takes on the way.

use std::any::Any;
use std::iter;
use std::rc::Rc;

use crate::monitor::Held;
use crate::{Context, DType, Device, Error, HostTensor, Result, Shape, Tensor};

/// The shape of a call's output, and whether it holds floats or ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub(crate) shape: Shape,
    pub(crate) is_float: bool,
}

impl TensorSpec {
    /// Floats, in the device's activation type.
    #[inline]
    pub fn floats(shape: Shape) -> Self {
        Self { shape, is_float: true }
    }

    /// `u32` ids.
    #[inline]
    pub fn ids(shape: Shape) -> Self {
        Self { shape, is_float: false }
    }

    #[inline]
    pub(crate) fn of(shape: Shape, dtype: DType) -> Self {
        Self { shape, is_float: dtype.is_float() }
    }

    /// A tensor that belongs to no context and holds nothing, which only validation can take.
    #[inline]
    pub(crate) fn placeholder(self) -> Tensor {
        thread_local!(static NOTHING: Rc<dyn Any> = Rc::new(()));
        let dtype = if self.is_float { DType::F32 } else { DType::U32 };
        Tensor { owner: u64::MAX, shape: self.shape, dtype, storage: Held::new(NOTHING.with(Rc::clone)) }
    }

    #[inline]
    pub(crate) fn tensor(self, context: &Context, storage: Rc<dyn Any>) -> Tensor {
        let dtype = if self.is_float { context.activation_dtype() } else { DType::U32 };
        Tensor { owner: context.id(), shape: self.shape, dtype, storage: Held::new(storage) }
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for () {}
    impl Sealed for crate::Tensor {}
    impl Sealed for (crate::Tensor, crate::Tensor) {}
    impl Sealed for Vec<crate::Tensor> {}
}

/// What an op can return, in each of the forms that it takes on the way.
pub trait Output: sealed::Sealed + Sized {
    /// From validation: a [`TensorSpec`] for a tensor.
    type Spec: Copy;
    /// From the reference: a [`HostTensor`] for a tensor.
    type Host;
    /// From a provider: the device's own [`Device::Tensor`] for a tensor.
    type On<D: Device>;

    #[doc(hidden)]
    fn build(spec: Self::Spec, make: impl FnMut(TensorSpec) -> Result<Tensor>) -> Result<Self>;
    #[doc(hidden)]
    fn spec(&self) -> Result<Self::Spec>;
    #[doc(hidden)]
    fn to_host(&self, read: impl FnMut(&Tensor) -> Result<HostTensor>) -> Result<Self::Host>;
    #[doc(hidden)]
    fn tensors(&self) -> Vec<&Tensor>;
    #[doc(hidden)]
    fn host_tensors(host: Self::Host) -> Vec<HostTensor>;
    #[doc(hidden)]
    fn device_tensors<D: Device>(stored: Self::On<D>) -> impl Iterator<Item = D::Tensor>;
}

#[inline]
pub(crate) fn from_device<T: Output, D: Device>(context: &Context, spec: T::Spec, stored: T::On<D>) -> Result<T> {
    assemble(spec, T::device_tensors::<D>(stored), |spec, stored| {
        let holds_f32 = D::holds_f32(&stored) && spec.is_float;
        let tensor = spec.tensor(context, Rc::new(stored));
        Ok(if holds_f32 { Tensor { dtype: DType::F32, ..tensor } } else { tensor })
    })
}

/// The spec of each tensor of an output.
pub(crate) fn specs<T: Output>(spec: T::Spec) -> Result<Vec<TensorSpec>> {
    T::build(spec, |spec| Ok(spec.placeholder()))?.tensors().into_iter().map(Output::spec).collect()
}

/// The output whose tensors `place` makes from those of a reference.
pub(crate) fn from_host<T: Output>(
    spec: T::Spec,
    host: Vec<HostTensor>,
    mut place: impl FnMut(HostTensor) -> Result<Tensor>,
) -> Result<T> {
    assemble(spec, host.into_iter(), |spec, host| match TensorSpec::of(host.shape(), host.dtype()) == spec {
        true => place(host),
        false => Err(Error::input(format!("the op's reference returned {host:?}, but its validation said {spec:?}"))),
    })
}

#[inline]
fn assemble<T: Output, P>(
    spec: T::Spec,
    mut parts: impl Iterator<Item = P>,
    mut make: impl FnMut(TensorSpec, P) -> Result<Tensor>,
) -> Result<T> {
    let miscounted = || Error::device("it returned another number of tensors than the call has outputs");
    let output = T::build(spec, |spec| make(spec, parts.next().ok_or_else(miscounted)?));
    if output.is_ok() && parts.next().is_some() { Err(miscounted()) } else { output }
}

impl Output for () {
    type Spec = ();
    type Host = ();
    type On<D: Device> = ();

    fn build((): (), _: impl FnMut(TensorSpec) -> Result<Tensor>) -> Result<()> {
        Ok(())
    }

    fn spec(&self) -> Result<()> {
        Ok(())
    }

    fn to_host(&self, _: impl FnMut(&Tensor) -> Result<HostTensor>) -> Result<()> {
        Ok(())
    }

    fn tensors(&self) -> Vec<&Tensor> {
        Vec::new()
    }

    fn host_tensors((): ()) -> Vec<HostTensor> {
        Vec::new()
    }

    fn device_tensors<D: Device>((): ()) -> impl Iterator<Item = D::Tensor> {
        iter::empty()
    }
}

impl Output for Tensor {
    type Spec = TensorSpec;
    type Host = HostTensor;
    type On<D: Device> = D::Tensor;

    #[inline]
    fn build(spec: TensorSpec, mut make: impl FnMut(TensorSpec) -> Result<Tensor>) -> Result<Self> {
        make(spec)
    }

    #[inline]
    fn spec(&self) -> Result<TensorSpec> {
        Ok(TensorSpec::of(self.shape, self.dtype))
    }

    fn to_host(&self, mut read: impl FnMut(&Tensor) -> Result<HostTensor>) -> Result<HostTensor> {
        read(self)
    }

    fn tensors(&self) -> Vec<&Tensor> {
        vec![self]
    }

    fn host_tensors(host: HostTensor) -> Vec<HostTensor> {
        vec![host]
    }

    #[inline]
    fn device_tensors<D: Device>(stored: D::Tensor) -> impl Iterator<Item = D::Tensor> {
        iter::once(stored)
    }
}

impl Output for (Tensor, Tensor) {
    type Spec = (TensorSpec, TensorSpec);
    type Host = (HostTensor, HostTensor);
    type On<D: Device> = (D::Tensor, D::Tensor);

    fn build(spec: Self::Spec, mut make: impl FnMut(TensorSpec) -> Result<Tensor>) -> Result<Self> {
        Ok((make(spec.0)?, make(spec.1)?))
    }

    #[inline]
    fn spec(&self) -> Result<Self::Spec> {
        Ok((self.0.spec()?, self.1.spec()?))
    }

    fn to_host(&self, mut read: impl FnMut(&Tensor) -> Result<HostTensor>) -> Result<Self::Host> {
        Ok((read(&self.0)?, read(&self.1)?))
    }

    fn tensors(&self) -> Vec<&Tensor> {
        vec![&self.0, &self.1]
    }

    fn host_tensors(host: Self::Host) -> Vec<HostTensor> {
        vec![host.0, host.1]
    }

    fn device_tensors<D: Device>(stored: Self::On<D>) -> impl Iterator<Item = D::Tensor> {
        [stored.0, stored.1].into_iter()
    }
}

/// The most tensors in an output.
const MOST: usize = 4;

/// Up to four tensors.
impl Output for Vec<Tensor> {
    type Spec = [Option<TensorSpec>; MOST];
    type Host = Vec<HostTensor>;
    type On<D: Device> = Vec<D::Tensor>;

    fn build(spec: Self::Spec, make: impl FnMut(TensorSpec) -> Result<Tensor>) -> Result<Self> {
        spec.into_iter().flatten().map(make).collect()
    }

    #[inline]
    fn spec(&self) -> Result<Self::Spec> {
        if self.is_empty() || self.len() > MOST {
            return Err(Error::input(format!("the call has {} outputs, expected 1 to {MOST}", self.len())));
        }
        Ok(std::array::from_fn(|index| self.get(index).map(|tensor| TensorSpec::of(tensor.shape, tensor.dtype))))
    }

    fn to_host(&self, read: impl FnMut(&Tensor) -> Result<HostTensor>) -> Result<Self::Host> {
        self.iter().map(read).collect()
    }

    fn tensors(&self) -> Vec<&Tensor> {
        self.iter().collect()
    }

    fn host_tensors(host: Self::Host) -> Vec<HostTensor> {
        host
    }

    fn device_tensors<D: Device>(stored: Self::On<D>) -> impl Iterator<Item = D::Tensor> {
        stored.into_iter()
    }
}
