use crate::conformance::{Case, Tolerance, Trial};
use crate::ops::{check_vector, sigmoid};
use crate::{DType, Error, Feature, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec, Weight};

/// The experts that each token goes to: `[tokens, chosen]` ids, which are the columns of its largest logits, from the
/// largest down. Of equal logits the lowest column comes first.
///
/// With a NaN in a row the choice is open, but the ids are still distinct columns.
pub struct RouteExperts;

impl RouteExperts {
    /// A call has a [`sigmoid_bias`](RouteExpertsArgs::sigmoid_bias).
    pub const SIGMOID_BIAS: Feature = Feature::new("sigmoid with a bias");
    /// A call has [`groups`](RouteExpertsArgs::groups).
    pub const GROUPS: Feature = Feature::new("groups");
}

/// The arguments of [`RouteExperts`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RouteExpertsArgs<'a> {
    /// `[tokens, experts]`.
    pub logits: &'a Tensor,
    /// How many experts a token goes to.
    pub chosen: usize,
    /// `[1, experts]`, in the role [`WeightRole::Vector`](crate::WeightRole::Vector). With it, experts are ranked by
    /// `sigmoid(logit) + bias` in place of their logits. That sum is made in `f32` on every device, from the bias as
    /// it is stored: a bias is often much larger than the differences that decide.
    ///
    /// Two sigmoids may differ in their last bits. In the rare row where those decide, the choice is open.
    pub sigmoid_bias: Option<&'a Weight>,
    /// `(groups, kept)`: the experts form so many equal runs of two or more, and only those in the `kept` best runs may
    /// be chosen. A run scores the `f32` sum of its two best ranks, and of equal runs the first is the better.
    pub groups: Option<(usize, usize)>,
}

impl<'a> RouteExpertsArgs<'a> {
    /// The `chosen` best experts of each row of `logits`.
    pub fn new(logits: &'a Tensor, chosen: usize) -> Self {
        Self { logits, chosen, sigmoid_bias: None, groups: None }
    }

    /// Ranks the experts by `sigmoid(logit) + bias`.
    pub fn with_sigmoid_bias(self, sigmoid_bias: Option<&'a Weight>) -> Self {
        Self { sigmoid_bias, ..self }
    }

    /// Limits the choice to the `kept` best of `(groups, kept)` runs of experts.
    pub fn with_groups(self, groups: Option<(usize, usize)>) -> Self {
        Self { groups, ..self }
    }
}

impl Op for RouteExperts {
    const NAME: &'static str = "RouteExperts";
    type Args<'a> = RouteExpertsArgs<'a>;
    type Output = Tensor;
    crate::exportable!(RouteExpertsArgs { logits, chosen; sigmoid_bias, groups });

    #[inline]
    fn validate(args: &RouteExpertsArgs<'_>) -> Result<TensorSpec> {
        let logits = args.logits.float_shape("logits")?;
        let (experts, mut eligible) = (logits.cols(), logits.cols());
        check_vector("sigmoid_bias", args.sigmoid_bias, experts)?;
        if let Some((groups, kept)) = args.groups {
            if !experts.is_multiple_of(groups) || experts / groups < 2 || !(1..=groups).contains(&kept) {
                let expected = "expected equal groups of 2 or more, with 1 to all of them kept";
                return Err(Error::input(format!(
                    "{experts} experts are in {groups} groups with {kept} kept, {expected}"
                )));
            }
            eligible = experts / groups * kept;
        }
        if !(1..=eligible).contains(&args.chosen) {
            return Err(Error::input(format!("`chosen` is {}, expected 1 to {eligible}", args.chosen)));
        }
        Ok(TensorSpec::ids(Shape::new(logits.rows(), args.chosen)))
    }

    #[inline]
    fn features(args: &Self::Args<'_>) -> impl Iterator<Item = Feature> {
        args.sigmoid_bias.map(|_| Self::SIGMOID_BIAS).into_iter().chain(args.groups.map(|_| Self::GROUPS))
    }

