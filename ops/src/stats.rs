//! The record of a context's picks.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use serde::Serialize;

use crate::HOST_PROVIDER;

/// What a context has done since it opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// A row for each op and provider that was asked. Fallbacks have the provider [`HOST_PROVIDER`].
    pub ops: Vec<OpStats>,
    /// Bytes copied from the device.
    pub bytes_to_host: u64,
    /// Bytes copied to the device, weights included.
    pub bytes_to_device: u64,
    /// The device's own figures.
    pub device_counters: BTreeMap<&'static str, u64>,
}

impl Stats {
    /// Calls of `op` that a provider on the device took.
    pub fn selections(&self, op: &str) -> u64 {
        self.ops.iter().filter(|row| row.op == op).map(|row| row.selections).sum()
    }

    /// Declines, over all ops.
    pub fn declines(&self) -> u64 {
        self.ops.iter().map(|row| row.declines).sum()
    }

    /// Fallbacks to the host, over all ops.
    pub fn fallbacks(&self) -> u64 {
        self.ops.iter().map(|row| row.fallbacks).sum()
    }
}

/// The counts of one op and provider.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct OpStats {
    /// The op's name.
    pub op: &'static str,
    /// The device's name.
    pub device: &'static str,
    /// The provider's name.
    pub provider: &'static str,
    /// Calls that it took.
    pub selections: u64,
    /// Calls that it declined.
    pub declines: u64,
    /// Calls that ran on the host.
    pub fallbacks: u64,
    /// The declines or fallbacks, by reason.
    pub reasons: BTreeMap<String, u64>,
    /// The selections or fallbacks, by call site.
    pub sites: BTreeMap<String, u64>,
    /// The declines, by call site.
    pub declined_sites: BTreeMap<String, u64>,
}

/// One provider's live counters at one site.
pub(crate) struct Counts {
    provider: &'static str,
    selections: Cell<u64>,
    /// Declines of a provider, or fallbacks to the host, by reason.
    refusals: RefCell<BTreeMap<String, u64>>,
}

impl Counts {
    fn new(provider: &'static str) -> Self {
        Self { provider, selections: Cell::new(0), refusals: RefCell::default() }
    }

    #[inline]
    pub(crate) fn select(&self) {
        self.selections.update(|count| count + 1);
    }

    #[cold]
    pub(crate) fn refuse(&self, reason: String) {
        *self.refusals.borrow_mut().entry(reason).or_default() += 1;
    }
}

pub(crate) struct SiteCounts {
    /// In the order of the site's candidates.
    pub(crate) providers: Vec<Counts>,
    pub(crate) host: Counts,
}

impl SiteCounts {
    pub(crate) fn new(providers: impl Iterator<Item = &'static str>) -> Self {
        Self { providers: providers.map(Counts::new).collect(), host: Counts::new(HOST_PROVIDER) }
    }
}

/// Sums the sites into rows, by op and then in the selector's order.
pub(crate) fn rows(device: &'static str, sites: &BTreeMap<(&'static str, String), Rc<SiteCounts>>) -> Vec<OpStats> {
    let mut rows = BTreeMap::new();
    for (&(op, ref site), site_counts) in sites {
        for (rank, counts) in site_counts.providers.iter().chain([&site_counts.host]).enumerate() {
            let (selections, refusals) = (counts.selections.get(), counts.refusals.borrow());
            let refused: u64 = refusals.values().sum();
            if selections + refused == 0 {
                continue;
            }
            let (declines, fallbacks) = if rank == site_counts.providers.len() { (0, refused) } else { (refused, 0) };
            let new_row = || OpStats { op, device, provider: counts.provider, ..OpStats::default() };
            let row = rows.entry((op, rank)).or_insert_with(new_row);
            row.selections += selections;
            row.declines += declines;
            row.fallbacks += fallbacks;
            refusals.iter().for_each(|(reason, count)| *row.reasons.entry(reason.clone()).or_default() += count);
            for (by_site, count) in [(&mut row.sites, selections + fallbacks), (&mut row.declined_sites, declines)] {
                if count > 0 {
                    by_site.insert(site.clone(), count);
                }
            }
        }
    }
    rows.into_values().collect()
}
