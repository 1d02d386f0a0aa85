//! A read-only file mapping whose pages can be dropped once a device has its own copy.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use memmap2::Mmap;
use opsel_ops::ByteSource;

pub(crate) struct Mapping(Mmap);

impl Mapping {
    pub fn new(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only. It is sound while no other process rewrites the file in place, which is
        // the documented condition of `Checkpoint::open`; downloads only ever rename finished files.
        unsafe { Mmap::map(file) }.map(Self)
    }
}

impl ByteSource for Mapping {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    #[cfg(unix)]
    fn release(&self, range: Range<usize>) {
        if range.is_empty() || range.end > self.0.len() {
            return;
        }
        let advice = memmap2::UncheckedAdvice::DontNeed;
        // SAFETY: the range is inside a shared, read-only file mapping, so a dropped page reads the same when it is
        // next touched. The advice is only a hint, and its failure changes nothing.
        let _ = unsafe { self.0.unchecked_advise_range(advice, range.start, range.len()) };
    }
}
