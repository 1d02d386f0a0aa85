//! Picks a provider for each call, and counts the pick.

use std::any::Any;
use std::rc::Rc;
use std::time::Instant;

use crate::erased::typed;
use crate::host::Access;
use crate::observer::Replay;
use crate::stats::SiteCounts;
use crate::{
    Call, CallEvent, Context, Decline, Error, Host, Observer, Op, Output, Provider, REFERENCE_DEVICE, Result, registry,
};

/// The provider name under which stats and observers show a fallback.
pub const HOST_PROVIDER: &str = "host";

type Spec<O> = <<O as Op>::Output as Output>::Spec;
/// The last argument adds the site to an error. Adding it afterwards would copy every output once more.
type Run<O> = fn(&Context, &<O as Op>::Args<'_>, &Spec<O>, &dyn Fn(Error) -> Error) -> Result<<O as Op>::Output>;

/// A provider of `O` without its device's type.
pub(crate) struct Candidate<O: Op> {
    pub(crate) name: &'static str,
    pub(crate) accepts: fn(&dyn Any, &O::Args<'_>) -> Result<(), Decline>,
    pub(crate) run: Run<O>,
}

impl<O: Op> Candidate<O> {
    pub(crate) fn of<P: Provider<O>>() -> Self {
        Self {
            name: P::NAME,
            accepts: |device, args| {
                P::accepts(device.downcast_ref().ok_or_else(|| Decline::new("wrong device"))?, args)
            },
            run: |context, args, spec, blame| {
                let call = Call { context, device: context.device().and_then(|device| typed(device)).map_err(blame)? };
                let stored = P::run(&call, args).map_err(blame)?;
                Ok(O::Output::from_device::<P::Device>(context, *spec, stored))
            },
        }
    }

    /// The available providers of `O`, in the order to ask them.
    pub(crate) fn all(context: &Context) -> Result<Vec<Self>> {
        if context.is_reference() {
            return Ok(vec![Self {
                name: REFERENCE_DEVICE,
                accepts: |_, _| Ok(()),
                run: |context, args, spec, blame| {
                    run_reference::<O>(context, args, *spec, Access::Resident).map_err(blame)
                },
            }]);
        }
        let available =
            context.0.providers.iter().filter(|(entry, why_not)| entry.op() == O::NAME && why_not.is_none());
        let clash = |_| Error::input(format!("two different ops are named `{}`: rename one", O::NAME));
        available.map(|(entry, _)| Ok(*(entry.candidate)().downcast().map_err(clash)?)).collect()
    }
}

fn run_reference<O: Op>(context: &Context, args: &O::Args<'_>, spec: Spec<O>, access: Access<'_>) -> Result<O::Output> {
    O::Output::from_host(context, spec, O::reference(args, &mut Host::new(context, access))?)
}

/// A place in a model that calls the op `O`. It holds the op's providers and its own counters.
pub struct Site<O: Op> {
    context: Context,
    name: String,
    candidates: Vec<Candidate<O>>,
    counts: Rc<SiteCounts>,
}

impl<O: Op> Site<O> {
    pub(crate) fn new(context: &Context, name: String) -> Result<Self> {
        let mut sites = context.0.sites.borrow_mut();
        let is_new_op = sites.range((O::NAME, String::new())..).next().is_none_or(|((op, _), _)| *op != O::NAME);
        if is_new_op {
            // An op that skipped registration would also skip conformance.
            registry::op(O::NAME).map_err(|error| Error::input(format!("{error} (see `register_op!`)")))?;
        }
        let candidates = Candidate::all(context)?;
        let new_counts = || Rc::new(SiteCounts::new(candidates.iter().map(|candidate| candidate.name)));
        let counts = sites.entry((O::NAME, name.clone())).or_insert_with(new_counts).clone();
        Ok(Self { context: context.clone(), name, candidates, counts })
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
        match self.context.0.observers.get() {
            None => self.select(&args, spec, &mut ""),
            Some(observers) => self.observed(observers, &args, spec),
        }
    }

    #[cold]
    fn observed(&self, observers: &[Rc<dyn Observer>], args: &O::Args<'_>, spec: &Spec<O>) -> Result<O::Output> {
        let (start, mut provider) = (Instant::now(), "");
        let output = self.select(args, spec, &mut provider)?;
        let (context, site, call) = (&self.context, self.name.as_str(), Replay::<O> { args });
        let event = CallEvent { context, op: O::NAME, site, provider, start, call: &call, output: output.tensor() };
        observers.iter().try_for_each(|observer| observer.observe(&event))?;
        Ok(output)
    }

    #[inline]
    fn select(&self, args: &O::Args<'_>, spec: &Spec<O>, chosen: &mut &'static str) -> Result<O::Output> {
        let device = self.context.device()? as &dyn Any;
        let mut declines = Vec::new();
        for (candidate, counts) in self.candidates.iter().zip(&self.counts.providers) {
            match (candidate.accepts)(device, args) {
                Ok(()) => {
                    counts.select();
                    *chosen = candidate.name;
                    return (candidate.run)(&self.context, args, spec, &|cause| {
                        self.failed(Some(candidate.name), cause)
                    });
                }
                Err(decline) => {
                    counts.refuse(decline.to_string());
                    declines.push((candidate.name, decline));
                }
            }
        }
        *chosen = HOST_PROVIDER;
        self.fall_back(args, *spec, &declines)
    }

    #[cold]
    fn fall_back(&self, args: &O::Args<'_>, spec: Spec<O>, declines: &[(&str, Decline)]) -> Result<O::Output> {
        let (state, device) = (&self.context.0, self.context.device_name());
        let unavailable = state
            .providers
            .iter()
            .filter(|(entry, _)| entry.op() == O::NAME)
            .filter_map(|(entry, why)| why.as_ref().map(|why| format!("{} is unavailable ({why})", entry.name())));
        let declined = declines.iter().map(|(name, decline)| format!("{name} declined ({decline})"));
        let mut reasons = declined.chain(unavailable).collect::<Vec<_>>().join("; ");
        if reasons.is_empty() {
            reasons = format!("`{device}` has no provider for it");
        }
        if state.strict {
            return Err(Error::Strict { op: O::NAME, site: self.name.clone(), reasons });
        }
        if state.warned.borrow_mut().insert((O::NAME, reasons.clone())) {
            tracing::warn!("{} falls back to the host, first at {}: {reasons}", O::NAME, self.name);
        }
        self.counts.host.refuse(reasons);
        let output = run_reference::<O>(&self.context, args, spec, Access::Fallback)
            .map_err(|cause| self.failed(Some(HOST_PROVIDER), cause))?;
        self.context.count_to_device(output.tensor().map_or(0, |tensor| tensor.size_in_bytes()));
        Ok(output)
    }

    #[cold]
    fn failed(&self, provider: Option<&'static str>, cause: Error) -> Error {
        Error::Call { op: O::NAME, site: self.name.clone(), provider, cause: Box::new(cause) }
    }
}
