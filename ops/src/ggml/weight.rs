//! A matrix of blocks, read where the checkpoint has it.

use std::array::from_fn;
use std::borrow::Cow;
use std::fmt;
use std::sync::{Arc, OnceLock};

use super::{GgmlType, RUN};
use crate::{AffineWeight, Bytes, Error, HostTensor, Result, Shape};

/// A matrix whose rows are ggml's blocks. A device meets one only if it says so in
/// [`Device::reads_ggml`](crate::Device::reads_ggml).
#[derive(Clone)]
pub struct GgmlWeight {
    kind: GgmlType,
    shape: Shape,
    /// The stored rows: whole blocks, or only their codes where the scales lie apart.
    bytes: Bytes,
    row_bytes: usize,
    /// The stored row of each row, unless they are the same.
    order: Option<Arc<[usize]>>,
    apart: Option<Arc<Apart>>,
}

/// The scales of a matrix from a safetensors file, where they are a tensor of their own.
struct Apart {
    /// A scale for each tile, in the form that a block starts with.
    scales: Bytes,
    scales_row_bytes: usize,
    tile: Shape,
    /// The rows of the first tile that lie before the first stored row.
    skipped: usize,
    /// Every row as blocks, once [`GgmlWeight::row`] needs something to lend.
    assembled: OnceLock<Vec<u8>>,
}

impl GgmlWeight {
    /// Checks that `bytes` are the rows of `shape`, each of whole blocks.
    pub fn new(kind: GgmlType, shape: Shape, bytes: Bytes) -> Result<Self> {
        Self::of_rows(kind, shape, bytes, kind.block_bytes())
    }

    /// MXFP4 as safetensors files hold it, with no copy. Each byte of `codes` is two neighbours, the first in its low
    /// nibble, and `exponents` has a byte for every 32 elements.
    pub fn mxfp4(shape: Shape, codes: Bytes, exponents: Bytes) -> Result<Self> {
        Self::with_scales_apart(GgmlType::MXFP4, shape, codes, exponents, Shape::new(1, RUN))
    }

    /// FP8 as safetensors files hold it, with no copy. `codes` are E4M3 floats, and `scales` has an `f32` for each tile
    /// of the matrix, row by row. A tile is a multiple of 32 wide, and the matrix's edges may cut the last ones short.
    pub fn fp8(shape: Shape, codes: Bytes, scales: Bytes, tile: Shape) -> Result<Self> {
        Self::with_scales_apart(GgmlType::FP8, shape, codes, scales, tile)
    }

    fn of_rows(kind: GgmlType, shape: Shape, bytes: Bytes, block_bytes: usize) -> Result<Self> {
        if shape.rows() == 0 || shape.cols() == 0 || !shape.cols().is_multiple_of(kind.block_len()) {
            return Err(Error::shape("weight", shape, format!("rows of whole {kind} blocks of {}", kind.block_len())));
        }
        let row_bytes = (shape.cols() / kind.block_len()).saturating_mul(block_bytes);
        let (expected, found) = (shape.rows().saturating_mul(row_bytes), bytes.size());
        if expected != found {
            return Err(Error::input(format!("{kind}{shape} takes {expected} bytes, found {found}")));
        }
        Ok(Self { kind, shape, bytes, row_bytes, order: None, apart: None })
    }

    fn with_scales_apart(kind: GgmlType, shape: Shape, codes: Bytes, scales: Bytes, tile: Shape) -> Result<Self> {
        let code_bytes = RUN * kind.bits() / 8;
        let weight = Self::of_rows(kind, shape, codes, code_bytes)?;
        if tile.rows() == 0 || tile.cols() == 0 || !tile.cols().is_multiple_of(RUN) {
            return Err(Error::shape("tile", tile, format!("a multiple of {RUN} columns to each {kind} scale")));
        }
        let scales_row_bytes = shape.cols().div_ceil(tile.cols()) * (kind.block_bytes() - code_bytes);
        let (expected, found) = (shape.rows().div_ceil(tile.rows()) * scales_row_bytes, scales.size());
        if expected != found {
            return Err(Error::input(format!("the scales of {kind}{shape} take {expected} bytes, found {found}")));
        }
        let apart = Apart { scales, scales_row_bytes, tile, skipped: 0, assembled: OnceLock::new() };
        Ok(Self { apart: Some(Arc::new(apart)), ..weight })
    }

