//! One open device, its providers and its stats. Every byte to or from the device passes through here.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::Serialize;

use crate::erased::{AnyDevice, DeviceTraits, foreign};
use crate::kv::KvState;
use crate::registry::{self, DeviceEntry, ProviderEntry};
use crate::stats::SiteCounts;
use crate::{
    DType, DeviceInfo, DeviceOptions, Error, ErrorKind, HOST_PROVIDER, HostTensor, HostWeight, KvBlock, KvCache,
    KvLayout, Observer, Op, Precision, REFERENCE_DEVICE, Result, Site, Stats, Tensor, TensorSpec, Weight, WeightRole,
};

pub(crate) type ContextId = u64;

/// A number that nothing else in this process has.
fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// How to open a [`Context`].
#[derive(Clone, Debug)]
pub struct ContextOptions {
    device: String,
    device_options: DeviceOptions,
    strict: bool,
    disabled: Vec<String>,
}

impl ContextOptions {
    /// The device of this name, with every provider on and fallbacks allowed.
    pub fn new(device: impl Into<String>) -> Self {
        Self { device: device.into(), device_options: DeviceOptions::default(), strict: false, disabled: Vec::new() }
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

    /// Makes providers unavailable: `PROVIDER` for every op, `OP:PROVIDER` for one, or `OP:*` for all of one op's.
    pub fn disable(mut self, pattern: impl Into<String>) -> Self {
        self.disabled.push(pattern.into());
        self
    }

    /// Whether [`ContextOptions::disable`] was called.
    pub fn disables_any(&self) -> bool {
        !self.disabled.is_empty()
    }

    fn check(&self, device: &DeviceEntry) -> Result<()> {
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
    fn disabled_among(&self, providers: &[&'static ProviderEntry]) -> Result<Vec<bool>> {
        let mut disabled = vec![false; providers.len()];
        for pattern in &self.disabled {
            let (op, name) = match pattern.split_once(':') {
                Some((op, name)) => (Some(registry::op(op)?.name()), name),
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
    device: Box<dyn AnyDevice>,
    traits: DeviceTraits,
    pub(crate) strict: bool,
    /// In the selector's order, each with the reason why it is unavailable.
    pub(crate) providers: Vec<(&'static ProviderEntry, Option<String>)>,
    pub(crate) sites: RefCell<BTreeMap<(&'static str, String), Rc<SiteCounts>>>,
    /// The ops and reasons of the fallbacks that have had their warning.
    pub(crate) warned: RefCell<HashSet<(&'static str, String)>>,
    pub(crate) observers: OnceCell<Vec<Rc<dyn Observer>>>,
    precision: Cell<Precision>,
    bytes_to_host: Cell<u64>,
    bytes_to_device: Cell<u64>,
    steps: Cell<u64>,
    closed: Cell<bool>,
}

impl Drop for State {
    fn drop(&mut self) {
        if !self.closed.get()
            && let Err(error) = self.device.close()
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
            ErrorKind::Unavailable => Error::unavailable(format!("device `{}` is unavailable: {error}", entry.name())),
            _ => error,
        })?;
        let why_not = |entry: &ProviderEntry, disabled: bool| match disabled {
            true => Some("disabled".to_owned()),
            false => (entry.available)(&*device as &dyn Any).err().map(|reason| reason.to_string()),
        };
        let providers = providers.into_iter().zip(disabled).map(|(entry, off)| (entry, why_not(entry, off))).collect();
        let traits = device.traits();
        let context = Self(Rc::new(State {
            id: unique_id(),
            entry,
            precision: Cell::new(traits.precision),
            device,
            traits,
            strict: options.strict,
            providers,
            sites: RefCell::default(),
            warned: RefCell::default(),
            observers: OnceCell::new(),
            bytes_to_host: Cell::new(0),
            bytes_to_device: Cell::new(0),
            steps: Cell::new(0),
            closed: Cell::new(false),
        }));
        context.0.traits.check().map_err(|problem| Error::device(format!("device `{}` {problem}", entry.name())))?;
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
        self.0.traits.activation_dtype
    }

    /// The type of cached keys and values.
    pub fn kv_dtype(&self) -> DType {
        self.0.traits.kv_dtype
    }

    /// Tokens in a KV block.
    pub fn kv_block_size(&self) -> usize {
        self.0.traits.kv_block_size
    }

    /// The size of the device's own memory, or `None` when it shares the host's.
    pub fn memory_bytes(&self) -> Option<u64> {
        self.0.device.memory_bytes()
    }

    /// The device's providers, by op and then in the order that the selector asks them.
    pub fn providers(&self) -> Vec<ProviderStatus> {
        if self.is_reference() {
            let (device, provider) = (REFERENCE_DEVICE, REFERENCE_DEVICE);
            let status = |op| ProviderStatus { op, device, provider, priority: 0, available: true, reason: None };
            return registry::ops().iter().map(|op| status(op.name())).collect();
        }
        self.0.providers.iter().map(|(entry, reason)| ProviderStatus::new(entry, reason.clone())).collect()
    }

    /// Interns a place that calls `O`, such as `layers.3.q_proj`. Do this at load: a call then looks nothing up.
    pub fn site<O: Op>(&self, name: impl Into<String>) -> Result<Site<O>> {
        Site::new(self, name.into())
    }

    /// Has the device prepare a weight for its role.
    pub fn weight(&self, host: HostWeight, role: WeightRole) -> Result<Weight> {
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
        self.count_to_device(host.size_in_bytes());
        self.0.precision.set(self.precision().max(precision));
        Ok(Weight { owner: self.id(), host, shape, role, precision, storage })
    }

    /// Makes one layer's cache, of `blocks` blocks of the device's size, addressed by a step's KV `group`.
    pub fn kv_cache(&self, blocks: usize, kv_heads: usize, head_dim: usize, group: usize) -> Result<KvCache> {
        let layout = KvLayout { blocks, block_size: self.kv_block_size(), kv_heads, head_dim };
        let elements = [layout.block_size, kv_heads, head_dim].into_iter().fold(blocks, usize::saturating_mul);
        if elements == 0 || elements > isize::MAX as usize / 8 {
            return Err(Error::input(format!("a KV cache cannot have the size {layout:?}")));
        }
        let storage = RefCell::new(self.device()?.new_kv(&layout)?);
        Ok(KvCache(Rc::new(KvState { owner: self.id(), id: unique_id(), layout, group, storage })))
    }

    /// Copies a tensor to the device, and counts it.
    pub fn upload(&self, tensor: &HostTensor) -> Result<Tensor> {
        let tensor = self.upload_uncounted(tensor)?;
        self.count_to_device(tensor.size_in_bytes());
        Ok(tensor)
    }

    /// Copies a tensor to the host, and counts its [`Tensor::size_in_bytes`].
    pub fn download(&self, tensor: &Tensor) -> Result<HostTensor> {
        self.count_to_host(tensor.size_in_bytes());
        self.download_uncounted(tensor)
    }

    /// Ends a forward pass, of which `outputs` will be downloaded.
    pub fn finish_step(&self, outputs: &[&Tensor]) -> Result<()> {
        outputs.iter().try_for_each(|tensor| self.check_owner(tensor.owner))?;
        self.0.steps.set(self.steps() + 1);
        self.device()?.finish_step(outputs)
    }

    /// Waits for all work that has been issued.
    pub fn sync(&self) -> Result<()> {
        self.device()?.sync()
    }

    /// Shows every later call to `observers`, in order. A context takes them once.
    pub fn observe(&self, observers: Vec<Rc<dyn Observer>>) -> Result<()> {
        self.0.observers.set(observers).map_err(|_| Error::input("this context already has its observers"))
    }

    /// The counts so far.
    pub fn stats(&self) -> Stats {
        let counters = self.device().map(|device| device.counters()).unwrap_or_default();
        Stats {
            ops: crate::stats::rows(self.device_name(), &self.0.sites.borrow()),
            bytes_to_host: self.0.bytes_to_host.get(),
            bytes_to_device: self.0.bytes_to_device.get(),
            device_counters: counters.into_iter().collect(),
        }
    }

    /// Closes the device, for every handle. Dropping the last handle closes it too, but can only log an error.
    pub fn close(&self) -> Result<()> {
        if self.0.closed.replace(true) { Ok(()) } else { self.0.device.close() }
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
        if self.0.closed.get() { Err(Error::input("the context is closed")) } else { Ok(&*self.0.device) }
    }

    pub(crate) fn is_reference(&self) -> bool {
        self.device_name() == REFERENCE_DEVICE
    }

    /// The class of a call that reads no weight.
    pub(crate) fn device_precision(&self) -> Precision {
        self.0.traits.precision
    }

    pub(crate) fn steps(&self) -> u64 {
        self.0.steps.get()
    }

    pub(crate) fn bytes_to_host(&self) -> u64 {
        self.0.bytes_to_host.get()
    }

    pub(crate) fn count_to_device(&self, bytes: u64) {
        self.0.bytes_to_device.update(|total| total + bytes);
    }

    pub(crate) fn count_to_host(&self, bytes: u64) {
        self.0.bytes_to_host.update(|total| total + bytes);
    }

    pub(crate) fn upload_uncounted(&self, tensor: &HostTensor) -> Result<Tensor> {
        Ok(TensorSpec::of(tensor.shape(), tensor.dtype()).tensor(self, self.device()?.upload(tensor)?))
    }

    pub(crate) fn download_uncounted(&self, tensor: &Tensor) -> Result<HostTensor> {
        self.check_owner(tensor.owner)?;
        let host = self.device()?.download(&*tensor.storage, tensor.shape)?;
        if TensorSpec::of(host.shape(), host.dtype()) != TensorSpec::of(tensor.shape, tensor.dtype) {
            return Err(Error::device(format!("the device returned {host:?} for the tensor {tensor:?}")));
        }
        Ok(host)
    }

    pub(crate) fn read_kv_uncounted(&self, cache: &KvCache, block: usize) -> Result<KvBlock> {
        self.check_block(cache, block)?;
        let data = self.device()?.read_kv(&**cache.0.storage.borrow(), block)?;
        check_block_len(cache, &data).map_err(Error::device)?;
        Ok(data)
    }

    pub(crate) fn write_kv_uncounted(&self, cache: &KvCache, block: usize, data: &KvBlock) -> Result<()> {
        self.check_block(cache, block)?;
        check_block_len(cache, data).map_err(Error::input)?;
        self.device()?.write_kv(&mut **cache.0.storage.borrow_mut(), block, data)
    }

    fn check_block(&self, cache: &KvCache, block: usize) -> Result<()> {
        self.check_owner(cache.0.owner)?;
        if block < cache.layout().blocks {
            Ok(())
        } else {
            Err(Error::input(format!("{cache:?} has no block {block}")))
        }
    }
}

fn check_block_len(cache: &KvCache, data: &KvBlock) -> Result<(), String> {
    let (expected, keys, values) = (cache.layout().block_len(), data.keys.len(), data.values.len());
    if keys == expected && values == expected {
        return Ok(());
    }
    Err(format!("a block of {cache:?} has {expected} elements of keys and of values, found {keys} and {values}"))
}
