//! What the pool takes from the platform. `model-check` builds the pool on loom's versions of these.

use std::cell::UnsafeCell;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
pub(crate) use std::thread::{Builder, JoinHandle, park, sleep, yield_now};
pub(crate) use std::time::Instant;

/// Polls between offers of the core to another thread: several microseconds, more than the gap between two ops.
const SPINS: u32 = 512;

/// Whether `ready` came true within a short time.
pub(crate) fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

/// A value that several threads reach without a lock.
pub(crate) struct Slot<T>(UnsafeCell<T>);

impl<T: Copy> Slot<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    /// The last `set` must have happened before this.
    pub(crate) unsafe fn get(&self) -> T {
        // SAFETY: the caller's promise.
        unsafe { *self.0.get() }
    }

    /// # Safety
    /// Every earlier use must have happened before this.
    pub(crate) unsafe fn set(&self, value: T) {
        // SAFETY: the caller's promise.
        unsafe { *self.0.get() = value }
    }
}
