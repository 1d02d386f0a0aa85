use crate::conformance::{Case, Tolerance, Trial};
use crate::{DType, Error, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec};

/// The experts that each token goes to: `[tokens, chosen]` ids, which are the columns of its largest logits, from the
/// largest down. Of equal logits the lowest column comes first.
///
/// With a NaN in a row the choice is open, but the ids are still distinct columns.
pub struct RouteExperts;

/// The arguments of [`RouteExperts`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RouteExpertsArgs<'a> {
    /// `[tokens, experts]`.
    pub logits: &'a Tensor,
    /// How many experts a token goes to.
    pub chosen: usize,
}

impl<'a> RouteExpertsArgs<'a> {
    /// The `chosen` best experts of each row of `logits`.
    pub fn new(logits: &'a Tensor, chosen: usize) -> Self {
        Self { logits, chosen }
    }
}

impl Op for RouteExperts {
    const NAME: &'static str = "RouteExperts";
    type Args<'a> = RouteExpertsArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RouteExpertsArgs { logits, chosen });

    #[inline]
    fn validate(args: &RouteExpertsArgs<'_>) -> Result<TensorSpec> {
        let logits = args.logits.float_shape("logits")?;
        if !(1..=logits.cols()).contains(&args.chosen) {
            return Err(Error::input(format!("`chosen` is {}, expected 1 to {}", args.chosen, logits.cols())));
        }
        Ok(TensorSpec::ids(Shape::new(logits.rows(), args.chosen)))
    }

    fn reference(args: &RouteExpertsArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let mut ids = Vec::new();
        for row in host.tensor(args.logits)?.floats().chunks(args.logits.cols()) {
            // Adding zero makes the two zeros equal.
            let (mut order, logit) = (Vec::from_iter(0..row.len() as u32), |id: u32| row[id as usize] + 0.0);
            order.sort_by(|&a, &b| logit(b).total_cmp(&logit(a)));
            ids.extend(&order[..args.chosen]);
        }
        HostTensor::from_u32(Shape::new(args.logits.rows(), args.chosen), ids)
    }

    fn tolerance(_: &RouteExpertsArgs<'_>) -> Tolerance {
        Tolerance::EXACT
    }

    fn cases() -> Vec<Case> {
        // Every logit is negative, so zeros in a tile's padding would win.
        let case = |name: &str, [tokens, experts, chosen]: [usize; 3], logit: fn(f32) -> f32| {
            Case::new(format!("t{tokens}-{chosen}-of-{experts}{name}"), move |trial| {
                let logits = trial.values(tokens * experts, 1.0).into_iter().map(|value| logit(value) - 4.0).collect();
                let logits = trial.tensor_of(tokens, experts, logits)?;
                trial.check::<Self>(RouteExpertsArgs::new(&logits, chosen))
            })
        };
        let plain = |sizes| case("", sizes, |value| value);
        let mut cases = Vec::from([[1, 1, 1], [31, 5, 1], [33, 33, 3], [2, 8, 8], [3, 300, 4]].map(plain));
        cases.extend([case("-ties", [9, 40, 6], f32::round), case("-all-equal", [2, 8, 2], |_| 0.0)]);
        cases.extend([[1, 8, 2], [70, 8, 2], [1, 128, 8], [33, 128, 8]].map(plain).map(Case::real_shape));
        cases
    }
}

crate::register_op!(RouteExperts);

/// Checks that `ids` holds ids, with a row for each token, and returns how many experts each token goes to.
#[inline]
pub(super) fn check_ids(ids: &Tensor, tokens: usize) -> Result<usize> {
    if ids.dtype() != DType::U32 || ids.rows() != tokens {
        return Err(Error::shape("ids", ids.shape(), format!("{tokens} rows of ids")));
    }
    Ok(ids.cols())
}

/// The values of `ids`. They live on the device, so no validation has seen them.
pub(super) fn read_ids(host: &mut Host<'_>, ids: &Tensor, experts: usize) -> Result<Vec<usize>> {
    let in_range = |id: u32| match id as usize {
        id if id < experts => Ok(id),
        id => Err(Error::input(format!("`ids` names expert {id}, but there are {experts}"))),
    };
    host.tensor(ids)?.ids()?.into_iter().map(in_range).collect()
}

/// Distinct experts for each token of a case, in no order.
pub(super) fn random_ids(trial: &mut Trial<'_>, tokens: usize, experts: usize, chosen: usize) -> Result<Tensor> {
    let mut ids = Vec::new();
    for _ in 0..tokens {
        let mut left = Vec::from_iter(0..experts as u32);
        ids.extend((0..chosen).map(|_| left.swap_remove(trial.below(left.len()))));
    }
    trial.ids_of(tokens, chosen, ids)
}
