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
//! | FP8 | four inputs, in the quarters of the line |
//!
//! Each group of affine inputs starts with its 16 scales and 16 biases, and each group of FP8 with its 16 scales.
//! [`ggml_panels`] has ggml's formats.

use std::array::from_fn;
use std::hint::black_box;

use opsel_ops::{AffineWeight, DType, GgmlType, GgmlWeight, HostTensor, HostWeight, Shape};

use crate::ggml_panels::{self, Layout};
use crate::simd::{F8_STEP, Halves, LANES, Line, prefetch, transpose_words};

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    Dense(Float),
    Affine { bits: usize, group_size: usize, scales: Float },
    Ggml(GgmlType),
    Fp8 { group_size: usize },
}

impl Format {
    /// `None` for a format that no kernel reads.
    #[inline]
    pub(crate) fn of(weight: &HostWeight) -> Option<Self> {
        match weight {
            HostWeight::Dense(tensor) => Float::of(tensor).map(Self::Dense),
            HostWeight::Affine(affine) => {
                let (bits, group_size, scales) = (affine.bits(), affine.group_size(), Float::of(affine.scales())?);
                matches!((bits, group_size), (4 | 8, 32 | 64 | 128)).then_some(Self::Affine {
                    bits,
                    group_size,
                    scales,
                })
            }
            HostWeight::Ggml(ggml) => match ggml.kind() {
                GgmlType::FP8 => Some(Self::Fp8 { group_size: ggml.scale_span() }),
                kind => Layout::of(kind).map(|_| Self::Ggml(kind)),
            },
            _ => None,
        }
    }
}

/// A matmul weight of the checkpoint, and the way to make its panels.
pub(crate) struct Panels {
    host: HostWeight,
    pub(crate) panel_lines: usize,
    pub(crate) shape: Shape,
    pub(crate) format: Format,
}

impl Panels {
    /// `None` when no kernel reads the weight's format.
    pub(crate) fn new(weight: &HostWeight) -> Option<Self> {
        let (format, shape) = (Format::of(weight)?, weight.shape());
        let panel_lines = match format {
            Format::Dense(float) => shape.cols().next_multiple_of(LANES) / 2 * float.pair_lines(),
            Format::Affine { bits, group_size, scales } => {
                shape.cols() / group_size * scales.pair_lines() + shape.cols() * bits / 32
            }
            Format::Ggml(kind) => Layout::of(kind)?.panel_lines(shape.cols() / ggml_panels::RUN),
            Format::Fp8 { group_size } => shape.cols().div_ceil(group_size) + shape.cols() / 4,
        };
        Some(Self { host: weight.clone(), panel_lines, shape, format })
    }

    #[inline(always)]
    pub(crate) fn count(&self) -> usize {
        self.shape.rows().div_ceil(LANES)
    }

    /// Writes one panel, from the checkpoint.
    pub(crate) fn pack(&self, panel: usize, out: &mut [Line]) {
        match (&self.host, self.format) {
            (HostWeight::Dense(tensor), Format::Dense(float)) => pack_dense(tensor, float, panel, out),
            (HostWeight::Affine(affine), Format::Affine { scales, .. }) => pack_affine(affine, scales, panel, out),
            (HostWeight::Ggml(ggml), Format::Fp8 { group_size }) => pack_fp8(ggml, group_size, panel, out),
            (HostWeight::Ggml(ggml), _) => ggml_panels::pack(ggml, panel, out),
            _ => unreachable!("the format is that of the weight"),
        }
    }

    /// Lets the checkpoint's pages go.
    pub(crate) fn release_host(&self) {
        self.host.release();
    }

    /// Takes the page faults of a mapped checkpoint now.
    pub(crate) fn map_host(&self) {
        // What Linux maps of a cached file in one fault.
        const FAULT_AROUND: usize = 64 << 10;
        let tensor = match &self.host {
            HostWeight::Dense(tensor) => tensor,
            HostWeight::Affine(affine) => affine.codes(),
            HostWeight::Ggml(ggml) => {
                let rows = (0..self.shape.rows()).step_by((FAULT_AROUND / ggml.stored_row(0).len()).max(1));
                return rows.for_each(|row| _ = black_box(ggml.stored_row(row)[0]));
            }
            _ => return,
        };
        black_box(tensor.bytes().iter().step_by(FAULT_AROUND).copied().max());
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

fn pack_fp8(weight: &GgmlWeight, group_size: usize, panel: usize, out: &mut [Line]) {
    const KIND: GgmlType = GgmlType::FP8;
    let rows: Vec<_> = (panel * LANES..weight.shape().rows()).take(LANES).map(|row| weight.blocks(row)).collect();
    let mut words = [Line([0; LANES]); KIND.block_len() / 4];
    for (group, lines) in out.chunks_mut(1 + group_size / 4).enumerate() {
        let (mut scales, mut has_nan) = ([0.0; LANES], [0; LANES]);
        for (run, lines) in (group * group_size / KIND.block_len()..).zip(lines[1..].chunks_mut(words.len())) {
            for (lane, row) in rows.iter().enumerate() {
                let run = KIND.unpack(row, run);
                words.iter_mut().zip(run.codes).for_each(|(line, word)| line.0[lane] = word);
                scales[lane] = run.wide_scale / F8_STEP;
            }
            for (line, Line(words)) in lines.iter_mut().zip(words) {
                // Only a NaN's seven low bits carry into the eighth.
                has_nan = from_fn(|lane| has_nan[lane] | ((words[lane] & 0x7f7f_7f7f) + 0x0101_0101) & 0x8080_8080);
                *line = bytemuck::cast([0, 8, 16, 24].map(|shift| words.map(|word| (word >> shift) as u8)));
            }
        }
        // The kernel reads a NaN's code as a number, so its scale stands in for it.
        lines[0].0 = from_fn(|lane| if has_nan[lane] == 0 { scales[lane] } else { f32::NAN }.to_bits());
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
