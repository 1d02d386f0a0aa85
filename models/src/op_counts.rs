//! How often a model says that it calls each op. The backend proof holds a run's stats to this.

use std::collections::BTreeMap;

use opsel_ops::{Op, RopeCosSinCache, registry};

use crate::{RopePath, Usage};

/// The declared calls of one op.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OpCount {
    /// In every forward pass.
    pub per_pass: u64,
    /// On top of those, in a pass that yields logits.
    pub per_logits_pass: u64,
    /// Once, as the engine loads.
    pub at_set_up: u64,
}

impl OpCount {
    /// The calls that an engine with this usage must have made.
    pub fn total(&self, usage: &Usage) -> u64 {
        self.at_set_up + self.per_pass * usage.forward_passes + self.per_logits_pass * usage.logits_passes
    }
}

/// A model's declared calls, worked out from its config and never from a run. The default is no calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OpCounts {
    alternatives: Vec<BTreeMap<&'static str, OpCount>>,
    /// The one that an engine was asked for.
    path: Option<RopePath>,
}

impl Default for OpCounts {
    fn default() -> Self {
        Self { alternatives: vec![BTreeMap::new()], path: None }
    }
}

impl OpCounts {
    /// Adds `calls` of `O` to every forward pass.
    pub fn per_pass<O: Op>(self, calls: usize) -> Self {
        self.plus(registry::name_of::<O>(), OpCount { per_pass: calls as u64, ..OpCount::default() })
    }

    /// Adds `calls` of `O` to every pass that yields logits.
    pub fn per_logits_pass<O: Op>(self, calls: usize) -> Self {
        self.plus(registry::name_of::<O>(), OpCount { per_logits_pass: calls as u64, ..OpCount::default() })
    }

    /// Adds `calls` of `O` that are made once, as the engine loads.
    pub fn at_set_up<O: Op>(self, calls: usize) -> Self {
        self.plus(registry::name_of::<O>(), OpCount { at_set_up: calls as u64, ..OpCount::default() })
    }

    /// These calls and those of `other`.
    pub fn and(self, other: Self) -> Self {
        let extended = |theirs: BTreeMap<_, _>| {
            theirs.into_iter().fold(self.clone(), |sum, (op, count)| sum.plus(op, count)).alternatives
        };
        Self { alternatives: other.alternatives.into_iter().flat_map(extended).collect(), path: self.path }
    }

    /// Either these calls or those of `other`.
    pub fn or(mut self, other: Self) -> Self {
        self.alternatives.extend(other.alternatives);
        self
    }

    /// Each whole way in which the model may run, by op name. There is at least one, and a run must match one exactly.
    pub fn alternatives(&self) -> &[BTreeMap<&'static str, OpCount>] {
        &self.alternatives
    }

    pub(crate) fn on_path(self, path: RopePath) -> Self {
        Self { path: Some(path), ..self }
    }

    /// The alternatives on the RoPE path that was asked for: those that build the most tables, or the fewest.
    #[doc(hidden)]
    pub fn allowed(&self) -> Vec<&BTreeMap<&'static str, OpCount>> {
        let tables = |counts: &BTreeMap<_, OpCount>| {
            counts.get(registry::name_of::<RopeCosSinCache>()).map_or(0, |count| count.at_set_up)
        };
        let all = self.alternatives.iter().map(tables);
        let wanted = self.path.and_then(|path| if path == RopePath::Cache { all.max() } else { all.min() });
        self.alternatives.iter().filter(|counts| wanted.is_none_or(|wanted| tables(counts) == wanted)).collect()
    }

    fn plus(mut self, op: &'static str, count: OpCount) -> Self {
        for alternative in self.alternatives.iter_mut().filter(|_| count != OpCount::default()) {
            let sum = alternative.entry(op).or_default();
            sum.per_pass += count.per_pass;
            sum.per_logits_pass += count.per_logits_pass;
            sum.at_set_up += count.at_set_up;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use opsel_ops::{RopeFromCache, RopeNeox};

    use super::*;

    #[test]
    fn only_the_rope_path_that_was_asked_for_is_left() {
        let cached = OpCounts::default().at_set_up::<RopeCosSinCache>(1).per_pass::<RopeFromCache>(4);
        let direct = OpCounts::default().per_pass::<RopeNeox>(4);
        for (path, wanted) in [(RopePath::Cache, &cached), (RopePath::Direct, &direct)] {
            assert_eq!(cached.clone().or(direct.clone()).on_path(path).allowed(), wanted.allowed());
        }
    }
}
