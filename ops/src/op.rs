//! An op is a type: its arguments, validation, reference and conformance cases.

use std::fmt::{self, Debug};

use crate::conformance::{Case, Tolerance, not_exportable};
use crate::unstable::{Restorer, Saver};
use crate::{Cost, Host, Output, Result};

/// A variation of an op, such as a soft cap in attention. A provider lists those that it implements in
/// [`Provider::FEATURES`](crate::Provider::FEATURES), and never meets a call that uses another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Feature(&'static str);

impl Feature {
    /// A feature that declines and reports call by this name.
    pub const fn new(name: &'static str) -> Self {
        Self(name)
    }
}

impl fmt::Display for Feature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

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

    /// The features that a call with these valid arguments uses.
    #[inline]
    fn features(_args: &Self::Args<'_>) -> impl Iterator<Item = Feature> {
        std::iter::empty()
    }

    /// The contract as plain code. It serves the `reference` device, fallbacks, and the checks of every provider.
    fn reference(args: &Self::Args<'_>, host: &mut Host<'_>) -> Result<<Self::Output as Output>::Host>;

    /// The reference on inputs rounded in a way that the op's contract allows the reduced class, if there is one.
    /// A result of that class passes when it is within tolerance of either.
    fn rounded_reference(
        _args: &Self::Args<'_>,
        _host: &mut Host<'_>,
    ) -> Result<Option<<Self::Output as Output>::Host>> {
        Ok(None)
    }

    /// What the call reads and the work that it takes. By default that is what its reference reads, and no arithmetic,
    /// so an op that multiplies matrices or uses a cache says its own.
    fn cost(args: &Self::Args<'_>, host: &mut Host<'_>) -> Result<Cost> {
        Self::reference(args, host).map(|_| host.take_reads())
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
    fn cache_tolerance(args: &Self::Args<'_>) -> Tolerance {
        Self::tolerance(args)
    }
}
