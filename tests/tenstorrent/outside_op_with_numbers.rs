//! An op of another crate, with a provider made of the public handle alone.

use opsel::ops::conformance::{Case, Outcome, Tolerance};
use opsel::ops::{Call, Host, HostWeight, Op, Provider, Result, Tensor, TensorSpec, Weight, WeightRole};
use opsel::tenstorrent::{Function, Matrix, Tenstorrent};

use super::*;

/// `8 * softmax(cap * tanh(x / cap))` over each row, then `(that - relu(x)) / sqrt(x² + 1) + bias`.
struct Mixed;

#[derive(Debug)]
struct MixedArgs<'a> {
    x: &'a Tensor,
    bias: &'a Weight,
    cap: f32,
}

impl Op for Mixed {
    const NAME: &'static str = "Mixed";
    type Args<'a> = MixedArgs<'a>;
    type Output = Tensor;

    fn validate(args: &MixedArgs<'_>) -> Result<TensorSpec> {
        args.x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(args: &MixedArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, bias, mut out) = (host.tensor(args.x)?, host.weight(args.bias).floats(), Vec::new());
        let weight = |x: &f32| (args.cap * (x / args.cap).tanh()).exp();
        for row in x.floats().chunks(bias.len()) {
            let total: f32 = row.iter().map(weight).sum();
            let mix = |(x, bias): (&f32, &f32)| (8.0 * weight(x) / total - x.max(0.0)) / (x * x + 1.0).sqrt() + bias;
            out.extend(row.iter().zip(&bias).map(mix));
        }
        HostTensor::from_f32(x.shape(), out)
    }

    fn tolerance(_: &MixedArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        // `exp` makes ones of a tile's padding, which must not reach a row's sum.
        let case = |(rows, cols): (usize, usize)| {
            Case::new(format!("{rows}x{cols}"), move |trial| {
                let (x, bias) = (trial.tensor(rows, cols, 1.0)?, trial.values(cols, 0.25));
                let bias = HostWeight::Dense(HostTensor::from_f32(Shape::new(1, cols), bias)?);
                let bias = trial.weight_of(bias, WeightRole::Vector)?;
                trial.check::<Self>(MixedArgs { x: &x, bias: &bias, cap: 2.0 })
            })
        };
        Vec::from([(1, 64), (33, 37)].map(case))
    }
}

struct OnTheChip;

impl Provider<Mixed> for OnTheChip {
    type Device = Tenstorrent;
    const NAME: &'static str = "on-the-chip";

    fn run(call: &Call<'_, Tenstorrent>, args: &MixedArgs<'_>) -> Result<Matrix> {
        let (x, bias) = (call.tensor(args.x)?, call.weight(args.bias)?);
        assert!(x.matmul(bias).is_err_and(|error| error.to_string().contains("role")));
        assert!(x.shape().rows() == 1 || bias.row()?.add(x).is_err());

        let capped = x.map(Function::Scale(1.0 / args.cap))?.map(Function::Tanh)?.map(Function::Scale(args.cap))?;
        let weights = capped.map(Function::Exp)?;
        let softmax = weights.divide(&weights.row_sums()?)?.map(Function::Scale(8.0))?;
        let gain = x.multiply(x)?.map(Function::Offset(1.0))?.map(Function::Rsqrt)?;
        softmax.subtract(&x.map(Function::Relu)?)?.multiply(&gain)?.add(&bias.row()?)
    }
}

opsel::ops::register_op!(Mixed);
opsel::ops::register_provider!(OnTheChip: Mixed);

#[test]
#[ignore = "needs a card or the simulator"]
fn another_crate_provides_its_own_op() {
    let _turn = take_turn();
    let context = open();
    for case in Mixed::cases() {
        let outcomes = case.run(Mixed::NAME, &context);
        assert!(matches!(outcomes[..], [("on-the-chip", Outcome::Passed(_))]), "{}: {outcomes:?}", case.id());
    }
}
