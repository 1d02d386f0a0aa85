//! The ops, devices and providers that are linked into this program.
//!
//! The linker drops a crate that nothing names, and its registrations with it: write `use my_backend as _;`.

use std::any::{Any, TypeId};
use std::collections::HashMap;
use std::sync::LazyLock;

use crate::conformance::{self, Case, Trial};
use crate::erased::{AnyDevice, typed};
use crate::selector::Candidate;
use crate::unstable::Archive;
use crate::{Device, DeviceOptions, Error, Op, Provider, Result, Unavailable};

/// What goes before the name of a built-in op when another crate has an op of that name.
pub(crate) const BUILT_IN: &str = "opsel::";

/// Registers an [`Op`], or a [`FusedOp`](crate::fused::FusedOp): `register_op!(Gelu);`
#[macro_export]
macro_rules! register_op {
    ($op:ty) => {
        $crate::__inventory::submit! { $crate::registry::OpEntry::of::<$op>(::core::module_path!()) }
    };
}

/// Registers a [`Device`]: `register_device!(Toy);`
#[macro_export]
macro_rules! register_device {
    ($device:ty) => {
        $crate::__inventory::submit! { $crate::registry::DeviceEntry::of::<$device>() }
    };
}

/// Registers a [`Provider`] for one op or several: `register_provider!(Naive: Matmul, Add);`
#[macro_export]
macro_rules! register_provider {
    ($provider:ty: $($op:ty),+ $(,)?) => {
        $($crate::__inventory::submit! { $crate::registry::ProviderEntry::of::<$op, $provider>() })+
    };
}

/// A registered op.
pub struct OpEntry {
    id: TypeId,
    name: &'static str,
    module: &'static str,
    is_fused: bool,
    cases: fn() -> Vec<Case>,
    pub(crate) restore: fn(&Archive, &mut Trial<'_>) -> Result<()>,
}

impl OpEntry {
    #[doc(hidden)]
    pub const fn of<O: Op>(module: &'static str) -> Self {
        Self {
            id: TypeId::of::<O>(),
            name: O::NAME,
            module,
            is_fused: O::IS_FUSED,
            cases: O::cases,
            restore: conformance::restore::<O>,
        }
    }

    /// The op's name, as [`name_of`] gives it.
    pub fn name(&self) -> &'static str {
        resolve(self.id, self.name)
    }

    /// Whether it is a [`FusedOp`](crate::fused::FusedOp), which runs as its parts where it has no provider.
    pub fn is_fused(&self) -> bool {
        self.is_fused
    }

    fn is_built_in(&self) -> bool {
        self.module.starts_with(concat!(env!("CARGO_CRATE_NAME"), "::"))
    }

    /// The op's conformance cases.
    pub fn cases(&self) -> Vec<Case> {
        (self.cases)()
    }
}

/// A registered device.
pub struct DeviceEntry {
    name: &'static str,
    options: &'static [&'static str],
    architectures: Option<&'static [&'static str]>,
    adapters: fn() -> Vec<String>,
    pub(crate) open: fn(&DeviceOptions) -> Result<Box<dyn AnyDevice>>,
}

impl DeviceEntry {
    #[doc(hidden)]
    pub const fn of<D: Device>() -> Self {
        Self {
            name: D::NAME,
            options: D::OPTIONS,
            architectures: D::ARCHITECTURES,
            adapters: D::adapters,
            open: |options| Ok(Box::new(D::open(options)?)),
        }
    }

    /// The device's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The keys of its options.
    pub fn options(&self) -> &'static [&'static str] {
        self.options
    }

    /// The architectures that it supports, or `None` for any.
    pub fn architectures(&self) -> Option<&'static [&'static str]> {
        self.architectures
    }

    /// See [`Device::adapters`].
    pub fn adapters(&self) -> Vec<String> {
        (self.adapters)()
    }
}

/// A registered provider.
pub struct ProviderEntry {
    pub(crate) op_id: TypeId,
    pub(crate) is_fused: bool,
    op: &'static str,
    device: &'static str,
    name: &'static str,
    priority: i32,
    pub(crate) available: fn(&dyn Any) -> Result<(), Unavailable>,
    /// Boxes a [`Candidate`] of the provider's op.
    pub(crate) candidate: fn() -> Box<dyn Any>,
}

