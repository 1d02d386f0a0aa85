//! Runs work on a context in another way than its options say.

use std::rc::Rc;

use super::Monitor;
use crate::context::scoped;
use crate::{Context, ContextOptions, KvBlock, KvCache, Observer, Result, StateCache};

/// What a [`Monitor`] is told while a context opens.
pub const OPENING: &str = "the opening of the device";

/// The checks' and the engine's own methods of a [`Context`].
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

    /// Fills a block with zeros. Providers count on finite values in the slots that nobody uses.
    fn clear_block(&self, cache: &KvCache, block: u32) -> Result<()>;

    /// The same for a state slot.
    fn clear_slot(&self, cache: &StateCache, slot: u32) -> Result<()>;
}

impl InspectContext for Context {
    fn reopen(&self, change: impl FnOnce(ContextOptions) -> ContextOptions) -> Result<Context> {
        let fresh = self.doing(format_args!("{OPENING}"), || Context::open(&change(self.0.options.clone())))?;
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
        self.set_monitor(monitor);
    }

    fn clear_block(&self, cache: &KvCache, block: u32) -> Result<()> {
        self.count_to_device(cache.layout().block_bytes());
        self.write_kv_uncounted(cache, block as usize, &KvBlock::filled(cache.layout(), 0.0))
    }

    fn clear_slot(&self, cache: &StateCache, slot: u32) -> Result<()> {
        self.count_to_device(cache.layout().slot_bytes());
        self.write_state_uncounted(cache, slot, &vec![0.0; cache.layout().shape.elements()])
    }
}
