//! Memory straight from the kernel: zeroed, and committed only when first touched.

use std::cell::RefCell;
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::MmapMut;
use opsel_ops::{Error, Result};

use crate::simd::Line;

const HUGE_PAGE: usize = 2 << 20;

/// Hands out regions of shared mappings, in order, so that small ones also lie on huge pages. A mapping goes back to
/// the kernel with its last region.
pub(crate) struct Arena {
    mapping_bytes: usize,
    unused: RefCell<Option<Region>>,
}

impl Arena {
    pub(crate) fn new(mapping_bytes: usize) -> Self {
        Self { mapping_bytes, unused: RefCell::new(None) }
    }

    pub(crate) fn take(&self, lines: usize) -> Result<Region> {
        let mut unused = self.unused.borrow_mut();
        let mut rest = match unused.take() {
            Some(rest) if rest.len >= lines => rest,
            _ => Region::new(lines.max(self.mapping_bytes / size_of::<Line>()))?,
        };
        let taken = Region { mapping: Arc::clone(&rest.mapping), start: rest.start, len: lines };
        // SAFETY: `rest` has at least `lines` lines.
        rest.start = unsafe { rest.start.add(lines) };
        rest.len -= lines;
        *unused = Some(rest);
        Ok(taken)
    }
}

/// Lines of a mapping that no other region covers.
pub(crate) struct Region {
    mapping: Arc<MmapMut>,
    start: NonNull<Line>,
    len: usize,
}

// SAFETY: a region owns its lines as a `Box<[Line]>` would.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    fn new(len: usize) -> Result<Self> {
        let bytes = len.saturating_mul(size_of::<Line>()).saturating_add(HUGE_PAGE);
        let mut mapping =
            MmapMut::map_anon(bytes).map_err(|e| Error::device(format!("cannot map {bytes} bytes: {e}")))?;
        // Only a hint: without huge pages, loading and streaming are up to a quarter slower.
        #[cfg(target_os = "linux")]
        let _ = mapping.advise(memmap2::Advice::HugePage);
        let skipped = mapping.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        let start = NonNull::from(&mut mapping[skipped..]).cast();
        Ok(Self { mapping: Arc::new(mapping), start, len })
    }

    #[inline]
    pub(crate) fn lines(&self) -> &[Line] {
        // SAFETY: the lines are aligned, initialised, inside the mapping that `self` keeps alive, and its alone.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    pub(crate) fn lines_mut(&mut self) -> &mut [Line] {
        // SAFETY: as in `lines`.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}
