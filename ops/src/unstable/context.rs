//! Runs work on a context in another way than its options say.

use std::rc::Rc;

use super::Monitor;
use crate::context::scoped;
use crate::{Context, ContextOptions, Observer, Result};

/// The checks' own methods of a [`Context`].
pub trait InspectContext {
    /// A fresh context with this one's monitor, opened with this one's options after `change`.
    fn reopen(&self, change: impl FnOnce(ContextOptions) -> ContextOptions) -> Result<Context>;

    /// Runs `work` so that the sites which it interns fuse nothing.
    fn without_fusion<T>(&self, work: impl FnOnce() -> T) -> T;

    /// Runs `work` with every step eager.
    fn without_replay<T>(&self, work: impl FnOnce() -> T) -> T;

    /// Runs `work` with these observers, or none, in place of the context's own.
    fn observing<T>(&self, observers: Vec<Rc<dyn Observer>>, work: impl FnOnce() -> T) -> T;

    /// Whether calls are shown to an observer.
    fn is_observed(&self) -> bool;

    /// Tells `monitor` from now on what the device is doing, unless the context has one already.
    fn monitor(&self, monitor: Rc<dyn Monitor>);
}

impl InspectContext for Context {
    fn reopen(&self, change: impl FnOnce(ContextOptions) -> ContextOptions) -> Result<Context> {
        let fresh = self.waiting(|| Context::open(&change(self.0.options.clone())))?;
        self.0.watch.monitor.get().into_iter().for_each(|monitor| fresh.monitor(monitor.clone()));
        Ok(fresh)
    }

    fn without_fusion<T>(&self, work: impl FnOnce() -> T) -> T {
        scoped(&self.0.fuses, false, work)
    }

    fn without_replay<T>(&self, work: impl FnOnce() -> T) -> T {
        scoped(&self.0.replays, false, work)
    }

    fn observing<T>(&self, observers: Vec<Rc<dyn Observer>>, work: impl FnOnce() -> T) -> T {
        let _restore = scopeguard::guard(self.0.watch.replace(observers), |own| drop(self.0.watch.replace(own)));
        work()
    }

    fn is_observed(&self) -> bool {
        !self.0.watch.observers.borrow().is_empty()
    }

    fn monitor(&self, monitor: Rc<dyn Monitor>) {
        self.0.watch.monitor.get_or_init(|| monitor);
        self.0.watch.is_on.set(true);
    }
}
