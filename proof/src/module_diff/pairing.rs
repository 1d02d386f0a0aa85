//! Finds, for each of the oracle's modules, the calls that stand for it.
//!
//! A module's calls are those that read its stored tensors. Where the model rebuilt the weight, so that no call does,
//! they are those with a weight that take the module's input. A layer, or any module that has others inside it, has
//! their calls. Its output may be the result of one of them, or of a later call, such as the `Add` of a bias.

use std::collections::{BTreeMap, BTreeSet};

use opsel_models::Checkpoint;

use super::activations::{Module, Rounding, Sample, Traced};
use super::distance::{Reading, UNBOUNDED};
use super::hint::{Agreeing, hint};
use super::pass::Node;
use super::report::{ComparedModule, LOGITS, Side};

/// A wrong output is looked for at most this many calls after a module's own. A mixture has the longest way.
const REACH: usize = 5;
/// A result of zeros is off by about 1, so from here on a limit would let almost anything pass.
const BLIND_LIMIT: f32 = 0.5;

/// One side of a module, compared.
pub(super) struct Comparison {
    pub(super) module: ComparedModule,
    /// The calls through which a difference here goes on.
    pub(super) calls: Vec<usize>,
    /// The calls whose whole results it shows to be right.
    pub(super) agreeing: Vec<usize>,
    /// The usual size of the sample's values.
    pub(super) scale: f32,
    /// No result near the module's calls has the sample's shape.
    pub(super) is_absent: bool,
    /// It is off by a factor, and comes from a weight that the model rebuilt.
    pub(super) may_be_folded: bool,
}

struct Pairing<'a> {
    traced: &'a Traced,
    nodes: &'a [Node],
    /// For each call, the stored tensors that it read.
    names: Vec<BTreeSet<&'a str>>,
    rounding: Rounding,
    /// The calls that have stood for a module, and that module.
    paired: BTreeMap<usize, &'a Module>,
    agreeing: Agreeing,
    compared: Vec<Comparison>,
}

/// Compares each side of each module in the oracle's order, and then the logits.
pub(super) fn compare(traced: &Traced, checkpoint: &Checkpoint, nodes: &[Node], rounding: Rounding) -> Vec<Comparison> {
    let names_of = |node: &Node| node.weights.iter().filter_map(|weight| checkpoint.tensor_name(weight)).collect();
    let (names, (paired, agreeing, compared)) = (nodes.iter().map(names_of).collect(), Default::default());
    let mut pairing = Pairing { traced, nodes, names, rounding, paired, agreeing, compared };
    for module in &traced.modules {
        let is_parent = traced.modules.iter().any(|other| module.holds(other));
        if is_parent { pairing.parent(module) } else { pairing.leaf(module) }
    }
    let logits = Module { name: LOGITS.into(), layer: None, tensors: Vec::new(), input: None, output: None };
    let (sample, last) = (pairing.sample(traced.logits), nodes.last().map_or(&[][..], |argmax| &argmax.inputs));
    pairing.push(&logits, Side::Output, &sample, last, pairing.nearest(&sample, last.iter().copied()));
    pairing.compared
}

