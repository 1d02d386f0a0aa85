//! The ops that work element by element. Each is one program.

use opsel_ops::extended::{
    Gelu, GeluArgs, GeluForm, Multiply, MultiplyArgs, Scale, ScaleArgs, ScaleByPosition, ScaleByPositionArgs, SoftCap,
    SoftCapArgs,
};
use opsel_ops::replay::StepInput;
use opsel_ops::{Add, AddArgs, Provider, Result, Shape, SiluAndMul, SiluAndMulArgs, Step};

use super::{NAME, Ttnn};
use crate::device::{Call, Tenstorrent};
use crate::inputs;
use crate::matrix::Matrix;
use crate::programs::{self, Combine, Function};
use crate::tiles::{Tiles, padded};
use crate::ttnn::{Buffer, Format};

impl Provider<Add> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &AddArgs<'_>) -> Result<Matrix> {
        call.tensor(args.a)?.add(call.tensor(args.b)?)
    }
}

impl Provider<Scale> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &ScaleArgs<'_>) -> Result<Matrix> {
        call.tensor(args.x)?.map(Function::Scale(args.factor))
    }
}

impl Provider<SiluAndMul> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &SiluAndMulArgs<'_>) -> Result<Matrix> {
        let up = (Combine::Multiply, call.tensor(args.up)?);
        programs::elementwise(call.tensor(args.gate)?, Some(Function::Silu), Some(up))
    }
}

impl Provider<Gelu> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &GeluArgs<'_>) -> Result<Matrix> {
        let function = if args.form == GeluForm::Exact { Function::Gelu } else { Function::GeluTanh };
        let up = args.up.map(|up| call.tensor(up)).transpose()?;
        programs::elementwise(call.tensor(args.x)?, Some(function), up.map(|up| (Combine::Multiply, up)))
    }
}

impl Provider<SoftCap> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &SoftCapArgs<'_>) -> Result<Matrix> {
        call.tensor(args.x)?.map(Function::SoftCap(args.cap))
    }
}

impl Provider<Multiply> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &MultiplyArgs<'_>) -> Result<Matrix> {
        let combine = if args.sigmoid { Combine::Gate } else { Combine::Multiply };
        programs::elementwise(call.tensor(args.x)?, None, Some((combine, call.tensor(args.by)?)))
    }
}

/// A column of what [`ScaleByPosition`] multiplies each row by.
#[derive(PartialEq)]
struct Factors {
    beta: f32,
    period: usize,
}

impl StepInput<Tenstorrent> for Factors {
    type Buffer = Buffer;

    fn allocate(&self, call: &Call<'_>, step: &Step) -> Result<Buffer> {
        call.device().chip.allocate(Format::Bf16Tiles, padded(Shape::new(step.rows(), 1)))
    }

    fn write(&self, call: &Call<'_>, step: &Step, buffer: &Buffer) -> Result<()> {
        let factor = |&position: &u32| 1.0 + self.beta * ((position as usize / self.period + 1) as f32).ln();
        let factors: Vec<_> = step.positions().iter().map(factor).collect();
        inputs::write(call, buffer, Tiles::from_rows(buffer.size(), &factors, 1).values())
    }
}

impl Provider<ScaleByPosition> for Ttnn {
    type Device = Tenstorrent;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_>, args: &ScaleByPositionArgs<'_>) -> Result<Matrix> {
        let factors = call.step_input(args.step, Factors { beta: args.beta, period: args.period })?;
        call.tensor(args.x)?.multiply(&Matrix::new(Buffer::clone(&factors), Shape::new(args.step.rows(), 1)))
    }
}

opsel_ops::register_provider!(Ttnn: Add, Scale, SiluAndMul, Gelu, SoftCap, Multiply, ScaleByPosition);
