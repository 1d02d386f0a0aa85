//! Tells a near-tie between experts from a wrong choice of them.
//!
//! Rounding can send a token to another expert, which changes all that follows from that token. No limit can allow for
//! that and still catch mistakes. So the `reference` device follows the device's near-ties, and the two are compared.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use opsel_ops::extended::RouteExperts;
use opsel_ops::unstable::{InspectCall, ShadowKv};
use opsel_ops::{CallEvent, Context, HostTensor, Observer, Precision, Result, registry};
use serde::Serialize;

/// A router's logits for one token, and the experts that were chosen by them.
struct Choice {
    logits: Vec<f32>,
    experts: Vec<u32>,
}

/// Keeps a device's choices by site, from those of its calls that chose rightly by their own logits.
#[derive(Default)]
pub(crate) struct Choices(RefCell<HashMap<String, Vec<Choice>>>);

/// A token whose experts nearly tie, and for which a device chose others than the `reference` device does.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct NearTie {
    /// The site of the call that chose them.
    pub site: String,
    /// The token's row in that call, from 0.
    pub row: usize,
}

/// Gives a token the device's experts if the device's logits for it were the same but for rounding.
pub(crate) struct Follower {
    choices: Rc<Choices>,
    rounding: f32,
    near_ties: RefCell<Vec<NearTie>>,
}

/// How far rounding may move a router's logits, as a share of the largest in their row.
fn rounding(precision: Precision) -> f32 {
    if precision == Precision::Full { 0.01 } else { 0.1 }
}

/// Whether anything that ran on `context` chose experts.
pub(crate) fn has_routed(context: &Context) -> bool {
    context.stats().ops.iter().any(|row| is_router(row.op) && row.selections + row.fallbacks > 0)
}

fn is_router(op: &str) -> bool {
    op == registry::name_of::<RouteExperts>()
}

fn choices_of(call: &CallEvent<'_>) -> Result<Vec<Choice>> {
    let (logits, experts) = (call.inputs()?.swap_remove(0), call.outputs()?.swap_remove(0));
    let (values, ids) = (logits.floats(), experts.ids()?);
    let rows = values.chunks(logits.shape().cols()).zip(ids.chunks(experts.shape().cols()));
    Ok(rows.map(|(logits, experts)| Choice { logits: logits.to_vec(), experts: experts.to_vec() }).collect())
}

impl Observer for Choices {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        if is_router(call.op()) && call.compare(&mut ShadowKv::default())?.is_within() {
            self.0.borrow_mut().entry(call.site().to_owned()).or_default().extend(choices_of(call)?);
        }
        Ok(())
    }
}

impl Choices {
    /// The observer for a run on the reference device that follows them. `precision` is the class that they were made in.
    pub(crate) fn follower(self: &Rc<Self>, precision: Precision) -> Rc<Follower> {
        Rc::new(Follower { choices: self.clone(), rounding: rounding(precision), near_ties: RefCell::default() })
    }
}

impl Follower {
    pub(crate) fn near_ties(&self) -> Vec<NearTie> {
        self.near_ties.take()
    }
}

impl Choice {
    /// That of `others` whose logits are nearest, if they are within rounding. This finds the same token however the
    /// device batched it; and any other that came as near would show a near-tie just as well.
    fn nearest<'a>(&self, others: &'a [Self], rounding: f32) -> Option<&'a Self> {
        let limit = rounding * self.logits.iter().fold(0.0, |largest, logit| logit.abs().max(largest));
        let misses = |other: &'a Self| self.logits.iter().zip(&other.logits).map(|(a, b)| (a - b).abs());
        let near = others.iter().filter(|other| misses(other).all(|miss| miss <= limit));
        near.min_by(|a, b| misses(a).sum::<f32>().total_cmp(&misses(b).sum()))
    }
}

impl Observer for Follower {
    fn observe(&self, _: &CallEvent<'_>) -> Result<()> {
        Ok(())
    }

    fn substitute(&self, call: &CallEvent<'_>) -> Result<Option<Vec<HostTensor>>> {
        let by_site = self.choices.0.borrow();
        let Some(theirs) = by_site.get(call.site()).filter(|_| is_router(call.op())) else { return Ok(None) };
        let mut experts = Vec::new();
        for (row, own) in choices_of(call)?.iter().enumerate() {
            let followed = own.nearest(theirs, self.rounding).unwrap_or(own);
            if followed.experts.iter().any(|expert| !own.experts.contains(expert)) {
                self.near_ties.borrow_mut().push(NearTie { site: call.site().to_owned(), row });
            }
            experts.extend(&followed.experts);
        }
        Ok(Some(vec![HostTensor::from_u32(call.outputs()?[0].shape(), experts)?]))
    }
}
