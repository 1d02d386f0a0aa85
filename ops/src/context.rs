//! One open device, its providers and its stats.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

use crate::erased::{AnyDevice, DeviceTraits, foreign};
use crate::kv::KvState;
use crate::monitor::{Held, Span};
use crate::observer::Watch;
use crate::peers::Peers;
use crate::registry::{self, DeviceEntry, ProviderEntry};
use crate::stats::{self, SiteCounts};
use crate::transfer::Door;
use crate::{
    ContextOptions, DType, DeviceInfo, Error, ErrorKind, HOST_PROVIDER, HostWeight, KvCache, KvLayout, Op, Precision,
    REFERENCE_DEVICE, Result, Site, Stats, Tensor, Weight, WeightRole,
};

pub(crate) type ContextId = u64;

/// A number that nothing else in this process has.
pub(crate) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// The reason of a provider that the user turned off.
pub(crate) const DISABLED: &str = "disabled";

/// Sets `flag` for as long as `work` runs, even if that panics.
pub(crate) fn scoped<T>(flag: &Cell<bool>, value: bool, work: impl FnOnce() -> T) -> T {
    let before = flag.replace(value);
    let _restore = scopeguard::guard((), |()| flag.set(before));
    work()
}

/// A provider, and whether it can run here.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ProviderStatus {
    /// The name of its op.
    pub op: &'static str,
    /// The name of its device.
    pub device: &'static str,
    /// Its name.
    pub provider: &'static str,
    /// Its priority.
    pub priority: i32,
    /// Whether the selector may ask it.
    pub available: bool,
    /// Why not.
    pub reason: Option<String>,
}

impl ProviderStatus {
    /// The status of `entry`: available unless there is a `reason`.
    pub fn new(entry: &ProviderEntry, reason: Option<String>) -> Self {
        let (op, device, provider, priority) = (entry.op(), entry.device(), entry.name(), entry.priority());
        Self { op, device, provider, priority, available: reason.is_none(), reason }
    }
}

/// An open device and the record of what ran on it. A clone is another handle to the same context.
///
/// A context stays on its thread and shares nothing with any other, so its counts are exact and take no lock.
#[derive(Clone)]
pub struct Context(pub(crate) Rc<State>);

