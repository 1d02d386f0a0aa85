use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, RopeFrequencies, Shape, Tensor, TensorSpec};

/// Builds the table of [`RopeFromCache`](crate::RopeFromCache): `[positions, head_dim]`, where row `p` holds the
/// cosines of position `p` and then its sines, each times the attention factor.
pub struct RopeCosSinCache;

/// The arguments of [`RopeCosSinCache`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RopeCosSinCacheArgs<'a> {
    /// Gives the angles and `head_dim`.
    pub frequencies: &'a RopeFrequencies,
    /// Rows of the table.
    pub positions: usize,
}

impl<'a> RopeCosSinCacheArgs<'a> {
    /// The table for positions `0..positions`.
    pub fn new(frequencies: &'a RopeFrequencies, positions: usize) -> Self {
        Self { frequencies, positions }
    }
}

impl Op for RopeCosSinCache {
    const NAME: &'static str = "RopeCosSinCache";
    type Args<'a> = RopeCosSinCacheArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RopeCosSinCacheArgs { frequencies, positions });

    fn validate(args: &RopeCosSinCacheArgs<'_>) -> Result<TensorSpec> {
        if !(1..=u32::MAX as usize).contains(&args.positions) {
            return Err(Error::input(format!("`positions` is {}, expected 1 to {}", args.positions, u32::MAX)));
        }
        Ok(TensorSpec::floats(Shape::new(args.positions, args.frequencies.head_dim())))
    }

    fn reference(args: &RopeCosSinCacheArgs<'_>, _: &mut Host<'_>) -> Result<HostTensor> {
        let shape = Shape::new(args.positions, args.frequencies.head_dim());
        HostTensor::from_f32(shape, args.frequencies.cos_sin(0..args.positions as u32))
    }

    fn tolerance(args: &RopeCosSinCacheArgs<'_>) -> Tolerance {
        args.frequencies.tolerance(args.positions)
    }

    fn cases() -> Vec<Case> {
        let case = |positions: usize, head_dim: usize, scaled: bool| {
            Case::new(format!("p{positions}-d{head_dim}{}", if scaled { "-scaled" } else { "" }), move |trial| {
                trial.check::<Self>(RopeCosSinCacheArgs::new(&RopeFrequencies::for_case(head_dim, scaled)?, positions))
            })
        };
        vec![
            case(1, 2, false),
            case(31, 24, false),
            case(32, 32, false),
            case(33, 64, true),
            case(131_072, 32, false),
            case(8192, 64, false).real_shape(),
            case(32768, 128, false).real_shape(),
            case(600, 96, true).real_shape(),
            case(32768, 256, false).real_shape().large(),
        ]
    }
}

crate::register_op!(RopeCosSinCache);
