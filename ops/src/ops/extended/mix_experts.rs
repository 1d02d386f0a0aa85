use super::route_experts::{check_ids, random_ids, read_ids};
use crate::conformance::{Case, Tolerance};
use crate::{Error, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec};

/// Sums the outputs of each token's experts into `[tokens, features]`, each times its probability: the softmax of the
/// token's logits, taken over all experts or over the chosen ones alone.
pub struct MixExperts;

/// The arguments of [`MixExperts`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MixExpertsArgs<'a> {
    /// `[tokens, chosen * features]`, in the order of the ids.
    pub outputs: &'a Tensor,
    /// `[tokens, experts]`.
    pub logits: &'a Tensor,
    /// `[tokens, chosen]`, from [`RouteExperts`](super::RouteExperts).
    pub ids: &'a Tensor,
    /// Whether the softmax is over the chosen experts alone, so that their probabilities sum to 1.
    pub normalise: bool,
}

impl<'a> MixExpertsArgs<'a> {
    /// The mixture of `outputs`, which came from the experts that `ids` names.
    pub fn new(outputs: &'a Tensor, logits: &'a Tensor, ids: &'a Tensor, normalise: bool) -> Self {
        Self { outputs, logits, ids, normalise }
    }

    /// The length of one expert's output.
    #[inline]
    pub fn features(&self) -> usize {
        self.outputs.cols() / self.ids.cols()
    }
}

impl Op for MixExperts {
    const NAME: &'static str = "MixExperts";
    type Args<'a> = MixExpertsArgs<'a>;
    type Output = Tensor;
    crate::exportable!(MixExpertsArgs { outputs, logits, ids, normalise });

    #[inline]
    fn validate(args: &MixExpertsArgs<'_>) -> Result<TensorSpec> {
        let (outputs, tokens) = (args.outputs.float_shape("outputs")?, args.logits.float_shape("logits")?.rows());
        let chosen = check_ids(args.ids, tokens)?;
        if outputs.rows() != tokens || !outputs.cols().is_multiple_of(chosen) {
            return Err(Error::shape("outputs", outputs, format!("{tokens} rows of {chosen} equal parts")));
        }
        Ok(TensorSpec::floats(Shape::new(tokens, args.features())))
    }

    fn reference(args: &MixExpertsArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (outputs, logits) = (host.tensor(args.outputs)?, host.tensor(args.logits)?);
        let (outputs, logits, ids) = (outputs.floats(), logits.floats(), read_ids(host, args.ids, args.logits.cols())?);
        let (features, mut out) = (args.features(), Vec::new());
        let routes = logits.chunks(args.logits.cols()).zip(ids.chunks(args.ids.cols()));
        for (outputs, (logits, ids)) in outputs.chunks(args.outputs.cols()).zip(routes) {
            let chosen: Vec<_> = ids.iter().map(|&id| logits[id]).collect();
            let rivals = if args.normalise { &chosen } else { logits };
            let share = |logit: f32| 1.0 / rivals.iter().map(|&rival| f64::from(rival - logit).exp()).sum::<f64>();
            let mut sums = vec![0.0; features];
            for (output, share) in outputs.chunks(features).zip(chosen.iter().copied().map(share)) {
                sums.iter_mut().zip(output).for_each(|(sum, &value)| *sum += share * f64::from(value));
            }
            out.extend(sums.into_iter().map(|sum| sum as f32));
        }
        HostTensor::from_f32(Shape::new(args.outputs.rows(), features), out)
    }

    fn tolerance(_: &MixExpertsArgs<'_>) -> Tolerance {
        Tolerance::ACCUMULATION
    }

    fn cases() -> Vec<Case> {
        let case = |name: &str, [tokens, experts, chosen, features]: [usize; 4], offset: f32| {
            Case::new(format!("t{tokens}-{chosen}-of-{experts}-n{features}{name}"), move |trial| {
                let logits = trial.values(tokens * experts, 1.0).iter().map(|value| offset + value).collect();
                let (logits, ids) =
                    (trial.tensor_of(tokens, experts, logits)?, random_ids(trial, tokens, experts, chosen)?);
                let outputs = trial.tensor(tokens, chosen * features, 1.0)?;
                let check = |normalise| trial.check::<Self>(MixExpertsArgs::new(&outputs, &logits, &ids, normalise));
                [true, false].into_iter().try_for_each(check)
            })
        };
        let plain = |sizes| case("", sizes, 0.0);
        let mut cases = Vec::from([[1, 1, 1, 1], [31, 5, 1, 33], [33, 33, 3, 31], [2, 8, 8, 32]].map(plain));
        // Past 88 either way, `exp` leaves the range of f32 unless the maximum is subtracted first.
        cases.extend([case("-high-logits", [3, 8, 2, 64], 120.0), case("-low-logits", [3, 8, 2, 64], -120.0)]);
        cases.extend([[1, 8, 2, 4096], [9, 128, 8, 2048]].map(plain).map(Case::real_shape));
        cases
    }
}

crate::register_op!(MixExperts);
