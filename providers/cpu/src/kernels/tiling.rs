//! Cuts matrix products into tasks: pack the activations into tiles, then run tiles against strips of panels.
//!
//! This is compiled once. Tiers and weight formats are behind [`Kernel`].

use std::iter::StepBy;
use std::ops::Range;

use opsel_ops::Result;

use crate::Cpu;
use crate::matrix::View;
use crate::pool::Disjoint;
use crate::scratch::with_scratch;
use crate::simd::{Line, prefetch};

/// How many lines ahead of its reads a kernel asks for a panel. One row reads a whole strip at once, and goes half as far.
const PREFETCH: usize = 64;

/// The most panels in a task.
const STRIP: usize = 4;

/// The most lines in a strip of unpacked quantised panels: half the second-level cache of a Zen core.
const UNPACKED_STRIP_LINES: usize = (256 << 10) / size_of::<Line>();

/// Up to this many rows, a product is bound by memory.
const FEW_ROWS: usize = 4;

/// Tiles of rows in a task: enough to pay for bringing a strip into cache, and few enough to stay there.
const TILES_PER_TASK: usize = 4;

/// With this many tasks for each thread, the threads end at about the same time.
const TASKS_PER_THREAD: usize = 8;

/// Up to this many activations are packed by the caller alone.
const SERIAL_PACKING: usize = 1 << 13;

/// A [`Microkernel`](super::matmul::Microkernel) in a tier.
pub(super) trait Kernel: Sync {
    /// The most rows in a tile.
    fn most_rows(&self) -> usize;
    /// The rows of the shape that serves `rows` rows.
    fn height(&self, rows: usize) -> usize;
    /// The words in a packed row.
    fn row_words(&self, inputs: usize) -> usize;
    /// Packs the rows of one tile as `[runs, height]`, so they lie at fixed offsets and never compete for a cache set.
    fn pack(&self, x: &[f32], inputs: usize, out: &mut [u32]);
    /// The lines of an expanded panel, if it reads no others.
    fn unpacked_lines(&self, inputs: usize) -> Option<usize>;
    /// Unpacks a quantised panel, or expands a [compact](crate::compact) one.
    fn expand(&self, panel: &[Line], spilled: &[Line], out: &mut [Line]);
    fn multiply(&self, product: &Product<'_>);
}

/// The lines of a panel, and where to prefetch as many while they are read.
#[derive(Clone, Copy, Default)]
pub(super) struct Stream<'a> {
    pub(super) lines: &'a [Line],
    later: *const Line,
}

impl<'a> Stream<'a> {
    #[inline(always)]
    fn new(lines: &'a [Line], ahead: usize) -> Self {
        Self { lines, later: lines.as_ptr().wrapping_add(ahead) }
    }

    #[inline(always)]
    pub(super) fn prefetch(self, at: usize) {
        prefetch(self.later.wrapping_add(at));
    }
}

/// A panel's number and its lines.
type Panel<'a> = (usize, Stream<'a>);

/// One tile of rows against one strip. No two products share an output.
pub(super) struct Product<'a> {
    pub(super) x: &'a [u32],
    pub(super) rows: Range<usize>,
    pub(super) panels: &'a [Panel<'a>],
    pub(super) outputs: usize,
    pub(super) out: &'a Disjoint<'a, f32>,
}

/// How rows are cut into tiles: as few as possible, and then as even as the tier's shapes allow.
#[derive(Clone, Copy, Default)]
struct Tiles {
    rows: usize,
    height: usize,
    /// Words in a packed row, and in all tiles.
    row_words: usize,
    words: usize,
}

impl Tiles {
    fn new(kernel: &dyn Kernel, rows: usize, inputs: usize) -> Self {
        let height = kernel.height(rows.div_ceil(rows.div_ceil(kernel.most_rows())));
        let (last, row_words) = ((rows - 1) / height * height, kernel.row_words(inputs));
        Self { rows, height, row_words, words: (last + kernel.height(rows - last)) * row_words }
    }

    fn count(self) -> usize {
        self.rows.div_ceil(self.height)
    }

    fn rows(self, tiles: Range<usize>) -> Range<usize> {
        tiles.start * self.height..self.rows.min(tiles.end * self.height)
    }

    fn words(self, tile: usize) -> Range<usize> {
        tile * self.height * self.row_words..self.words.min((tile + 1) * self.height * self.row_words)
    }
}

/// How the work is cut: rows into blocks, a weight's panels into equal shares, and each share into strips.
#[derive(Clone, Copy)]
struct Cuts {
    blocks: usize,
    shares: usize,
    width: usize,
    /// A strip's panels lie far apart, and the next strip continues each of them: a core reads several long streams
    /// much faster than one.
    interleaved: bool,
}

