//! A mixture of experts, whose routing stays on the device, and the other op that reads a stack of matrices.

use opsel_ops::extended::{
    ExpertMatmul, ExpertMatmulArgs, HeadMatmul, HeadMatmulArgs, MixExperts, MixExpertsArgs, RouteExperts,
    RouteExpertsArgs,
};
use opsel_ops::{Call, DType, Decline, Feature, Provider, Result, Shape, Tensor};

use super::{NAME, OnMlx, exact, sized, upload_floats, upload_ids};
use crate::device::Mlx;
use crate::form::Form;
use crate::joined::Joined;
use crate::mlx::{Array, Binary, Reduction, Unary};
use crate::weight::Weight;

impl<const GPU: bool> Provider<RouteExperts> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;
    const FEATURES: &'static [Feature] = &[RouteExperts::SIGMOID_BIAS, RouteExperts::GROUPS];

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RouteExpertsArgs<'_>) -> Result<Array> {
        let stream = &call.device().stream;
        let mut ranks = stream.astype(call.tensor(args.logits)?, DType::F32)?;
        if let Some(bias) = exact(call, args.sigmoid_bias)? {
            ranks = stream.combine(Binary::Add, &stream.apply(Unary::Sigmoid, &ranks)?, bias)?;
        }
        let mut costs = stream.apply(Unary::Negative, &ranks)?;
        if let Some(groups) = args.groups {
            costs = in_best_groups(call, &costs, args.logits.shape(), groups)?;
        }
        stream.slice(&stream.argsort(&costs)?, 1, 0..args.chosen)
    }
}

/// `costs`, which are lowest for the best experts, made infinite outside each token's `kept` best groups.
fn in_best_groups<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    costs: &Array,
    shape: Shape,
    (groups, kept): (usize, usize),
) -> Result<Array> {
    let (stream, tokens) = (&call.device().stream, shape.rows());
    let costs = stream.reshape(costs, &[tokens, groups, shape.cols() / groups])?;
    let best_two = stream.take_in_rows(&costs, &stream.slice(&stream.argsort(&costs)?, 2, 0..2)?)?;
    let of_groups = stream.reshape(&stream.reduce(Reduction::Sum, &best_two)?, &[tokens, groups])?;
    // Sorting an order gives each group's place in it.
    let places = stream.reshape(&stream.argsort(&stream.argsort(&of_groups)?)?, &[tokens, groups, 1])?;
    let penalties: Vec<_> = (0..groups).map(|place| if place < kept { 0.0 } else { f32::INFINITY }).collect();
    let penalties = stream.take(&upload_floats(call, &penalties)?, 0, &places)?;
    stream.reshape(&stream.combine(Binary::Add, &costs, &penalties)?, &[tokens, shape.cols()])
}

impl<const GPU: bool> Provider<ExpertMatmul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;
    const FEATURES: &'static [Feature] = &[ExpertMatmul::BIASES];

    fn accepts(_: &Mlx<GPU>, args: &ExpertMatmulArgs<'_>) -> Result<(), Decline> {
        can_stack(args.experts)
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ExpertMatmulArgs<'_>) -> Result<Array> {
        let (stream, tokens, shape) = (&call.device().stream, args.x.rows(), args.expert_shape());
        let (experts, chosen) = (args.experts.len(), args.ids.cols());
        let x = stream.reshape(call.tensor(args.x)?, &[tokens, args.x.cols() / shape.cols(), 1, shape.cols()])?;
        let ids = below(call, args.ids, experts)?;
        let out = match stack(call, args.experts)? {
            Form::Dense(stack) => stream.gather_matmul(&x, &stack, &ids),
            Form::Packed(stack) => stream.gather_quantized_matmul(&x, &stack, &ids),
        };
        let mut out = stream.reshape(&out?, &[tokens, chosen, shape.rows()])?;
        if let Some(biases) = exact(call, args.biases)? {
            let biases = stream.take(&stream.reshape(biases, &[experts, shape.rows()])?, 0, &ids)?;
            out = stream.combine(Binary::Add, &out, &biases)?;
        }
        call.device().narrow(&stream.reshape(&out, &[tokens, chosen * shape.rows()])?)
    }
}

