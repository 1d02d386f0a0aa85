use opsel_ops::extended::{ExpertMatmul, ExpertMatmulArgs, MixExperts, MixExpertsArgs, RouteExperts, RouteExpertsArgs};
use opsel_ops::{Error, Result, Site, Tensor, Weight};

use super::activation::{Activation, Gate};
use crate::layers::all_finite;
use crate::{Linear, Loader, OpCounts, Reduction};

/// Gated MLPs, of which each token passes the few that a router chooses. The choice stays on the device, and the calls
/// are the same whatever it is.
pub struct Mixture {
    name: String,
    router: Linear,
    route: Site<RouteExperts>,
    chosen: usize,
    sigmoid_bias: Option<Weight>,
    groups: Option<(usize, usize)>,
    /// Gate, up and down.
    projections: [(Site<ExpertMatmul>, Vec<Weight>); 3],
    biases: Option<[Weight; 3]>,
    activation: Gate,
    mix: Site<MixExperts>,
    normalise: bool,
    scales: Option<Weight>,
    reduction: Reduction,
}

impl Mixture {
    /// The calls of a block with this activation, whose router has a bias or none.
    pub fn op_counts(activation: Activation, router_bias: bool) -> OpCounts {
        let counts = Linear::op_counts(router_bias).and(activation.op_counts());
        counts.per_pass::<RouteExperts>(1).per_pass::<ExpertMatmul>(3).per_pass::<MixExperts>(1)
    }

    /// A block with sites under `prefix`, from every expert's gate, up and down weights. With `normalise` the
    /// probabilities of a token's `chosen` experts sum to 1. Its activation is SiLU.
    pub fn new(
        loader: &Loader<'_>,
        prefix: &str,
        router: Linear,
        weights: [Vec<Weight>; 3],
        chosen: usize,
        normalise: bool,
    ) -> Result<Self> {
        Self::with_activation(loader, prefix, router, weights, chosen, normalise, Activation::Silu)
    }

    /// The same with any activation.
    pub fn with_activation(
        loader: &Loader<'_>,
        prefix: &str,
        router: Linear,
        [gates, ups, downs]: [Vec<Weight>; 3],
        chosen: usize,
        normalise: bool,
        activation: Activation,
    ) -> Result<Self> {
        let name = |site: &str| format!("{prefix}.{site}");
        require_finite(prefix, router.is_finite())?;
        let projection = |site, weights| loader.site(name(site)).map(|site| (site, weights));
        Ok(Self {
            name: prefix.to_owned(),
            router,
            route: loader.site(name("route"))?,
            chosen,
            sigmoid_bias: None,
            groups: None,
            projections: [
                projection("gate_proj", gates)?,
                projection("up_proj", ups)?,
                projection("down_proj", downs)?,
            ],
            biases: None,
            activation: activation.load(loader, name("activation"))?,
            mix: loader.site(name("mix"))?,
            normalise,
            scales: None,
            reduction: Reduction::default(),
        })
    }

    /// Adds biases to the gate, up and down projections. Each is a vector that holds those of every expert in turn.
    pub fn with_biases(self, biases: [Weight; 3]) -> Self {
        Self { biases: Some(biases), ..self }
    }

    /// Weighs experts by the sigmoid of their logits, and chooses them by that plus `bias`. With `groups`, which is a
    /// number of equal runs of experts and how many of them are kept, only those of the best runs are chosen.
    pub fn with_sigmoid_routing(self, bias: Weight, groups: Option<(usize, usize)>) -> Result<Self> {
        require_finite(&self.name, all_finite(&bias.host().floats()))?;
        Ok(Self { sigmoid_bias: Some(bias), groups, ..self })
    }

    /// Multiplies each expert's share by its entry in this vector.
    pub fn with_scales(self, scales: Weight) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// Says that each rank has only some of every expert's inner features, so that their outputs are summed.
    pub fn summed(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// The block's output for `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.forward_routed_by(x, x)
    }

    /// The output for `x` of the experts that the router chooses for `routed`.
    pub fn forward_routed_by(&self, x: &Tensor, routed: &Tensor) -> Result<Tensor> {
        let (logits, bias) = (self.router.forward(routed)?, self.sigmoid_bias.as_ref());
        let route = RouteExpertsArgs::new(&logits, self.chosen).with_sigmoid_bias(bias).with_groups(self.groups);
        let ids = &self.route.call(route)?;
        let [gate, up, down] = [0, 1, 2].map(|part| {
            let ((site, experts), biases) = (&self.projections[part], self.biases.as_ref().map(|all| &all[part]));
            move |x: &Tensor| site.call(ExpertMatmulArgs::new(x, experts, ids).with_biases(biases))
        });
        let outputs = down(&(self.activation)(&gate(x)?, &up(x)?)?)?;
        let mix = MixExpertsArgs::new(&outputs, &logits, ids, self.normalise);
        self.reduction.forward(self.mix.call(mix.with_sigmoid(bias.is_some()).with_scales(self.scales.as_ref()))?)
    }
}

/// Any other weight carries a NaN to the logits. One of a router would only keep its expert from being chosen.
fn require_finite(mixture: &str, is_finite: bool) -> Result<()> {
    match is_finite {
        true => Ok(()),
        false => Err(Error::input(format!(
            "the router of {mixture} has a weight that is NaN or not finite, so the checkpoint is damaged"
        ))),
    }
}
