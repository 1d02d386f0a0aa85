//! The fused ops. Products of one input become one kernel; the others save only their dispatch.

use opsel_ops::fused::{
    AddNorm, AddNormArgs, Angles, GatedProjection, GatedProjectionArgs, Projections, ProjectionsArgs, RotateAndCache,
    RotateAndCacheArgs,
};
use opsel_ops::{Call, Decline, Provider, Result, Tensor};

use super::attention::store;
use super::rope::{rotate_by_frequencies, rotate_by_table};
use super::rowwise::rms_norm;
use super::{NAME, OnMlx};
use crate::device::Mlx;
use crate::joined::Joined;
use crate::mlx::{Array, Binary, Fused};
use crate::weight::Weight;

impl<const GPU: bool> Provider<Projections> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &ProjectionsArgs<'_>) -> Result<(), Decline> {
        args.weights.iter().try_for_each(|weight| Weight::accepts(weight.host()))
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &ProjectionsArgs<'_>) -> Result<Vec<Array>> {
        project(call, args.x, args.weights)
    }
}

impl<const GPU: bool> Provider<GatedProjection> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn accepts(_: &Mlx<GPU>, args: &GatedProjectionArgs<'_>) -> Result<(), Decline> {
        Weight::accepts(args.gate.host()).and(Weight::accepts(args.up.host()))
    }

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GatedProjectionArgs<'_>) -> Result<Array> {
        let products = project(call, args.x, &[args.gate, args.up])?;
        call.device().stream.fuse(Fused::Silu, &[&products[0], &products[1]])
    }
}

/// `x` times each weight: as one product, unless their formats differ or some are already joined with others.
fn project<const GPU: bool>(
    call: &Call<'_, Mlx<GPU>>,
    x: &Tensor,
    weights: &[&opsel_ops::Weight],
) -> Result<Vec<Array>> {
    let (stream, x) = (&call.device().stream, call.tensor(x)?);
    let weights = weights.iter().map(|weight| Ok(&**call.weight(weight)?)).collect::<Result<Vec<_>>>()?;
    let can_join = || {
        weights.len() > 1
            && weights.iter().all(|weight| weight.part_of.borrow().is_none())
            && Joined::is_possible(weights.iter().map(|weight| &weight.source))
    };
    let joined = match Joined::find(&weights) {
        Some(joined) => joined,
        None if can_join() => Joined::new(stream, &weights)?,
        None => return weights.iter().map(|weight| weight.apply(stream, x)).collect(),
    };
    let (all, mut end) = (joined.form.apply(stream, x)?, 0);
    let columns_of = |weight: &&Weight| {
        let outputs = weight.source.shape().rows();
        end += outputs;
        stream.slice(&all, 1, end - outputs..end)
    };
    weights.iter().map(columns_of).collect()
}

impl<const GPU: bool> Provider<AddNorm> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &AddNormArgs<'_>) -> Result<(Array, Array)> {
        let stream = &call.device().stream;
        let sum = stream.combine(Binary::Add, call.tensor(args.a)?, call.tensor(args.b)?)?;
        stream.rms_norm(&sum, &call.weight(args.weight)?.dense()?, args.epsilon).map(|normed| (sum, normed))
    }
}

impl<const GPU: bool> Provider<RotateAndCache> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &RotateAndCacheArgs<'_>) -> Result<Array> {
        let rotate = |tensor: &Tensor, norm: Option<&opsel_ops::Weight>| {
            let (x, cols) = (call.tensor(tensor)?, tensor.cols());
            let normed = norm.map(|weight| rms_norm(call, x, tensor.shape(), weight, args.epsilon)).transpose()?;
            let x = normed.as_ref().unwrap_or(x);
            match args.angles {
                Angles::Table(table) => rotate_by_table(call, x, cols, table, args.step),
                Angles::Direct(frequencies) => rotate_by_frequencies(call, x, cols, frequencies, args.step),
            }
        };
        let (of_queries, of_keys) = args.norms.unzip();
        store(call, [&rotate(args.keys, of_keys)?, call.tensor(args.values)?], args.cache, args.step)?;
        rotate(args.queries, of_queries)
    }
}
