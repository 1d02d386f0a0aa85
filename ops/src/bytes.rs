//! Shared, read-only host memory.

use std::ops::{Deref, Range};
use std::sync::{Arc, LazyLock};

use crate::{Error, Result};

/// An owner of host memory, such as a file mapping.
pub trait ByteSource: Send + Sync + 'static {
    /// All of the memory. Every call returns the same bytes.
    fn bytes(&self) -> &[u8];

    /// A hint that `range` will not be read soon. It must stay readable.
    fn release(&self, _range: Range<usize>) {}
}

impl<T: bytemuck::Pod + Send + Sync> ByteSource for Vec<T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl ByteSource for &'static [u8] {
    fn bytes(&self) -> &[u8] {
        self
    }
}

/// Bytes of another source, which is made when they are first read.
struct Lazy<F>(LazyLock<Bytes, F>);

impl<F: FnOnce() -> Bytes + Send + 'static> ByteSource for Lazy<F> {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn release(&self, range: Range<usize>) {
        if let Some(Ok(made)) = LazyLock::get(&self.0).map(|made| made.slice(range)) {
            made.release();
        }
    }
}

/// A range of a [`ByteSource`] that is cheap to clone. It has no alignment: a checkpoint's data can start anywhere.
#[derive(Clone)]
pub struct Bytes {
    source: Arc<dyn ByteSource>,
    range: Range<usize>,
}

impl Bytes {
    /// The whole of `source`.
    pub fn new(source: impl ByteSource) -> Self {
        Self { range: 0..source.bytes().len(), source: Arc::new(source) }
    }

    /// The `len` elements that `make` returns, which is called only if they are read.
    pub fn deferred<T: bytemuck::Pod + Send + Sync>(
        len: usize,
        make: impl FnOnce() -> Vec<T> + Send + 'static,
    ) -> Self {
        Self::lazy(len * size_of::<T>(), || Self::new(make()))
    }

    /// The `len` bytes that `make` returns, which is called only if they are read. They can be released as its can.
    pub fn lazy(len: usize, make: impl FnOnce() -> Self + Send + 'static) -> Self {
        Self { range: 0..len, source: Arc::new(Lazy(LazyLock::new(make))) }
    }

    /// Its length, which leaves deferred bytes unmade.
    pub(crate) fn size(&self) -> usize {
        self.range.len()
    }

    /// A part of these bytes, sharing their source.
    pub fn slice(&self, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.range.len() {
            return Err(Error::input(format!("bytes {range:?} lie outside the {} that exist", self.range.len())));
        }
        Ok(Self { source: self.source.clone(), range: self.range.start + range.start..self.range.start + range.end })
    }

    /// Lets a mapped file's pages leave memory, once a device has its own copy. The bytes stay readable.
    pub fn release(&self) {
        self.source.release(self.range.clone());
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.source.bytes()[self.range.clone()]
    }
}

impl std::fmt::Debug for Bytes {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.range.len())
    }
}
