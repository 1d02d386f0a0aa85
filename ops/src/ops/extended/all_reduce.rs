use crate::conformance::{Case, Tolerance};
use crate::ops::{PREFILL, TILE_EDGES};
use crate::{Cost, Error, Host, HostTensor, Op, Result, Tensor, TensorSpec};

/// The sum of `x` over all [ranks](crate::Ranks), element by element. Every rank must get the same bits, or their routers
/// could choose different experts.
pub struct AllReduce;

/// The arguments of [`AllReduce`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AllReduceArgs<'a> {
    /// `[tokens, features]`, of one shape on every rank.
    pub x: &'a Tensor,
}

impl<'a> AllReduceArgs<'a> {
    /// The sum of every rank's `x`.
    pub fn new(x: &'a Tensor) -> Self {
        Self { x }
    }
}

impl Op for AllReduce {
    const NAME: &'static str = "AllReduce";
    type Args<'a> = AllReduceArgs<'a>;
    type Output = Tensor;

    #[inline]
    fn validate(args: &AllReduceArgs<'_>) -> Result<TensorSpec> {
        args.x.float_shape("x").map(TensorSpec::floats)
    }

    fn reference(args: &AllReduceArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (parts, shape) = (host.tensor_of_each_rank(args.x)?, args.x.shape());
        if let Some(rank) = parts.iter().position(|part| part.len() != shape.elements()) {
            return Err(Error::device(format!("rank {rank} sent no {shape}: it is at another call")));
        }
        let sum = |at: usize| parts.iter().map(|part| f64::from(part[at])).sum::<f64>() as f32;
        HostTensor::from_f32(shape, (0..shape.elements()).map(sum).collect())
    }

    fn cost(args: &AllReduceArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::reading(&[args.x]))
    }

    fn tolerance(_: &AllReduceArgs<'_>) -> Tolerance {
        Tolerance::ELEMENTWISE
    }

    fn cases() -> Vec<Case> {
        let case = |(rows, cols): (usize, usize)| {
            Case::new(format!("{rows}x{cols}"), move |trial| {
                let (x, _) = trial.across_ranks(rows, |_| cols)?;
                trial.check::<Self>(AllReduceArgs::new(&x))
            })
        };
        // A lone element is its row's scale, which terms that cancel would make tiny.
        let mut cases = Vec::from_iter(TILE_EDGES.into_iter().skip(1).map(case));
        cases.extend([(1, 4096), (71, 577)].map(case).map(Case::real_shape));
        cases.push(case(PREFILL).real_shape().large());
        cases
    }
}

crate::register_op!(AllReduce);