impl<const GPU: bool> Provider<HeadMatmul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &HeadMatmulArgs<'_>) -> Result<(), Decline> {
        can_stack(args.weights)
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &HeadMatmulArgs<'_>) -> Result<Array> {
        let (stream, tokens, heads, shape) =
            (&call.device().stream, args.x.rows(), args.weights.len(), args.head_shape());
        let by_head = stream.transpose(&stream.reshape(call.tensor(args.x)?, &[tokens, heads, shape.cols()])?)?;
        let out = stack(call, args.weights)?.apply(stream, &by_head)?;
        stream.reshape(&stream.transpose(&out)?, &[tokens, heads * shape.rows()])
    }
}

fn can_stack(weights: &[opsel_ops::Weight]) -> Result<(), Decline> {
    let hosts = weights.iter().map(|weight| weight.host());
    hosts.clone().take(1).try_for_each(Weight::accepts)?;
    Decline::unless(Joined::is_possible(hosts), "the matrices are not all in one format")
}

/// `weights` as `[count, outputs, inputs]`.
fn stack<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, weights: &[opsel_ops::Weight]) -> Result<Form> {
    let stream = &call.device().stream;
    let weights = weights.iter().map(|weight| Ok(&**call.weight(weight)?)).collect::<Result<Vec<_>>>()?;
    let joined = Joined::find(&weights).map_or_else(|| Joined::new(stream, &weights), Ok)?;
    joined.form.map(|_, rows| stream.split_rows(rows, weights.len()))
}

impl<const GPU: bool> Provider<MixExperts> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;
    const FEATURES: &'static [Feature] = &[MixExperts::SIGMOID, MixExperts::SCALES];

    fn run(call: &Call<'_, Mlx<GPU>>, args: &MixExpertsArgs<'_>) -> Result<Array> {
        let (stream, tokens, chosen) = (&call.device().stream, args.ids.rows(), args.ids.cols());
        let outputs = stream.reshape(call.tensor(args.outputs)?, &[tokens, chosen, args.features()])?;
        let mixed = stream.matmul(&stream.reshape(&shares(call, args)?, &[tokens, 1, chosen])?, &outputs)?;
        call.device().narrow(&stream.reshape(&mixed, &[tokens, args.features()])?)
    }
}

/// What the output of each chosen expert is multiplied by, in `f32`.
fn shares<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, args: &MixExpertsArgs<'_>) -> Result<Array> {
    let stream = &call.device().stream;
    let (logits, ids) =
        (stream.astype(&sized(call, args.logits)?, DType::F32)?, below(call, args.ids, args.logits.cols())?);
    // A sort puts a NaN last, so a broken router would pass unseen. The row's maximum carries it to every share.
    let largest = stream.reduce(Reduction::Max, &logits)?;
    let zero_or_nan = stream.combine(Binary::Subtract, &largest, &largest)?;
    let chosen = stream.combine(Binary::Add, &stream.take_in_rows(&logits, &ids)?, &zero_or_nan)?;
    let shares = match (args.sigmoid, args.normalise) {
        (false, false) => stream.take_in_rows(&stream.apply(Unary::Softmax, &logits)?, &ids)?,
        (false, true) => stream.apply(Unary::Softmax, &chosen)?,
        (true, false) => stream.apply(Unary::Sigmoid, &chosen)?,
        (true, true) => {
            let shares = stream.apply(Unary::Sigmoid, &chosen)?;
            let total =
                stream.combine(Binary::Add, &stream.reduce(Reduction::Sum, &shares)?, &stream.constant(1e-20)?)?;
            stream.combine(Binary::Divide, &shares, &total)?
        }
    };
    match exact(call, args.scales)? {
        Some(scales) => stream.combine(Binary::Multiply, &shares, &stream.take(scales, 0, &ids)?),
        None => Ok(shares),
    }
}

/// `ids`, clamped. No validation has seen their values, and MLX would read past the last expert.
fn below<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, ids: &Tensor, experts: usize) -> Result<Array> {
    call.device().stream.combine(Binary::Minimum, &sized(call, ids)?, &upload_ids(call, &[experts as u32 - 1])?)
}
