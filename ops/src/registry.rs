//! The ops, devices and providers that are linked into this program.
//!
//! The linker drops a crate that nothing names, and its registrations with it: write `use my_backend as _;`.

use std::any::Any;

use crate::conformance::Case;
use crate::erased::{AnyDevice, typed};
use crate::selector::Candidate;
use crate::{Device, DeviceOptions, Error, Op, Provider, Result, Unavailable};

/// Registers an [`Op`]: `register_op!(Gelu);`
#[macro_export]
macro_rules! register_op {
    ($op:ty) => {
        $crate::__inventory::submit! { $crate::registry::OpEntry::of::<$op>() }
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
    name: &'static str,
    cases: fn() -> Vec<Case>,
}

impl OpEntry {
    #[doc(hidden)]
    pub const fn of<O: Op>() -> Self {
        Self { name: O::NAME, cases: O::cases }
    }

    /// The op's name.
    pub fn name(&self) -> &'static str {
        self.name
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
    pub(crate) open: fn(&DeviceOptions) -> Result<Box<dyn AnyDevice>>,
}

impl DeviceEntry {
    #[doc(hidden)]
    pub const fn of<D: Device>() -> Self {
        Self {
            name: D::NAME,
            options: D::OPTIONS,
            architectures: D::ARCHITECTURES,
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
}

/// A registered provider.
pub struct ProviderEntry {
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
        self.op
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

/// Every op, by name.
pub fn ops() -> Vec<&'static OpEntry> {
    let mut ops: Vec<_> = inventory::iter::<OpEntry>().collect();
    ops.sort_by_key(|op| op.name);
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
    providers.sort_by_key(|entry| (entry.op, std::cmp::Reverse(entry.priority), entry.name));
    providers
}

/// The op of this name, which may also be spelled `kMatmul`.
pub fn op(name: &str) -> Result<&'static OpEntry> {
    let ops = ops();
    let plain = name.strip_prefix('k').filter(|rest| rest.starts_with(char::is_uppercase)).unwrap_or(name);
    only("op", plain, &ops, |op| op.name)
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
