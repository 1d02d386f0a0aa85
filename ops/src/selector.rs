//! Picks a provider for each call, and counts the pick.

use std::any::{Any, TypeId};
use std::rc::Rc;
use std::time::Instant;

use crate::erased::typed;
use crate::host::Access;
use crate::observer::TypedCall;
use crate::stats::{Counts, SiteCounts};
use crate::{
    Call, CallEvent, Context, Decline, Error, Host, Op, Output, Provider, REFERENCE_DEVICE, Result, output, registry,
};

/// The provider name under which stats and observers show a fallback.
pub const HOST_PROVIDER: &str = "host";

/// Starts the reason of a decline for a feature, whose name follows.
pub const LACKS_FEATURE: &str = "it does not implement the feature ";

pub(crate) type Spec<O> = <<O as Op>::Output as Output>::Spec;
/// The last argument adds the site to an error. Adding it afterwards would copy every output once more.
type Run<O> = fn(&Context, &<O as Op>::Args<'_>, &Spec<O>, &dyn Fn(Error) -> Error) -> Result<<O as Op>::Output>;

/// A provider of `O` without its device's type.
pub(crate) struct Candidate<O: Op> {
    pub(crate) name: &'static str,
    /// Whether its no is a skip.
    pub(crate) skips: bool,
    pub(crate) accepts: fn(&dyn Any, &O::Args<'_>) -> Result<(), Decline>,
    pub(crate) run: Run<O>,
}

impl<O: Op> Candidate<O> {
    pub(crate) fn of<P: Provider<O>>() -> Self {
        Self {
            name: P::NAME,
            skips: P::SPECIALIST || O::IS_FUSED,
            accepts: |device, args| {
                if let Some(feature) = O::features(args).find(|feature| !P::FEATURES.contains(feature)) {
                    return Err(Decline::new(format!("{LACKS_FEATURE}`{feature}`")));
                }
                P::accepts(device.downcast_ref().ok_or_else(|| Decline::new("wrong device"))?, args)
            },
            run: |context, args, spec, blame| {
                let call = Call { context, device: context.device().and_then(|device| typed(device)).map_err(blame)? };
                let stored = P::run(&call, args).map_err(blame)?;
                output::from_device::<O::Output, P::Device>(context, *spec, stored).map_err(blame)
            },
        }
    }

    /// The available providers of `O`, in the order to ask them.
    pub(crate) fn all(context: &Context) -> Result<Vec<Self>> {
        if context.is_reference() && !O::IS_FUSED {
            return Ok(vec![Self {
                name: REFERENCE_DEVICE,
                skips: false,
                accepts: |_, _| Ok(()),
                run: |context, args, spec, blame| {
                    run_reference::<O>(context, args, *spec, Access::Resident).map_err(blame)
                },
            }]);
        }
        let available =
            context.0.providers.iter().filter(|(entry, why_not)| entry.op_id == TypeId::of::<O>() && why_not.is_none());
        let clash = |_| Error::input(format!("two different ops are named `{}`: rename one", O::NAME));
        available.map(|(entry, _)| Ok(*(entry.candidate)().downcast().map_err(clash)?)).collect()
    }
}

fn run_reference<O: Op>(context: &Context, args: &O::Args<'_>, spec: Spec<O>, access: Access<'_>) -> Result<O::Output> {
    let host = O::Output::host_tensors(O::reference(args, &mut Host::new(context, access))?);
    output::from_host(spec, host, |tensor| context.upload_uncounted(&tensor))
}

/// A place in a model that calls the op `O`. It holds the op's providers and its own counters.
pub struct Site<O: Op> {
    pub(crate) context: Context,
    pub(crate) op: &'static str,
    pub(crate) name: String,
    pub(crate) candidates: Vec<Candidate<O>>,
    pub(crate) counts: Rc<SiteCounts>,
}

pub(crate) type Declines = Vec<(&'static str, Decline)>;

impl<O: Op> Site<O> {
    pub(crate) fn new(context: &Context, name: String) -> Result<Self> {
        let (op, mut sites) = (registry::name_of::<O>(), context.0.sites.borrow_mut());
        if O::IS_FUSED {
            return Err(Error::input(format!("{op} is a fused op: intern it with `FusedSite::new`")));
        }
        if sites.range((op, String::new())..).next().is_none_or(|((known, _), _)| *known != op) {
            registry::require::<O>()?;
        }
        let candidates = Candidate::all(context)?;
        let new_counts = || Rc::new(SiteCounts::new(candidates.iter().map(|candidate| candidate.name)));
        let counts = sites.entry((op, name.clone())).or_insert_with(new_counts).clone();
        Ok(Self { context: context.clone(), op, name, candidates, counts })
    }

    /// Validates the arguments and runs the first provider that accepts them, or else the reference on the host.
    #[inline]
    pub fn call(&self, args: O::Args<'_>) -> Result<O::Output> {
        // Borrowed where it lies: copying a value that was just written stalls the CPU for a quarter of a dispatch.
        let validated = O::validate(&args);
        let spec = match validated {
            Ok(ref spec) => spec,
            Err(cause) => return Err(self.failed(None, cause)),
        };
        self.dispatch(&args, spec, |declines| self.fall_back(&args, *spec, declines))
    }

    /// Runs the first provider that accepts valid arguments, or else `otherwise`.
    #[inline]
    pub(crate) fn dispatch(
        &self,
        args: &O::Args<'_>,
        spec: &Spec<O>,
        otherwise: impl Fn(&Declines) -> Result<O::Output>,
    ) -> Result<O::Output> {
        match self.context.0.watch.is_on.get() {
            false => self.select(args, spec, &mut "", otherwise),
            true => self.watched(args, spec, otherwise),
        }
    }

    #[cold]
    fn watched(
        &self,
        args: &O::Args<'_>,
        spec: &Spec<O>,
        otherwise: impl Fn(&Declines) -> Result<O::Output>,
    ) -> Result<O::Output> {
        let (context, op, site) = (&self.context, self.op, self.name.as_str());
        self.rehearse(args, spec, &otherwise)?;
        let (start, mut provider) = (Instant::now(), HOST_PROVIDER);
        let select = || self.select(args, spec, &mut provider, otherwise);
        let output = context.doing(format_args!("{op} at {site}, step {}", context.steps()), select)?;
        // The parts of a fused op that no provider took have been seen one by one.
        if !(O::IS_FUSED && provider == HOST_PROVIDER) {
            let (call, outputs) = (&TypedCall::<O> { args }, &output.tensors()[..]);
            if let Some(values) = (CallEvent { context, op, site, provider, start, call, outputs }).show()? {
                return output::from_host(*spec, values, |tensor| context.upload_uncounted(&tensor));
            }
        }
        Ok(output)
    }

    #[inline]
    fn select(
        &self,
        args: &O::Args<'_>,
        spec: &Spec<O>,
        chosen: &mut &'static str,
        otherwise: impl FnOnce(&Declines) -> Result<O::Output>,
    ) -> Result<O::Output> {
        let device = self.context.device()? as &dyn Any;
        let mut declines = Vec::new();
        for (candidate, counts) in self.candidates.iter().zip(&self.counts.providers) {
            match (candidate.accepts)(device, args) {
                Ok(()) => {
                    counts.selections.update(|count| count + 1);
                    *chosen = candidate.name;
                    return (candidate.run)(&self.context, args, spec, &|cause| {
                        self.failed(Some(candidate.name), cause)
                    });
                }
                Err(_) if candidate.skips => counts.skips.update(|count| count + 1),
                Err(decline) => {
                    self.refuse(counts, decline.to_string());
                    declines.push((candidate.name, decline));
                }
            }
        }
        otherwise(&declines)
    }

    #[cold]
    fn refuse(&self, counts: &Counts, reason: String) {
        *counts.refusals.borrow_mut().entry(reason).or_default() += 1;
        self.context.0.refusals.update(|count| count + 1);
    }

    #[cold]
    fn fall_back(&self, args: &O::Args<'_>, spec: Spec<O>, declines: &Declines) -> Result<O::Output> {
        let specialists = Vec::from_iter(self.candidates.iter().filter(|it| it.skips).map(|it| it.name));
        let reasons = self.context.allow_fallback((self.op, TypeId::of::<O>()), &self.name, &specialists, declines)?;
        self.refuse(&self.counts.host, reasons);
        let output = run_reference::<O>(&self.context, args, spec, Access::Fallback)
            .map_err(|cause| self.failed(Some(HOST_PROVIDER), cause))?;
        self.context.count_to_device(output.tensors().iter().map(|tensor| tensor.size_in_bytes()).sum());
        Ok(output)
    }

    #[cold]
    pub(crate) fn failed(&self, provider: Option<&'static str>, cause: Error) -> Error {
        Error::Call { op: self.op, site: self.name.clone(), provider, cause: Box::new(cause) }
    }
}

impl Context {
    /// Says why no provider took a call: as an error if the context is strict, and else in a warning the first time.
    fn allow_fallback(
        &self,
        (op, op_id): (&'static str, TypeId),
        site: &str,
        specialists: &[&str],
        declines: &Declines,
    ) -> Result<String> {
        let (state, device) = (&self.0, self.device_name());
        let unavailable = state
            .providers
            .iter()
            .filter(|(entry, _)| entry.op_id == op_id)
            .filter_map(|(entry, why)| why.as_ref().map(|why| format!("{} is unavailable ({why})", entry.name())));
        let skipped = specialists.iter().map(|name| format!("{name} is a specialist in other calls"));
        let declined = declines.iter().map(|(name, decline)| format!("{name} declined ({decline})"));
        let mut reasons = skipped.chain(declined).chain(unavailable).collect::<Vec<_>>().join("; ");
        if reasons.is_empty() {
            reasons = format!("`{device}` has no provider for it");
        }
        if state.options.strict {
            return Err(Error::Strict { op, site: site.to_owned(), reasons });
        }
        if state.warned.borrow_mut().insert((op, reasons.clone())) {
            tracing::warn!("{op} falls back to the host, first at {site}: {reasons}");
        }
        Ok(reasons)
    }
}
