//! What a user asks of a context before it opens.

use crate::registry::{self, BUILT_IN, DeviceEntry, ProviderEntry};
use crate::{DeviceOptions, Error, Ranks, Result};

/// How to open a [`Context`](crate::Context).
#[derive(Clone, Debug)]
pub struct ContextOptions {
    pub(crate) device: String,
    pub(crate) device_options: DeviceOptions,
    pub(crate) strict: bool,
    pub(crate) fuse: bool,
    pub(crate) replay: bool,
    pub(crate) ranks: Option<Ranks>,
    disabled: Vec<String>,
}

impl ContextOptions {
    /// The device of this name, with every provider on and fallbacks allowed.
    pub fn new(device: impl Into<String>) -> Self {
        let (device, device_options) = (device.into(), DeviceOptions::default());
        Self { device, device_options, strict: false, fuse: true, replay: true, ranks: None, disabled: Vec::new() }
    }

    /// Sets one of the device's own options.
    pub fn device_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.device_options.values.insert(key.into(), value.into());
        self
    }

    /// The device's own options that have been set.
    pub fn device_options(&self) -> &std::collections::BTreeMap<String, String> {
        &self.device_options.values
    }

    /// Sets the number of host threads.
    pub fn threads(mut self, threads: usize) -> Self {
        self.device_options.threads = Some(threads);
        self
    }

    /// Makes a fallback to the host an error.
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Whether fused providers run. Without them every fused op runs as its parts.
    pub fn fuse(self, fuse: bool) -> Self {
        Self { fuse, ..self }
    }

    /// Whether a device that can record steps replays them.
    pub fn replay(self, replay: bool) -> Self {
        Self { replay, ..self }
    }

    /// Splits each model that loads over these ranks. Steps are then never replayed.
    pub fn ranks(self, ranks: Ranks) -> Self {
        Self { ranks: Some(ranks).filter(|ranks| ranks.size() > 1), ..self }
    }

    /// The number of ranks, which is 1 unless models are split.
    pub fn rank_count(&self) -> usize {
        self.ranks.as_ref().map_or(1, Ranks::size)
    }

    /// Makes providers unavailable: `PROVIDER` for every op, `OP:PROVIDER` for one, or `OP:*` for all of one op's.
    pub fn disable(mut self, pattern: impl Into<String>) -> Self {
        self.disabled.push(pattern.into());
        self
    }

    /// Whether a provider, fusion or replay is turned off.
    pub fn disables_any(&self) -> bool {
        !(self.disabled.is_empty() && self.fuse && self.replay)
    }

    pub(crate) fn check(&self, device: &DeviceEntry) -> Result<()> {
        if self.device_options.threads == Some(0) {
            return Err(Error::input("the number of threads must be at least 1"));
        }
        match self.device_options.values.keys().find(|key| !device.options().contains(&key.as_str())) {
            None => Ok(()),
            Some(key) => Err(Error::input(format!(
                "device `{}` has no option `{key}`; it takes: {}",
                device.name(),
                if device.options().is_empty() { "none".into() } else { device.options().join(", ") }
            ))),
        }
    }

    /// Which of `providers` the patterns name. A pattern that names none is a typing mistake, and so an error.
    pub(crate) fn disabled_among(&self, providers: &[&'static ProviderEntry]) -> Result<Vec<bool>> {
        let mut disabled = vec![false; providers.len()];
        for pattern in &self.disabled {
            let (op, name) = match pattern.strip_prefix(BUILT_IN).unwrap_or(pattern).split_once(':') {
                Some((_, name)) => (Some(registry::op(&pattern[..pattern.len() - name.len() - 1])?.name()), name),
                None => (None, pattern.as_str()),
            };
            let of_op = |entry: &ProviderEntry| op.is_none_or(|op| op == entry.op());
            let named = |entry: &ProviderEntry| of_op(entry) && (name == "*" || name == entry.name());
            if !providers.iter().any(|entry| named(entry)) {
                let mut known: Vec<_> = providers.iter().filter(|entry| of_op(entry)).map(|e| e.name()).collect();
                known.sort_unstable();
                known.dedup();
                return Err(Error::input(format!(
                    "cannot disable `{pattern}`: device `{}` has no such provider; it has: {}",
                    self.device,
                    if known.is_empty() { "none".into() } else { known.join(", ") }
                )));
            }
            disabled.iter_mut().zip(providers).for_each(|(disabled, entry)| *disabled |= named(entry));
        }
        Ok(disabled)
    }
}
