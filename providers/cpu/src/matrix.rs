//! A matmul weight on its way from the checkpoint's layout to panels.
//!
//! Nothing else needs to know how far it has come: a call asks for a [`View`], and gets the same panels either way.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use opsel_ops::Result;
use parking_lot::Mutex;

use crate::pages::{Arena, Region};
use crate::panels::{Float, Format, Panels};
use crate::scratch::with_scratch;
use crate::simd::Line;
use crate::{ThreadPool, compact};

pub(crate) struct Matrix {
    pub(crate) panels: Panels,
    /// Whether its panels are stored in the [`compact`] form.
    is_compact: bool,
    /// The memory for the panels until they are complete. Whoever fills it holds the lock.
    unfilled: Mutex<Option<Region>>,
    filled: OnceLock<Filled>,
    has_been_read: AtomicBool,
    /// Set by the first read of any matrix that shares it. A model then runs, and needs every core.
    running: Arc<AtomicBool>,
}

struct Filled {
    region: Region,
    spilled: Vec<Line>,
}

impl Matrix {
    /// Reserves memory for `panels`. With `compact`, bf16 takes 12 bits a weight.
    pub(crate) fn new(panels: Panels, compact: bool, arena: &Arena, running: Arc<AtomicBool>) -> Result<Self> {
        let is_compact = compact && panels.format == Format::Dense(Float::Bf16);
        let (unfilled, filled, has_been_read) = (Mutex::new(None), OnceLock::new(), AtomicBool::new(false));
        let mut matrix = Self { panels, is_compact, unfilled, filled, has_been_read, running };
        *matrix.unfilled.get_mut() = Some(arena.take(matrix.panels.count() * matrix.stored_lines())?);
        Ok(matrix)
    }

    /// The lines that a panel takes in memory.
    #[inline]
    fn stored_lines(&self) -> usize {
        if self.is_compact { compact::lines(self.panels.panel_lines) } else { self.panels.panel_lines }
    }

    /// The panels, for one call. The first call that finds them incomplete packs each as it goes, in cache, which is
    /// much faster than writing to new memory. The second completes them.
    #[inline]
    pub(crate) fn view(&self, pool: &ThreadPool) -> View<'_> {
        if !self.running.load(Relaxed) {
            self.running.store(true, Relaxed);
        }
        if self.filled.get().is_none() && self.has_been_read.swap(true, Relaxed) {
            self.fill(|lines, spilled| {
                pool.for_each_chunk(lines, self.stored_lines(), |panel, out| self.store(panel, out, spilled));
                true
            });
        }
        let stored = self.filled.get().map(|filled| Stored {
            lines: filled.region.lines(),
            panel_lines: self.stored_lines(),
            spilled: self.is_compact.then_some(&filled.spilled),
        });
        View { matrix: self, stored }
    }

    /// Repacks on this thread alone, and gives up once a model runs.
    pub(crate) fn repack_while_idle(&self) {
        self.fill(|lines, spilled| {
            lines.chunks_mut(self.stored_lines()).enumerate().all(|(panel, out)| {
                self.store(panel, out, spilled);
                !self.running.load(Relaxed)
            })
        });
    }

    /// Takes the page faults of a mapped checkpoint now.
    pub(crate) fn map_host(&self) {
        // Under the lock, so that no page is mapped again after its release.
        if let Some(_unfilled) = &*self.unfilled.lock() {
            self.panels.map_host();
        }
    }

    fn store(&self, panel: usize, out: &mut [Line], spilled: &Mutex<Vec<Line>>) {
        if !self.is_compact {
            return self.panels.pack(panel, out);
        }
        with_scratch(self.panels.panel_lines, |plain| {
            self.panels.pack(panel, plain);
            compact::compress(plain, out, spilled);
        });
    }

    fn fill(&self, complete: impl FnOnce(&mut [Line], &Mutex<Vec<Line>>) -> bool) {
        let (mut unfilled, spilled) = (self.unfilled.lock(), Mutex::default());
        if let Some(region) = unfilled.take_if(|region| complete(region.lines_mut(), &spilled)) {
            let mut spilled = spilled.into_inner();
            spilled.shrink_to_fit();
            self.filled.get_or_init(|| Filled { region, spilled });
            self.panels.release_host();
        }
    }
}

/// A matrix as one call sees it.
pub(crate) struct View<'a> {
    matrix: &'a Matrix,
    /// `None` while each panel must be packed from the checkpoint.
    pub(crate) stored: Option<Stored<'a>>,
}

impl<'a> View<'a> {
    #[inline]
    pub(crate) fn panels(&self) -> &'a Panels {
        &self.matrix.panels
    }
}

impl Drop for View<'_> {
    #[inline]
    fn drop(&mut self) {
        // The repacking ended during the call, which mapped the checkpoint's pages again.
        if self.stored.is_none() && self.matrix.filled.get().is_some() {
            self.matrix.panels.release_host();
        }
    }
}

/// Every panel of a matrix, in memory.
#[derive(Clone, Copy)]
pub(crate) struct Stored<'a> {
    lines: &'a [Line],
    panel_lines: usize,
    /// Present when the panels are [`compact`].
    pub(crate) spilled: Option<&'a [Line]>,
}

impl<'a> Stored<'a> {
    #[inline]
    pub(crate) fn panel(self, number: usize) -> &'a [Line] {
        &self.lines[number * self.panel_lines..][..self.panel_lines]
    }
}
