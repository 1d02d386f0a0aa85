use opsel_ops::extended::{ClampedSwiglu, ClampedSwigluArgs, Gelu, GeluArgs, GeluForm};
use opsel_ops::{Result, SiluAndMul, SiluAndMulArgs, Tensor};

use crate::{Config, Loader, OpCounts};

/// What a gated MLP makes of its gate and its up projection.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// [`SiluAndMul`].
    Silu,
    /// [`Gelu`] of the gate, times the up projection.
    Gelu(GeluForm),
    /// [`ClampedSwiglu`].
    ClampedSwiglu {
        /// The steepness of its sigmoid.
        alpha: f32,
        /// Where both inputs are clamped.
        limit: f32,
    },
}

pub(super) type Gate = Box<dyn Fn(&Tensor, &Tensor) -> Result<Tensor>>;

impl Activation {
    const KEY: &str = "hidden_act";

    /// What the config's `hidden_act` names. The default is SiLU.
    pub fn parse(config: &Config) -> Result<Self> {
        match config.get::<String>(Self::KEY)?.as_deref() {
            None | Some("silu" | "swish") => Ok(Self::Silu),
            Some("gelu" | "gelu_python") => Ok(Self::Gelu(GeluForm::Exact)),
            Some("gelu_new" | "gelu_fast" | "gelu_accurate" | "gelu_pytorch_tanh" | "gelu_python_tanh") => {
                Ok(Self::Gelu(GeluForm::Tanh))
            }
            Some(_) => Self::refuse(config, "only SiLU and the exact and tanh forms of GELU are supported"),
        }
    }

    pub(crate) fn refuse<T>(config: &Config, supported: &str) -> Result<T> {
        let name = config.get::<String>(Self::KEY)?.unwrap_or_else(|| "silu".to_owned());
        Err(config.error(Self::KEY, format!("is {name:?}, but {supported}")))
    }

    pub(super) fn op_counts(self) -> OpCounts {
        match self {
            Self::Silu => OpCounts::default().per_pass::<SiluAndMul>(1),
            Self::Gelu(_) => OpCounts::default().per_pass::<Gelu>(1),
            Self::ClampedSwiglu { .. } => OpCounts::default().per_pass::<ClampedSwiglu>(1),
        }
    }

    pub(super) fn load(self, loader: &Loader<'_>, name: String) -> Result<Gate> {
        Ok(match self {
            Self::Silu => {
                let site = loader.site::<SiluAndMul>(name)?;
                Box::new(move |gate, up| site.call(SiluAndMulArgs::new(gate, up)))
            }
            Self::Gelu(form) => {
                let site = loader.site::<Gelu>(name)?;
                Box::new(move |gate, up| site.call(GeluArgs::new(gate, form).times(up)))
            }
            Self::ClampedSwiglu { alpha, limit } => {
                let site = loader.site::<ClampedSwiglu>(name)?;
                Box::new(move |gate, up| site.call(ClampedSwigluArgs::new(gate, up, alpha, limit)))
            }
        })
    }
}
