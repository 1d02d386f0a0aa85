use crate::conformance::{Case, Tolerance, WeightFormat};
use crate::{
    Cost, Error, Host, HostTensor, Op, Result, Shape, StateCache, Step, Tensor, TensorSpec, Weight, WeightRole,
};

/// A convolution of each channel over a sequence's last `width` tokens, with an optional SiLU after it.
///
/// The output at position `p` is the sum over taps `t` of `weight[t] * x[p - (width - 1) + t]`, where the inputs before
/// position 0 are zeros. A sequence's state is its last `width - 1` inputs, oldest first.
pub struct CausalConv;

/// The arguments of [`CausalConv`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CausalConvArgs<'a> {
    /// `[tokens, channels]`.
    pub x: &'a Tensor,
    /// `[1, width * channels]`, in the role [`WeightRole::Vector`]: each tap's channels in turn, the oldest tap first.
    pub weight: &'a Weight,
    /// Whether the sums pass a SiLU.
    pub silu: bool,
    /// Slots of `[width - 1, channels]`.
    pub state: &'a StateCache,
    /// Gives the sequences and their slots.
    pub step: &'a Step,
}

impl<'a> CausalConvArgs<'a> {
    /// The convolution alone.
    pub fn new(x: &'a Tensor, weight: &'a Weight, state: &'a StateCache, step: &'a Step) -> Self {
        Self { x, weight, silu: false, state, step }
    }

    /// Says whether the sums pass a SiLU.
    pub fn with_silu(self, silu: bool) -> Self {
        Self { silu, ..self }
    }

    /// The number of taps.
    #[inline]
    pub fn width(&self) -> usize {
        self.state.layout().shape.rows() + 1
    }
}

impl Op for CausalConv {
    const NAME: &'static str = "CausalConv";
    type Args<'a> = CausalConvArgs<'a>;
    type Output = Tensor;
    crate::exportable!(CausalConvArgs { x, weight, silu, state, step });

    #[inline]
    fn validate(args: &CausalConvArgs<'_>) -> Result<TensorSpec> {
        let channels = args.state.layout().shape.cols();
        let (x, expected) = (args.x.float_shape("x")?, Shape::new(args.step.rows(), channels));
        if x != expected {
            return Err(Error::shape("x", x, expected));
        }
        let weight = args.weight.shape_for("weight", WeightRole::Vector)?;
        if weight.cols() != args.width() * channels {
            return Err(Error::shape("weight", weight, format!("{} taps of {channels} channels", args.width())));
        }
        args.state.check_step(args.step).map(|()| TensorSpec::floats(x))
    }

    fn reference(args: &CausalConvArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (x, weight, channels) = (host.tensor(args.x)?, host.weight(args.weight).floats(), args.x.cols());
        let (x, mut out) = (x.floats(), Vec::new());
        for sequence in args.step.sequences() {
            let (rows, mut inputs) = (sequence.rows(), host.read_state(args.state, sequence.state())?);
            inputs.extend(&x[rows.start * channels..rows.end * channels]);
            for at in 0..rows.len() * channels {
                let term =
                    |tap| f64::from(weight[tap * channels + at % channels]) * f64::from(inputs[at + tap * channels]);
                let sum: f64 = (0..args.width()).map(term).sum();
                out.push(if args.silu { sum / (1.0 + (-sum).exp()) } else { sum } as f32);
            }
            host.write_state(args.state, sequence.state(), inputs.split_off(rows.len() * channels))?;
        }
        HostTensor::from_f32(args.x.shape(), out)
    }

    fn cost(args: &CausalConvArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        let cost = Cost::reading(&[args.x]).with_weights(&[args.weight]);
        let flops = 2 * args.x.shape().elements() as u64 * args.width() as u64;
        Ok(cost.with_flops(flops).with_state(args.state, args.step.sequences().len()))
    }

    fn tolerance(_: &CausalConvArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, width: usize, channels: usize, silu: bool, spans: &'static [(usize, usize)]| {
            Case::new(format!("w{width}-c{channels}-{name}"), move |trial| {
                let (state, step) = trial.state_step(Shape::new(width - 1, channels), spans)?;
                let weight = trial.weight(Shape::new(1, width * channels), WeightFormat::BF16, WeightRole::Vector)?;
                // The weights are small, and sums this large reach the bend of the SiLU.
                let x = trial.tensor(step.rows(), channels, 16.0)?;
                trial.check::<Self>(CausalConvArgs::new(&x, &weight, &state, &step).with_silu(silu))
            })
        };
        vec![
            case("first-token", 2, 31, false, &[(0, 1)]),
            case("shorter-than-the-state", 4, 33, true, &[(0, 2), (5, 1), (9, 2), (3, 3)]),
            case("prefill-33", 3, 32, false, &[(0, 33)]),
            case("ragged", 4, 65, true, &[(7, 31), (40, 1), (0, 5), (2, 4)]),
            case("wide", 9, 40, false, &[(3, 5), (20, 12)]),
            // LFM2-350M, and Qwen3.5-0.8B.
            case("ragged", 3, 1024, false, &[(0, 40), (57, 1)]).real_shape(),
            case("decode-batch", 4, 6144, true, &[(70, 1), (8, 1), (301, 1)]).real_shape(),
            case("chunk-512", 4, 8192, true, &[(512, 512)]).real_shape().large(),
        ]
    }
}

crate::register_op!(CausalConv);
