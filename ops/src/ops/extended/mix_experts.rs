use super::route_experts::{check_ids, random_ids, read_ids};
use crate::conformance::{Case, Tolerance};
use crate::ops::{check_vector, sigmoid};
use crate::{DType, Error, Feature, Host, HostTensor, Op, Result, Shape, Tensor, TensorSpec, Weight};

/// Sums the outputs of each token's experts into `[tokens, features]`, each times its probability: the softmax of the
/// token's logits, taken over all experts or over the chosen ones alone.
pub struct MixExperts;

impl MixExperts {
    /// A call sets [`sigmoid`](MixExpertsArgs::sigmoid).
    pub const SIGMOID: Feature = Feature::new("sigmoid");
    /// A call has [`scales`](MixExpertsArgs::scales).
    pub const SCALES: Feature = Feature::new("scales");
}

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
    /// Whether a probability is the sigmoid of its own logit, in place of a softmax. With `normalise` it is then
    /// divided by the sum of the chosen ones plus [`Self::EPSILON`].
    pub sigmoid: bool,
    /// `[1, experts]`, in the role [`WeightRole::Vector`](crate::WeightRole::Vector): what each expert's probability is
    /// multiplied by in the end.
    pub scales: Option<&'a Weight>,
}

impl<'a> MixExpertsArgs<'a> {
    /// What keeps a sum of sigmoids above zero.
    pub const EPSILON: f32 = 1e-20;

    /// The mixture of `outputs`, which came from the experts that `ids` names.
    pub fn new(outputs: &'a Tensor, logits: &'a Tensor, ids: &'a Tensor, normalise: bool) -> Self {
        Self { outputs, logits, ids, normalise, sigmoid: false, scales: None }
    }

    /// Says whether the probabilities are sigmoids.
    pub fn with_sigmoid(self, sigmoid: bool) -> Self {
        Self { sigmoid, ..self }
    }

    /// Multiplies each expert's probability by its own scale.
    pub fn with_scales(self, scales: Option<&'a Weight>) -> Self {
        Self { scales, ..self }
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
    crate::exportable!(MixExpertsArgs { outputs, logits, ids, normalise; sigmoid, scales });

    #[inline]
    fn validate(args: &MixExpertsArgs<'_>) -> Result<TensorSpec> {
        let (outputs, tokens) = (args.outputs.float_shape("outputs")?, args.logits.float_shape("logits")?.rows());
        let chosen = check_ids(args.ids, tokens)?;
        if outputs.rows() != tokens || !outputs.cols().is_multiple_of(chosen) {
            return Err(Error::shape("outputs", outputs, format!("{tokens} rows of {chosen} equal parts")));
        }
        check_vector("scales", args.scales, args.logits.cols())?;
        Ok(TensorSpec::floats(Shape::new(tokens, args.features())))
    }

    #[inline]
    fn features(args: &Self::Args<'_>) -> impl Iterator<Item = Feature> {
        args.sigmoid.then_some(Self::SIGMOID).into_iter().chain(args.scales.map(|_| Self::SCALES))
    }

    fn reference(args: &MixExpertsArgs<'_>, host: &mut Host<'_>) -> Result<HostTensor> {
        let (outputs, logits) = (host.tensor(args.outputs)?, host.tensor(args.logits)?);
        let (outputs, logits, ids) = (outputs.floats(), logits.floats(), read_ids(host, args.ids, args.logits.cols())?);
        let (features, mut out) = (args.features(), Vec::new());
        let scales = args.scales.map(|scales| host.weight(scales).floats());
        let routes = logits.chunks(args.logits.cols()).zip(ids.chunks(args.ids.cols()));
        for (outputs, (logits, ids)) in outputs.chunks(args.outputs.cols()).zip(routes) {
            let chosen: Vec<_> = ids.iter().map(|&id| logits[id]).collect();
            let rivals = if args.normalise { &chosen } else { logits };
            let probability = |logit: f32| match (args.sigmoid, args.normalise) {
                (false, _) => 1.0 / rivals.iter().map(|&rival| f64::from(rival - logit).exp()).sum::<f64>(),
                (true, false) => sigmoid(logit),
                (true, true) => {
                    sigmoid(logit)
                        / (chosen.iter().copied().map(sigmoid).sum::<f64>() + f64::from(MixExpertsArgs::EPSILON))
                }
            };
            let share = |&id: &usize| probability(logits[id]) * scales.as_ref().map_or(1.0, |it| f64::from(it[id]));
            let mut sums = vec![0.0; features];
            for (output, share) in outputs.chunks(features).zip(ids.iter().map(share)) {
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
        let with = |uses: &[Feature], name: &str, [tokens, experts, chosen, features]: [usize; 4], offset: f32| {
            let (sigmoid, has_scales) = (uses.contains(&Self::SIGMOID), uses.contains(&Self::SCALES));
            Case::new(format!("t{tokens}-{chosen}-of-{experts}-n{features}{name}"), move |trial| {
                let logits = trial.values(tokens * experts, 1.0).iter().map(|value| offset + value).collect();
                let (logits, ids) =
                    (trial.tensor_of(tokens, experts, logits)?, random_ids(trial, tokens, experts, chosen)?);
                let outputs = trial.tensor(tokens, chosen * features, 1.0)?;
                let scales = has_scales.then(|| trial.values(experts, 0.5).iter().map(|value| 2.5 + value).collect());
                let scales = scales.map(|scales| trial.vector_of(DType::BF16, scales)).transpose()?;
                [true, false].into_iter().try_for_each(|normalise| {
                    let args = MixExpertsArgs::new(&outputs, &logits, &ids, normalise);
                    trial.check::<Self>(args.with_sigmoid(sigmoid).with_scales(scales.as_ref()))
                })
            })
        };
        let case = |name, sizes, offset| with(&[], name, sizes, offset);
        let plain = |sizes| case("", sizes, 0.0);
        let mut cases = Vec::from([[1, 1, 1, 1], [31, 5, 1, 33], [33, 33, 3, 31], [2, 8, 8, 32]].map(plain));
        // Past 88 either way, `exp` leaves the range of f32 unless the maximum is subtracted first.
        cases.extend([case("-high-logits", [3, 8, 2, 64], 120.0), case("-low-logits", [3, 8, 2, 64], -120.0)]);
        cases.extend([[1, 8, 2, 4096], [9, 128, 8, 2048]].map(plain).map(Case::real_shape));
        cases.push(plain([512, 8, 2, 8192]).real_shape().large());
        let both = [Self::SIGMOID, Self::SCALES];
        cases.extend([
            with(&[Self::SIGMOID], "-sigmoid", [33, 33, 3, 31], 0.0),
            // Every sigmoid is zero in f32, and so is their sum.
            with(&[Self::SIGMOID], "-sigmoid-low-logits", [3, 8, 2, 64], -200.0),
            with(&[Self::SCALES], "-scales", [33, 33, 3, 31], 0.0),
            // Gemma-4, and DeepSeek-V3.
            with(&[Self::SCALES], "-scales", [9, 128, 8, 2816], 0.0).real_shape(),
            with(&both, "-sigmoid-scales", [3, 256, 8, 7168], 0.0).real_shape(),
            with(&both, "-sigmoid-scales", [64, 256, 8, 7168], 0.0).real_shape().large(),
        ]);
        cases
    }
}

crate::register_op!(MixExperts);
