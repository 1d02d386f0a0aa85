use opsel_ops::Result;
use opsel_ops::extended::GeluForm;

use crate::blocks::{GatedMlp, GeluMlp};
use crate::decoder::{Branch, Forward, Needs, Scope, Up};
use crate::{OpCounts, Reduction};

/// An MLP that every token passes. [`LayerConfig::dense`](crate::decoder::LayerConfig::dense) gives the family's.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dense {
    /// Its inner size.
    pub inner: usize,
    /// Its activation, or `None` for SiLU, which needs a gate.
    pub gelu: Option<GeluForm>,
    /// Whether its projections have biases.
    pub bias: bool,
    /// The projections in.
    pub up: Up,
    /// The projection out.
    pub down: &'static str,
}

impl Dense {
    /// Its calls, for a branch that holds one.
    pub fn op_counts(&self) -> OpCounts {
        match self.gelu {
            Some(_) => GeluMlp::op_counts(!matches!(self.up, Up::Plain(_)), self.bias),
            None => GatedMlp::op_counts(self.bias),
        }
    }
}

impl Branch for Dense {
    fn needs(&self) -> Needs {
        Needs::new(self.op_counts())
    }

    fn calls_when_split(&self) -> Option<OpCounts> {
        Some(Reduction::op_counts())
    }

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let inner = self.inner;
        let read = |module, outputs| scope.projection(module, scope.hidden_size(), outputs, self.bias);
        let (gate, up) = match self.up {
            Up::Gated([gate, up]) => (Some(read(gate, inner)?), read(up, inner)?),
            Up::Stacked(module) => read(module, 2 * inner)?.split([inner; 2]).map(|[gate, up]| (Some(gate), up))?,
            Up::Plain(module) => (None, read(module, inner)?),
        };
        let down = scope.projection(self.down, inner, scope.hidden_size(), self.bias)?;
        let own = scope.own_features(inner, down.grain())?;
        let gate = gate.map(|gate| scope.linear_of("gate_proj", &gate.outputs(own.clone())?)).transpose()?;
        let (up, down) =
            (scope.linear_of("up_proj", &up.outputs(own.clone())?)?, scope.summed_output("down_proj", &down, own)?);
        if let Some(form) = self.gelu {
            let mlp = GeluMlp::new(gate, up, scope.site("activation")?, form, down)?;
            return Ok(Box::new(move |x, _| mlp.forward(x)));
        }
        let gate = gate.ok_or_else(|| scope.error("has no gate, and so supports only GELU"))?;
        let mlp = GatedMlp::new(gate, up, scope.site("activation")?, down)?;
        Ok(Box::new(move |x, _| mlp.forward(x)))
    }
}
