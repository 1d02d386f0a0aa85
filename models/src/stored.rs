//! Stored tensors on the host, and the ways to rearrange them before a device gets them.

use std::ops::Range;

use opsel_ops::{AffineWeight, Bytes, DType, Error, GgmlWeight, HostTensor, HostWeight, Result, Shape};

use crate::files::spill;

/// A rearranged tensor of at least this many bytes is kept in a file.
const SPILL_BYTES: usize = 256 << 10;
/// The load that only checks shapes does not compute one of at least this many.
const DRY_BYTES: usize = 32 << 10;

/// A checkpoint's tensor as a matrix on the host, dense or packed, from [`Loader::stored`](crate::Loader::stored) or
/// [`Loader::stored_matrix`](crate::Loader::stored_matrix). It is cheap to clone.
///
/// Packed weights stay packed. Slices share the checkpoint's bytes. Other results go to a temporary file that is mapped
/// as the checkpoint is, so that they too leave memory once a device has its own copy.
#[derive(Clone, Debug)]
pub struct Stored {
    pub(crate) host: HostWeight,
    /// The tensors that it was made from.
    pub(crate) names: Vec<String>,
    /// In the load that only checks names and shapes, results are zeros that nothing reads.
    pub(crate) dry: bool,
}

impl Stored {
    /// A matrix of these values, row by row, for a weight that the checkpoint does not store.
    pub fn from_values(shape: Shape, values: Vec<f32>) -> Result<Self> {
        let host = HostWeight::Dense(HostTensor::from_f32(shape, values)?);
        Ok(Self { host, names: vec!["(computed)".to_owned()], dry: false })
    }

    /// A matrix that holds `value` everywhere.
    pub fn constant(shape: Shape, value: f32) -> Result<Self> {
        Self::from_values(shape, vec![value; shape.elements()])
    }

    /// Its values, row by row. Those of a large rearranged tensor are zeros in the load that only checks shapes.
    pub fn values(&self) -> Vec<f32> {
        self.host.floats()
    }

    /// Its rows and columns.
    pub fn shape(&self) -> Shape {
        self.host.shape()
    }

