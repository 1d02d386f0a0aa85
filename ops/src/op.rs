//! An op is a type: its arguments, validation, reference and conformance cases.

use std::any::Any;
use std::fmt::Debug;
use std::rc::Rc;

use crate::conformance::{Case, Tolerance};
use crate::{Context, DType, Device, Error, Host, HostTensor, Result, Shape, Tensor};

/// A named operation. Register it with [`register_op!`](crate::register_op).
pub trait Op: 'static {
    /// The name in stats, reports and `--disable`.
    const NAME: &'static str;

    /// Its arguments. Reports print them to show a call's shapes.
    type Args<'a>: Debug;

    /// [`Tensor`], or `()` for an op that only writes to a cache.
    type Output: Output;

    /// Checks the arguments and describes the output. It runs before any provider, so no provider checks again.
    fn validate(args: &Self::Args<'_>) -> Result<<Self::Output as Output>::Spec>;

    /// The contract as plain code. It serves the `reference` device, fallbacks, and the checks of every provider.
    fn reference(args: &Self::Args<'_>, host: &mut Host<'_>) -> Result<<Self::Output as Output>::Host>;

    /// The reference on inputs rounded in a way that the op's contract allows the reduced class, if there is one.
    /// A result of that class passes when it is within tolerance of either.
    fn rounded_reference(_args: &Self::Args<'_>, _host: &mut Host<'_>) -> Result<Option<HostTensor>> {
        Ok(None)
    }

    /// How far a provider may be from the reference on this call.
    fn tolerance(args: &Self::Args<'_>) -> Tolerance;

    /// Its seeded conformance cases.
    fn cases() -> Vec<Case>;
}

/// The shape of a call's output, and whether it holds floats or ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    shape: Shape,
    is_float: bool,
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

    pub(crate) fn of(shape: Shape, dtype: DType) -> Self {
        Self { shape, is_float: dtype.is_float() }
    }

    #[inline]
    pub(crate) fn tensor(self, context: &Context, storage: Rc<dyn Any>) -> Tensor {
        let dtype = if self.is_float { context.activation_dtype() } else { DType::U32 };
        Tensor { owner: context.id(), shape: self.shape, dtype, storage }
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for crate::Tensor {}
    impl Sealed for () {}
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
    fn from_device<D: Device>(context: &Context, spec: Self::Spec, stored: Self::On<D>) -> Self;
    #[doc(hidden)]
    fn from_host(context: &Context, spec: Self::Spec, host: Self::Host) -> Result<Self>;
    #[doc(hidden)]
    fn tensor(&self) -> Option<&Tensor>;
    #[doc(hidden)]
    fn host_tensor(host: Self::Host) -> Option<HostTensor>;
}

impl Output for Tensor {
    type Spec = TensorSpec;
    type Host = HostTensor;
    type On<D: Device> = D::Tensor;

    #[inline]
    fn from_device<D: Device>(context: &Context, spec: TensorSpec, stored: D::Tensor) -> Self {
        spec.tensor(context, Rc::new(stored))
    }

    fn from_host(context: &Context, spec: TensorSpec, host: HostTensor) -> Result<Self> {
        if TensorSpec::of(host.shape(), host.dtype()) != spec {
            return Err(Error::input(format!(
                "the op's reference returned {host:?}, but its validation said {spec:?}"
            )));
        }
        context.upload_uncounted(&host)
    }

    fn tensor(&self) -> Option<&Tensor> {
        Some(self)
    }

    fn host_tensor(host: HostTensor) -> Option<HostTensor> {
        Some(host)
    }
}

impl Output for () {
    type Spec = ();
    type Host = ();
    type On<D: Device> = ();

    fn from_device<D: Device>(_: &Context, (): (), (): ()) {}

    fn from_host(_: &Context, (): (), (): ()) -> Result<()> {
        Ok(())
    }

    fn tensor(&self) -> Option<&Tensor> {
        None
    }

    fn host_tensor((): ()) -> Option<HostTensor> {
        None
    }
}
