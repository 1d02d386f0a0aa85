//! One program that norms, rotates and stores the heads of up to three matrices.

use opsel_ops::Result;

use super::rowwise::norm_rings;
use super::{Launch, Mover, Words, bf16_ring, source};
use crate::matrix::Matrix;
use crate::tiles::TILE;
use crate::ttnn::Buffer;

/// The matrix that turns a unit is its square, and lies in each core's L1.
pub const LARGEST_UNIT: usize = 16 * TILE;

/// A step's RoPE. Its unit is the fewest whole tiles that hold whole heads.
pub struct Rotation {
    pub head_dim: usize,
    /// `[unit, unit]`: a row times this has each feature's partner in its place, with the sign.
    pub turn: Buffer,
    /// `[rows, 2 * unit]`: each feature's cosine, and then each one's sine.
    pub angles: Buffer,
}

pub enum Target<'a> {
    /// A matrix of the same shape.
    Rows(&'a Matrix),
    /// A KV pool, and a row of 32 slots for each 32 rows.
    Pool(&'a Matrix, &'a Buffer),
}

/// Queries, keys or values.
pub struct Part<'a> {
    pub x: &'a Matrix,
    /// The weight and the epsilon of a norm over each head, which must then be whole tiles.
    pub norm: Option<(Matrix, f32)>,
    pub rotates: bool,
    pub target: Target<'a>,
}

/// The parts have as many rows as each other. There is a `rotation` if any of them rotates or has a norm.
pub fn heads(parts: &[Part<'_>], rotation: Option<&Rotation>) -> Result<()> {
    let x = parts[0].x;
    let unit = rotation.map_or(x.tiles()[1].min(4), |rotation| rotation.turn.size()[0] / TILE);
    let units_in_a_row: usize = parts.iter().map(|part| part.x.tiles()[1].div_ceil(unit)).sum();
    let address = |buffer: Option<&Buffer>| buffer.map_or(Ok(0), Buffer::address);
    let slots = parts.iter().find_map(|part| if let Target::Pool(_, slots) = part.target { Some(slots) } else { None });
    let mut words = Words::default()
        .sizes(&[unit, units_in_a_row])?
        .number(rotation.map_or(0.0, |rotation| 1.0 / rotation.head_dim as f32))
        .word(address(rotation.map(|rotation| &rotation.angles))?)
        .word(address(rotation.map(|rotation| &rotation.turn))?)
        .word(address(slots)?);
    let mut narrowed = Vec::new();
    // A program takes as many arguments at each launch.
    for Part { x, norm, rotates, target } in parts.iter().cycle().take(3) {
        let (x, Target::Rows(matrix) | Target::Pool(matrix, _)) = (x.narrowed()?, target);
        narrowed.push(x.clone());
        words = words
            .word(x.buffer.address()?)
            .sizes(&[x.first, x.stride(), x.tiles()[1]])?
            .word(address(norm.as_ref().map(|(weight, _)| &weight.buffer))?)
            .number(norm.as_ref().map_or(0.0, |(_, epsilon)| *epsilon))
            .word((*rotates).into())
            .word(matrix.buffer.address()?)
            .word(matches!(target, Target::Pool(..)).into());
    }
    let rings = [
        bf16_ring("X", 2 * unit),
        bf16_ring("WEIGHT", 2 * unit),
        bf16_ring("NORMED", unit),
        bf16_ring("ANGLES", 4 * unit),
        bf16_ring("TURN", unit * unit),
        bf16_ring("SLOTS", 1),
        bf16_ring("OUT", 2 * unit),
    ];
    let launch = Launch {
        name: "heads",
        macros: Vec::new(),
        rings: rings.into_iter().chain(norm_rings()).collect(),
        items: x.tiles()[0] * units_in_a_row,
        reader: Mover::Own(source!("heads.hpp", "heads_reader.cpp"), words.clone()),
        compute: Some((source!("heads.hpp", "norm.hpp", "heads.cpp"), words.clone())),
        writer: Mover::Own(source!("heads.hpp", "heads_writer.cpp"), words),
    };
    launch.run(x.chip())
}