impl ProviderEntry {
    #[doc(hidden)]
    pub const fn of<O: Op, P: Provider<O>>() -> Self {
        Self {
            op_id: TypeId::of::<O>(),
            is_fused: O::IS_FUSED,
            op: O::NAME,
            device: <P::Device as Device>::NAME,
            name: P::NAME,
            priority: P::PRIORITY,
            available: |device| {
                P::available(typed(device).map_err(|_| Unavailable::new("it is for another device of the same name"))?)
            },
            candidate: || Box::new(Candidate::<O>::of::<P>()),
        }
    }

    /// The name of its op.
    pub fn op(&self) -> &'static str {
        resolve(self.op_id, self.op)
    }

    /// The name of its device.
    pub fn device(&self) -> &'static str {
        self.device
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Its priority.
    pub fn priority(&self) -> i32 {
        self.priority
    }
}

inventory::collect!(OpEntry);
inventory::collect!(DeviceEntry);
inventory::collect!(ProviderEntry);

/// The name of `O` in stats, reports and `--disable`. Ops match by type, and an outside op keeps its name: a built-in
/// that it shadows is `opsel::NAME`.
pub fn name_of<O: Op>() -> &'static str {
    resolve(TypeId::of::<O>(), O::NAME)
}

fn resolve(id: TypeId, name: &'static str) -> &'static str {
    static SHADOWED: LazyLock<HashMap<TypeId, String>> = LazyLock::new(|| {
        let all = || inventory::iter::<OpEntry>();
        let is_shadowed = |op: &&OpEntry| op.is_built_in() && all().any(|it| it.name == op.name && !it.is_built_in());
        all().filter(is_shadowed).map(|op| (op.id, format!("{BUILT_IN}{}", op.name))).collect()
    });
    SHADOWED.get(&id).map_or(name, String::as_str)
}

/// Refuses an op that skipped registration, since it would also skip conformance.
pub(crate) fn require<O: Op>() -> Result<()> {
    match op(name_of::<O>()) {
        Ok(entry) if entry.id == TypeId::of::<O>() => Ok(()),
        Ok(_) => Err(Error::input(format!("the op `{}` is not the registered one (see `register_op!`)", O::NAME))),
        Err(error) => Err(Error::input(format!("{error} (see `register_op!`)"))),
    }
}

/// Every op, by name.
pub fn ops() -> Vec<&'static OpEntry> {
    let mut ops: Vec<_> = inventory::iter::<OpEntry>().collect();
    ops.sort_by_key(|op| op.name());
    ops
}

/// Every device, by name.
pub fn devices() -> Vec<&'static DeviceEntry> {
    let mut devices: Vec<_> = inventory::iter::<DeviceEntry>().collect();
    devices.sort_by_key(|device| device.name);
    devices
}

/// A device's providers, by op and then in the order that the selector asks them.
pub fn providers(device: &str) -> Vec<&'static ProviderEntry> {
    let mut providers: Vec<_> = inventory::iter::<ProviderEntry>().filter(|entry| entry.device == device).collect();
    providers.sort_by_key(|entry| (entry.op(), std::cmp::Reverse(entry.priority), entry.name));
    providers
}

/// The op of this name, which may also be spelled `kMatmul`.
pub fn op(name: &str) -> Result<&'static OpEntry> {
    let ops = ops();
    let plain = name.strip_prefix('k').filter(|rest| rest.starts_with(char::is_uppercase)).unwrap_or(name);
    only("op", plain, &ops, OpEntry::name)
}

/// The device of this name.
pub fn device(name: &str) -> Result<&'static DeviceEntry> {
    only("device", name, &devices(), |device| device.name)
}

fn only<T>(kind: &str, name: &str, all: &[&'static T], name_of: fn(&T) -> &'static str) -> Result<&'static T> {
    let mut found = all.iter().filter(|entry| name_of(entry) == name);
    match (found.next(), found.next()) {
        (Some(entry), None) => Ok(entry),
        (Some(_), Some(_)) => Err(Error::input(format!("the {kind} `{name}` is registered twice: rename one"))),
        (None, _) => {
            let known: Vec<_> = all.iter().map(|entry| name_of(entry)).collect();
            Err(Error::input(format!("unknown {kind} `{name}`; this program has: {}", known.join(", "))))
        }
    }
}
