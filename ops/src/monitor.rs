//! Tells a watchdog when the device has control.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::rc::{Rc, Weak};

use crate::Context;

/// Is told what the device is doing, so that a crash or a hang can be placed. Unlike an observer it changes nothing.
pub trait Monitor {
    /// The device has control. Spans nest.
    fn enter(&self, span: Span<'_>);
    /// The innermost span has ended.
    fn leave(&self);
}

/// Why the device has control.
#[derive(Clone, Copy)]
pub enum Span<'a> {
    /// It is given this work, which it may queue.
    Work(fmt::Arguments<'a>),
    /// It is waited for.
    Wait,
    /// It allocates, frees or reports, which may or may not wait for its queue.
    Upkeep,
}

thread_local! {
    /// The monitor of this thread's contexts, for the tensors that are dropped: they do not know their context.
    static MONITOR: RefCell<Option<Weak<dyn Monitor>>> = const { RefCell::new(None) };
}

/// It is called wherever a tensor may be dropped.
#[inline(never)]
fn with_monitor(tell: fn(Rc<dyn Monitor>)) {
    if let Ok(Some(monitor)) = MONITOR.try_with(|monitor| monitor.borrow().as_ref()?.upgrade()) {
        tell(monitor);
    }
}

impl Context {
    pub(crate) fn set_monitor(&self, monitor: Rc<dyn Monitor>) {
        MONITOR.set(Some(Rc::downgrade(self.0.watch.monitor.get_or_init(|| monitor))));
        self.0.watch.is_on.set(true);
    }

    pub(crate) fn doing<T>(&self, what: fmt::Arguments<'_>, work: impl FnOnce() -> T) -> T {
        self.0.watch.during(Span::Work(what), work)
    }

    pub(crate) fn waiting<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.watch.during(Span::Wait, work)
    }

    pub(crate) fn upkeep<T>(&self, work: impl FnOnce() -> T) -> T {
        self.0.watch.during(Span::Upkeep, work)
    }
}

/// Something of the device's, whose freeing is a span: a runtime's `free` often waits for its queue.
#[derive(Clone, Default)]
pub(crate) struct Held<T> {
    // Fields are dropped in this order.
    _enters: Enters,
    value: T,
    _leaves: Leaves,
}

impl<T> Held<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { _enters: Enters, value, _leaves: Leaves }
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

#[derive(Clone, Default)]
struct Enters;

impl Drop for Enters {
    fn drop(&mut self) {
        with_monitor(|monitor| monitor.enter(Span::Upkeep));
    }
}

#[derive(Clone, Default)]
struct Leaves;

impl Drop for Leaves {
    fn drop(&mut self) {
        with_monitor(|monitor| monitor.leave());
    }
}