    /// The matrix of these rows, in this order. It shares their bytes.
    pub fn select_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let stored = |row: usize| match row < self.shape.rows() {
            true => Ok(self.stored_index(row)),
            false => Err(Error::input(format!("{self:?} has no row {row}"))),
        };
        let stored: Vec<usize> = rows.into_iter().map(stored).collect::<Result<_>>()?;
        let (Some(&first), Some(&last)) = (stored.iter().min(), stored.iter().max()) else {
            return Err(Error::input(format!("no rows of {self:?} were selected")));
        };
        let narrow = |apart: &Arc<Apart>| -> Result<_> {
            let [start, end] = [first, last].map(|row| apart.scales_start(row));
            let scales = apart.scales.slice(start..end + apart.scales_row_bytes)?;
            let skipped = (apart.skipped + first) % apart.tile.rows();
            Ok(Arc::new(Apart { scales, skipped, assembled: OnceLock::new(), ..**apart }))
        };
        let is_in_order = stored.iter().copied().eq(first..=last);
        Ok(Self {
            shape: Shape::new(stored.len(), self.shape.cols()),
            bytes: self.bytes.slice(first * self.row_bytes..(last + 1) * self.row_bytes)?,
            order: (!is_in_order).then(|| stored.iter().map(|row| row - first).collect()),
            apart: self.apart.as_ref().map(narrow).transpose()?,
            ..*self
        })
    }

    /// Reads each head's even stored rows and then its odd ones, which undoes llama.cpp's order of q and k at no cost.
    pub fn with_interleaved_heads(self, head_dim: usize) -> Result<Self> {
        if !head_dim.is_multiple_of(2) || !self.shape.rows().is_multiple_of(head_dim) {
            return Err(Error::shape("weight", self.shape, format!("whole heads of an even size, not {head_dim}")));
        }
        let stored = |row: usize| {
            let (within, half) = (row % head_dim, head_dim / 2);
            row - within + within % half * 2 + within / half
        };
        self.select_rows((0..self.shape.rows()).map(stored))
    }

    /// The format of its blocks.
    #[inline]
    pub fn kind(&self) -> GgmlType {
        self.kind
    }

    /// The shape of the matrix that it stands for.
    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// How many elements of a row at a time are known to share their block's scale: a block's, or more.
    #[inline]
    pub fn scale_span(&self) -> usize {
        self.apart.as_ref().map_or(self.kind.block_len(), |apart| apart.tile.cols())
    }

    /// The blocks of one row, at any alignment. They are put together here if the checkpoint has their scales apart.
    ///
    /// # Panics
    /// When the row does not exist.
    pub fn blocks(&self, row: usize) -> Cow<'_, [u8]> {
        let codes = self.stored_row(row);
        let Some(apart) = &self.apart else { return Cow::Borrowed(codes) };
        let scales = &apart.scales[apart.scales_start(self.stored_index(row))..][..apart.scales_row_bytes];
        let mut blocks = vec![0; self.shape.cols() / RUN * self.kind.block_bytes()];
        if self.kind == GgmlType::MXFP4 {
            for ((block, codes), &scale) in blocks.as_chunks_mut::<17>().0.iter_mut().zip(codes.chunks(16)).zip(scales)
            {
                // In a block, a byte holds two codes that are 16 apart.
                let pairs: [[u8; 2]; 8] =
                    from_fn(|at| [codes[at] & 15 | codes[8 + at] << 4, codes[at] >> 4 | codes[8 + at] & 0xf0]);
                block[0] = scale;
                block[1..].copy_from_slice(pairs.as_flattened());
            }
        } else {
            let tiles = blocks.as_chunks_mut::<36>().0.chunks_mut(apart.tile.cols() / RUN);
            for ((blocks, codes), scale) in tiles.zip(codes.chunks(apart.tile.cols())).zip(scales.as_chunks::<4>().0) {
                for (block, codes) in blocks.iter_mut().zip(codes.as_chunks::<RUN>().0) {
                    block[..4].copy_from_slice(scale);
                    block[4..].copy_from_slice(codes);
                }
            }
        }
        Cow::Owned(blocks)
    }

    /// [`blocks`](Self::blocks) as a slice. If the scales lie apart, the weight then keeps a copy of all its rows.
    ///
    /// # Panics
    /// When the row does not exist.
    pub fn row(&self, row: usize) -> &[u8] {
        let Some(apart) = &self.apart else { return self.stored_row(row) };
        let rows = || Vec::from_iter((0..self.shape.rows()).map(|row| self.blocks(row))).concat();
        let len = self.shape.cols() / RUN * self.kind.block_bytes();
        &apart.assembled.get_or_init(rows)[row * len..][..len]
    }

    /// Where the checkpoint has one row, or its codes if the scales lie apart. Rows need not lie in order.
    ///
    /// # Panics
    /// When the row does not exist.
    pub fn stored_row(&self, row: usize) -> &[u8] {
        &self.bytes[self.stored_index(row) * self.row_bytes..][..self.row_bytes]
    }

    fn stored_index(&self, row: usize) -> usize {
        self.order.as_ref().map_or(row, |order| order[row])
    }

    /// The same values exactly, as 4 or 8 bits in groups of 32 with `f32` scales. Q2_K, Q3_K and Q6_K, which scale groups
    /// of 16, have no such form, and nor has FP8.
    pub fn to_affine(&self) -> Option<AffineWeight> {
        if matches!(self.kind, GgmlType::Q2_K | GgmlType::Q3_K | GgmlType::Q6_K | GgmlType::FP8) {
            return None;
        }
        // Levels become bytes, counted from the one below all of them that a power of two gives.
        let (levels, centre) = (self.kind.levels(), if self.kind == GgmlType::MXFP4 { 16u8 } else { 128 });
        let bits = if levels.is_some() { 8 } else { self.kind.bits().next_power_of_two() };
        let groups = Shape::new(self.shape.rows(), self.shape.cols() / RUN);
        let words = Shape::new(groups.rows(), groups.cols() * bits);
        let (mut codes, mut scales, mut biases) = (Vec::with_capacity(words.elements()), Vec::new(), Vec::new());
        for row in (0..groups.rows()).map(|row| self.blocks(row)) {
            for run in (0..groups.cols()).map(|run| self.kind.unpack(&row, run)) {
                let (scale, bias) = self.kind.affine(&run, 0);
                if let Some(levels) = levels {
                    let byte = |code: u8| centre.wrapping_add_signed(levels[usize::from(code)]);
                    codes.extend(run.codes.map(|word| u32::from_le_bytes(word.to_le_bytes().map(byte))));
                } else if bits == 8 {
                    codes.extend(run.codes);
                } else {
                    let narrow = |word: u32| (word | word >> 4) & 0xff | (word >> 8 | word >> 12) & 0xff00;
                    codes.extend(run.codes.as_chunks().0.iter().map(|&[low, high]| narrow(low) | narrow(high) << 16));
                }
                scales.push(scale);
                biases.push(if levels.is_some() { -scale * f32::from(centre) } else { bias });
            }
        }
        let (scales, biases) = (HostTensor::from_f32(groups, scales).ok()?, HostTensor::from_f32(groups, biases).ok()?);
        AffineWeight::new(HostTensor::from_u32(words, codes).ok()?, scales, biases, bits, RUN).ok()
    }

    pub(crate) fn read_row(&self, row: usize, out: &mut [f32]) {
        let row = self.blocks(row);
        for (run, out) in out.chunks_mut(RUN).enumerate() {
            let run = self.kind.unpack(&row, run);
            let codes: [[u8; RUN / 2]; 2] = bytemuck::cast(run.codes.map(u32::to_le_bytes));
            for (half, out) in out.chunks_mut(RUN / 2).enumerate() {
                let (scale, bias) = self.kind.affine(&run, half);
                out.iter_mut().zip(codes[half]).for_each(|(out, code)| *out = self.kind.level(code) * scale + bias);
            }
        }
    }

    /// The bytes of its own rows, and their share of any scales that lie apart.
    pub(crate) fn size_in_bytes(&self) -> u64 {
        let scales = |apart: &Arc<Apart>| self.shape.rows().div_ceil(apart.tile.rows()) * apart.scales_row_bytes;
        (self.shape.rows() * self.row_bytes + self.apart.as_ref().map_or(0, scales)) as u64
    }

    pub(crate) fn parts(&self) -> Vec<&Bytes> {
        [&self.bytes].into_iter().chain(self.apart.as_ref().map(|apart| &apart.scales)).collect()
    }
}

impl Apart {
    /// The first byte of a stored row's scales.
    fn scales_start(&self, row: usize) -> usize {
        (self.skipped + row) / self.tile.rows() * self.scales_row_bytes
    }
}

impl fmt::Debug for GgmlWeight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kind, self.shape)
    }
}
