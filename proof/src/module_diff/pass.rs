//! One forward pass of the model as a graph of calls, with the sampled rows of each result.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
use opsel_ops::unstable::{InspectCall, InspectContext, TensorId};
use opsel_ops::{CallEvent, Context, ContextOptions, HostWeight, Observer, REFERENCE_DEVICE, Result};

use super::activations::Traced;
use crate::routing::{self, Choices};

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
    /// The indices of those rows whose tokens a near-tie has sent to other experts by now.
    pub(super) excused: BTreeSet<usize>,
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
        let (weights, excused) = (cost.weights, BTreeSet::new());
        nodes.push(Node { op, provider, site, arguments, inputs, writers, weights, rows, excused });
        Ok(())
    }
}

/// The oracle's prompt in one pass, with logits for every token.
pub(super) struct Pass {
    /// The last is the engine's own argmax.
    pub(super) nodes: Vec<Node>,
    choices: Rc<Choices>,
}

/// Nothing is fused, so that each module's output shows. Keys and values are not rounded, so that a small mistake does.
fn load(context: &Context, checkpoint: &Checkpoint, prompt: &[u32], options: &EngineOptions) -> Result<Engine> {
    let options = options.clone().prefill_chunk(prompt.len()).f32_kv();
    context.without_fusion(|| Engine::load(context, checkpoint, &options, &[Request::new(prompt.to_vec(), 1)]))
}

impl Pass {
    pub(super) fn record(
        context: &Context,
        checkpoint: &Checkpoint,
        Traced { prompt_ids, rows, .. }: &Traced,
        options: &EngineOptions,
    ) -> Result<Self> {
        let mut engine = load(context, checkpoint, prompt_ids, options)?;
        let (nodes, producers, writers) = Default::default();
        let recorder = Rc::new(Recorder { tokens: prompt_ids.len(), rows: rows.clone(), nodes, producers, writers });
        let choices = Rc::new(Choices::default());
        context.observing(vec![recorder.clone(), choices.clone()], || engine.prompt_logprobs(prompt_ids))?;
        Ok(Self { nodes: recorder.nodes.take(), choices })
    }

    /// Excuses each sampled token from the call on in which the device settled a near-tie between its experts otherwise
    /// than the reference does. Returns whether there is such a token.
    pub(super) fn excuse_near_ties(
        &mut self,
        context: &Context,
        checkpoint: &Checkpoint,
        Traced { prompt_ids, rows, .. }: &Traced,
        options: &EngineOptions,
    ) -> Result<bool> {
        if !routing::has_routed(context) {
            return Ok(false);
        }
        tracing::info!("running the prompt on the reference device, to look for near-ties between experts");
        let reference = Context::open(&ContextOptions::new(REFERENCE_DEVICE))?;
        let mut engine = load(&reference, checkpoint, prompt_ids, options)?;
        let (_, ties) = self.choices.follow(&reference, context.precision(), || engine.prompt_logprobs(prompt_ids))?;
        let mut excused = BTreeSet::new();
        for node in &mut self.nodes {
            let here = ties.iter().filter(|tie| tie.site == node.site);
            excused.extend(here.filter_map(|tie| rows.iter().position(|&row| row == tie.row)));
            node.excused.clone_from(&excused);
        }
        Ok(!excused.is_empty())
    }
}
