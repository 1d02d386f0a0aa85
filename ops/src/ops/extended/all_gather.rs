use crate::conformance::{Case, Tolerance};
use crate::ops::{PREFILL_TOKENS, TILE_EDGES, WIDEST_HIDDEN};
use crate::{Cost, Error, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec};

/// The `x` of all [ranks](crate::Ranks) side by side, in their order, on every rank.
pub struct AllGather;

/// The arguments of [`AllGather`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AllGatherArgs<'a> {
    /// `[tokens, features]`, with as many tokens on every rank.
    pub x: &'a Tensor,
    /// The features of each rank's `x`.
    pub widths: &'a [u32],
}

impl<'a> AllGatherArgs<'a> {
    /// Every rank's `x`, of these widths.
    pub fn new(x: &'a Tensor, widths: &'a [u32]) -> Self {
        Self { x, widths }
    }

    /// The output's shape.
    pub fn shape(&self) -> Shape {
        Shape::new(self.x.rows(), self.widths.iter().map(|&width| width as usize).sum())
    }

    /// The output, from the values of each rank.
    pub fn side_by_side(&self, parts: &[Vec<f32>]) -> Result<HostTensor> {
        let (rows, widths) = (self.x.rows(), || self.widths.iter().map(|&width| width as usize));
        if !parts.iter().map(Vec::len).eq(widths().map(|width| rows * width)) {
            return Err(Error::device(format!(
                "the ranks did not send {rows} rows of {:?}: one is at another call",
                self.widths
            )));
        }
        let row = |row: usize| parts.iter().zip(widths()).flat_map(move |(part, width)| &part[row * width..][..width]);
        HostTensor::from_f32(self.shape(), (0..rows).flat_map(row).copied().collect())
    }
}

impl Op for AllGather {
    const NAME: &'static str = "AllGather";
    type Args<'a> = AllGatherArgs<'a>;
    type Output = Tensor;

    #[inline]
    fn validate(args: &AllGatherArgs<'_>) -> Result<TensorSpec> {
        let x = args.x.float_shape("x")?;
        if !args.widths.iter().any(|&width| width as usize == x.cols()) {
            return Err(Error::shape("x", x, format!("rows of one of the widths {:?}", args.widths)));
        }
        Ok(TensorSpec::floats(args.shape()))
    }

    fn reference(args: &AllGatherArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        args.side_by_side(&host.tensor_of_each_rank(args.x)?)
    }

    fn cost(args: &AllGatherArgs<'_>, _: &mut Host<'_>) -> Result<Cost> {
        Ok(Cost::reading(&[args.x]))
    }

    fn tolerance(_: &AllGatherArgs<'_>) -> Tolerance {
        Tolerance::EXACT
    }

    fn cases() -> Vec<Case> {
        // Each rank is `step` wider than the one before it.
        let case = |(rows, cols): (usize, usize), step: usize| {
            Case::new(format!("{rows}x{cols}-plus-{step}"), move |trial| {
                let (x, widths) = trial.across_ranks(rows, |rank| cols + rank * step)?;
                trial.check::<Self>(AllGatherArgs::new(&x, &widths))
            })
        };
        let mut cases = Vec::from(TILE_EDGES.map(|shape| case(shape, 1)));
        cases.extend([case((1, 2048), 0), case((70, 384), 128)].map(Case::real_shape));
        cases.push(case((PREFILL_TOKENS, WIDEST_HIDDEN / 2), 0).real_shape().large());
        cases
    }
}

crate::register_op!(AllGather);
