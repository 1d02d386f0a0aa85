//! The forms in which a mixture's experts are stored. A `part` is 0 for their gates, 1 for their up projections and 2
//! for their down projections.

use std::ops::Range;

use opsel_ops::{Result, Shape, Weight, WeightRole};

use super::Sparse;
use crate::Stored;
use crate::decoder::Scope;

const DOWN: usize = 2;

/// Where one part of all experts is.
enum Form {
    /// In a tensor of `transformers` 5, which for gates and up projections holds both.
    Fused(String),
    /// In a module of MLX, which stacks that part alone.
    Stacked(String),
    /// In a module for each expert.
    Apart,
}

fn form(scope: &Scope<'_>, part: usize) -> Form {
    let has = |module: &str| scope.loader().has_matrix(&scope.module(module));
    if has("experts.gate_up_proj") {
        return Form::Fused(scope.module(if part == DOWN { "experts.down_proj" } else { "experts.gate_up_proj" }));
    }
    let name = ["gate_proj", "up_proj", "down_proj"][part];
    let stacks = ["switch_mlp", "experts.switch_glu", "experts"].map(|stack| format!("{stack}.{name}"));
    stacks.iter().find(|module| has(module)).map_or(Form::Apart, |module| Form::Stacked(scope.module(module)))
}

impl Sparse {
    /// `[outputs, inputs]`.
    fn shape(&self, scope: &Scope<'_>, part: usize) -> Shape {
        let hidden = scope.hidden_size();
        if part == DOWN { Shape::new(hidden, self.inner) } else { Shape::new(self.inner, hidden) }
    }

    fn apart(&self, scope: &Scope<'_>, expert: usize, part: usize) -> String {
        scope.module(&format!("experts.{expert}.{}", self.layout.projections[part]))
    }

    /// The outputs of one expert in a fused tensor, and those of them that are this part's.
    fn fused_outputs(&self, shape: Shape, part: usize) -> (usize, impl Iterator<Item = usize> + Clone + use<>) {
        let outputs = shape.rows();
        let (all, first, step) = match part {
            DOWN => (outputs, 0, 1),
            _ if self.interleaved => (2 * outputs, part, 2),
            _ => (2 * outputs, part * outputs, 1),
        };
        (all, (first..).step_by(step).take(outputs))
    }
}

/// This rank's share of each expert's inner features.
pub(super) fn own_features(mixture: &Sparse, scope: &Scope<'_>) -> Result<Range<usize>> {
    if !scope.loader().share().is_split() {
        return Ok(0..mixture.inner);
    }
    let grains = for_each_expert(mixture, scope, DOWN, |down| Ok(down.grain()))?;
    scope.own_features(mixture.inner, grains.into_iter().max().unwrap_or(1))
}

/// That part's matrix for each expert, cut to the inner features that are this rank's `own`.
pub(super) fn weights(mixture: &Sparse, scope: &Scope<'_>, part: usize, own: &Range<usize>) -> Result<Vec<Weight>> {
    for_each_expert(mixture, scope, part, |matrix| {
        let own = if part == DOWN { matrix.own_columns(own.clone()) } else { matrix.rows(own.clone()) };
        scope.loader().weight(&own?, WeightRole::Matmul)
    })
}

fn for_each_expert<T>(
    mixture: &Sparse,
    scope: &Scope<'_>,
    part: usize,
    take: impl Fn(Stored) -> Result<T>,
) -> Result<Vec<T>> {
    let (loader, experts, shape) = (scope.loader(), mixture.experts, mixture.shape(scope, part));
    let each = |matrix: &dyn Fn(usize) -> Result<Stored>| (0..experts).map(|expert| take(matrix(expert)?)).collect();
    let nth = |stack: &Stored, expert: usize, rows: usize| stack.rows(expert * rows..(expert + 1) * rows);
    match form(scope, part) {
        Form::Apart => each(&|expert| loader.stored_matrix(&mixture.apart(scope, expert, part), shape)),
        Form::Stacked(module) => {
            let stack = loader.stored_matrices(&module, experts, shape)?;
            each(&|expert| nth(&stack, expert, shape.rows()))
        }
        Form::Fused(tensor) => {
            let ((all, own), inputs) = (mixture.fused_outputs(shape, part), shape.cols());
            if mixture.interleaved && loader.has_tensor(&tensor) {
                let stack = loader.stored(&tensor, &[experts, inputs, all])?;
                return each(&|expert| nth(&stack, expert, inputs)?.transposed()?.pick_rows(own.clone()));
            }
            let stack = loader.stored_matrices(&tensor, experts, Shape::new(all, inputs))?;
            each(&|expert| nth(&stack, expert, all)?.pick_rows(own.clone()))
        }
    }
}

/// That part's biases, of every expert in turn, as one vector.
pub(super) fn biases(mixture: &Sparse, scope: &Scope<'_>, part: usize, own: &Range<usize>) -> Result<Weight> {
    let (loader, experts, shape) = (scope.loader(), mixture.experts, mixture.shape(scope, part));
    let by_expert = match form(scope, part) {
        Form::Apart => {
            let bias = |expert| loader.stored(&format!("{}.bias", mixture.apart(scope, expert, part)), &[shape.rows()]);
            Stored::join(&(0..experts).map(bias).collect::<Result<Vec<_>>>()?)?
        }
        Form::Stacked(module) => loader.stored(&format!("{module}.bias"), &[experts, shape.rows()])?,
        Form::Fused(tensor) => {
            let (all, own) = mixture.fused_outputs(shape, part);
            loader.stored(&format!("{tensor}_bias"), &[experts, all])?.transposed()?.pick_rows(own)?.transposed()?
        }
    };
    let by_expert = match part {
        DOWN if loader.share().is_first() => by_expert,
        // The ranks' outputs are summed, and so must hold the bias only once.
        DOWN => by_expert.scaled(0.0, 0.0)?,
        _ => by_expert.columns(own.clone())?,
    };
    loader.weight(&by_expert.reshaped(Shape::new(1, by_expert.shape().elements()))?, WeightRole::Vector)
}
