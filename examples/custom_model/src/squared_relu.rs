//! The new op: its contract, validation, reference and conformance cases.

use opsel::ops::conformance::{Case, Tolerance};
use opsel::ops::{Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `max(x, 0)²`, element by element.
pub struct SquaredRelu;

impl Op for SquaredRelu {
    const NAME: &'static str = "SquaredRelu";
    type Args<'a> = &'a Tensor;
    type Output = Tensor;

    fn validate(x: &&Tensor) -> Result<TensorSpec> {
        x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(x: &&Tensor, host: &mut Host<'_>) -> Result<HostTensor> {
        HostTensor::from_f32(x.shape(), host.tensor(x)?.floats().iter().map(|x| x.max(0.0).powi(2)).collect())
    }

    fn tolerance(_: &&Tensor) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |rows: usize, cols: usize| {
            Case::new(format!("{rows}x{cols}"), move |trial| {
                let x = trial.tensor(rows, cols, 2.0)?;
                trial.check::<Self>(&x)
            })
        };
        vec![case(1, 7), case(33, 65), case(5, 18_432).real_shape()]
    }
}

opsel::ops::register_op!(SquaredRelu);
