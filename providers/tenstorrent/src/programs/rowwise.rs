//! The programs that work on whole rows, and know nothing of positions.

use opsel_ops::Result;

use super::streams::{Stream, Streams};
use super::{Launch, Words, bf16_ring, exact_ring, f32_ring, largest_divisor, source};
use crate::matrix::Matrix;
use crate::tiles::TILE;
use crate::ttnn::Ring;

/// A norm holds its whole group in a core's L1.
pub const LONGEST_NORM: usize = 512 * TILE;
/// The most tiles that a kernel asks DRAM for before it waits.
const LARGEST_BATCH: usize = 16;

pub fn row_sums(a: &Matrix) -> Result<Matrix> {
    let ([rows, width], out) = (a.tiles(), Matrix::allocate(a.chip(), a.shape())?);
    let batch = largest_divisor(width, LARGEST_BATCH);
    let launch = Launch {
        name: "row_sums",
        macros: Vec::new(),
        rings: vec![
            bf16_ring("A", 2 * batch),
            bf16_ring("OUT", 2 * batch),
            bf16_ring("ONES", 1),
            exact_ring("SUMS", 1),
        ],
        items: rows,
        reader: Streams::of(1, [Stream::new("A", a, width, batch)]),
        compute: Some((source!("row_sums.cpp"), Words::default().sizes(&[width])?)),
        writer: Streams::of(1, [Stream::new("OUT", &out, width, batch)]),
    };
    launch.run(a.chip()).map(|()| out)
}

/// What `norm.hpp` works in, besides its input and its weight.
pub(super) fn norm_rings() -> [Ring; 3] {
    [bf16_ring("ONES", 1), f32_ring("SQUARES", 1), exact_ring("FACTOR", 1)]
}

/// The sum of `x` and `residual`, or `x` alone; and its RMS norm over groups as long as `weight`. A group is a whole
/// row or whole tiles, and at most [`LONGEST_NORM`].
pub fn norm(x: &Matrix, residual: Option<&Matrix>, weight: &Matrix, epsilon: f32) -> Result<(Matrix, Matrix)> {
    let (x, residual) = (&x.narrowed()?, residual.map(Matrix::narrowed).transpose()?);
    let ([rows, width], tiles) = (x.tiles(), weight.tiles()[1]);
    let (groups, batch) = (width / tiles, largest_divisor(tiles, LARGEST_BATCH));
    let stream = |ring, matrix: &Matrix| Stream::new(ring, matrix, tiles, batch);
    let out = Matrix::allocate(x.chip(), x.shape())?;
    // The whole group comes in before any of the weight is needed.
    let mut reads = vec![Stream { strides: [0, 0, batch], ..stream("WEIGHT", weight) }.after(tiles / batch)];
    let mut writes = vec![stream("OUT", &out).after(tiles / batch)];
    let mut rings = vec![bf16_ring("X", tiles), bf16_ring("WEIGHT", 2 * batch), bf16_ring("OUT", 2 * batch)];
    rings.extend(norm_rings());
    let sum = match &residual {
        Some(residual) => {
            let sum = Matrix::allocate(x.chip(), x.shape())?;
            reads.extend([stream("A", x), stream("B", residual)]);
            writes.push(stream("ADDED", &sum));
            rings.extend([bf16_ring("A", 2 * batch), bf16_ring("B", 2 * batch), bf16_ring("ADDED", batch)]);
            sum
        }
        None => {
            reads.push(stream("X", x));
            x.clone()
        }
    };
    let words = Words::default().sizes(&[tiles])?.number(1.0 / weight.shape().cols() as f32).number(epsilon);
    let launch = Launch {
        name: "norm",
        macros: Vec::new(),
        rings,
        items: rows * groups,
        reader: Streams::of(groups, reads),
        compute: Some((source!("norm.hpp", "norm.cpp"), words)),
        writer: Streams::of(groups, writes),
    };
    launch.run(x.chip()).map(|()| (sum, out))
}

/// Copies `rows` rows of tiles between two matrices of one width and format, each from the row of tiles given with it.
pub fn copy(from: (&Matrix, usize), to: (&Matrix, usize), rows: usize) -> Result<()> {
    let width = from.0.tiles()[1];
    let tiles = largest_divisor(width, LARGEST_BATCH);
    let streams = |(matrix, row): (&Matrix, usize)| {
        Streams::of(width / tiles, [Stream { skip: row * matrix.stride(), ..Stream::new("A", matrix, tiles, tiles) }])
    };
    let launch = Launch {
        name: "copy",
        macros: Vec::new(),
        rings: vec![Ring { format: from.0.buffer.format(), ..bf16_ring("A", 2 * tiles) }],
        items: rows * width / tiles,
        reader: streams(from),
        compute: None,
        writer: streams(to),
    };
    launch.run(from.0.chip())
}
