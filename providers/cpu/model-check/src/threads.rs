//! The items of the CPU's `threads.rs`, from loom. No time passes here, so each wait goes straight to its last resort.

use std::time::Duration;

use loom::cell::UnsafeCell;
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
pub(crate) use loom::thread::{Builder, JoinHandle, park, yield_now};

pub(crate) fn sleep(_: Duration) {
    yield_now();
}

pub(crate) fn spin_until(ready: impl Fn() -> bool) -> bool {
    ready()
}

pub(crate) struct Instant;

impl Instant {
    pub(crate) fn now() -> Self {
        Self
    }

    pub(crate) fn elapsed(&self) -> Duration {
        Duration::MAX
    }
}

/// Panics on a use that races with another.
pub(crate) struct Slot<T>(UnsafeCell<T>);

impl<T: Copy> Slot<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    pub(crate) unsafe fn get(&self) -> T {
        // SAFETY: loom runs one thread at a time.
        self.0.with(|value| unsafe { *value })
    }

    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: as above.
        self.0.with_mut(|slot| unsafe { *slot = value });
    }
}
