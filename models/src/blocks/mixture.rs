use opsel_ops::extended::{ExpertMatmul, ExpertMatmulArgs, MixExperts, MixExpertsArgs, RouteExperts, RouteExpertsArgs};
use opsel_ops::{Result, SiluAndMul, SiluAndMulArgs, Site, Tensor, Weight};

use crate::{Linear, Loader};

/// Gated MLPs, of which each token passes the few that a router chooses. The choice stays on the device, and the calls
/// are the same whatever it is: the router's, one [`RouteExperts`], three [`ExpertMatmul`], one [`SiluAndMul`] and one
/// [`MixExperts`].
pub struct Mixture {
    router: Linear,
    route: Site<RouteExperts>,
    chosen: usize,
    /// Gate, up and down.
    projections: [(Site<ExpertMatmul>, Vec<Weight>); 3],
    activation: Site<SiluAndMul>,
    mix: Site<MixExperts>,
    normalise: bool,
}

impl Mixture {
    /// A block with sites under `prefix`, from every expert's gate, up and down weights. With `normalise` the
    /// probabilities of a token's `chosen` experts sum to 1.
    pub fn new(
        loader: &Loader<'_>,
        prefix: &str,
        router: Linear,
        [gates, ups, downs]: [Vec<Weight>; 3],
        chosen: usize,
        normalise: bool,
    ) -> Result<Self> {
        let name = |site: &str| format!("{prefix}.{site}");
        let projection = |site, weights| loader.site(name(site)).map(|site| (site, weights));
        Ok(Self {
            router,
            route: loader.site(name("route"))?,
            chosen,
            projections: [
                projection("gate_proj", gates)?,
                projection("up_proj", ups)?,
                projection("down_proj", downs)?,
            ],
            activation: loader.site(name("activation"))?,
            mix: loader.site(name("mix"))?,
            normalise,
        })
    }

    /// The block's output for `x`.
    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let logits = self.router.forward(x)?;
        let ids = self.route.call(RouteExpertsArgs::new(&logits, self.chosen))?;
        let [gate, up, down] = self.projections.each_ref().map(|(site, experts)| {
            let ids = &ids;
            move |x: &Tensor| site.call(ExpertMatmulArgs::new(x, experts, ids))
        });
        let outputs = down(&self.activation.call(SiluAndMulArgs::new(&gate(x)?, &up(x)?))?)?;
        self.mix.call(MixExpertsArgs::new(&outputs, &logits, &ids, self.normalise))
    }
}