    /// These of its rows.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        if rows.is_empty() || rows.end > self.shape().rows() {
            return Err(self.error(&format!("has no rows {rows:?}")));
        }
        if let HostWeight::Ggml(blocks) = &self.host {
            return Ok(self.with_host(HostWeight::Ggml(blocks.select_rows(rows)?)));
        }
        let slice = |part: &HostTensor| {
            let (cols, dtype) = (part.shape().cols(), part.dtype());
            let bytes = part.bytes().slice(rows.start * cols * dtype.size()..rows.end * cols * dtype.size())?;
            HostTensor::new(Shape::new(rows.len(), cols), dtype, bytes)
        };
        self.with_parts(self.parts()?.into_iter().map(slice).collect::<Result<_>>()?)
    }

    /// These of its rows, in this order. `(0..rows).step_by(2)` gives every other one.
    pub fn pick_rows(&self, rows: impl IntoIterator<Item = usize>) -> Result<Self> {
        let rows = Vec::from_iter(rows);
        match rows.iter().max() {
            None => return Err(self.error("cannot give a matrix with no rows")),
            Some(&last) if last >= self.shape().rows() => return Err(self.error(&format!("has no row {last}"))),
            Some(_) => {}
        }
        if rows.windows(2).all(|pair| pair[1] == pair[0] + 1) {
            return self.rows(rows[0]..rows[0] + rows.len());
        }
        if let HostWeight::Ggml(blocks) = &self.host {
            return Ok(self.with_host(HostWeight::Ggml(blocks.select_rows(rows)?)));
        }
        let pick = |part: &HostTensor| {
            let (cols, size) = (part.shape().cols(), part.shape().cols() * part.dtype().size());
            self.make(Shape::new(rows.len(), cols), part.dtype(), || {
                Vec::from_iter(rows.iter().map(|row| &part.bytes()[row * size..][..size])).concat()
            })
        };
        let picked = self.parts()?.into_iter().map(pick).collect::<Result<_>>()?;
        self.host.release();
        self.with_parts(picked)
    }

    /// The columns that share a group or a block, and so cannot be cut apart. It is 1 for a dense matrix.
    pub fn grain(&self) -> usize {
        match &self.host {
            HostWeight::Affine(affine) => affine.group_size(),
            HostWeight::Ggml(blocks) => blocks.kind().block_len(),
            _ => 1,
        }
    }

    /// A rank's columns. Where its share cuts a group, they are widened.
    pub(crate) fn own_columns(&self, columns: Range<usize>) -> Result<Self> {
        if self.cuts_a_group(&columns) { self.widened()?.columns(columns) } else { self.columns(columns) }
    }

    fn cuts_a_group(&self, columns: &Range<usize>) -> bool {
        [columns.start, columns.end].iter().any(|edge| !edge.is_multiple_of(self.grain()))
    }

    /// These of its columns. A packed matrix can be cut only between its groups.
    pub fn columns(&self, columns: Range<usize>) -> Result<Self> {
        let all = self.shape().cols();
        if columns.is_empty() || columns.end > all {
            return Err(self.error(&format!("has no columns {columns:?}")));
        }
        if columns.len() == all {
            return Ok(self.clone());
        }
        if self.cuts_a_group(&columns) {
            return Err(self.error(&format!("is packed in groups, which the columns {columns:?} would cut")));
        }
        if let HostWeight::Ggml(blocks) = &self.host {
            let (kind, rows) = (blocks.kind(), self.shape().rows());
            let [start, end] = [columns.start, columns.end].map(|edge| edge / kind.block_len() * kind.block_bytes());
            let cut = || {
                (0..rows).fold(Vec::new(), |mut cut, row| {
                    cut.extend_from_slice(&blocks.blocks(row)[start..end]);
                    cut
                })
            };
            let cut = GgmlWeight::new(kind, Shape::new(rows, columns.len()), self.bytes(rows * (end - start), cut)?)?;
            self.host.release();
            return Ok(self.with_host(HostWeight::Ggml(cut)));
        }
        let cut = |part: &HostTensor| {
            let (cols, size) = (part.shape().cols(), part.dtype().size());
            let [start, end] = [columns.start, columns.end].map(|edge| edge * cols / all);
            self.make(Shape::new(part.shape().rows(), end - start), part.dtype(), || {
                Vec::from_iter(part.bytes().chunks(cols * size).map(|row| &row[start * size..end * size])).concat()
            })
        };
        let cut = self.parts()?.into_iter().map(cut).collect::<Result<_>>()?;
        self.host.release();
        self.with_parts(cut)
    }

    /// The same values, row by row, in another shape. It must be dense.
    pub fn reshaped(&self, shape: Shape) -> Result<Self> {
        match &self.host {
            HostWeight::Dense(tensor) if shape.elements() == self.shape().elements() => {
                self.with_parts(vec![HostTensor::new(shape, tensor.dtype(), tensor.bytes().clone())?])
            }
            _ => Err(self.error(&format!("cannot be reshaped to {shape}"))),
        }
    }

    /// A packed matrix in `f32`, which can be rearranged in any way. A dense one stays as it is.
    pub fn widened(&self) -> Result<Self> {
        if matches!(self.host, HostWeight::Dense(_)) {
            return Ok(self.clone());
        }
        let bytes = || self.values().into_iter().flat_map(f32::to_le_bytes).collect();
        Ok(self.with_host(HostWeight::Dense(self.make(self.shape(), DType::F32, bytes)?)))
    }

    /// The rows of all `pieces`, in order. They must have one format and one length of row.
    pub fn join(pieces: &[Self]) -> Result<Self> {
        let first = match pieces {
            [] => return Err(Error::input("there are no tensors to join")),
            [only] => return Ok(only.clone()),
            [first, ..] => first,
        };
        let parts: Vec<_> = pieces.iter().map(Self::parts).collect::<Result<_>>()?;
        let format = |index: usize| {
            let of_parts: Vec<_> = parts[index].iter().map(|part| (part.dtype(), part.shape().cols())).collect();
            (pieces[index].shape().cols(), of_parts)
        };
        if let Some(other) = (1..pieces.len()).find(|&index| format(index) != format(0)) {
            return Err(pieces[other].error(&format!("cannot be joined to {:?}", first.host)));
        }
        let rows = pieces.iter().map(|piece| piece.shape().rows()).sum();
        let join = |(index, part): (usize, &&HostTensor)| {
            first.make(Shape::new(rows, part.shape().cols()), part.dtype(), || {
                Vec::from_iter(parts.iter().map(|parts| &parts[index].bytes()[..])).concat()
            })
        };
        let mut joined = first.with_parts(parts[0].iter().enumerate().map(join).collect::<Result<_>>()?)?;
        joined.names = pieces.iter().flat_map(|piece| piece.names.clone()).collect();
        joined.names.dedup();
        pieces.iter().for_each(|piece| piece.host.release());
        Ok(joined)
    }

    /// Its transpose. A packed matrix has none, since its groups run along the rows.
    pub fn transposed(&self) -> Result<Self> {
        let HostWeight::Dense(tensor) = &self.host else {
            return Err(self.error("is packed, and so cannot be transposed"));
        };
        let (rows, cols, dtype) = (tensor.shape().rows(), tensor.shape().cols(), tensor.dtype());
        let transposed = match rows.min(cols) {
            1 => HostTensor::new(Shape::new(cols, rows), dtype, tensor.bytes().clone()),
            _ => self.make(Shape::new(cols, rows), dtype, || match dtype.size() {
                2 => transpose::<2>(tensor.bytes(), cols),
                _ => transpose::<4>(tensor.bytes(), cols),
            }),
        };
        self.host.release();
        self.with_parts(vec![transposed?])
    }

    /// Each value times `factor`, plus `offset`. So that nothing is rounded, dense values become `f32`, as do the
    /// scales and biases of packed ones.
    pub fn scaled(&self, factor: f32, offset: f32) -> Result<Self> {
        let scale = |part: &HostTensor, offset: f32| {
            self.make(part.shape(), DType::F32, || {
                part.floats().iter().flat_map(|value| (value * factor + offset).to_le_bytes()).collect()
            })
        };
        let parts = match self.parts()?[..] {
            [codes, scales, biases] => vec![codes.clone(), scale(scales, 0.0)?, scale(biases, offset)?],
            ref dense => vec![scale(dense[0], offset)?],
        };
        self.host.release();
        self.with_parts(parts)
    }

    /// The tensors that hold it, each with a row for each of its rows.
    fn parts(&self) -> Result<Vec<&HostTensor>> {
        match &self.host {
            HostWeight::Dense(tensor) => Ok(vec![tensor]),
            HostWeight::Affine(affine) => Ok(vec![affine.codes(), affine.scales(), affine.biases()]),
            _ => Err(self.error("is in a format that cannot be rearranged")),
        }
    }

    fn with_parts(&self, parts: Vec<HostTensor>) -> Result<Self> {
        let part = |index: usize| parts[index].clone();
        let host = match &self.host {
            HostWeight::Affine(like) => {
                HostWeight::Affine(AffineWeight::new(part(0), part(1), part(2), like.bits(), like.group_size())?)
            }
            _ => HostWeight::Dense(part(0)),
        };
        Ok(self.with_host(host))
    }

    fn with_host(&self, host: HostWeight) -> Self {
        Self { host, names: self.names.clone(), dry: self.dry }
    }

    fn make(&self, shape: Shape, dtype: DType, bytes: impl FnOnce() -> Vec<u8>) -> Result<HostTensor> {
        HostTensor::new(shape, dtype, self.bytes(shape.elements() * dtype.size(), bytes)?)
    }

    fn bytes(&self, len: usize, bytes: impl FnOnce() -> Vec<u8>) -> Result<Bytes> {
        Ok(match len {
            DRY_BYTES.. if self.dry => Bytes::deferred(len, move || vec![0u8; len]),
            ..SPILL_BYTES => Bytes::new(bytes()),
            _ => spill(&bytes()).map_err(|error| {
                let folder = std::env::temp_dir();
                self.error(&format!("cannot be rearranged in {}: {error}; TMPDIR sets that folder", folder.display()))
            })?,
        })
    }

    pub(crate) fn error(&self, problem: &str) -> Error {
        Error::input(format!("tensor {}, which is {:?}, {problem}", self.names.join(" + "), self.host))
    }
}

