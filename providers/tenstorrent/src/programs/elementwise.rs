//! The program that works on each element by itself.

use opsel_ops::{Error, Result, Shape};

use super::streams::{Stream, Streams};
use super::{Launch, Words, bf16_ring, exact_ring, largest_divisor, source};
use crate::matrix::Matrix;
use crate::tiles::padded;
use crate::ttnn::{Format, Ring};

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
    /// This number times `tanh(x / number)`.
    SoftCap(f32),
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
            Self::Tanh => ("bend(0)", 0.0),
            Self::SoftCap(cap) => ("scale(0, reciprocal), bend(0), scale(0, number)", cap),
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
    /// Multiplies by the sigmoid of the other.
    Gate,
}

/// `function` of `a`, combined with a matrix of its shape, or with one such row or column. It has the format of `a`.
pub fn elementwise(a: &Matrix, function: Option<Function>, with: Option<(Combine, &Matrix)>) -> Result<Matrix> {
    launch(a, function, with, a.buffer.format())
}

/// `a`, rounded to bf16.
pub fn narrow(a: &Matrix) -> Result<Matrix> {
    launch(a, None, None, Format::Bf16Tiles)
}

fn launch(a: &Matrix, function: Option<Function>, with: Option<(Combine, &Matrix)>, format: Format) -> Result<Matrix> {
    a.expect_floats()?;
    let ([rows, width], (code, number)) = (a.tiles(), function.map_or(("", 0.0), Function::code));
    // Few tiles to an item, so that one row of them spreads over the chip.
    let tiles = largest_divisor(width, 4);
    let stream = |ring, matrix: &Matrix| Stream::new(ring, matrix, tiles, tiles);
    let ring = |name, matrix: &Matrix| if matrix.holds_f32() { exact_ring } else { bf16_ring }(name, 2 * tiles);
    let (mut macros, mut reads) = (vec![("FUNCTION", code)], vec![stream("A", a)]);
    let mut rings = vec![ring("A", a), Ring { format, ..bf16_ring("OUT", 2 * tiles) }];
    if let Some((combine, b)) = with {
        b.expect_floats()?;
        let (whole, row, column) = (a.shape(), Shape::new(1, a.shape().cols()), Shape::new(a.shape().rows(), 1));
        let read = match b.shape() {
            shape if shape == whole => stream("B", b),
            shape if shape == row => {
                macros.push(("SPREAD", "BroadcastType::ROW"));
                stream("B", &b.narrowed()?).repeated()
            }
            shape if shape == column => {
                macros.push(("SPREAD", "BroadcastType::COL"));
                let b = b.narrowed()?;
                Stream { strides: [b.stride(), 0, 0], ..Stream::new("B", &b, tiles, 1) }
            }
            shape => return Err(Error::shape("other", shape, format!("{whole}, or one such row or column"))),
        };
        macros.push(("COMBINE", ["add", "subtract", "multiply", "divide", "gate"][combine as usize]));
        rings.push(ring("B", &read.matrix));
        rings.extend((b.shape() != whole).then(|| bf16_ring("ZEROS", 1)));
        reads.push(read);
    }
    let out = Matrix::new(a.chip().allocate(format, padded(a.shape()))?, a.shape());
    let words = Words::default().sizes(&[tiles])?.number(number).number(number.recip());
    let launch = Launch {
        name: "elementwise",
        macros,
        rings,
        items: rows * width / tiles,
        reader: Streams::of(width / tiles, reads),
        compute: Some((source!("elementwise.cpp"), words)),
        writer: Streams::of(width / tiles, [stream("OUT", &out)]),
    };
    launch.run(a.chip()).map(|()| out)
}
