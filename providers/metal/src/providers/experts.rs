//! A mixture of experts, whose routing stays on the device.

use opsel_ops::extended::{ExpertMatmul, ExpertMatmulArgs, MixExperts, MixExpertsArgs, RouteExperts, RouteExpertsArgs};
use opsel_ops::{Call, DType, Decline, Provider, Result, Tensor};

use super::{NAME, OnMlx, sized, upload_ids};
use crate::device::Mlx;
use crate::joined::Joined;
use crate::mlx::{Array, Binary, Unary};
use crate::weight::{Form, Weight};

impl<const GPU: bool> Provider<RouteExperts> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RouteExpertsArgs<'_>) -> Result<Array> {
        let stream = &call.device().stream;
        let best_first = stream.argsort(&stream.apply(Unary::Negative, call.tensor(args.logits)?)?)?;
        stream.slice(&best_first, 1, 0..args.chosen)
    }
}

impl<const GPU: bool> Provider<ExpertMatmul> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &ExpertMatmulArgs<'_>) -> Result<(), Decline> {
        let hosts = args.experts.iter().map(|expert| expert.host());
        hosts.clone().take(1).try_for_each(Weight::accepts)?;
        Decline::unless(Joined::is_possible(hosts), "the experts are not all in one format")
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ExpertMatmulArgs<'_>) -> Result<Array> {
        let (stream, tokens, shape) = (&call.device().stream, args.x.rows(), args.expert_shape());
        let experts = args.experts.iter().map(|expert| Ok(&**call.weight(expert)?)).collect::<Result<Vec<_>>>()?;
        let joined = Joined::find(&experts).map_or_else(|| Joined::new(stream, &experts), Ok)?;
        let x = stream.reshape(call.tensor(args.x)?, &[tokens, args.x.cols() / shape.cols(), 1, shape.cols()])?;
        let ids = below(call, args.ids, experts.len())?;
        let out = match joined.form.map(|_, rows| stream.split_rows(rows, experts.len()))? {
            Form::Dense(stack) => stream.gather_matmul(&x, &stack, &ids),
            Form::Affine(stack) => stream.gather_quantized_matmul(&x, &stack, &ids),
        };
        stream.reshape(&out?, &[tokens, args.ids.cols() * shape.rows()])
    }
}

impl<const GPU: bool> Provider<MixExperts> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &MixExpertsArgs<'_>) -> Result<Array> {
        let (stream, tokens, chosen) = (&call.device().stream, args.ids.rows(), args.ids.cols());
        let (logits, ids) =
            (stream.astype(&sized(call, args.logits)?, DType::F32)?, below(call, args.ids, args.logits.cols())?);
        let shares = match args.normalise {
            true => stream.apply(Unary::Softmax, &stream.take_in_rows(&logits, &ids)?)?,
            false => stream.take_in_rows(&stream.apply(Unary::Softmax, &logits)?, &ids)?,
        };
        let outputs = stream.reshape(call.tensor(args.outputs)?, &[tokens, chosen, args.features()])?;
        let mixed = stream.matmul(&stream.reshape(&shares, &[tokens, 1, chosen])?, &outputs)?;
        stream.astype(&stream.reshape(&mixed, &[tokens, args.features()])?, call.device().dtype)
    }
}

/// `ids`, clamped. No validation has seen their values, and MLX would read past the last expert.
fn below<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, ids: &Tensor, experts: usize) -> Result<Array> {
    call.device().stream.combine(Binary::Minimum, &sized(call, ids)?, &upload_ids(call, &[experts as u32 - 1])?)
}
