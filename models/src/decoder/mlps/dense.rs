use opsel_ops::Result;
use opsel_ops::extended::GeluForm;

use crate::OpCounts;
use crate::blocks::{GatedMlp, GeluMlp};
use crate::decoder::{Branch, Forward, Needs, Scope, Up};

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

    fn load(&self, scope: &Scope<'_>) -> Result<Forward> {
        let inner = self.inner;
        let read = |module, outputs| scope.projection(module, scope.hidden_size(), outputs, self.bias);
        let (gate, up) = match self.up {
            Up::Gated([gate, up]) => (Some(read(gate, inner)?), read(up, inner)?),
            Up::Stacked(module) => read(module, 2 * inner)?.split([inner; 2]).map(|[gate, up]| (Some(gate), up))?,
            Up::Plain(module) => (None, read(module, inner)?),
        };
        let gate = gate.map(|gate| scope.linear_of("gate_proj", &gate)).transpose()?;
        let (up, down) = (scope.linear_of("up_proj", &up)?, scope.output("down_proj", self.down, inner, self.bias)?);
        if let Some(form) = self.gelu {
            let mlp = GeluMlp::new(gate, up, scope.site("activation")?, form, down)?;
            return Ok(Box::new(move |x, _| mlp.forward(x)));
        }
        let gate = gate.ok_or_else(|| scope.error("has no gate, and so supports only GELU"))?;
        let mlp = GatedMlp::new(gate, up, scope.site("activation")?, down)?;
        Ok(Box::new(move |x, _| mlp.forward(x)))
    }
}
