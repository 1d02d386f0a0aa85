//! Ops that are defined by their decomposition into other ops.
//!
//! The decomposition is a fused op's validation and its reference, and it is what runs on a device with no provider for
//! it. So a fused op is never missing and never a fallback. A backend provides one as it provides any other op.

mod add_norm;
mod gated_projection;
mod parts;
mod projections;
mod rotate_and_cache;
mod site;

use std::fmt::Debug;

pub use add_norm::{AddNorm, AddNormArgs};
pub use gated_projection::{GatedProjection, GatedProjectionArgs};
pub use parts::Parts;
pub use projections::{Projections, ProjectionsArgs};
pub use rotate_and_cache::{Angles, RotateAndCache, RotateAndCacheArgs};
pub use site::{FusedSite, Part};

use self::parts::Mode;
use crate::conformance::{Case, Tolerance, not_exportable};
use crate::selector::Spec;
use crate::unstable::{Restorer, Saver};
use crate::{Cost, Feature, Host, Op, Output, Result};

/// Several calls that a provider may run as one. Register it with [`register_op!`](crate::register_op).
///
/// Its outputs are held to the widest tolerance among its parts, and what it stores in a cache to that plus the
/// store's own. It has the features of its parts.
pub trait FusedOp: 'static {
    /// The name in reports and `--disable`. Stats count the ops that it covers instead.
    const NAME: &'static str;

    /// Its arguments.
    type Args<'a>: Debug;

    /// A [`Tensor`](crate::Tensor), a pair or a `Vec` of them, or `()`.
    type Output: Output;

    /// Makes the calls that it stands for. It sees only the shapes of what they return.
    fn decompose(args: &Self::Args<'_>, parts: &mut Parts<'_, '_>) -> Result<Self::Output>;

    /// As [`Op::cost`].
    fn cost(args: &Self::Args<'_>, host: &mut Host<'_>) -> Result<Cost> {
        Self::decompose(args, &mut Parts::new(Mode::Reference(host, None))).map(|_| host.take_reads())
    }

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
}

impl<F: FusedOp> Op for F {
    const NAME: &'static str = F::NAME;
    const IS_FUSED: bool = true;
    type Args<'a> = F::Args<'a>;
    type Output = F::Output;

    fn validate(args: &F::Args<'_>) -> Result<Spec<F>> {
        F::decompose(args, &mut Parts::new(Mode::Validate))?.spec()
    }

    #[inline]
    fn features(args: &F::Args<'_>) -> impl Iterator<Item = Feature> {
        let mut features = Vec::new();
        // The arguments are valid, so no part fails.
        let _ = F::decompose(args, &mut Parts::new(Mode::Features(&mut features)));
        features.into_iter()
    }

    fn reference(args: &F::Args<'_>, host: &mut Host<'_>) -> Result<<F::Output as Output>::Host> {
        F::decompose(args, &mut Parts::new(Mode::Reference(host, None)))?.to_host(|tensor| host.tensor(tensor))
    }

    fn rounded_reference(args: &F::Args<'_>, host: &mut Host<'_>) -> Result<Option<<F::Output as Output>::Host>> {
        let mut any_rounded = false;
        let output = F::decompose(args, &mut Parts::new(Mode::Reference(host, Some(&mut any_rounded))))?;
        any_rounded.then(|| output.to_host(|tensor| host.tensor(tensor))).transpose()
    }

    fn cost(args: &F::Args<'_>, host: &mut Host<'_>) -> Result<Cost> {
        <F as FusedOp>::cost(args, host)
    }

    fn tolerance(args: &F::Args<'_>) -> Tolerance {
        tolerances::<F>(args)[0]
    }

    fn cache_tolerance(args: &F::Args<'_>) -> Tolerance {
        let [tensors, stores] = tolerances::<F>(args);
        stores.after(tensors)
    }

    fn cases() -> Vec<Case> {
        <F as FusedOp>::cases()
    }

    fn save(args: &F::Args<'_>, to: &mut Saver<'_>) -> Result<()> {
        <F as FusedOp>::save(args, to)
    }

    fn restore(from: &mut Restorer<'_, '_, '_>) -> Result<()> {
        <F as FusedOp>::restore(from)
    }
}

/// The widest tolerance among the parts that return tensors, and among those that only store.
fn tolerances<F: FusedOp>(args: &F::Args<'_>) -> [Tolerance; 2] {
    let mut widest = [Tolerance::EXACT; 2];
    // The arguments are valid, so no part fails.
    let _ = F::decompose(args, &mut Parts::new(Mode::Tolerances(&mut widest)));
    widest
}