impl<'a> Pairing<'a> {
    fn leaf(&mut self, module: &'a Module) {
        let is_weight = |name: &&String| !name.ends_with("bias");
        let reads = |node: &usize| module.tensors.iter().filter(is_weight).any(|it| self.names[*node].contains(&**it));
        let mut calls: Vec<usize> = self.weighted().filter(reads).collect();
        let is_rebuilt = calls.is_empty();
        if is_rebuilt {
            calls = match module.input {
                Some(index) => self.takers(module, &self.sample(index)),
                None => self.weighted().filter(|&node| self.nodes[node].inputs.is_empty()).collect(),
            };
        }
        if let Some(index) = module.input {
            let (sample, inputs) = (self.sample(index), self.inputs_of(calls.iter().copied()));
            let found = self.find(&sample, &inputs, &inputs);
            let takes = |call: &usize| found.iter().flat_map(|it| &it.nodes).any(|&input| self.takes(*call, input));
            let takers: Vec<_> = calls.iter().copied().filter(takes).collect();
            self.push(module, Side::Input, &sample, if takers.is_empty() { &calls } else { &takers }, found);
        }
        if let Some(index) = module.output {
            let sample = self.sample(index);
            let found = self.output(module, &sample, &calls);
            if let Some(found) = found.as_ref().filter(|it| !it.is_rearranged) {
                // A tied table has a call as the embedding and another as the head.
                let own = calls.iter().copied().rfind(|&call| call <= found.node());
                calls.retain(|&call| own.is_none_or(|own| self.nodes[call].inputs == self.nodes[own].inputs));
                calls.sort_by_key(|&call| call != found.node());
            }
            let is_scaled = found.as_ref().is_some_and(|it| sample.factor(it).is_some());
            // Calls that were found by their input alone, as a router is with its experts, may have no part in this.
            let is_own =
                |node: &usize| calls.contains(node) || self.nodes[*node].inputs.iter().all(|it| calls.contains(it));
            let later = found.as_ref().map(Reading::node).filter(|node| is_rebuilt && !is_own(node));
            let named = later.map_or_else(|| calls.clone(), |node| vec![node]);
            self.push(module, Side::Output, &sample, &named, found).may_be_folded = is_rebuilt && is_scaled;
        }
        self.paired.extend(calls.into_iter().map(|call| (call, module)));
    }

    fn parent(&mut self, module: &Module) {
        let calls: Vec<_> = self.paired.iter().filter(|(_, part)| module.holds(part)).map(|(&call, _)| call).collect();
        if let Some(index) = module.input {
            let sample = self.sample(index);
            let found = self.anywhere(&sample, 0).or_else(|| self.nearest(&sample, self.inputs_of(calls.clone())));
            self.push(module, Side::Input, &sample, &calls, found);
        }
        if let Some(index) = module.output {
            let sample = self.sample(index);
            let found = self.output(module, &sample, &calls);
            self.push(module, Side::Output, &sample, &Vec::from_iter(found.as_ref().map(Reading::node)), found);
        }
    }

    /// The result at or after `calls` that stands for the output of `module`.
    fn output(&self, module: &Module, sample: &Sample<'_>, calls: &[usize]) -> Option<Reading> {
        match self.find(sample, &self.followers(module, calls), calls) {
            Some(found) if found.error <= sample.limit => Some(found),
            near => self.anywhere(sample, calls.first().copied().unwrap_or(0)).or(near),
        }
    }

    /// The best that the results of `candidates` come to `sample`, whole or else column by column. Columns that do not
    /// agree count only if there is no whole result, and `parts` together are as wide as the sample.
    fn find(&self, sample: &Sample<'_>, candidates: &[usize], parts: &[usize]) -> Option<Reading> {
        let whole = self.nearest(sample, candidates.iter().copied());
        if whole.as_ref().is_some_and(|it| it.error <= sample.limit) {
            return whole;
        }
        let width: usize = parts.iter().map(|&part| self.nodes[part].width()).sum();
        let bound = if whole.is_none() && width == sample.width { UNBOUNDED } else { sample.limit };
        sample.gather(self.nodes, candidates, bound).filter(|it| it.error <= bound).or(whole)
    }

    /// The first result from call `first` on that agrees with `sample`.
    fn anywhere(&self, sample: &Sample<'_>, first: usize) -> Option<Reading> {
        (first..self.nodes.len()).filter_map(|node| sample.read(self.nodes, node)).find(|it| it.error <= sample.limit)
    }

    /// The calls with a weight that take the value of `sample`, or else the next such call that takes one as wide.
    fn takers(&self, module: &Module, sample: &Sample<'_>) -> Vec<usize> {
        let inputs = self.inputs_of(self.weighted());
        if let Some(input) = self.nearest(sample, inputs).filter(|it| it.error <= sample.limit) {
            return self.weighted().filter(|&call| self.takes(call, input.node())).collect();
        }
        let is_next = |call: &usize| self.paired.last_key_value().is_none_or(|(last, _)| call > last);
        let fits = |&call: &usize| self.nodes[call].inputs.iter().any(|&it| self.nodes[it].width() == sample.width);
        // Past a call that reads a stored tensor of a later module, it would belong to a later module too.
        let is_later = |other: &Module| !other.holds(module);
        let next = self.weighted().filter(is_next).take_while(|&call| !self.reads_any(call, is_later));
        next.filter(fits).take(1).collect()
    }

