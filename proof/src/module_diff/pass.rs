//! One forward pass of the model as a graph of calls, with the sampled rows of each result.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::unstable::{InspectCall, InspectContext, TensorId};
use opsel_ops::{CallEvent, Context, HostWeight, Observer, Result};

use super::Activations;

/// A call. Its place in the pass is its index.
pub(super) struct Node {
    pub(super) op: &'static str,
    pub(super) provider: &'static str,
    pub(super) site: String,
    pub(super) arguments: String,
    /// The calls whose results it read.
    pub(super) inputs: Vec<usize>,
    pub(super) weights: Vec<HostWeight>,
    /// The sampled rows of those of its results that have floats for each token, side by side.
    pub(super) rows: Vec<Vec<f32>>,
}

impl Node {
    pub(super) fn width(&self) -> usize {
        self.rows.first().map_or(0, Vec::len)
    }

    pub(super) fn has_weights(&self) -> bool {
        !self.weights.is_empty()
    }
}

struct Recorder {
    tokens: usize,
    rows: Vec<usize>,
    nodes: RefCell<Vec<Node>>,
    producers: RefCell<HashMap<TensorId, usize>>,
}

impl Observer for Recorder {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        let (nodes, producers) = (&mut *self.nodes.borrow_mut(), &mut *self.producers.borrow_mut());
        let operands = call.cost()?;
        let inputs = operands.tensors.iter().filter_map(|it| producers.get(&TensorId::of(it)).copied()).collect();
        let mut rows: Vec<Vec<f32>> = Vec::new();
        producers.extend(call.output_ids().map(|tensor| (tensor, nodes.len())));
        for result in call.outputs()?.iter().filter(|it| it.dtype().is_float() && it.shape().rows() == self.tokens) {
            let (values, width) = (result.floats(), result.shape().cols());
            rows.resize(self.rows.len(), Vec::new());
            rows.iter_mut().zip(&self.rows).for_each(|(kept, row)| kept.extend(&values[row * width..][..width]));
        }
        let (op, provider, site, arguments) = (call.op(), call.provider(), call.site().to_owned(), call.arguments());
        nodes.push(Node { op, provider, site, arguments, inputs, weights: operands.weights, rows });
        Ok(())
    }
}

/// Runs the oracle's prompt in one pass with logits for every token. The last call is the engine's own argmax.
///
/// Nothing is fused, so that each module's output shows. Keys and values are not rounded, so that a small mistake does.
pub(super) fn record(
    context: &Context,
    checkpoint: &Checkpoint,
    activations: &Activations,
    options: &EngineOptions,
) -> Result<Vec<Node>> {
    let prompt = &activations.prompt_ids;
    let options = options.clone().prefill_chunk(prompt.len()).f32_kv();
    let work = [Request::new(prompt.clone(), 1)];
    let mut engine = context.without_fusion(|| Engine::load(context, checkpoint, &options, &work))?;
    let (tokens, rows) = (prompt.len(), activations.rows.clone());
    let recorder = Rc::new(Recorder { tokens, rows, nodes: RefCell::default(), producers: RefCell::default() });
    context.observing(vec![recorder.clone()], || engine.prompt_logprobs(prompt))?;
    Ok(recorder.nodes.take())
}
