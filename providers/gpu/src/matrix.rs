//! The one form of storage: rows of bytes, in as many buffers as the limit on a binding asks for.

use std::ops::Range;
use std::rc::Rc;

use opsel_ops::kit::{Lease, Pool};
use opsel_ops::{Error, Result, Shape};
use wgpu::{Buffer, BufferUsages};

use crate::format::Format;
use crate::stream::Stream;

/// The most that is assembled on the host for one write.
const LONGEST_WRITE: usize = 16 << 20;

/// What a kernel sees a matrix as an array of.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Element {
    Float,
    Word,
    FloatQuad,
    WordQuad,
    /// Quads of words, with a function that unpacks them.
    Packed(Format),
}

impl Element {
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Float | Self::Word) { 4 } else { 16 }
    }
}

/// A tensor, a weight, a cache or a state.
pub struct Matrix {
    pub rows: usize,
    pub row_bytes: usize,
    pub element: Element,
    /// The rows in each piece but the last. It is a power of two, so the pieces of any two matrices nest.
    pub piece_rows: usize,
    pub pieces: Vec<Lease<Buffer>>,
}

/// Makes matrices.
pub struct Memory {
    pub stream: Rc<Stream>,
    pub pool: Pool<Buffer>,
    pub binding_bytes: usize,
}

impl Memory {
    /// A tensor from the pool. Its rows are padded to 8 elements, and the padding may hold anything.
    pub fn tensor(&self, shape: Shape, element: Element) -> Result<Matrix> {
        self.matrix(shape.rows(), shape.cols().next_multiple_of(8) * 4, element, |bytes| {
            let class = bytes.next_power_of_two().max(256).min(self.binding_bytes);
            self.pool.lease(class, || self.new_buffer(class))
        })
    }

    /// Zeros that take no more than their size, and are freed when they are dropped.
    pub fn lasting(&self, rows: usize, row_bytes: usize, element: Element) -> Result<Matrix> {
        self.matrix(rows, row_bytes, element, |bytes| Pool::default().lease(bytes, || self.new_buffer(bytes)))
    }

    fn matrix(
        &self,
        rows: usize,
        row_bytes: usize,
        element: Element,
        piece: impl Fn(usize) -> Result<Lease<Buffer>>,
    ) -> Result<Matrix> {
        let (fitting, limit) = (self.binding_bytes / row_bytes, self.binding_bytes);
        if fitting == 0 {
            return Err(Error::device(format!("a row of {row_bytes} bytes does not fit in a binding of {limit}")));
        }
        let piece_rows = if rows <= fitting { 1 << 31 } else { 1 << fitting.ilog2() };
        let pieces = (0..rows).step_by(piece_rows).map(|first| piece(piece_rows.min(rows - first) * row_bytes));
        Ok(Matrix { rows, row_bytes, element, piece_rows, pieces: pieces.collect::<Result<_>>()? })
    }

    fn new_buffer(&self, bytes: usize) -> Result<Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.stream.new_buffer(bytes, usage).or_else(|_| {
            self.pool.trim();
            self.stream.wait()?;
            self.stream.new_buffer(bytes, usage).map_err(|error| {
                Error::device(format!(
                    "{error}: it has no room for {:.1} MB more; use a smaller or quantised model, fewer tokens or \
                     smaller batches",
                    bytes as f64 / 1e6
                ))
            })
        })
    }
}

impl Matrix {
    /// The rows of the piece that holds `row`, or of the last piece.
    pub fn piece_of(&self, row: usize) -> (&Buffer, Range<usize>) {
        let index = (row / self.piece_rows).min(self.pieces.len() - 1);
        let first = index * self.piece_rows;
        (&self.pieces[index], first..self.rows.min(first + self.piece_rows))
    }

    /// Cuts `rows` into runs of up to `most` that each lie in one buffer, with the offset there.
    fn runs(&self, mut rows: Range<usize>, most: usize) -> impl Iterator<Item = (&Buffer, usize, Range<usize>)> {
        std::iter::from_fn(move || {
            let (buffer, held) = (!rows.is_empty()).then(|| self.piece_of(rows.start))?;
            let run = rows.start..rows.end.min(held.end).min(rows.start.saturating_add(most));
            rows.start = run.end;
            Some((buffer, (run.start - held.start) * self.row_bytes, run))
        })
    }

    /// Replaces `rows`. `fill` is given each one's index among them, and its bytes as zeros.
    pub fn write(&self, stream: &Stream, rows: Range<usize>, mut fill: impl FnMut(usize, &mut [u8])) -> Result<()> {
        self.runs(rows.clone(), LONGEST_WRITE.div_ceil(self.row_bytes)).try_for_each(|(buffer, offset, run)| {
            let mut bytes = vec![0; run.len() * self.row_bytes];
            run.zip(bytes.chunks_mut(self.row_bytes)).for_each(|(row, bytes)| fill(row - rows.start, bytes));
            stream.write(buffer, offset, &bytes)
        })
    }

    /// The bytes of `rows`, padding included.
    pub fn read(&self, stream: &Stream, rows: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(rows.len() * self.row_bytes);
        for (buffer, offset, run) in self.runs(rows, usize::MAX) {
            stream.read(buffer, offset..offset + run.len() * self.row_bytes, &mut bytes)?;
        }
        Ok(bytes)
    }
}
