//! One forward pass of the model as a graph of calls, with the sampled rows of each result.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::inspect::TensorId;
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
    /// The sampled rows of its result, or none unless that has floats for each token.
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
        let operands = call.operands()?;
        let inputs = operands.tensors().filter_map(|tensor| producers.get(&tensor).copied()).collect();
        let mut rows = Vec::new();
        if let Some((tensor, result)) = call.result()? {
            producers.insert(tensor, nodes.len());
            if result.dtype().is_float() && result.shape().rows() == self.tokens {
                let (values, width) = (result.floats(), result.shape().cols());
                rows.extend(self.rows.iter().map(|row| values[row * width..][..width].to_vec()));
            }
        }
        let (op, provider, site, arguments) = (call.op(), call.provider(), call.site().to_owned(), call.arguments());
        nodes.push(Node { op, provider, site, arguments, inputs, weights: operands.weights().to_vec(), rows });
        Ok(())
    }
}

/// Runs the oracle's prompt in one pass with logits for every token. The last call is the engine's own argmax.
pub(super) fn record(
    context: &Context,
    checkpoint: &Checkpoint,
    activations: &Activations,
    options: &EngineOptions,
) -> Result<Vec<Node>> {
    let prompt = &activations.prompt_ids;
    let options = options.clone().prefill_chunk(prompt.len());
    let mut engine = Engine::load(context, checkpoint, &options, &[Request::new(prompt.clone(), 1)])?;
    let (tokens, rows) = (prompt.len(), activations.rows.clone());
    let recorder = Rc::new(Recorder { tokens, rows, nodes: RefCell::default(), producers: RefCell::default() });
    context.observe(vec![recorder.clone()])?;
    engine.prompt_logprobs(prompt)?;
    Ok(recorder.nodes.take())
}
