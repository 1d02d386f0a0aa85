//! The calls of a decomposition, run for one purpose or another.

use std::any::Any;
use std::slice;

use crate::conformance::Tolerance;
use crate::{Error, Feature, Host, Op, Output, Result, Site, Tensor, output};

pub(super) enum Mode<'a, 'h> {
    /// Validates each call, and returns placeholders.
    Validate,
    /// The same, noting each call's features.
    Features(&'a mut Vec<Feature>),
    /// The same, noting the widest tolerance of the calls that return tensors and of those that do not.
    Tolerances(&'a mut [Tolerance; 2]),
    /// Runs the references, or with the flag the rounded ones, and sets it if there was any.
    Reference(&'a mut Host<'h>, Option<&'a mut bool>),
    /// Calls through the sites.
    Run,
}

/// What a [`FusedOp`](super::FusedOp) makes its calls through.
pub struct Parts<'a, 'h> {
    mode: Mode<'a, 'h>,
    /// The sites that are still to be called, in a model.
    pub(super) sites: Option<slice::Iter<'a, Box<dyn Any>>>,
}

impl<'a, 'h> Parts<'a, 'h> {
    #[inline]
    pub(super) fn new(mode: Mode<'a, 'h>) -> Self {
        Self { mode, sites: None }
    }

    /// Makes the next call.
    #[inline]
    pub fn call<O: Op>(&mut self, args: O::Args<'_>) -> Result<O::Output> {
        let next = |sites: &mut slice::Iter<'a, Box<dyn Any>>| {
            sites.next().and_then(|site| site.downcast_ref::<Site<O>>()).ok_or_else(mismatch)
        };
        let site = self.sites.as_mut().map(next).transpose()?;
        match &mut self.mode {
            Mode::Run => site.ok_or_else(mismatch)?.call(args),
            Mode::Validate => O::Output::build(O::validate(&args)?, |spec| Ok(spec.placeholder())),
            Mode::Features(features) => {
                let spec = O::validate(&args)?;
                features.extend(O::features(&args));
                O::Output::build(spec, |spec| Ok(spec.placeholder()))
            }
            Mode::Tolerances(widest) => {
                let output = O::Output::build(O::validate(&args)?, |spec| Ok(spec.placeholder()))?;
                let widest = &mut widest[usize::from(output.tensors().is_empty())];
                *widest = widest.or(O::tolerance(&args));
                Ok(output)
            }
            Mode::Reference(host, any_rounded) => reference::<O>(&args, host, any_rounded.as_deref_mut()),
        }
    }
}

#[cold]
fn reference<O: Op>(args: &O::Args<'_>, host: &mut Host<'_>, any_rounded: Option<&mut bool>) -> Result<O::Output> {
    let (spec, mut rounded) = (O::validate(args)?, None);
    if let Some(any_rounded) = any_rounded {
        rounded = O::rounded_reference(args, host)?;
        *any_rounded |= rounded.is_some();
    }
    let values = O::Output::host_tensors(rounded.map_or_else(|| O::reference(args, host), Ok)?);
    output::from_host(spec, values, |values| Ok(Tensor::staged(host.context, values)))
}

#[cold]
pub(super) fn mismatch() -> Error {
    Error::input("its sites are not one for each call of its decomposition, in the order of those calls")
}
