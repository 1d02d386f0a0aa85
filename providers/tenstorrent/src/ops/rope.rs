//! RoPE's table, and the angles of a step's rows in the form that the kernel reads, made once a step.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use opsel_ops::fused::Angles;
use opsel_ops::replay::StepInput;
use opsel_ops::{
    DType, Decline, HostTensor, Provider, Result, RopeCosSinCache, RopeCosSinCacheArgs, RopeFrequencies, Shape, Step,
};

use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::inputs::{self, RowNumbers};
use crate::matrix::Matrix;
use crate::programs::{LARGEST_UNIT, Rotation};
use crate::tiles::{TILE, Tiles, padded};
use crate::ttnn::{Buffer, Format};

/// A row for each position: its cosines, then its sines. It shares no code with the reference that checks it.
fn cos_sin(frequencies: &RopeFrequencies, positions: impl Iterator<Item = u32>) -> Vec<f32> {
    let (half, factor) = (frequencies.head_dim() / 2, f64::from(frequencies.attention_factor()));
    let mut table = Vec::new();
    for position in positions {
        let row = table.len();
        table.resize(row + 2 * half, 0.0);
        for (pair, &frequency) in frequencies.inverse_frequencies().iter().enumerate() {
            let (sin, cos) = (f64::from(position) * f64::from(frequency)).sin_cos();
            (table[row + pair], table[row + half + pair]) = ((cos * factor) as f32, (sin * factor) as f32);
        }
    }
    table
}

impl Provider<RopeCosSinCache> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &RopeCosSinCacheArgs<'_>) -> Result<Matrix> {
        let shape = Shape::new(args.positions, args.frequencies.head_dim());
        call.upload(&HostTensor::from_floats(shape, DType::BF16, cos_sin(args.frequencies, 0..args.positions as u32))?)
    }
}

opsel_ops::register_provider!(Ttnn: RopeCosSinCache);

/// The rows of the table that a step would look up.
#[derive(PartialEq)]
struct DirectAngles(RopeFrequencies);

impl StepInput<Tenstorrent> for DirectAngles {
    type Buffer = Buffer;

    fn allocate(&self, call: &Call<'_>, step: &Step) -> Result<Buffer> {
        call.device().chip.allocate(Format::Bf16Tiles, padded(Shape::new(step.rows(), self.0.head_dim())))
    }

    fn write(&self, call: &Call<'_>, step: &Step, buffer: &Buffer) -> Result<()> {
        let rows = cos_sin(&self.0, step.positions().iter().copied());
        inputs::write(call, buffer, Tiles::from_rows(buffer.size(), &rows, self.0.head_dim()).values())
    }
}

/// The fewest features that are both whole heads and whole tiles.
fn unit(head_dim: usize) -> usize {
    head_dim * (TILE >> head_dim.trailing_zeros().min(TILE.ilog2()))
}

pub fn kernel_takes(head_dim: usize) -> Result<(), Decline> {
    Decline::unless(unit(head_dim) <= LARGEST_UNIT, "no multiple of head_dim up to 512 is a multiple of 32")
}

/// Matrices of ones and zeros, for heads of which the first features are turned.
struct Matrices {
    /// As [`Rotation::turn`].
    turn: Buffer,
    /// A row of a table times this is a row of [`Rotation::angles`].
    spread: Buffer,
    /// One row, which adds a cosine of 1 for each feature that is not turned.
    kept: Option<Matrix>,
}

impl Matrices {
    fn new(call: &Call<'_>, head_dim: usize, turned: usize) -> Result<Self> {
        let (unit, half) = (unit(head_dim), turned / 2);
        let [mut turn, mut spread, mut kept] =
            [[unit, unit], [turned.next_multiple_of(TILE), 2 * unit], [TILE, 2 * unit]].map(Tiles::zeros);
        for (feature, place) in (0..unit).map(|feature| (feature, feature % head_dim)) {
            if place >= turned {
                kept.set(0, feature, 1.0);
                continue;
            }
            let (partner, sign) = if place < half { (feature + half, -1.0) } else { (feature - half, 1.0) };
            turn.set(partner, feature, sign);
            spread.set(place % half, feature, 1.0);
            spread.set(half + place % half, unit + feature, 1.0);
        }
        let upload = |tiles: &Tiles| {
            call.count_upload(size_of_val(tiles.values()));
            tiles.upload(&call.device().chip)
        };
        let kept = (turned < head_dim).then(|| upload(&kept)).transpose()?;
        let kept = kept.map(|kept| Matrix::new(kept, Shape::new(1, 2 * unit)));
        Ok(Self { turn: upload(&turn)?, spread: upload(&spread)?, kept })
    }
}

/// The device's matrices for each size of a head and of its turned part.
#[derive(Default)]
pub struct RopeMatrices(RefCell<HashMap<(usize, usize), Rc<Matrices>>>);

impl RopeMatrices {
    fn get(&self, call: &Call<'_>, head_dim: usize, turned: usize) -> Result<Rc<Matrices>> {
        let known = self.0.borrow().get(&(head_dim, turned)).cloned();
        let matrices = known.map_or_else(|| Matrices::new(call, head_dim, turned).map(Rc::new), Ok)?;
        self.0.borrow_mut().insert((head_dim, turned), matrices.clone());
        Ok(matrices)
    }
}

pub fn rotation(call: &Call<'_>, step: &Step, angles: Angles<'_>, head_dim: usize) -> Result<Rc<Rotation>> {
    let (source, turned) = match angles {
        Angles::Table(table) => (call.tensor(table)?.as_table()?.clone(), table.cols()),
        Angles::Direct(frequencies) => {
            (Buffer::clone(&*call.step_input(step, DirectAngles(frequencies.clone()))?), frequencies.head_dim())
        }
    };
    call.per_step(step, (source.clone(), head_dim), || {
        let rows = match angles {
            Angles::Table(_) => source.lookup(&*call.step_input(step, RowNumbers::Positions)?)?,
            Angles::Direct(_) => source,
        };
        let matrices = call.device().rope_matrices.get(call, head_dim, turned)?;
        let spread =
            Matrix::new(rows.matmul(&matrices.spread, Format::Bf16Tiles)?, Shape::new(step.rows(), 2 * unit(head_dim)));
        let angles = matrices.kept.as_ref().map_or(Ok(spread.clone()), |kept| spread.add(kept))?;
        Ok(Rotation { head_dim, turn: matrices.turn.clone(), angles: angles.buffer })
    })
}