    /// `calls`, and those within reach after them that read no tensor of a module outside this one.
    fn followers(&self, module: &Module, calls: &[usize]) -> Vec<usize> {
        let mut depths: BTreeMap<usize, usize> = calls.iter().map(|&call| (call, 0)).collect();
        let is_foreign = |other: &Module| other.name != module.name && !module.holds(other);
        for (index, node) in self.nodes.iter().enumerate().skip(calls.first().map_or(usize::MAX, |first| *first)) {
            let depth = node.inputs.iter().filter_map(|input| depths.get(input)).min().map(|depth| depth + 1);
            if let Some(depth) = depth.filter(|&depth| depth <= REACH && !self.reads_any(index, is_foreign)) {
                depths.entry(index).or_insert(depth);
            }
        }
        depths.into_keys().collect()
    }

    /// `calls` are those that stand for this side of the module, and the first is the one that the report names.
    fn push(
        &mut self,
        module: &Module,
        side: Side,
        sample: &Sample<'_>,
        calls: &[usize],
        found: Option<Reading>,
    ) -> &mut Comparison {
        let call = calls.first().copied().or(found.as_ref().map(Reading::node));
        let (node, error) = (call.map(|call| &self.nodes[call]), found.as_ref().map_or(UNBOUNDED, |it| it.error));
        let hint = match found.as_ref().zip(call) {
            Some(_) if error <= sample.limit => None,
            Some((found, call)) => hint(self.nodes, &self.agreeing, sample, (side, call), found),
            None => Some(format!("no call of the model has {} features for each token here", sample.width)),
        };
        let compared = ComparedModule {
            module: module.name.clone(),
            layer: module.layer,
            side,
            op: node.map_or("", |node| node.op),
            provider: node.map_or("", |node| node.provider),
            site: node.map(|node| node.site.clone()).unwrap_or_default(),
            step: 0,
            prompt_tokens: self.traced.prompt_ids.len(),
            arguments: node.map(|node| node.arguments.clone()).unwrap_or_default(),
            error,
            limit: sample.limit,
            harmless: false,
            blind: sample.limit >= BLIND_LIMIT,
            hint,
        };
        let (is_absent, mut agreeing) = (found.is_none(), Vec::new());
        if let Some(Reading { nodes, is_rearranged, .. }) = found.filter(|_| !compared.differs()) {
            self.agreeing.extend(nodes.iter().map(|&node| (node, is_rearranged.then(|| compared.place()))));
            // A model may join what the oracle keeps apart, and then this says nothing of the other columns.
            agreeing.extend(nodes.into_iter().filter(|&node| self.nodes[node].width() <= sample.width));
        }
        let (calls, scale) = (calls.to_vec(), sample.scales.iter().sum::<f32>() / sample.scales.len() as f32);
        self.compared.push(Comparison { module: compared, calls, agreeing, scale, is_absent, may_be_folded: false });
        let last = self.compared.len() - 1;
        &mut self.compared[last]
    }

    fn nearest(&self, sample: &Sample<'_>, nodes: impl IntoIterator<Item = usize>) -> Option<Reading> {
        nodes.into_iter().filter_map(|node| sample.read(self.nodes, node)).min_by(|a, b| a.error.total_cmp(&b.error))
    }

    fn weighted(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].has_weights())
    }

    /// Whether `call` reads a stored tensor of a module that `is_meant`.
    fn reads_any(&self, call: usize, is_meant: impl Fn(&Module) -> bool) -> bool {
        let owns = |module: &Module, name: &str| module.tensors.iter().any(|it| it == name) && is_meant(module);
        self.names[call].iter().any(|name| self.traced.modules.iter().any(|module| owns(module, name)))
    }

    fn inputs_of(&self, calls: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let inputs = calls.into_iter().flat_map(|call| self.nodes[call].inputs.iter().copied());
        BTreeSet::from_iter(inputs).into_iter().collect()
    }

    fn takes(&self, call: usize, input: usize) -> bool {
        self.nodes[call].inputs.contains(&input)
    }

    fn sample(&self, index: usize) -> Sample<'a> {
        self.traced.sample(index, self.rounding)
    }
}
