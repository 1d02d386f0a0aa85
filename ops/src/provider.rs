//! One way to run one op on one device.

use std::any::Any;
use std::borrow::Cow;
use std::cell::{Ref, RefMut};
use std::fmt;
use std::rc::Rc;

use crate::context::ContextId;
use crate::erased::{foreign, typed};
use crate::{
    Context, Device, Error, Feature, HostTensor, KvCache, Op, Output, Result, StateCache, StateStore, Step, Tensor,
    Weight,
};

/// Runs the op `O` on a device. Register it with [`register_provider!`](crate::register_provider).
pub trait Provider<O: Op>: 'static {
    /// The device that it runs on.
    type Device: Device;

    /// The name in stats and `--disable`. It is unique for the op and device.
    const NAME: &'static str;

    /// The selector asks higher priorities first, and equal ones in the order of their names.
    const PRIORITY: i32 = 0;

    /// Whether it is meant for some calls only, above a general provider. Its no is then a skip, and not a decline.
    const SPECIALIST: bool = false;

    /// The op's features that it implements. The selector declines a call that uses any other, by that feature's name.
    const FEATURES: &'static [Feature] = &[];

    /// Whether this machine has what it needs. It is asked once, and a no is not a decline.
    fn available(_device: &Self::Device) -> Result<(), Unavailable> {
        Ok(())
    }

    /// Whether it takes this call, whose arguments are valid. It must have no side effect.
    fn accepts(_device: &Self::Device, _args: &O::Args<'_>) -> Result<(), Decline> {
        Ok(())
    }

    /// Does the work on the device. An error ends the call: no other provider is tried.
    fn run(call: &Call<'_, Self::Device>, args: &O::Args<'_>) -> Result<<O::Output as Output>::On<Self::Device>>;
}

/// Why a provider will not take a call. Stats count declines by this text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decline(Cow<'static, str>);

impl Decline {
    /// A decline for `reason`.
    pub fn new(reason: impl Into<Cow<'static, str>>) -> Self {
        Self(reason.into())
    }

    /// A decline for `reason`, unless `condition` holds.
    #[inline]
    pub fn unless(condition: bool, reason: &'static str) -> Result<(), Self> {
        if condition { Ok(()) } else { Err(Self::new(reason)) }
    }
}

impl fmt::Display for Decline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What this machine lacks for a provider.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unavailable(String);

impl Unavailable {
    /// Unavailable for `reason`.
    pub fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A running provider's way to its device, and to the arguments in the device's own types.
pub struct Call<'a, D: Device> {
    pub(crate) context: &'a Context,
    pub(crate) device: &'a D,
}

impl<'a, D: Device> Call<'a, D> {
    /// The open device.
    #[inline]
    pub fn device(&self) -> &'a D {
        self.device
    }

    /// The storage of a tensor.
    #[inline]
    pub fn tensor<'t>(&self, tensor: &'t Tensor) -> Result<&'t D::Tensor> {
        self.context.check_owner(tensor.owner)?;
        tensor.storage.downcast_ref().map_or_else(|| typed(tensor.stored()), Ok)
    }

    /// A weight as [`Device::prepare_weight`] left it.
    #[inline]
    pub fn weight<'w>(&self, weight: &'w Weight) -> Result<&'w D::Weight> {
        self.context.check_owner(weight.owner)?;
        typed(&**weight.storage)
    }

    /// The storage of a cache, to read.
    #[inline]
    pub fn kv<'c>(&self, cache: &'c KvCache) -> Result<Ref<'c, D::KvCache>> {
        self.context.check_owner(cache.0.owner)?;
        let storage = cache.0.storage.try_borrow().map_err(|_| borrowed())?;
        Ref::filter_map(storage, |storage| storage.downcast_ref()).map_err(|_| foreign())
    }

    /// The storage of a cache, to write.
    #[inline]
    pub fn kv_mut<'c>(&self, cache: &'c KvCache) -> Result<RefMut<'c, D::KvCache>> {
        self.context.check_owner(cache.0.owner)?;
        let storage = cache.0.storage.try_borrow_mut().map_err(|_| borrowed())?;
        RefMut::filter_map(storage, |storage| storage.downcast_mut()).map_err(|_| foreign())
    }

    /// The slots of a recurrent layer, as [`Device::new_state`] made them.
    pub fn state<'c, S: StateStore>(&self, cache: &'c StateCache) -> Result<RefMut<'c, S>> {
        self.context.check_owner(cache.0.owner)?;
        let storage = cache.0.storage.try_borrow_mut().map_err(|_| borrowed())?;
        RefMut::filter_map(storage, |storage| (&mut **storage as &mut dyn Any).downcast_mut())
            .map_err(|_| Error::device("the provider expects other storage than `Device::new_state` made"))
    }

    /// The device's own form of a part of `step` (positions, a block table, a mask). `derive` runs once a step for
    /// each type `T` and `key`, however many layers ask. A device that replays uploads through
    /// [`Call::step_input`] instead.
    pub fn per_step<K: PartialEq + 'static, T: 'static>(
        &self,
        step: &Step,
        key: K,
        derive: impl FnOnce() -> Result<T>,
    ) -> Result<Rc<T>> {
        type Entry<K, T> = (ContextId, K, Rc<T>);
        let owner = self.context.id();
        for entry in step.derived.borrow().iter().filter_map(|entry| entry.downcast_ref::<Entry<K, T>>()) {
            if entry.0 == owner && entry.1 == key {
                return Ok(entry.2.clone());
            }
        }
        let value = Rc::new(derive()?);
        step.derived.borrow_mut().push(Box::new((owner, key, value.clone())));
        Ok(value)
    }

    /// The device's own form of something that no step changes, such as RoPE's frequencies. `make` runs once for each
    /// type `T` and `key`, and its result lives as long as the context, so a recording may use it.
    pub fn constant<K: PartialEq + 'static, T: 'static>(
        &self,
        key: K,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Rc<T>> {
        let constants = &self.context.0.constants;
        for (known, value) in constants.borrow().iter().filter_map(|entry| entry.downcast_ref::<(K, Rc<T>)>()) {
            if *known == key {
                return Ok(value.clone());
            }
        }
        let value = Rc::new(make()?);
        constants.borrow_mut().push(Box::new((key, value.clone())));
        Ok(value)
    }

    /// Uploads what depends only on config and positions, and counts it.
    pub fn upload(&self, tensor: &HostTensor) -> Result<D::Tensor> {
        self.context.door()?;
        self.count_upload(tensor.bytes().len());
        self.device.upload(tensor)
    }

    /// Counts bytes that the provider sent to the device in a layout that [`Call::upload`] cannot give.
    pub fn count_upload(&self, bytes: usize) {
        self.context.count_to_device(bytes as u64);
    }

    /// Downloads a tensor and counts it. The engine did not ask for these bytes, so the backend proof will fail: a
    /// provider that cannot do the work on its device should decline.
    pub fn download(&self, tensor: &Tensor) -> Result<HostTensor> {
        self.context.download(tensor)
    }
}

fn borrowed() -> Error {
    Error::device("the provider borrows one cache for writing and reading at once")
}
