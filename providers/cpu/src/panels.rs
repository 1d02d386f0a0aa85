//! The layout of matmul weights.
//!
//! A panel holds 16 outputs, one in each lane, as one run of cache lines that goes through the inputs in order. A
//! kernel multiplies a line by broadcast activations, so it never sums across lanes and an output is summed in the same
//! order whatever the batch. Elements keep their stored width. Outputs and dense inputs are padded with zeros to 16.
//!
//! | Format | A line |
//! |---|---|
//! | f32 | one input |
//! | bf16 | two inputs, in the low and the high half of each word |
//! | f16 | two inputs, in the first and the second half of the line |
//! | 8-bit | four inputs, in the bytes of each word |
//! | 4-bit | eight inputs: four in the low nibbles of each word, then four in the high ones |
//!
//! Each group of quantised inputs starts with its 16 scales and 16 biases.

use std::array::from_fn;

use opsel_ops::{AffineWeight, DType, HostTensor, HostWeight, Result, Shape};

use crate::ThreadPool;
use crate::pages::{Arena, Region};
use crate::simd::{Halves, LANES, Line, prefetch, transpose_words};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    fn of(tensor: &HostTensor) -> Option<Self> {
        match tensor.dtype() {
            DType::F32 => Some(Self::F32),
            DType::F16 => Some(Self::F16),
            DType::BF16 => Some(Self::Bf16),
            _ => None,
        }
    }

    /// The lines that two vectors of this type take.
    #[inline(always)]
    pub(crate) const fn pair_lines(self) -> usize {
        if matches!(self, Self::F32) { 2 } else { 1 }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Format {
    Dense(Float),
    Affine { bits: usize, group_size: usize, scales: Float },
}

pub(crate) struct Panels {
    region: Region,
    panel_lines: usize,
    pub(crate) shape: Shape,
    pub(crate) format: Format,
}

impl Panels {
    /// Repacks `weight`, or returns `None` when no kernel reads its format.
    pub(crate) fn new(weight: &HostWeight, arena: &Arena, pool: &ThreadPool) -> Result<Option<Self>> {
        let shape = weight.shape();
        let build = |format, panel_lines: usize, pack: &(dyn Fn(usize, &mut [Line]) + Sync)| {
            let mut region = arena.take(shape.rows().div_ceil(LANES) * panel_lines)?;
            pool.for_each_chunk(region.lines_mut(), panel_lines, pack);
            Ok(Self { region, panel_lines, shape, format })
        };
        match weight {
            HostWeight::Dense(tensor) => Float::of(tensor).map(|float| {
                let lines = shape.cols().next_multiple_of(LANES) / 2 * float.pair_lines();
                build(Format::Dense(float), lines, &|panel, out| pack_dense(tensor, float, panel, out))
            }),
            HostWeight::Affine(affine) => Float::of(affine.scales()).map(|scales| {
                let (bits, group_size) = (affine.bits(), affine.group_size());
                let lines = shape.cols() / group_size * scales.pair_lines() + shape.cols() * bits / 32;
                build(Format::Affine { bits, group_size, scales }, lines, &|panel, out| {
                    pack_affine(affine, scales, panel, out)
                })
            }),
            _ => None,
        }
        .transpose()
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.shape.rows().div_ceil(LANES)
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> PanelView<'_> {
        PanelView { lines: self.region.lines(), panel_lines: self.panel_lines, outputs: self.shape.rows() }
    }
}

/// What a task needs of [`Panels`].
#[derive(Clone, Copy)]
pub(crate) struct PanelView<'a> {
    lines: &'a [Line],
    panel_lines: usize,
    pub(crate) outputs: usize,
}

impl<'a> PanelView<'a> {
    #[inline(always)]
    pub(crate) fn panel(self, index: usize) -> &'a [Line] {
        &self.lines[index * self.panel_lines..][..self.panel_lines]
    }
}

/// The bytes of a panel's rows. Rows past the end are empty.
fn panel_rows(tensor: &HostTensor, panel: usize) -> [&[u8]; LANES] {
    let (bytes, len): (&[u8], _) = (tensor.bytes(), tensor.shape().cols() * tensor.dtype().size());
    from_fn(|lane| bytes.get((panel * LANES + lane) * len..(panel * LANES + lane + 1) * len).unwrap_or_default())
}

/// Fills `out` with the words of `rows` from word `first` on, a row in each lane, and with zeros where a row ends.
fn transpose(rows: &[&[u8]; LANES], first: usize, out: &mut [Line]) {
    const BLOCK: usize = 4;
    let whole = (rows[LANES - 1].len() / 4).saturating_sub(first).min(out.len()) / BLOCK * BLOCK;
    let (blocks, rest) = out.split_at_mut(whole);
    for (index, lines) in blocks.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
        let start = (first + index * BLOCK) * 4;
        for (quarter, rows) in rows.as_chunks::<BLOCK>().0.iter().enumerate() {
            let mut words = [[0; 16]; BLOCK];
            for (words, row) in words.iter_mut().zip(rows) {
                words.copy_from_slice(&row[start..start + 16]);
            }
            for (line, words) in lines.iter_mut().zip(transpose_words(words)) {
                line.0.as_chunks_mut().0[quarter] = words;
            }
            // The rows are short and adjacent, which defeats the hardware's prefetcher: ask for the next panel.
            prefetch(rows[0].as_ptr().wrapping_add(LANES * rows[0].len() + BLOCK * start));
        }
    }
    for (line, word) in rest.iter_mut().zip(first + whole..) {
        line.0 = rows.map(|row| u32::from_le_bytes(from_fn(|byte| row.get(4 * word + byte).map_or(0, |&byte| byte))));
    }
}

fn pack_dense(tensor: &HostTensor, float: Float, panel: usize, out: &mut [Line]) {
    transpose(&panel_rows(tensor, panel), 0, out);
    if float == Float::F16 {
        for line in out {
            let halves: [Halves; 2] = [line.0.map(|word| word as u16), line.0.map(|word| (word >> 16) as u16)];
            *line = bytemuck::cast(halves);
        }
    }
}

fn pack_affine(affine: &AffineWeight, float: Float, panel: usize, out: &mut [Line]) {
    let [codes, scales, biases] = [affine.codes(), affine.scales(), affine.biases()].map(|t| panel_rows(t, panel));
    let words = affine.group_size() * affine.bits() / 32;
    for (group, lines) in out.chunks_mut(float.pair_lines() + words).enumerate() {
        let (header, lines) = lines.split_at_mut(float.pair_lines());
        if float == Float::F32 {
            let word = |row: &[u8]| row.as_chunks().0.get(group).map_or(0, |&word| u32::from_le_bytes(word));
            header.copy_from_slice(&[Line(scales.map(word)), Line(biases.map(word))]);
        } else {
            let half = |row: &[u8]| row.as_chunks().0.get(group).map_or(0, |&half| u16::from_le_bytes(half));
            header[0] = bytemuck::cast([scales.map(half), biases.map(half)]);
        }
        transpose(&codes, group * words, lines);
        if affine.bits() == 4 {
            lines.iter_mut().for_each(|line| line.0 = line.0.map(interleave_nibbles));
        }
    }
}

/// Moves nibbles 0 to 3 to the low halves of the four bytes, and nibbles 4 to 7 to their high halves.
fn interleave_nibbles(word: u32) -> u32 {
    let swap = |word: u32, mask: u32, shift: u32| {
        let differing = (word ^ word >> shift) & mask;
        word ^ differing ^ differing << shift
    };
    swap(swap(word, 0x0000_ff00, 8), 0x00f0_00f0, 4)
}
