//! One forward pass of the model as a graph of calls, with the sampled rows of each result.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::unstable::{InspectCall, InspectContext, TensorId};
use opsel_ops::{CallEvent, Context, ContextOptions, Error, HostWeight, Observer, Precision, REFERENCE_DEVICE, Result};

use super::activations::Traced;
use crate::routing::{Choices, NearTie};

/// A call. Its place in the pass is its index.
pub(super) struct Node {
    pub(super) op: &'static str,
    pub(super) provider: &'static str,
    pub(super) site: String,
    pub(super) arguments: String,
    /// The calls whose results it read.
    pub(super) inputs: Vec<usize>,
    /// The calls just before it that only wrote to a cache, which it is taken to read.
    pub(super) writers: Vec<usize>,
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

    /// The calls that its results depend on directly.
    pub(super) fn sources(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().chain(&self.writers).copied()
    }
}

struct Recorder {
    tokens: usize,
    rows: Vec<usize>,
    nodes: RefCell<Vec<Node>>,
    producers: RefCell<HashMap<TensorId, usize>>,
    writers: RefCell<Vec<usize>>,
}

impl Observer for Recorder {
    fn observe(&self, call: &CallEvent<'_>) -> Result<()> {
        let (nodes, producers) = (&mut *self.nodes.borrow_mut(), &mut *self.producers.borrow_mut());
        let (cost, outputs) = (call.cost()?, call.outputs()?);
        let inputs = cost.tensors.iter().filter_map(|it| producers.get(&TensorId::of(it)).copied()).collect();
        producers.extend(call.output_ids().map(|tensor| (tensor, nodes.len())));
        // A call with no result is there for what it stores. Another crate's op need not say that it reads a cache.
        let writers = if outputs.is_empty() { Vec::new() } else { self.writers.take() };
        self.writers.borrow_mut().extend(outputs.is_empty().then_some(nodes.len()));
        let mut rows: Vec<Vec<f32>> = Vec::new();
        for result in outputs.iter().filter(|it| it.dtype().is_float() && it.shape().rows() == self.tokens) {
            let (values, width) = (result.floats(), result.shape().cols());
            rows.resize(self.rows.len(), Vec::new());
            rows.iter_mut().zip(&self.rows).for_each(|(kept, row)| kept.extend(&values[row * width..][..width]));
        }
        let (op, provider, site, arguments) = (call.op(), call.provider(), call.site().to_owned(), call.arguments());
        nodes.push(Node { op, provider, site, arguments, inputs, writers, weights: cost.weights, rows });
        Ok(())
    }
}

/// The oracle's prompt in one pass, with logits for every token.
pub(super) struct Pass {
    /// The last is the engine's own argmax.
    pub(super) nodes: Vec<Node>,
    choices: Rc<Choices>,
}

impl Pass {
    pub(super) fn record(context: &Context, work: &Work<'_>) -> Result<Self> {
        if context.ranks().is_some() {
            return Err(Error::input("the oracle's modules are whole, so compare with them without --tensor-parallel"));
        }
        let choices = Rc::new(Choices::default());
        Ok(Self { nodes: work.run(context, choices.clone())?, choices })
    }

    /// Takes out of every result what is due to the near-ties between experts that the device settled otherwise than
    /// the reference does, and returns those. That is how far the reference moves when it follows them.
    pub(super) fn undo_near_ties(&mut self, precision: Precision, work: &Work<'_>) -> Result<Vec<NearTie>> {
        tracing::info!("running the prompt on the reference device, to look for near-ties between experts");
        let reference = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
        let follower = self.choices.follower(precision);
        let followed = work.run(&reference, follower.clone())?;
        let ties = follower.near_ties();
        if ties.is_empty() {
            return Ok(ties);
        }
        let plain = work.run(&reference, Rc::new(Choices::default()))?;
        for (node, (followed, plain)) in self.nodes.iter_mut().zip(followed.iter().zip(&plain)) {
            let moves = followed.rows.iter().flatten().zip(plain.rows.iter().flatten()).map(|(to, from)| to - from);
            node.rows.iter_mut().flatten().zip(moves).for_each(|(value, by)| *value -= by);
        }
        Ok(ties)
    }
}

/// A model, and one of the oracle's prompts.
pub(super) struct Work<'a> {
    pub(super) checkpoint: &'a Checkpoint,
    pub(super) options: &'a EngineOptions,
    pub(super) traced: &'a Traced,
}

impl Work<'_> {
    /// Nothing is fused, so that each module's output shows, and every device makes the same calls. Keys and values are
    /// not rounded, so that a small mistake shows.
    fn run(&self, context: &Context, also: Rc<dyn Observer>) -> Result<Vec<Node>> {
        let Traced { prompt_ids: prompt, rows, .. } = self.traced;
        let (options, work) =
            (self.options.clone().prefill_chunk(prompt.len()).f32_kv(), [Request::new(prompt.clone(), 1)]);
        let mut engine = context.without_fusion(|| Engine::load(context, self.checkpoint, &options, &work))?;
        let (nodes, producers, writers) = Default::default();
        let recorder = Rc::new(Recorder { tokens: prompt.len(), rows: rows.clone(), nodes, producers, writers });
        context.observing(vec![recorder.clone(), also], || engine.prompt_logprobs(prompt))?;
        Ok(recorder.nodes.take())
    }
}
