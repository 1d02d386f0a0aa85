use opsel_ops::extended::{Multiply, MultiplyArgs};
use opsel_ops::{Add, AddArgs, Result, Shape, WeightRole};

use super::{Dense, experts};
use crate::blocks::{Activation, Mixture};
use crate::decoder::{Branch, Experts, Forward, Needs, Scope, Up};
use crate::{Config, Linear, OpCounts, Reduction, Stored};

/// A mixture of experts, of which each token passes a few.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sparse {
    /// Where the experts are stored, and whether their probabilities are normalised.
    pub layout: Experts,
    /// How many there are.
    pub experts: usize,
    /// How many of them a token passes.
    pub chosen: usize,
    /// The inner size of each.
    pub inner: usize,
    /// The router, within the layout's module.
    pub router: &'static str,
    /// How the router's logits choose and weigh the experts.
    pub routing: Routing,
    /// Their activation.
    pub activation: Activation,
    /// Whether the router and the experts have biases.
    pub bias: bool,
    /// Whether a stack of all experts is as GPT-OSS stores it: the rows of the gate and of the up projection in turn,
    /// and transposed unless it is packed.
    pub interleaved: bool,
    /// An MLP that every token passes as well.
    pub shared: Option<SharedExpert>,
}

/// How a router's logits choose and weigh experts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Routing {
    /// By their softmax.
    Softmax,
    /// Weighed by their sigmoid, and chosen by that plus the router's `e_score_correction_bias`.
    Sigmoid {
        /// The equal runs that the experts form, and how many of the best runs a token may choose from.
        groups: Option<(usize, usize)>,
        /// What the experts' sum is multiplied by.
        scale: f32,
    },
}

impl Routing {
    /// The sigmoid routing of DeepSeek's `n_group`, `topk_group` and `routed_scaling_factor`, for this mixture.
    pub fn sigmoid(config: &Config, mixture: &Sparse) -> Result<Self> {
        let (groups, kept, experts) = (config.size("n_group")?, config.size("topk_group")?, mixture.experts);
        if !experts.is_multiple_of(groups) || experts / groups < 2 {
            let problem = format!("is {groups}, but the {experts} experts must form equal groups of two or more");
            return Err(config.error("n_group", problem));
        }
        if kept > groups || kept * (experts / groups) < mixture.chosen {
            let problem = format!("is {kept}; expected at most {groups} groups that hold {} experts", mixture.chosen);
            return Err(config.error("topk_group", problem));
        }
        let scale = config.positive("routed_scaling_factor")?.unwrap_or(1.0) as f32;
        Ok(Self::Sigmoid { groups: (kept < groups).then_some((groups, kept)), scale })
    }
}

/// A gated MLP with SiLU beside the experts of a mixture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedExpert {
    module: &'static str,
    mlp: Dense,
    gate: Option<&'static str>,
}

impl SharedExpert {
    /// The MLP of this `module`, within the mixture's. The sigmoid of the one output of `gate` multiplies its result.
    pub fn new(module: &'static str, inner: usize, gate: Option<&'static str>) -> Self {
        let up = Up::Gated(["gate_proj", "up_proj"]);
        Self { module, mlp: Dense { inner, gelu: None, bias: false, up, down: "down_proj" }, gate }
    }

    fn op_counts(&self) -> OpCounts {
        let gate = Linear::op_counts(false).per_pass::<Multiply>(1).times(self.gate.is_some().into());
        self.mlp.op_counts().and(gate).per_pass::<Add>(1)
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let mlp = self.mlp.load(&scope.within("shared", self.module))?;
        let Some(gate) = self.gate else { return Ok(mlp) };
        let (gate, site) = (scope.input(gate, 1, false)?, scope.site::<Multiply>("shared_gate")?);
        Ok(Box::new(move |x, pass| site.call(MultiplyArgs::gated(&mlp(x, pass)?, &gate.forward(x)?))))
    }
}

impl Sparse {
    /// A mixture with SiLU, routed by softmax, of the sizes that [`Experts`] describes.
    pub fn parse(config: &Config, layout: Experts) -> Result<Self> {
        let (experts, chosen) = (config.size("num_local_experts")?, config.size("num_experts_per_tok")?);
        if chosen > experts {
            return Err(config.error("num_experts_per_tok", format!("is {chosen}, but there are {experts} experts")));
        }
        let inner = config.optional_size("moe_intermediate_size")?;
        Ok(Self {
            layout,
            experts,
            chosen,
            inner: inner.map_or_else(|| config.size("intermediate_size"), Ok)?,
            router: "gate",
            routing: Routing::Softmax,
            activation: Activation::Silu,
            bias: false,
            interleaved: false,
            shared: None,
        })
    }

    /// The block of the router and its experts, without the shared one, for a branch that holds it.
    pub fn mixture(&self, scope: &Scope<'_>) -> Result<Mixture> {
        let (loader, scope) = (scope.loader(), self.scope(scope));
        let router = scope.projection(self.router, scope.hidden_size(), self.experts, self.bias)?;
        let router = scope.linear_of("router", &router)?;
        let own = &experts::own_features(self, &scope)?;
        let [gate, up, down] = [0, 1, 2].map(|part| experts::weights(self, &scope, part, own));
        let (prefix, weights, normalise) = (scope.site_prefix(), [gate?, up?, down?], self.layout.normalise);
        let mut mixture =
            Mixture::with_activation(loader, prefix, router, weights, self.chosen, normalise, self.activation)?;
        if self.bias {
            let [gate, up, down] = [0, 1, 2].map(|part| experts::biases(self, &scope, part, own));
            mixture = mixture.with_biases([gate?, up?, down?]);
        }
        if let Routing::Sigmoid { groups, scale } = self.routing {
            let bias = scope.vector(&format!("{}.e_score_correction_bias", self.router), self.experts)?;
            let scales = loader.weight(&Stored::constant(Shape::new(1, self.experts), scale)?, WeightRole::Vector)?;
            mixture = mixture.with_sigmoid_routing(bias, groups)?.with_scales(scales);
        }
        Ok(mixture.summed(loader.reduction(&scope.site_name("sum"), scope.hidden_size())?))
    }

    /// `transformers` can save a mixture under the name `mlp` in every family.
    fn scope<'a>(&self, layer: &Scope<'a>) -> Scope<'a> {
        let is_renamed = layer.loader().has_matrix(&layer.module("mlp.experts.gate_up_proj"));
        layer.within("", if is_renamed { "mlp" } else { self.layout.module })
    }
}

impl Branch for Sparse {
    fn needs(&self) -> Needs {
        let shared = self.shared.as_ref().map(SharedExpert::op_counts).unwrap_or_default();
        Needs::new(Mixture::op_counts(self.activation, self.bias).and(shared))
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        Some(Reduction::op_counts().times(1 + usize::from(self.shared.is_some())))
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let mixture = self.mixture(scope)?;
        let Some(shared) = &self.shared else { return Ok(Box::new(move |x, _| mixture.forward(x))) };
        let (shared, add) = (shared.load(&self.scope(scope))?, scope.site::<Add>("add_shared")?);
        Ok(Box::new(move |x, pass| add.call(AddArgs::new(&mixture.forward(x)?, &shared(x, pass)?))))
    }
}
