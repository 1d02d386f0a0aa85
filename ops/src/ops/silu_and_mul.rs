use super::{MLP_PREFILL, TILE_EDGES};
use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// `gate / (1 + exp(-gate)) * up`, element by element: the middle of a gated MLP.
pub struct SiluAndMul;

/// The arguments of [`SiluAndMul`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SiluAndMulArgs<'a> {
    /// `[tokens, features]`.
    pub gate: &'a Tensor,
    /// The same shape.
    pub up: &'a Tensor,
}

impl<'a> SiluAndMulArgs<'a> {
    /// `silu(gate) * up`.
    pub fn new(gate: &'a Tensor, up: &'a Tensor) -> Self {
        Self { gate, up }
    }
}

impl Op for SiluAndMul {
    const NAME: &'static str = "SiluAndMul";
    type Args<'a> = SiluAndMulArgs<'a>;
    type Output = Tensor;
    crate::exportable!(SiluAndMulArgs { gate, up });

    #[inline]
    fn validate(args: &SiluAndMulArgs<'_>) -> Result<TensorSpec> {
        let (gate, up) = (args.gate.float_shape("gate")?, args.up.float_shape("up")?);
        if up == gate { Ok(TensorSpec::floats(gate)) } else { Err(Error::shape("up", up, gate)) }
    }

    fn reference(args: &SiluAndMulArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (gate, up) = (host.tensor(args.gate)?, host.tensor(args.up)?);
        let silu = |x: f64| x / (1.0 + (-x).exp());
        let product = |(&gate, &up): (&f32, &f32)| (silu(gate.into()) * f64::from(up)) as f32;
        HostTensor::from_f32(gate.shape(), gate.floats().iter().zip(up.floats().iter()).map(product).collect())
    }

    fn tolerance(_: &SiluAndMulArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |id: String, rows: usize, cols: usize, deviation: f32| {
            Case::new(id, move |trial| {
                let (gate, up) = (trial.tensor(rows, cols, deviation)?, trial.tensor(rows, cols, 1.0)?);
                trial.check::<Self>(SiluAndMulArgs::new(&gate, &up))
            })
        };
        let plain = |(rows, cols)| case(format!("{rows}x{cols}"), rows, cols, 2.0);
        let mut cases = Vec::from(TILE_EDGES.map(plain));
        // `exp` overflows f32 past 88.
        cases.push(case("saturated".into(), 2, 64, 100.0));
        cases.extend([(1, 1536), (70, 1536), (2, 14336)].map(plain).map(Case::real_shape));
        cases.push(plain(MLP_PREFILL).real_shape().large());
        cases
    }
}

crate::register_op!(SiluAndMul);