pub(crate) struct State {
    id: ContextId,
    entry: &'static DeviceEntry,
    /// What providers keep with [`Call::constant`](crate::Call::constant).
    pub(crate) constants: Held<RefCell<Vec<Box<dyn Any>>>>,
    device: Held<Box<dyn AnyDevice>>,
    traits: Cell<DeviceTraits>,
    pub(crate) options: ContextOptions,
    /// In the selector's order, each with the reason why it is unavailable.
    pub(crate) providers: Vec<(&'static ProviderEntry, Option<String>)>,
    pub(crate) sites: RefCell<BTreeMap<(&'static str, String), Rc<SiteCounts>>>,
    /// The ops and reasons of the fallbacks that have had their warning.
    pub(crate) warned: RefCell<HashSet<(&'static str, String)>>,
    /// Declines and fallbacks.
    pub(crate) refusals: Cell<u64>,
    pub(crate) watch: Watch,
    pub(crate) door: Door,
    pub(crate) peers: Peers,
    pub(crate) fuses: Cell<bool>,
    pub(crate) replays: Cell<bool>,
    pub(crate) replayed_steps: Cell<u64>,
    precision: Cell<Precision>,
    steps: Cell<u64>,
    closed: Cell<bool>,
}

impl Drop for State {
    fn drop(&mut self) {
        if !self.closed.get()
            && let Err(error) = self.watch.during(Span::Wait, || self.device.close())
        {
            tracing::warn!("device `{}` failed to close: {error}", self.entry.name());
        }
    }
}

impl Context {
    /// Opens a device and decides, once, which of its providers are available.
    pub fn open(options: &ContextOptions) -> Result<Self> {
        let entry = registry::device(&options.device)?;
        options.check(entry)?;
        let providers = registry::providers(entry.name());
        // A fallback has its own row in the stats, under a name that no provider may take.
        let mut names: HashSet<_> = providers.iter().map(|entry| (entry.op(), HOST_PROVIDER)).collect();
        if let Some(twice) = providers.iter().find(|entry| !names.insert((entry.op(), entry.name()))) {
            return Err(Error::input(format!(
                "device `{}` has two providers of {} named `{}`: rename one",
                entry.name(),
                twice.op(),
                twice.name()
            )));
        }
        let disabled = options.disabled_among(&providers)?;
        let device = (entry.open)(&options.device_options).map_err(|error| match error.kind() {
            ErrorKind::Unavailable => {
                Error::unavailable(format!("device `{}` is unavailable: {error}", entry.name())).with_source(error)
            }
            _ => error,
        })?;
        let why_not = |entry: &ProviderEntry, disabled: bool| match disabled {
            true => Some(DISABLED.to_owned()),
            false if entry.is_fused && !options.fuse => Some("fusion is off".to_owned()),
            false => (entry.available)(&*device as &dyn Any).err().map(|reason| reason.to_string()),
        };
        let providers = providers.into_iter().zip(disabled).map(|(entry, off)| (entry, why_not(entry, off))).collect();
        let traits = device.traits();
        let context = Self(Rc::new(State {
            id: unique_id(),
            entry,
            constants: Held::default(),
            precision: Cell::new(traits.precision),
            device: Held::new(device),
            traits: Cell::new(traits),
            options: options.clone(),
            providers,
            sites: RefCell::default(),
            warned: RefCell::default(),
            refusals: Cell::new(0),
            watch: Watch::default(),
            door: Door::default(),
            peers: Peers::default(),
            fuses: Cell::new(options.fuse),
            // A collective passes the host, which a recording would not repeat.
            replays: Cell::new(options.replay && options.ranks.is_none()),
            replayed_steps: Cell::new(0),
            steps: Cell::new(0),
            closed: Cell::new(false),
        }));
        traits.check().map_err(|problem| Error::device(format!("device `{}` {problem}", entry.name())))?;
        Ok(context)
    }

    /// The device's name.
    pub fn device_name(&self) -> &'static str {
        self.0.entry.name()
    }

    /// What really runs the work.
    pub fn info(&self) -> DeviceInfo {
        self.0.device.info()
    }

    /// Whether fused providers run.
    pub fn fuses(&self) -> bool {
        self.0.fuses.get()
    }

    /// The architectures that the device supports, or `None` for any.
    pub fn architectures(&self) -> Option<&'static [&'static str]> {
        self.0.entry.architectures()
    }

    /// The precision class of the device with the weights prepared so far.
    pub fn precision(&self) -> Precision {
        self.0.precision.get()
    }

    /// The type of float tensors.
    #[inline]
    pub fn activation_dtype(&self) -> DType {
        self.0.traits.get().activation_dtype
    }

    /// The type of cached keys and values.
    pub fn kv_dtype(&self) -> DType {
        self.0.traits.get().kv_dtype
    }

    /// The type of the keys and values of a model that asks for `f32`: that, if the device offers it.
    pub fn widest_kv_dtype(&self) -> DType {
        if self.0.traits.get().offers_f32_kv { DType::F32 } else { self.kv_dtype() }
    }

    /// Has the device work wholly in `f32` from now on, for a model that runs in nothing less, or says why it cannot.
    pub fn require_f32(&self, model: &str) -> Result<()> {
        let (name, device) = (self.device_name(), self.device()?);
        let lack = || match (self.activation_dtype(), self.device_precision(), self.widest_kv_dtype()) {
            (DType::F32, Precision::Full, DType::F32) => None,
            (DType::F32, Precision::Full, kv) => Some(format!("keeps keys and values in {kv}")),
            (DType::F32, ..) => Some("is in the reduced class".to_owned()),
            (activations, ..) => Some(format!("has {activations} activations")),
        };
        let is_unused = self.0.door.bytes_to_device.get() == 0;
        if lack().is_some() && is_unused && device.switch_to_f32() {
            self.0.traits.set(device.traits());
            self.0.precision.set(self.device_precision());
        }
        let Some(lack) = lack() else { return Ok(()) };
        let advice =
            if is_unused { "use a device, or device options, that have it" } else { "open a new context for it" };
        Err(Error::input(format!("{model} gives wrong results in less than f32, and device `{name}` {lack}; {advice}")))
    }

    /// Tokens in a KV block.
    pub fn kv_block_size(&self) -> usize {
        self.0.traits.get().kv_block_size
    }

    /// The memory that a model may fill, or `None` when that is all of the host's.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.upkeep(|| self.0.device.memory_bytes())
    }

    /// The most that one tensor, or one layer's keys, may take, if less than all of that memory.
    pub fn largest_buffer_bytes(&self) -> Option<u64> {
        self.0.device.largest_buffer_bytes()
    }

    /// The device's providers, by op and then in the order that the selector asks them.
    pub fn providers(&self) -> Vec<ProviderStatus> {
        if self.is_reference() {
            let (device, provider) = (REFERENCE_DEVICE, REFERENCE_DEVICE);
            let status = |op| ProviderStatus { op, device, provider, priority: 0, available: true, reason: None };
            return registry::ops().iter().filter(|op| !op.is_fused()).map(|op| status(op.name())).collect();
        }
        self.0.providers.iter().map(|(entry, reason)| ProviderStatus::new(entry, reason.clone())).collect()
    }

    /// Interns a place that calls `O`, such as `layers.3.q_proj`. Do this at load: a call then looks nothing up.
    pub fn site<O: Op>(&self, name: impl Into<String>) -> Result<Site<O>> {
        Site::new(self, name.into())
    }

    /// Has the device prepare a weight for its role.
    pub fn weight(&self, host: HostWeight, role: WeightRole) -> Result<Weight> {
        let weight = self.waiting(|| self.prepared(host, role))?;
        self.count_to_device(weight.host.size_in_bytes());
        self.0.precision.set(self.precision().max(weight.precision));
        Ok(weight)
    }