impl Cuts {
    fn new(threads: usize, operands: &[Operand<'_>]) -> Self {
        let tiles = operands[0].tiles;
        let blocks = tiles.count().div_ceil(TILES_PER_TASK);
        if tiles.rows <= FEW_ROWS {
            // Each thread gets the same number of bytes.
            Self { blocks: 1, shares: threads, width: STRIP, interleaved: true }
        } else if operands.iter().any(Operand::unpacks) {
            // A strip is unpacked again for each block, so there are only as many as keep the threads busy. Then all
            // activations pass by each strip, and wide strips halve that traffic.
            let (panels, tasks) = (operands[0].panels, TASKS_PER_THREAD * threads);
            let width = if blocks > 1 && panels >= 2 * STRIP * tasks { STRIP } else { STRIP / 2 };
            let longest = operands.iter().filter_map(|operand| operand.unpacked_lines).max();
            let width = longest.map_or(width, |lines| (UNPACKED_STRIP_LINES / lines).clamp(1, width));
            Self { blocks: blocks.min(tasks.div_ceil(panels.div_ceil(width))), shares: 1, width, interleaved: false }
        } else {
            // With few tasks, small ones balance better.
            Self { blocks, shares: 1, width: if blocks == 1 { STRIP / 2 } else { STRIP }, interleaved: true }
        }
    }

    fn panels(self, operand: &Operand<'_>, share: usize, strip: usize) -> StepBy<Range<usize>> {
        let [start, end] = [share, share + 1].map(|share| share * operand.panels / self.shares);
        if self.interleaved {
            (start + strip..end).step_by(operand.strips)
        } else {
            (start + strip * self.width..end.min(start + (strip + 1) * self.width)).step_by(1)
        }
    }
}

/// A weight, its kernel and its output. It holds all that a task needs: each reference to follow would cost a worker a
/// cache miss.
pub(super) struct Operand<'a> {
    kernel: Box<dyn Kernel + 'a>,
    view: View<'a>,
    /// Whether the kernel takes compact panels as they are.
    reads_compact: bool,
    /// [`Kernel::unpacked_lines`].
    unpacked_lines: Option<usize>,
    pub(super) out: Disjoint<'a, f32>,
    panels: usize,
    /// Strips in each share.
    strips: usize,
    tiles: Tiles,
    /// The first word of its packed activations.
    packed: usize,
}

impl<'a> Operand<'a> {
    pub(super) fn new(
        kernel: Box<dyn Kernel + 'a>,
        view: View<'a>,
        reads_compact: bool,
        out: Disjoint<'a, f32>,
    ) -> Self {
        let (panels, unpacked_lines) = (view.panels().count(), kernel.unpacked_lines(view.panels().shape.cols()));
        Self { kernel, view, reads_compact, unpacked_lines, out, panels, strips: 0, tiles: Tiles::default(), packed: 0 }
    }

    /// Whether a strip must be written to scratch before the kernel can read it.
    fn unpacks(&self) -> bool {
        self.unpacked_lines.is_some()
            || self.view.stored.is_none_or(|stored| stored.spilled.is_some() && !self.reads_compact)
    }

    fn packs_like(&self, other: &Self) -> bool {
        (self.view.panels().format, self.reads_compact) == (other.view.panels().format, other.reads_compact)
    }

    fn pack(&self, cpu: &Cpu, x: &[f32], packed: &mut [u32]) {
        let (tiles, inputs) = (self.tiles, self.view.panels().shape.cols());
        let pack = |tile: usize, out: &mut [u32]| {
            let rows = tiles.rows(tile..tile + 1);
            self.kernel.pack(&x[rows.start * inputs..rows.end * inputs], inputs, out);
        };
        let (packed, tile_words) = (&mut packed[self.packed..][..tiles.words], tiles.height * tiles.row_words);
        if x.len() <= SERIAL_PACKING {
            packed.chunks_mut(tile_words).enumerate().for_each(|(tile, out)| pack(tile, out));
        } else {
            cpu.pool().for_each_chunk(packed, tile_words, pack);
        }
    }

