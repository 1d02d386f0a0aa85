//! An op with a weight and a state: its contract, reference, cases and CPU provider.

use opsel::cpu::{Cpu, CpuTensor};
use opsel::ops::conformance::{Case, Tolerance, WeightFormat};
use opsel::ops::{
    Call, Error, Host, HostState, HostTensor, Op, Provider, Result, Shape, StateCache, Step, Tensor, TensorSpec,
    Weight, WeightRole,
};

/// `c * conv(b * x)`, where each channel is convolved over the sequence's last `width` tokens. A sequence's state is its
/// last `width - 1` rows of `b * x`, oldest first.
pub struct GatedConv;

#[derive(Debug)]
pub struct GatedConvArgs<'a> {
    /// `b`, `c` and `x`, each `[tokens, channels]`.
    pub inputs: [&'a Tensor; 3],
    /// `[1, channels * width]`: the taps of each channel in turn, oldest first.
    pub taps: &'a Weight,
    /// Slots of `[width - 1, channels]`.
    pub state: &'a StateCache,
    pub step: &'a Step,
}

impl Op for GatedConv {
    const NAME: &'static str = "GatedConv";
    type Args<'a> = GatedConvArgs<'a>;
    type Output = Tensor;

    fn validate(args: &GatedConvArgs<'_>) -> Result<TensorSpec> {
        let kept = args.state.layout().shape;
        let (shape, taps) = (Shape::new(args.step.rows(), kept.cols()), Shape::new(1, kept.elements() + kept.cols()));
        for input in args.inputs {
            if input.float_shape("inputs")? != shape {
                return Err(Error::shape("inputs", input.shape(), shape));
            }
        }
        if args.taps.shape_for("taps", WeightRole::Vector)? != taps {
            return Err(Error::shape("taps", args.taps.shape(), taps));
        }
        args.state.check_step(args.step).map(|()| TensorSpec::floats(shape))
    }

    fn reference(args: &GatedConvArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let [b, c, x] = args.inputs.map(|input| host.tensor(input).map(|it| it.floats().into_owned()));
        let (b, c, x, taps) = (b?, c?, x?, host.weight(args.taps).floats());
        let (channels, mut out) = (args.inputs[0].cols(), Vec::new());
        for sequence in args.step.sequences() {
            let own = sequence.rows().start * channels..sequence.rows().end * channels;
            let mut history = host.read_state(args.state, sequence.state())?;
            history.extend(own.clone().map(|at| b[at] * x[at]));
            for (first, at) in own.clone().enumerate() {
                let taps = taps.chunks(taps.len() / channels).nth(at % channels).into_iter().flatten();
                let sum: f32 = taps.zip(history[first..].iter().step_by(channels)).map(|(tap, past)| tap * past).sum();
                out.push(c[at] * sum);
            }
            host.write_state(args.state, sequence.state(), history.split_off(own.len()))?;
        }
        HostTensor::from_f32(args.inputs[0].shape(), out)
    }

    fn tolerance(_: &GatedConvArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        // A span is a sequence's first position and its number of tokens.
        let case = |name: &str, width: usize, channels: usize, spans: &'static [(usize, usize)]| {
            Case::new(name.to_owned(), move |trial| {
                let (state, step) = trial.state_step(Shape::new(width - 1, channels), spans)?;
                let taps = trial.weight(Shape::new(1, channels * width), WeightFormat::BF16, WeightRole::Vector)?;
                let [b, c, x] = [(); 3].map(|()| trial.tensor(step.rows(), channels, 2.0));
                trial.check::<Self>(GatedConvArgs { inputs: [&b?, &c?, &x?], taps: &taps, state: &state, step: &step })
            })
        };
        vec![case("first-token", 2, 7, &[(0, 1)]), case("ragged", 4, 33, &[(0, 9), (5, 1), (40, 2)])]
    }
}

opsel::ops::register_op!(GatedConv);

/// Moves each sequence's state on in place, a token at a time.
struct TokenByToken;

impl Provider<GatedConv> for TokenByToken {
    type Device = Cpu;
    const NAME: &'static str = "token-by-token";

    fn run(call: &Call<'_, Cpu>, args: &GatedConvArgs<'_>) -> Result<CpuTensor> {
        let [b, c, x] = args.inputs.map(|input| call.tensor(input).map(CpuTensor::values));
        let (b, c, x, taps) = (b?, c?, x?, call.weight(args.taps)?.vector()?);
        let (channels, mut out) = (args.inputs[0].cols(), call.device().floats(x.len())?);
        let mut slots = call.state::<HostState>(args.state)?;
        for (sequence, state) in args.step.sequences().iter().zip(slots.begin(args.step)) {
            for row in sequence.rows() {
                for (channel, taps) in taps.chunks(taps.len() / channels).enumerate() {
                    let at = row * channels + channel;
                    let mut value = b[at] * x[at];
                    let mut sum = taps[taps.len() - 1] * value;
                    for (past, tap) in state[channel..].iter_mut().step_by(channels).zip(taps).rev() {
                        sum += tap * *past;
                        value = std::mem::replace(past, value);
                    }
                    out.values_mut()[at] = c[at] * sum;
                }
            }
        }
        Ok(out)
    }
}

opsel::ops::register_provider!(TokenByToken: GatedConv);