    /// A weight that is neither counted nor part of the context's class.
    pub(crate) fn prepared(&self, host: HostWeight, role: WeightRole) -> Result<Weight> {
        if matches!(&host, HostWeight::Dense(tensor) if !tensor.dtype().is_float()) {
            return Err(Error::input(format!("a dense weight must hold floats, found {host:?}")));
        }
        let shape = host.shape();
        if role == WeightRole::Vector && (shape.rows() != 1 || !matches!(host, HostWeight::Dense(_))) {
            return Err(Error::shape("weight", shape, "one dense row"));
        }
        let device = self.device()?;
        let (host, (storage, precision)) = match &host {
            // The copy that the device reads is dropped. The one that stays is made only for a fallback or a check.
            HostWeight::Ggml(ggml) if !device.reads_ggml(ggml.kind()) => {
                (host.widened()?, device.prepare_weight(&host.widened()?, role)?)
            }
            _ => (host.clone(), device.prepare_weight(&host, role)?),
        };
        Ok(Weight { owner: self.id(), host, shape, role, precision, storage: Held::new(storage) })
    }

    /// Makes one layer's cache, of `blocks` blocks of the device's size, addressed by a step's KV `group`. Its type is
    /// [`Context::kv_dtype`] or [`Context::widest_kv_dtype`].
    pub fn kv_cache(
        &self,
        dtype: DType,
        blocks: usize,
        kv_heads: usize,
        head_dim: usize,
        group: usize,
    ) -> Result<KvCache> {
        if dtype != self.kv_dtype() && dtype != self.widest_kv_dtype() {
            return Err(Error::input(format!(
                "device `{}` cannot keep keys and values in {dtype}",
                self.device_name()
            )));
        }
        let layout = KvLayout { blocks, block_size: self.kv_block_size(), kv_heads, head_dim, dtype };
        let elements = [layout.block_size, kv_heads, head_dim].into_iter().fold(blocks, usize::saturating_mul);
        if elements == 0 || elements > isize::MAX as usize / 8 {
            return Err(Error::input(format!("a KV cache cannot have the size {layout:?}")));
        }
        let storage = Held::new(RefCell::new(self.upkeep(|| self.device()?.new_kv(&layout))?));
        Ok(KvCache(Rc::new(KvState { owner: self.id(), id: unique_id(), layout, group, storage })))
    }

    /// Ends a forward pass, of which `outputs` will be downloaded.
    pub fn finish_step(&self, outputs: &[&Tensor]) -> Result<()> {
        outputs.iter().try_for_each(|tensor| self.check_owner(tensor.owner))?;
        self.0.steps.set(self.steps() + 1);
        self.waiting(|| self.device()?.finish_step(outputs))
    }

    /// Waits for all work that has been issued.
    pub fn sync(&self) -> Result<()> {
        self.waiting(|| self.device()?.sync())
    }

    /// Runs `work`, and gives the seconds that the device spent on what it issued, if it has a clock of its own.
    pub fn timed(&self, mut work: impl FnMut() -> Result<()>) -> Result<Option<f64>> {
        self.waiting(|| self.device()?.timed(&mut work))
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let counters = self.device().map(|device| self.upkeep(|| device.counters())).unwrap_or_default();
        let sites = self.0.sites.borrow();
        Stats {
            ops: stats::rows(self.device_name(), &sites),
            provider_calls: sites.values().flat_map(|site| site.own()).map(|counts| counts.selections.get()).sum(),
            replayed_steps: self.0.replayed_steps.get(),
            bytes_to_host: self.0.door.bytes_to_host.get(),
            bytes_to_device: self.0.door.bytes_to_device.get(),
            bytes_to_peers: self.0.peers.bytes.get(),
            device_counters: counters.into_iter().collect(),
        }
    }

    /// Closes the device, for every handle. Dropping the last handle closes it too, but can only log an error.
    pub fn close(&self) -> Result<()> {
        if self.0.closed.replace(true) { Ok(()) } else { self.waiting(|| self.0.device.close()) }
    }

    #[inline]
    pub(crate) fn id(&self) -> ContextId {
        self.0.id
    }

    #[inline]
    pub(crate) fn check_owner(&self, owner: ContextId) -> Result<()> {
        if owner == self.0.id { Ok(()) } else { Err(foreign()) }
    }

    #[inline]
    pub(crate) fn device(&self) -> Result<&dyn AnyDevice> {
        if self.0.closed.get() { Err(Error::input("the context is closed")) } else { Ok(&**self.0.device) }
    }

    pub(crate) fn is_reference(&self) -> bool {
        self.device_name() == REFERENCE_DEVICE
    }

    /// The class of a call that reads no weight.
    pub(crate) fn device_precision(&self) -> Precision {
        self.0.traits.get().precision
    }

    pub(crate) fn steps(&self) -> u64 {
        self.0.steps.get()
    }
}
