//! Buffers that are used again, but never by other work while a recording holds their addresses.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;

use crate::Result;

/// Free buffers, by size.
struct Shelf<B> {
    free: RefCell<HashMap<usize, Vec<B>>>,
    /// Where a recording's buffers go when it ends.
    parent: Option<Rc<Shelf<B>>>,
}

impl<B> Shelf<B> {
    fn take(&self, size: usize) -> Option<B> {
        let own = self.free.borrow_mut().get_mut(&size).and_then(Vec::pop);
        own.or_else(|| self.parent.as_ref()?.take(size))
    }

    fn put(&self, size: usize, buffers: impl IntoIterator<Item = B>) {
        self.free.borrow_mut().entry(size).or_default().extend(buffers);
    }
}

impl<B> Drop for Shelf<B> {
    fn drop(&mut self) {
        if let Some(parent) = &self.parent {
            self.free.take().into_iter().for_each(|(size, buffers)| parent.put(size, buffers));
        }
    }
}

/// A pool of buffers of the device's own type `B`, for a queue that runs in order.
///
/// A buffer is free again as soon as its [`Lease`] is dropped, though a kernel that reads it may still be waiting. So a
/// copy from the host into a leased buffer must go through the same queue.
pub struct Pool<B> {
    /// The general shelf, or during a capture that recording's own.
    shelf: RefCell<Rc<Shelf<B>>>,
}

impl<B> Default for Pool<B> {
    fn default() -> Self {
        Self { shelf: RefCell::new(Rc::new(Shelf { free: RefCell::default(), parent: None })) }
    }
}

impl<B> Pool<B> {
    /// A free buffer of exactly this `size`, in any unit, with whatever was left in it. If there is none, `create` makes
    /// one. Round sizes up to a few classes, or the pool keeps buffers for every length of prompt.
    pub fn lease(&self, size: usize, create: impl FnOnce() -> Result<B>) -> Result<Lease<B>> {
        let home = self.shelf.borrow().clone();
        Ok(Lease { buffer: Some(home.take(size).map_or_else(create, Ok)?), size, home })
    }

    /// Runs the `pass` of [`Device::record`](crate::Device::record). The buffers that it leases are reused within it, and
    /// by nothing else until the [`Reserved`] is dropped, so keep that in the recording.
    pub fn capture<T>(&self, pass: impl FnOnce() -> T) -> (T, Reserved<B>) {
        let general = self.shelf.borrow().clone();
        let own = Rc::new(Shelf { free: RefCell::default(), parent: Some(general.clone()) });
        self.shelf.replace(own.clone());
        let _restore = scopeguard::guard(general, |general| drop(self.shelf.replace(general)));
        (pass(), Reserved { _shelf: own })
    }

    /// Drops the free buffers that no recording uses, as a device does before it gives up for want of memory.
    pub fn trim(&self) {
        let shelf = self.shelf.borrow();
        shelf.parent.as_ref().unwrap_or(&shelf).free.take();
    }
}

/// A buffer from a [`Pool`], to which it returns when dropped.
pub struct Lease<B> {
    buffer: Option<B>,
    size: usize,
    home: Rc<Shelf<B>>,
}

impl<B> Deref for Lease<B> {
    type Target = B;

    fn deref(&self) -> &B {
        self.buffer.as_ref().expect("a lease has its buffer until it is dropped")
    }
}

impl<B> Drop for Lease<B> {
    fn drop(&mut self) {
        self.home.put(self.size, self.buffer.take());
    }
}

/// The buffers of one recording. See [`Pool::capture`].
#[must_use = "dropping it lets other work overwrite the recording's buffers"]
pub struct Reserved<B> {
    _shelf: Rc<Shelf<B>>,
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_recordings_buffers_serve_it_alone_until_it_is_dropped() {
        let (pool, made) = (Pool::default(), Cell::new(0));
        let lease = |size| pool.lease(size, || Ok(made.replace(made.get() + 1))).unwrap();
        assert_eq!([*lease(8), *lease(16)], [0, 1]);

        let (output, reserved) = pool.capture(|| {
            assert_eq!(*lease(8), 0, "it takes a free buffer");
            assert_eq!(*lease(8), 0, "and takes it again");
            lease(16)
        });
        assert_eq!(*output, 1);
        drop(output);
        assert_eq!([*lease(8), *lease(16)], [2, 3]);

        pool.trim();
        drop(reserved);
        assert_eq!([*lease(8), *lease(8), *lease(16)], [0, 4, 1]);
    }
}
