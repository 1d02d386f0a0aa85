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
    /// Calls that providers ran, replayed ones included. A fused call counts once.
    pub provider_calls: u64,
    /// Forward passes that were replayed from a recording.
    pub replayed_steps: u64,
    /// Bytes copied from the device.
    pub bytes_to_host: u64,
    /// Bytes copied to the device, weights included.
    pub bytes_to_device: u64,
    /// Bytes given to the other ranks. A tensor counts once, as `f32`, however many ranks get it.
    pub bytes_to_peers: u64,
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
    /// Those of them that ran inside a fused call.
    pub fused: u64,
    /// Calls that a specialist or a fused provider left to another. A fused one's count to the first op covered.
    pub skips: u64,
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
#[derive(Default)]
pub(crate) struct Counts {
    provider: &'static str,
    pub(crate) selections: Cell<u64>,
    pub(crate) skips: Cell<u64>,
    /// Declines of a provider, or fallbacks to the host, by reason.
    pub(crate) refusals: RefCell<BTreeMap<String, u64>>,
}

impl Counts {
    pub(crate) fn new(provider: &'static str) -> Rc<Self> {
        Rc::new(Self { provider, ..Self::default() })
    }
}

pub(crate) struct SiteCounts {
    /// In the order of the site's candidates.
    pub(crate) providers: Vec<Rc<Counts>>,
    /// The fused providers that cover the site, each with whether it is the first that they cover.
    pub(crate) fused: RefCell<Vec<(Rc<Counts>, bool)>>,
    pub(crate) host: Rc<Counts>,
}

impl SiteCounts {
    pub(crate) fn new(providers: impl Iterator<Item = &'static str>) -> Self {
        Self {
            providers: providers.map(Counts::new).collect(),
            fused: RefCell::default(),
            host: Counts::new(HOST_PROVIDER),
        }
    }

    /// Its providers' counters, with each fused provider's at only one of the sites that share it.
    pub(crate) fn own(&self) -> Vec<Rc<Counts>> {
        let fused = self.fused.borrow();
        let led = fused.iter().filter(|(_, leads)| *leads).map(|(counts, _)| counts);
        self.providers.iter().chain(led).cloned().collect()
    }
}

/// Sums the sites into rows, by op and then in the selector's order. Fused providers come first, or share the row of
/// the op's own provider of that name.
pub(crate) fn rows(device: &'static str, sites: &BTreeMap<(&'static str, String), Rc<SiteCounts>>) -> Vec<OpStats> {
    let mut rows = BTreeMap::new();
    for (&(op, ref site), site_counts) in sites {
        let (fused, ranked) = (site_counts.fused.borrow(), site_counts.providers.iter().chain([&site_counts.host]));
        let all = ranked.clone().map(|counts| (counts, None)).chain(fused.iter().map(|(it, leads)| (it, Some(*leads))));
        for (counts, leads) in all {
            let (provider, selections, refusals) = (counts.provider, counts.selections.get(), counts.refusals.borrow());
            let skips = if leads == Some(false) { 0 } else { counts.skips.get() };
            let refused: u64 = refusals.values().sum();
            if selections + skips + refused == 0 {
                continue;
            }
            let (declines, fallbacks) = if provider == HOST_PROVIDER { (0, refused) } else { (refused, 0) };
            let rank = ranked.clone().position(|own| own.provider == provider);
            let row = rows.entry((op, rank, provider)).or_insert_with(|| OpStats {
                op,
                device,
                provider,
                ..OpStats::default()
            });
            row.selections += selections;
            row.fused += leads.map_or(0, |_| selections);
            row.skips += skips;
            row.declines += declines;
            row.fallbacks += fallbacks;
            refusals.iter().for_each(|(reason, count)| *row.reasons.entry(reason.clone()).or_default() += count);
            for (by_site, count) in [(&mut row.sites, selections + fallbacks), (&mut row.declined_sites, declines)] {
                if count > 0 {
                    *by_site.entry(site.clone()).or_default() += count;
                }
            }
        }
    }
    rows.into_values().collect()
}
