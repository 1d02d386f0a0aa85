//! Finds, for each of the oracle's modules, the calls that stand for it.
//!
//! A module's calls are those that read its stored tensors. Where the model rebuilt the weight, so that no call does,
//! they are those with a weight that take the module's input. Its output may be the result of one of them, or of a call
//! just after, such as the `Add` of a bias.

use std::collections::{BTreeMap, BTreeSet};

use opsel_models::Checkpoint;

use super::Activations;
use super::activations::{Module, Rounding, Sample};
use super::distance::{UNBOUNDED, Values};
use super::pass::Node;
use super::report::{ComparedModule, LOGITS, Side};

/// A module's output lies at most this many calls after one of its own. A mixture of experts has the longest way.
const REACH: usize = 5;

/// One side of a module, compared.
pub(super) struct Comparison {
    pub(super) module: ComparedModule,
    /// It is the output of a weight that the model rebuilt, and so may have changed on purpose.
    pub(super) is_rebuilt: bool,
    /// The sample's index.
    pub(super) sample: usize,
}

/// The nearest of some results to a sample.
struct Nearest {
    node: usize,
    error: f32,
    values: Values,
}

struct Pairing<'a> {
    activations: &'a Activations,
    nodes: &'a [Node],
    /// For each call, the stored tensors that it read.
    names: Vec<BTreeSet<&'a str>>,
    /// The stored tensors that belong to some module.
    claimed: BTreeSet<&'a str>,
    rounding: Rounding,
    /// The calls that have stood for a module, and its layer.
    paired: BTreeMap<usize, Option<usize>>,
    /// The calls whose results agree with a sample.
    agreeing: BTreeSet<usize>,
    compared: Vec<Comparison>,
}

/// Compares each side of each module in the oracle's order, and then the logits.
pub(super) fn compare(
    activations: &Activations,
    checkpoint: &Checkpoint,
    nodes: &[Node],
    rounding: Rounding,
) -> Vec<Comparison> {
    let names_of = |node: &Node| node.weights.iter().filter_map(|weight| checkpoint.tensor_name(weight)).collect();
    let mut pairing = Pairing {
        activations,
        nodes,
        names: nodes.iter().map(names_of).collect(),
        claimed: activations.modules.iter().flat_map(|module| &module.tensors).map(String::as_str).collect(),
        rounding,
        paired: BTreeMap::new(),
        agreeing: BTreeSet::new(),
        compared: Vec::new(),
    };
    for module in &activations.modules {
        if module.is_layer() { pairing.layer(module) } else { pairing.module(module) }
    }
    let logits = Module { name: LOGITS.into(), layer: None, tensors: Vec::new(), input: None, output: None };
    let last = nodes.last().map_or(&[][..], |argmax| &argmax.inputs);
    let nearest = pairing.nearest(&activations.sample(activations.logits, rounding), last.iter().copied());
    pairing.push(&logits, Side::Output, activations.logits, last.first().copied(), nearest);
    pairing.compared
}

impl<'a> Pairing<'a> {
    fn module(&mut self, module: &Module) {
        let weighted = || (0..self.nodes.len()).filter(|&node| self.nodes[node].has_weights());
        let is_weight = |name: &&String| !name.ends_with("bias");
        let reads = |node: &usize| module.tensors.iter().filter(is_weight).any(|it| self.names[*node].contains(&**it));
        let mut calls: Vec<usize> = weighted().filter(reads).collect();
        let is_rebuilt = calls.is_empty();
        if is_rebuilt {
            calls = match module.input {
                Some(index) => self.takers(&self.sample(index)),
                None => weighted().filter(|&node| self.nodes[node].inputs.is_empty()).collect(),
            };
        }
        if let Some(index) = module.input {
            let nearest = self.nearest(&self.sample(index), self.inputs_of(calls.iter().copied()));
            let taker = nearest.as_ref().and_then(|it| calls.iter().find(|&&call| self.takes(call, it.node)));
            self.push(module, Side::Input, index, taker.or(calls.first()).copied(), nearest);
        }
        if let Some(index) = module.output {
            let (sample, results) = (self.sample(index), self.followers(module, &calls));
            let mut nearest = self.nearest(&sample, results.iter().copied());
            let is_split = calls.iter().all(|&call| self.nodes[call].width() != sample.width);
            if (is_split || is_rebuilt) && nearest.as_ref().is_none_or(|it| it.error > sample.limit) {
                let parts: Vec<_> = results.iter().map(|&node| &self.nodes[node]).collect();
                let gathered = sample.gather(&parts).zip(calls.first());
                let gathered = gathered.map(|(values, &node)| self.measure(&sample, node, values));
                let is_better = |it: &Nearest| it.error <= sample.limit || nearest.is_none();
                nearest = gathered.filter(is_better).or(nearest);
            }
            // A tied table has a call as the embedding and another as the head.
            let own = nearest.as_ref().and_then(|it| calls.iter().copied().rfind(|&call| call <= it.node));
            calls.retain(|&call| own.is_none_or(|own| self.nodes[call].inputs == self.nodes[own].inputs));
            let whole = calls.iter().find(|&&call| nearest.as_ref().is_some_and(|it| it.node == call));
            let call = whole.or(calls.first()).copied();
            self.push(module, Side::Output, index, call, nearest).is_rebuilt = is_rebuilt;
        }
        self.paired.extend(calls.into_iter().map(|call| (call, module.layer)));
    }

