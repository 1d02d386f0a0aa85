//! An op is a type: its arguments, validation, reference and conformance cases.

use std::fmt::Debug;

use crate::conformance::{Case, Restorer, Saver, Tolerance, not_exportable};
use crate::{Host, HostTensor, Output, Result};

/// A named operation. Register it with [`register_op!`](crate::register_op).
pub trait Op: 'static {
    /// The name in stats, reports and `--disable`.
    const NAME: &'static str;

    /// Its arguments. Reports print them to show a call's shapes.
    type Args<'a>: Debug;

    /// A [`Tensor`](crate::Tensor), a pair or a `Vec` of them, or `()` for an op that only writes to a cache.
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

    #[doc(hidden)]
    fn save(_args: &Self::Args<'_>, _to: &mut Saver<'_>) -> Result<()> {
        Ok(())
    }

    #[doc(hidden)]
    fn restore(_from: &mut Restorer<'_, '_, '_>) -> Result<()> {
        Err(not_exportable(Self::NAME))
    }

    #[doc(hidden)]
    const IS_FUSED: bool = false;

    #[doc(hidden)]
    fn rounded_outputs(args: &Self::Args<'_>, host: &mut Host<'_>) -> Result<Vec<HostTensor>> {
        Ok(Self::rounded_reference(args, host)?.into_iter().collect())
    }

    #[doc(hidden)]
    fn cache_tolerance(args: &Self::Args<'_>) -> Tolerance {
        Self::tolerance(args)
    }
}
