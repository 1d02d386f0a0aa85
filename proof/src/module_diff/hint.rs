//! Says what a difference looks like, or which calls its data came through.

use std::collections::{BTreeMap, BTreeSet};

use super::activations::Sample;
use super::distance::Reading;
use super::pass::Node;
use super::report::Side;

/// The most calls that a hint lists.
const LISTED: usize = 12;

/// The calls whose results agree with a sample so far. Where their columns are not in the oracle's order, each has the
/// place of that sample.
pub(super) type Agreeing = BTreeMap<usize, Option<String>>;

/// The hint for `found`, which `call` takes or gives in place of `sample`.
pub(super) fn hint(
    nodes: &[Node],
    agreeing: &Agreeing,
    sample: &Sample<'_>,
    (side, call): (Side, usize),
    found: &Reading,
) -> Option<String> {
    let name = |node: usize| format!("{} at {}", nodes[node].op, nodes[node].site);
    if let Some(factor) = sample.factor(found) {
        return Some(format!("the model's values are {factor:.4} times the oracle's"));
    }
    if sample.is_offset(found) {
        return Some("every token is off by the same vector, as it is when a bias is missing".to_owned());
    }
    let is_right = |&node: &usize| sample.read(nodes, node).is_some_and(|it| it.error <= sample.limit);
    if let Some(right) = (0..nodes.len()).filter(|_| side == Side::Input).find(is_right) {
        let (found, right) = (name(found.node()), name(right));
        return Some(format!("it takes the result of {found}, and the oracle's input is that of {right}"));
    }
    let (mut suspects, mut rearranged, mut next) = (BTreeSet::new(), BTreeSet::new(), found.nodes.clone());
    while let Some(node) = next.pop() {
        match agreeing.get(&node) {
            Some(place) => rearranged.extend(place.as_deref()),
            None if suspects.insert(node) => next.extend(nodes[node].sources()),
            None => {}
        }
    }
    let listed: Vec<_> = suspects.iter().skip(suspects.len().saturating_sub(LISTED)).map(|&node| name(node)).collect();
    let since = format!("the calls since the last that agrees are {}", listed.join(", "));
    let since = suspects.iter().any(|&node| node != call).then_some(since);
    let orders = rearranged.iter().map(|place| format!("the model splits or reorders {place}"));
    since.into_iter().chain(orders).reduce(|first, second| format!("{first}; {second}"))
}
