//! The layers that keep a state for each sequence. They work in `f32`, as the state is.

use opsel_ops::extended::{CausalConv, CausalConvArgs, GatedDeltaRule, GatedDeltaRuleArgs};
use opsel_ops::{Call, DType, Op, Provider, Result, Tensor};

use super::{NAME, OnMlx, upload_floats};
use crate::device::Mlx;
use crate::mlx::{Array, Binary, Fused, Unary};
use crate::state::States;

fn wide<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, tensor: &Tensor) -> Result<Array> {
    call.device().stream.astype(call.tensor(tensor)?, DType::F32)
}

impl<const GPU: bool> Provider<CausalConv> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &CausalConvArgs<'_>) -> Result<Array> {
        let (device, mut states) = (call.device(), call.state::<States>(args.state)?);
        let (stream, x, sequences) = (&device.stream, wide(call, args.x)?, args.step.sequences());
        let (held, channels) = (args.width() - 1, args.x.cols());

        // Each sequence's state and then its rows, all in one array, so that a tap is one product for the whole step.
        let mut inputs = Vec::new();
        for sequence in sequences {
            inputs
                .extend([states.get(sequence.state().from, &[held, channels])?, stream.slice(&x, 0, sequence.rows())?]);
        }
        let (inputs, len) = (stream.concatenate(&inputs, 0)?, args.step.rows() + (sequences.len() - 1) * held);
        let taps = call.weight(args.weight)?.exact()?;
        let term = |tap: usize| {
            let weights = stream.slice(taps, 0, tap * channels..(tap + 1) * channels)?;
            stream.combine(Binary::Multiply, &stream.slice(&inputs, 0, tap..tap + len)?, &weights)
        };
        let sums = (1..=held).try_fold(term(0)?, |sums, tap| stream.combine(Binary::Add, &sums, &term(tap)?))?;

        let mut outputs = Vec::new();
        for (index, sequence) in sequences.iter().enumerate() {
            let (start, end) = (sequence.rows().start + index * held, sequence.rows().end + index * held);
            outputs.push(stream.slice(&sums, 0, start..end)?);
            // A view would keep all of a prefill's rows alive.
            let state = stream.contiguous(&stream.slice(&inputs, 0, end..end + held)?)?;
            device.note_state(&state);
            states.set(sequence.state().to, state);
        }
        let out = stream.concatenate(&outputs, 0)?;
        device.narrow(&if args.silu { stream.fuse(Fused::Silu, &[&out])? } else { out })
    }
}

impl<const GPU: bool> Provider<GatedDeltaRule> for OnMlx<GPU> {
    type Device = Mlx<GPU>;
    const NAME: &'static str = NAME;

    fn run(call: &Call<'_, Mlx<GPU>>, args: &GatedDeltaRuleArgs<'_>) -> Result<Array> {
        let (device, mut states) = (call.device(), call.state::<States>(args.state)?);
        let (stream, heads, inputs) = (&device.stream, args.value_heads(), delta_inputs(call, args)?);
        let mut outputs = Vec::new();
        for sequence in args.step.sequences() {
            let [q, k, v, decay, strength] = inputs.each_ref().map(|input| stream.slice(input, 0, sequence.rows()));
            let state = states.get(sequence.state().from, &[heads, args.key_dim(), args.value_dim()])?;
            let (output, state) = stream.gated_delta([&q?, &k?, &v?, &decay?, &strength?, &state])?;
            outputs.push(output);
            device.note_state(&state);
            states.set(sequence.state().to, state);
        }
        device
            .narrow(&stream.reshape(&stream.concatenate(&outputs, 0)?, &[args.step.rows(), heads * args.value_dim()])?)
    }
}

/// The step's queries, keys and values by head, and each head's decay and strength.
fn delta_inputs<const GPU: bool>(call: &Call<'_, Mlx<GPU>>, args: &GatedDeltaRuleArgs<'_>) -> Result<[Array; 5]> {
    let (stream, qkv, key_dim) = (&call.device().stream, wide(call, args.qkv)?, args.key_dim());
    let by_head = |start: usize, heads: usize, size: usize| {
        stream.reshape(&stream.slice(&qkv, 1, start..start + heads * size)?, &[args.step.rows(), heads, size])
    };
    // An RMS norm gives a length of √key_dim. Its weight makes that 1 for a key, and 1 / √key_dim for a query.
    let size = key_dim as f32;
    let weights = call.per_step(args.step, (GatedDeltaRule::NAME, key_dim), || {
        Ok([
            upload_floats(call, &vec![size.recip(); key_dim])?,
            upload_floats(call, &vec![size.sqrt().recip(); key_dim])?,
        ])
    })?;
    let normed = |part: usize| {
        let heads = by_head(part * args.key_heads * key_dim, args.key_heads, key_dim)?;
        stream.rms_norm(&heads, &weights[part], GatedDeltaRuleArgs::EPSILON / size)
    };
    let (a_log, dt_bias) = (call.weight(args.a_log)?.exact()?, call.weight(args.dt_bias)?.exact()?);
    Ok([
        normed(0)?,
        normed(1)?,
        by_head(2 * args.key_heads * key_dim, args.value_heads(), args.value_dim())?,
        stream.fuse(Fused::Decay, &[&wide(call, args.a)?, a_log, dt_bias])?,
        stream.apply(Unary::Sigmoid, &wide(call, args.b)?)?,
    ])
}