    fn run(&self, packed: &[u32], tiles: Range<usize>, numbers: StepBy<Range<usize>>) {
        let (layout, count) = (self.view.panels(), numbers.len());
        let multiply = |tile: usize, panels: &[Panel<'_>; STRIP]| {
            self.kernel.multiply(&Product {
                x: &packed[self.packed..][self.tiles.words(tile)],
                rows: self.tiles.rows(tile..tile + 1),
                panels: &panels[..count],
                outputs: layout.shape.rows(),
                out: &self.out,
            });
        };
        if let Some(stored) = self.view.stored.filter(|_| !self.unpacks()) {
            let ahead = if self.tiles.rows == 1 { PREFETCH / 2 } else { PREFETCH };
            let panels = strip(numbers.map(|number| (number, Stream::new(stored.panel(number), ahead))));
            return tiles.for_each(|tile| multiply(tile, &panels));
        }
        let lines = self.unpacked_lines.unwrap_or(layout.panel_lines);
        with_scratch(count * lines + layout.panel_lines, |scratch: &mut [Line]| {
            let ((scratch, spare), mut next_strip) = (scratch.split_at_mut(count * lines), [None; STRIP]);
            for ((number, out), next) in numbers.clone().zip(scratch.chunks_mut(lines)).zip(&mut next_strip) {
                if let Some(stored) = self.view.stored {
                    let panel = stored.panel(number);
                    self.kernel.expand(panel, stored.spilled.unwrap_or_default(), out);
                    *next = Some(panel.as_ptr().wrapping_add(count * panel.len()));
                } else if self.unpacked_lines.is_some() {
                    layout.pack(number, spare);
                    self.kernel.expand(spare, &[], out);
                } else {
                    layout.pack(number, out);
                }
            }
            let unpacked = strip(numbers.zip(scratch.chunks(lines).map(|it| Stream::new(it, PREFETCH))));
            for tile in tiles.clone() {
                // The tiles share the asking for the next strip, so that memory is read evenly while arithmetic goes on.
                let mut panels = unpacked;
                for index in (0..count).filter(|index| tile == tiles.start + index * tiles.len() / count) {
                    panels[index].1.later = next_strip[index].unwrap_or(panels[index].1.later);
                }
                multiply(tile, &panels);
            }
        });
    }
}

#[inline(always)]
fn strip<'a>(mut panels: impl Iterator<Item = Panel<'a>>) -> [Panel<'a>; STRIP] {
    std::array::from_fn(|_| panels.next().unwrap_or_default())
}

/// Follows the products of all operands, which have one shape, for some rows of one panel.
type Combine<'a> = dyn Fn(&[Operand<'_>], Range<usize>, usize) + Sync + 'a;

/// Multiplies `x` by each operand, as one job.
pub(super) fn multiply(
    cpu: &Cpu,
    x: &[f32],
    operands: &mut [Operand<'_>],
    combine: Option<&Combine<'_>>,
) -> Result<()> {
    let (inputs, mut words) = (operands[0].view.panels().shape.cols(), 0);
    for index in 0..operands.len() {
        let tiles = Tiles::new(&*operands[index].kernel, x.len() / inputs, inputs);
        let shared = operands[..index].iter().find(|other| other.packs_like(&operands[index]));
        let packed = shared.map_or(words, |other| other.packed);
        (operands[index].tiles, operands[index].packed, words) = (tiles, packed, words.max(packed + tiles.words));
    }
    let (mut scratch, mut done) = (cpu.ids(words)?, 0);
    let mut cuts = Cuts::new(cpu.pool().threads(), operands);
    for operand in operands.iter_mut() {
        operand.strips = operand.panels.div_ceil(cuts.shares).div_ceil(cuts.width);
        if operand.packed == done {
            operand.pack(cpu, x, scratch.ids_mut());
            done += operand.tiles.words;
        }
    }
    // Outputs can be combined only where one task has written the same rows of each.
    if combine.is_some() && operands.iter().any(|operand| operand.tiles.height != operands[0].tiles.height) {
        cuts.blocks = 1;
    }

    // A task is one strip of one operand, or the same strip of all that are combined.
    let (operands, packed, together) = (&*operands, scratch.ids(), if combine.is_some() { operands.len() } else { 1 });
    let strips: usize = operands.chunks(together).map(|group| group[0].strips).sum();
    cpu.pool().for_each(cuts.blocks * cuts.shares * strips, move |task| {
        let (block, share) = (task / strips / cuts.shares, task / strips % cuts.shares);
        let tiles = |operand: &Operand<'_>| {
            block * operand.tiles.count() / cuts.blocks..(block + 1) * operand.tiles.count() / cuts.blocks
        };
        let (mut strip, mut group) = (task % strips, operands);
        while strip >= group[0].strips {
            (strip, group) = (strip - group[0].strips, &group[together..]);
        }
        let (group, numbers) = (&group[..together], cuts.panels(&group[0], share, strip));
        group.iter().for_each(|operand| operand.run(packed, tiles(operand), numbers.clone()));
        if let Some(combine) = combine {
            numbers.for_each(|number| combine(group, group[0].tiles.rows(tiles(&group[0])), number));
        }
    });
    Ok(())
}
