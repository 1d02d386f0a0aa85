//! The programs that know nothing of positions.

use opsel_ops::{Error, Result};

use super::streams::{Stream, Streams};
use super::{Launch, Words, bf16_ring, exact_ring, f32_ring, largest_divisor, source};
use crate::matrix::Matrix;
use crate::tiles::TILE;
use crate::ttnn::Ring;

/// A norm holds its whole group in a core's L1.
pub const LONGEST_NORM: usize = 512 * TILE;
/// The most tiles that a kernel asks DRAM for before it waits.
const LARGEST_BATCH: usize = 16;

/// What [`Matrix::map`] does to each element `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Function {
    /// `x` times this number.
    Scale(f32),
    /// `x` plus this number.
    Offset(f32),
    /// `eˣ`.
    Exp,
    /// `1 / √x`.
    Rsqrt,
    /// The hyperbolic tangent.
    Tanh,
    /// `max(x, 0)`.
    Relu,
    /// `x / (1 + e⁻ˣ)`.
    Silu,
    /// `x` times the normal distribution function of `x`.
    Gelu,
    /// The same, by the usual approximation with `tanh`.
    GeluTanh,
}

impl Function {
    /// The kernel's code, and its `number`.
    fn code(self) -> (&'static str, f32) {
        match self {
            Self::Scale(number) => ("scale(0, number)", number),
            Self::Offset(number) => ("offset(0, number)", number),
            Self::Exp => ("exponentiate(0)", 0.0),
            Self::Rsqrt => ("rsqrt_tile_init(), rsqrt_tile(0)", 0.0),
            Self::Tanh => ("tanh_tile_init(), tanh_tile(0)", 0.0),
            Self::Relu => ("relu_tile_init(), relu_tile(0)", 0.0),
            Self::Silu => ("silu_tile_init(), silu_tile(0)", 0.0),
            Self::Gelu => ("gelu_tile_init<false>(), gelu_tile<false>(0)", 0.0),
            Self::GeluTanh => ("gelu_tanh_tile_init(), gelu_tanh_tile(0)", 0.0),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Combine {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// `function` of `a`, combined with a matrix of its shape or with one such row.
pub fn elementwise(a: &Matrix, function: Option<Function>, with: Option<(Combine, &Matrix)>) -> Result<Matrix> {
    a.expect_floats()?;
    let ([rows, width], (code, number)) = (a.tiles(), function.map_or(("", 0.0), Function::code));
    // Few tiles to an item, so that one row of them spreads over the chip.
    let tiles = largest_divisor(width, 4);
    let stream = |ring, matrix| Stream::new(ring, matrix, tiles, tiles);
    let (mut macros, mut reads) = (vec![("FUNCTION", code)], vec![stream("A", a)]);
    let mut rings = vec![bf16_ring("A", 2 * tiles), bf16_ring("OUT", 2 * tiles)];
    if let Some((combine, b)) = with {
        b.expect_floats()?;
        let is_repeated = b.shape().rows() != a.shape().rows();
        if b.shape().cols() != a.shape().cols() || is_repeated && b.shape().rows() != 1 {
            return Err(Error::shape("other", b.shape(), format!("{}, or one such row", a.shape())));
        }
        macros.push(("COMBINE", ["add", "subtract", "multiply", "divide"][combine as usize]));
        reads.push(if is_repeated { stream("B", b).repeated() } else { stream("B", b) });
        rings.push(bf16_ring("B", 2 * tiles));
        rings.extend(is_repeated.then(|| bf16_ring("ZEROS", 1)));
    }
    let out = Matrix::allocate(a.chip(), a.shape())?;
    let launch = Launch {
        name: "elementwise",
        macros,
        rings,
        items: rows * width / tiles,
        reader: Streams::of(width / tiles, reads),
        compute: Some((source!("elementwise.cpp"), Words::default().sizes(&[tiles])?.number(number))),
        writer: Streams::of(width / tiles, [stream("OUT", &out)]),
    };
    launch.run(a.chip()).map(|()| out)
}

pub fn row_sums(a: &Matrix) -> Result<Matrix> {
    a.expect_floats()?;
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
    let ([rows, width], tiles) = (x.tiles(), weight.tiles()[1]);
    let (groups, batch) = (width / tiles, largest_divisor(tiles, LARGEST_BATCH));
    let stream = |ring, matrix: &Matrix| Stream::new(ring, matrix, tiles, batch);
    let out = Matrix::allocate(x.chip(), x.shape())?;
    // The whole group comes in before any of the weight is needed.
    let mut reads = vec![Stream { strides: [0, 0, batch], ..stream("WEIGHT", weight) }.after(tiles / batch)];
    let mut writes = vec![stream("OUT", &out).after(tiles / batch)];
    let mut rings = vec![bf16_ring("X", tiles), bf16_ring("WEIGHT", 2 * batch), bf16_ring("OUT", 2 * batch)];
    rings.extend(norm_rings());
    let sum = match residual {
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
