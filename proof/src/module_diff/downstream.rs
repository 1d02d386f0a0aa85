//! Sets apart the differences that do not carry on, such as a scale that the model folded into a weight.

use std::collections::{BTreeMap, BTreeSet};

use opsel_ops::{Add, registry};

use super::pairing::Comparison;
use super::pass::Node;
use super::report::ComparedModule;

/// A difference has ended only where it would have been this many times over the limit. A smaller one may just have
/// faded below it.
const MARGIN: f32 = 10.0;

/// The comparisons' results, in which each difference says whether it is harmless.
pub(super) fn judge(mut compared: Vec<Comparison>, nodes: &[Node]) -> Vec<ComparedModule> {
    // The calls whose results agree with a later sample than the one at hand, and that sample's comparison.
    let mut agreeing = BTreeMap::new();
    for index in (0..compared.len()).rev() {
        let (it, later) = (&compared[index], &compared[index + 1..]);
        if !it.module.differs() {
            agreeing.extend(it.agreeing.iter().filter(|_| !it.module.blind).map(|&node| (node, index)));
            continue;
        }
        let is_beside = |other: &&Comparison| it.module.layer.is_none() || other.module.layer == it.module.layer;
        let next = later.iter().filter(is_beside).find(|other| other.module.differs());
        let if_folded = next.filter(|_| it.may_be_folded).map(|next| next.module.place());
        // The model never has this value, so only what follows can tell whether it does without it rightly.
        let harmless = match it.is_absent {
            true => later.iter().filter(is_beside).any(|other| !other.is_absent),
            false => ends(it, nodes, |node| agreeing.get(&node).map(|&index| &compared[index])),
        };
        let module = &mut compared[index].module;
        module.harmless = harmless;
        if let (Some(hint), Some(place)) = (&mut module.hint, if_folded) {
            *hint += &format!("; if it folds that factor in on purpose, look at {place}");
        }
    }
    compared.into_iter().map(|it| it.module).collect()
}

/// Whether every path from the calls of a difference to the model's result passes a result that agrees.
fn ends<'a>(difference: &Comparison, nodes: &[Node], agreement: impl Fn(usize) -> Option<&'a Comparison>) -> bool {
    let (mut reached, mut has_ended) = (BTreeSet::new(), false);
    for (index, node) in nodes.iter().enumerate().skip(difference.calls.iter().copied().min().unwrap_or(0)) {
        if !difference.calls.contains(&index) && !node.sources().any(|source| reached.contains(&source)) {
            continue;
        }
        // A sum dilutes what is small beside its other term.
        let share = |end: &Comparison| match node.op == registry::name_of::<Add>() {
            true => (difference.scale / end.scale).min(1.0),
            false => 1.0,
        };
        match agreement(index).filter(|end| difference.module.error * share(end) > MARGIN * end.module.limit) {
            Some(_) => has_ended = true,
            None => drop(reached.insert(index)),
        }
    }
    has_ended && !reached.contains(&(nodes.len() - 1))
}