    fn layer(&mut self, layer: &Module) {
        let Some(index) = layer.output else { return };
        let calls: Vec<_> = self.paired.iter().filter(|(_, of)| **of == layer.layer).map(|(&call, _)| call).collect();
        let nearest = self.nearest(&self.sample(index), self.followers(layer, &calls));
        self.push(layer, Side::Output, index, nearest.as_ref().map(|it| it.node), nearest);
    }

    /// The calls with a weight that take the value of `sample`, or else the next such call that takes one as wide.
    fn takers(&self, sample: &Sample<'_>) -> Vec<usize> {
        let weighted = (0..self.nodes.len()).filter(|&node| self.nodes[node].has_weights());
        let nearest = self.nearest(sample, self.inputs_of(weighted.clone()));
        if let Some(input) = nearest.filter(|it| it.error <= sample.limit) {
            return weighted.filter(|&call| self.takes(call, input.node)).collect();
        }
        let is_next = |call: &usize| self.paired.last_key_value().is_none_or(|(last, _)| call > last);
        let fits = |&call: &usize| self.inputs_of([call]).any(|input| self.nodes[input].width() == sample.width);
        weighted.filter(is_next).find(fits).into_iter().collect()
    }

    /// `calls`, and those within reach after them that read no other module's tensor.
    fn followers(&self, module: &Module, calls: &[usize]) -> Vec<usize> {
        let mut depths: BTreeMap<usize, usize> = calls.iter().map(|&call| (call, 0)).collect();
        let is_foreign = |name: &&str| self.claimed.contains(name) && !module.tensors.iter().any(|own| own == name);
        for (index, node) in self.nodes.iter().enumerate().skip(calls.first().map_or(usize::MAX, |first| *first)) {
            let depth = node.inputs.iter().filter_map(|input| depths.get(input)).min().map(|depth| depth + 1);
            if let Some(depth) = depth.filter(|&depth| depth <= REACH && !self.names[index].iter().any(is_foreign)) {
                depths.entry(index).or_insert(depth);
            }
        }
        depths.into_keys().collect()
    }

    fn push(
        &mut self,
        module: &Module,
        side: Side,
        index: usize,
        call: Option<usize>,
        nearest: Option<Nearest>,
    ) -> &mut Comparison {
        let (sample, node) = (self.sample(index), call.map(|call| &self.nodes[call]));
        let error = nearest.as_ref().map_or(UNBOUNDED, |it| it.error);
        let hint = match (&nearest, call) {
            (Some(nearest), Some(call)) if error > sample.limit => self.hint(&sample, side, call, nearest),
            (Some(_), Some(_)) => None,
            _ => Some(format!("no call of the model has {} features for each token here", sample.width)),
        };
        let compared = ComparedModule {
            module: module.name.clone(),
            layer: module.layer,
            side,
            op: node.map_or("", |node| node.op),
            provider: node.map_or("", |node| node.provider),
            site: node.map(|node| node.site.clone()).unwrap_or_default(),
            step: 0,
            arguments: node.map(|node| node.arguments.clone()).unwrap_or_default(),
            error,
            limit: sample.limit,
            hint,
        };
        self.agreeing.extend(nearest.filter(|_| !compared.differs()).map(|it| it.node));
        self.compared.push(Comparison { module: compared, is_rebuilt: false, sample: index });
        let last = self.compared.len() - 1;
        &mut self.compared[last]
    }

    fn hint(&self, sample: &Sample<'_>, side: Side, call: usize, nearest: &Nearest) -> Option<String> {
        let name = |node: usize| format!("{} at {}", self.nodes[node].op, self.nodes[node].site);
        if let Some(explanation) = sample.explain(&nearest.values) {
            return Some(explanation);
        }
        if side == Side::Output {
            return None;
        }
        let right = self.nearest(sample, 0..self.nodes.len()).filter(|it| it.error <= sample.limit);
        if let Some(right) = right {
            let (found, right) = (name(nearest.node), name(right.node));
            return Some(format!("it takes the result of {found}, and the oracle's input is that of {right}"));
        }
        // No module lies between two calls with weights, so the oracle has no sample of these.
        let between = (0..call).rev().take_while(|&node| !self.nodes[node].has_weights());
        let mut between: Vec<_> = between.filter(|node| !self.agreeing.contains(node)).map(name).collect();
        between.reverse();
        (!between.is_empty()).then(|| format!("the calls since the last that agrees are {}", between.join(", ")))
    }

    fn nearest(&self, sample: &Sample<'_>, nodes: impl IntoIterator<Item = usize>) -> Option<Nearest> {
        let measured = |node| Some(self.measure(sample, node, sample.read(&self.nodes[node])?));
        nodes.into_iter().filter_map(measured).min_by(|a, b| a.error.total_cmp(&b.error))
    }

    fn measure(&self, sample: &Sample<'_>, node: usize, values: Values) -> Nearest {
        Nearest { node, error: sample.error(&values), values }
    }

    fn inputs_of(&self, calls: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
        calls.into_iter().flat_map(|call| self.nodes[call].inputs.iter().copied())
    }

    fn takes(&self, call: usize, input: usize) -> bool {
        self.nodes[call].inputs.contains(&input)
    }

    fn sample(&self, index: usize) -> Sample<'a> {
        self.activations.sample(index, self.rounding)
    }
}