    fn reference(args: &RouteExpertsArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (bias, mut ids) = (args.sigmoid_bias.map(|bias| host.weight(bias).floats()), Vec::new());
        for (index, row) in host.tensor(args.logits)?.floats().chunks(args.logits.cols()).enumerate() {
            let ranks = ranks(row, bias.as_deref());
            let (mut order, mut is_close) = (descending(&ranks), false);
            if let Some((groups, kept)) = args.groups {
                let scores = group_scores(&ranks, groups);
                let best = descending(&scores);
                order.retain(|id| best[..kept].contains(&(id / (row.len() / groups))));
                is_close = has_near_tie(&scores, &best[kept - 1..], 1);
            }
            if bias.is_some() && (is_close || has_near_tie(&ranks, &order, args.chosen)) {
                host.open_rows.push(index);
            }
            ids.extend(order[..args.chosen].iter().map(|&id| id as u32));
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
        cases.push(plain([512, 512, 10]).real_shape().large());
        cases.extend([
            featured([1, 2, 1], true, None),
            featured([33, 33, 3], true, None),
            featured([33, 24, 3], false, Some((4, 2))),
            featured([31, 8, 2], true, Some((4, 1))),
            // Kimi-K2, and DeepSeek-V3.
            featured([9, 384, 8], true, None).real_shape(),
            featured([1, 256, 8], true, Some((8, 4))).real_shape(),
            featured([512, 256, 8], true, Some((8, 4))).real_shape().large(),
        ]);
        cases
    }
}

/// What the experts of one token are ranked by.
fn ranks(logits: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
    let rank = |(id, &logit): (usize, &f32)| bias.map_or(logit, |bias| sigmoid(logit) as f32 + bias[id]);
    logits.iter().enumerate().map(rank).collect()
}

/// The indices of `values`, from the largest value down.
fn descending(values: &[f32]) -> Vec<usize> {
    // Adding zero makes the two zeros equal.
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| (values[b] + 0.0).total_cmp(&(values[a] + 0.0)));
    order
}

/// Whether any of the first `count` values in this `order` is within a few roundings of the next.
fn has_near_tie(values: &[f32], order: &[usize], count: usize) -> bool {
    let are_close = |higher: f32, lower: f32| higher - lower <= 4.0 * f32::EPSILON * higher.abs().max(1.0);
    order.windows(2).take(count).any(|two| are_close(values[two[0]], values[two[1]]))
}

fn group_scores(ranks: &[f32], groups: usize) -> Vec<f32> {
    ranks.chunks(ranks.len() / groups).map(|run| descending(run)[..2].iter().map(|&at| run[at]).sum()).collect()
}

/// A case with features. Its ranks are negative, so an expert that is masked with a zero would win.
fn featured([tokens, experts, chosen]: [usize; 3], has_bias: bool, groups: Option<(usize, usize)>) -> Case {
    let bias_name = if has_bias { "-sigmoid-bias" } else { "" };
    let groups_name = groups.map_or(String::new(), |(groups, kept)| format!("-{kept}-of-{groups}-groups"));
    Case::new(format!("t{tokens}-{chosen}-of-{experts}{bias_name}{groups_name}"), move |trial| {
        let bias: Option<Vec<_>> = has_bias.then(|| trial.values(experts, 0.2).iter().map(|bias| bias - 2.0).collect());
        let offset = if has_bias { 0.0 } else { -4.0 };
        let logits = trial.values(tokens * experts, 1.5).iter().map(|logit| logit + offset).collect();
        let logits = trial.tensor_of(tokens, experts, logits)?;
        let bias = bias.map(|bias| trial.vector_of(DType::F32, bias)).transpose()?;
        let args = RouteExpertsArgs::new(&logits, chosen).with_sigmoid_bias(bias.as_ref()).with_groups(groups);
        trial.check::<RouteExperts>(args)
    })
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