/// Takes a band of rows at a time, so that the cache holds the lines that it reads and those that it writes.
fn transpose<const SIZE: usize>(bytes: &[u8], cols: usize) -> Vec<u8> {
    const BAND: usize = 32;
    let elements = bytes.as_chunks::<SIZE>().0;
    let (rows, mut out) = (elements.len() / cols, vec![[0; SIZE]; elements.len()]);
    for (first, band) in (0..).step_by(BAND).zip(elements.chunks(BAND * cols)) {
        for col in 0..cols {
            for row in 0..BAND.min(rows - first) {
                out[col * rows + first + row] = band[row * cols + col];
            }
        }
    }
    out.into_flattened()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(host: HostWeight) -> Stored {
        Stored { host, names: vec!["w".to_owned()], dry: false }
    }

    fn counting(rows: usize, cols: usize, dtype: DType) -> HostTensor {
        HostTensor::from_floats(Shape::new(rows, cols), dtype, (0..rows * cols).map(|at| (at % 251) as f32)).unwrap()
    }

    #[test]
    fn a_transpose_keeps_its_type_in_memory_and_in_a_file() {
        for (rows, cols, dtype) in [(1, 5, DType::F16), (33, 7, DType::BF16), (301, 259, DType::F32)] {
            let turned = stored(HostWeight::Dense(counting(rows, cols, dtype))).transposed().unwrap();
            turned.host.release();
            let expected = (0..cols).flat_map(|col| (0..rows).map(move |row| ((row * cols + col) % 251) as f32));
            assert_eq!((turned.shape(), turned.host.floats()), (Shape::new(cols, rows), expected.collect()));
            assert_eq!(turned.host.size_in_bytes(), (rows * cols * dtype.size()) as u64);
        }
    }

    #[test]
    fn rows_and_columns_are_picked_from_dense_and_packed_matrices() {
        let dense = stored(HostWeight::Dense(counting(4, 3, DType::BF16)));
        assert_eq!(dense.pick_rows((1..4).step_by(2)).unwrap().values(), [3.0, 4.0, 5.0, 9.0, 10.0, 11.0]);
        assert_eq!(dense.columns(1..2).unwrap().values(), [1.0, 4.0, 7.0, 10.0]);
        assert_eq!(dense.reshaped(Shape::new(2, 6)).unwrap().columns(4..6).unwrap().values(), [4.0, 5.0, 10.0, 11.0]);

        let codes = HostTensor::from_u32(Shape::new(2, 8), (1..17).map(|at| 0x0357_9bdf * at).collect()).unwrap();
        let affine = AffineWeight::new(codes, counting(2, 2, DType::BF16), counting(2, 2, DType::BF16), 4, 32);
        let packed = stored(HostWeight::Affine(affine.unwrap()));
        let (all, corner) = (packed.values(), packed.pick_rows([1, 0]).unwrap().columns(32..64).unwrap());
        assert_eq!(format!("{:?}", corner.host), "q4/32[2, 32]");
        assert_eq!(corner.values(), [&all[96..], &all[32..64]].concat());
        assert_eq!(packed.widened().unwrap().transposed().unwrap().values()[..2], [all[0], all[64]]);

        for (result, cause) in [
            (packed.columns(0..16), "would cut"),
            (packed.reshaped(Shape::new(4, 32)), "cannot be reshaped"),
            (dense.reshaped(Shape::new(5, 2)), "cannot be reshaped"),
            (dense.pick_rows([0, 4]), "has no row 4"),
            (dense.pick_rows([]), "no row"),
            (dense.columns(2..4), "has no columns 2..4"),
        ] {
            assert!(result.unwrap_err().to_string().contains(cause), "{cause}");
        }
    }

    #[test]
    fn a_packed_matrix_is_sliced_joined_and_scaled_without_widening() {
        let codes = HostTensor::from_u32(Shape::new(3, 4), (0..12).map(|at| 0x1357_9bdf * (at + 1)).collect()).unwrap();
        let affine = AffineWeight::new(codes, counting(3, 1, DType::BF16), counting(3, 1, DType::BF16), 4, 32);
        let packed = stored(HostWeight::Affine(affine.unwrap()));
        let joined = Stored::join(&[packed.rows(2..3).unwrap(), packed.rows(0..2).unwrap()]).unwrap();
        let scaled = joined.scaled(0.5, 3.0).unwrap();

        let mut expected: Vec<_> = packed.host.floats().iter().map(|value| value * 0.5 + 3.0).collect();
        expected.rotate_right(32);
        assert_eq!((format!("{:?}", scaled.host), scaled.host.floats()), ("q4/32[3, 32]".to_owned(), expected));

        let dense = stored(HostWeight::Dense(counting(3, 32, DType::BF16)));
        for (result, cause) in [
            (packed.transposed(), "cannot be transposed"),
            (packed.rows(2..4), "has no rows 2..4"),
            (Stored::join(&[packed.clone(), dense]), "cannot be joined"),
        ] {
            assert!(result.unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
