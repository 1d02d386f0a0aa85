//! Holds each call of a run to the reference.

use std::cell::RefCell;
use std::collections::BTreeMap;

use opsel_ops::extended::is_collective;
use opsel_ops::unstable::{Archive, InspectCall, ShadowKv, bias_of};
use opsel_ops::{CallEvent, Error, HOST_PROVIDER, Observer, Result, Shape};

use super::CheckedCall;
use crate::bias::Biases;

#[derive(Default)]
pub(super) struct Findings {
    shadow: ShadowKv,
    soiled: Vec<Shape>,
    pub(super) calls: usize,
    pub(super) fallbacks: usize,
    pub(super) first_wrong: Option<CheckedCall>,
    pub(super) archive: Option<Archive>,
    pub(super) worst: BTreeMap<(&'static str, &'static str), CheckedCall>,
    pub(super) biases: Biases,
    /// Every call after the set-up.
    pub(super) sequence: Vec<CheckedCall>,
}

#[derive(Default)]
pub(crate) struct Checker(RefCell<Findings>);

impl Checker {
    pub(super) fn end_set_up(&self) {
        self.0.borrow_mut().sequence.clear();
    }

    pub(crate) fn first_wrong(&self) -> Option<CheckedCall> {
        self.0.borrow().first_wrong.clone()
    }

    pub(super) fn take(&self) -> Findings {
        self.0.take()
    }
}

impl Observer for Checker {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        // Its reference needs the other ranks' inputs. A wrong one shows in the run that follows, and in `conform`.
        if is_collective(call.op()) {
            return Ok(());
        }
        let findings = &mut *self.0.borrow_mut();
        *if call.provider() == HOST_PROVIDER { &mut findings.fallbacks } else { &mut findings.calls } += 1;
        call.wait()?;
        let (deviation, op, provider) = (call.compare(&mut findings.shadow)?, call.op(), call.provider());
        if !deviation.is_within() && !deviation.expected.is_finite() {
            let (site, value) = (call.site(), deviation.expected);
            let is_stored = deviation.place.contains(" of block ");
            let advice = if is_stored {
                "a weight is not finite, or this is past the range of the cache's type"
            } else {
                "check the weights"
            };
            return Err(Error::input(format!("the reference itself gives {value} for {op} at {site}: {advice}")));
        }
        let (site, step, arguments) = (call.site().to_owned(), call.step(), call.arguments());
        let checked = CheckedCall { op, provider, site, step, arguments, deviation };
        if !checked.deviation.is_within() {
            findings.archive = Some(call.archive(&mut findings.shadow)?);
            findings.first_wrong = Some(checked);
            return Err(Error::device("the call is beyond its tolerance"));
        }
        findings.biases.add(op, provider, bias_of(&checked.deviation));
        if findings.worst.get(&(op, provider)).is_none_or(|worst| checked.deviation.is_worse_than(&worst.deviation)) {
            findings.worst.insert((op, provider), checked.clone());
        }
        findings.sequence.push(checked);
        call.soil(&mut findings.soiled)
    }
}
