//! A place in a model that calls a fused op.

use std::any::{Any, TypeId};
use std::rc::Rc;

use super::FusedOp;
use super::parts::{Mode, Parts, mismatch};
use crate::context::DISABLED;
use crate::registry::ProviderEntry;
use crate::selector::Candidate;
use crate::stats::SiteCounts;
use crate::{Context, Error, Op, Output, Result, Site, registry};

/// A [`Site`] of any op.
pub trait Part {
    #[doc(hidden)]
    fn covered(&self) -> Result<Covered>;
}

#[doc(hidden)]
pub struct Covered {
    context: Context,
    op: TypeId,
    name: String,
    counts: Rc<SiteCounts>,
    site: Box<dyn Any>,
}

impl<O: Op> Part for Site<O> {
    fn covered(&self) -> Result<Covered> {
        let (context, name, counts) = (self.context.clone(), self.name.clone(), self.counts.clone());
        Ok(Covered { op: TypeId::of::<O>(), site: Box::new(context.site::<O>(&name)?), context, name, counts })
    }
}

impl Covered {
    /// Whether `fused` may stand for this op's own providers: one is available, none outranks it, and the user has not
    /// turned off the one of its name. So `--disable` keeps its meaning, and another crate's better kernel still wins.
    fn yields_to(&self, fused: &ProviderEntry) -> bool {
        let mut own = self.context.0.providers.iter().filter(|(entry, _)| entry.op_id == self.op);
        first_provider(&self.context, self.op).is_some_and(|best| best.priority() <= fused.priority())
            && !own.any(|(entry, why_not)| entry.name() == fused.name() && why_not.as_deref() == Some(DISABLED))
    }
}

fn first_provider(context: &Context, op: TypeId) -> Option<&'static ProviderEntry> {
    context.0.providers.iter().find(|(entry, why_not)| entry.op_id == op && why_not.is_none()).map(|(entry, _)| *entry)
}

/// A fused provider that passes `conform` and then never runs would puzzle its author.
fn warn_if_outranked(context: &Context, fused: &ProviderEntry, parts: &[Covered]) {
    let mut rivals = parts.iter().filter_map(|part| first_provider(context, part.op));
    let Some(rival) = rivals.find(|rival| rival.priority() > fused.priority()) else { return };
    let why = format!("{}'s provider `{}` has a higher priority", rival.op(), rival.name());
    if context.0.warned.borrow_mut().insert((fused.op(), why.clone())) {
        tracing::warn!("{}'s provider `{}` is not used: {why}", fused.op(), fused.name());
    }
}

/// Calls the fused op `F`: as one call where the device has a provider for it, and else through the sites of its parts.
/// Either way each of those sites counts one call.
pub struct FusedSite<F: FusedOp> {
    site: Site<F>,
    parts: Vec<Box<dyn Any>>,
}

impl<F: FusedOp> FusedSite<F> {
    /// Covers `parts`: a site for each call of the decomposition, in their order.
    pub fn new(parts: &[&dyn Part]) -> Result<Self> {
        registry::require::<F>()?;
        let (op, parts) =
            (registry::name_of::<F>(), parts.iter().map(|part| part.covered()).collect::<Result<Vec<_>>>()?);
        let context = parts.first().ok_or_else(|| Error::input(format!("{op} covers no site")))?.context.clone();
        parts.iter().try_for_each(|part| context.check_owner(part.context.id()))?;

        let is_usable = |candidate: &Candidate<F>| {
            let mut entries = context.0.providers.iter().map(|(entry, _)| entry);
            let entry = entries.find(|entry| entry.op_id == TypeId::of::<F>() && entry.name() == candidate.name);
            context.0.fuses.get() && entry.is_some_and(|entry| parts.iter().all(|part| part.yields_to(entry)))
        };
        let candidates: Vec<_> = Candidate::all(&context)?.into_iter().filter(is_usable).collect();
        if let Some(best) = first_provider(&context, TypeId::of::<F>()).filter(|_| context.0.fuses.get()) {
            warn_if_outranked(&context, best, &parts);
        }
        let counts = Rc::new(SiteCounts::new(candidates.iter().map(|candidate| candidate.name)));
        for (index, part) in parts.iter().enumerate() {
            part.counts.fused.borrow_mut().extend(counts.providers.iter().map(|counts| (counts.clone(), index == 0)));
        }
        let site = Site { context, op, name: joined(&parts), candidates, counts };
        Ok(Self { site, parts: parts.into_iter().map(|part| part.site).collect() })
    }

    /// Runs the first provider that accepts the arguments, or else the decomposition.
    #[inline]
    pub fn call(&self, args: F::Args<'_>) -> Result<F::Output> {
        if self.site.candidates.is_empty() {
            return self.decompose(&args, Mode::Run);
        }
        let spec = self.decompose(&args, Mode::Validate).and_then(|output| output.spec());
        let spec = spec.map_err(|cause| self.site.failed(None, cause))?;
        self.site.dispatch(&args, &spec, |_| self.decompose(&args, Mode::Run))
    }

    #[inline]
    fn decompose<'a>(&'a self, args: &F::Args<'_>, mode: Mode<'a, '_>) -> Result<F::Output> {
        let mut parts = Parts::new(mode);
        parts.sites = Some(self.parts.iter());
        let output = F::decompose(args, &mut parts)?;
        if parts.sites.is_some_and(|left| left.len() > 0) { Err(mismatch()) } else { Ok(output) }
    }
}

/// The parts' names, such as `layers.3.q_proj+k_proj+v_proj`.
fn joined(parts: &[Covered]) -> String {
    let first = &parts[0].name;
    let prefix = &first[..first.rfind('.').map_or(0, |dot| dot + 1)];
    let rest = parts[1..].iter().map(|part| part.name.strip_prefix(prefix).unwrap_or(&part.name));
    rest.fold(first.clone(), |name, part| name + "+" + part)
}
