//! How often a model says that it calls each op. The backend proof holds a run's stats to this.

use std::collections::BTreeMap;

use opsel_ops::{Op, registry};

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
    alternatives: Vec<Alternative>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Alternative {
    /// The RoPE path that it belongs to, unless it holds on both.
    path: Option<RopePath>,
    counts: BTreeMap<&'static str, OpCount>,
}

impl Default for OpCounts {
    fn default() -> Self {
        Self { alternatives: vec![Alternative::default()] }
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
        let extended = |theirs: Alternative| {
            let own = theirs.path.into_iter().fold(self.clone(), Self::only_on);
            theirs.counts.into_iter().fold(own, |sum, (op, count)| sum.plus(op, count)).alternatives
        };
        Self { alternatives: other.alternatives.into_iter().flat_map(extended).collect() }
    }

    /// These calls `count` times over, as for that many layers.
    pub fn times(self, count: usize) -> Self {
        let times = |calls: u64| calls * count as u64;
        self.map(|it| OpCount {
            per_pass: times(it.per_pass),
            per_logits_pass: times(it.per_logits_pass),
            at_set_up: times(it.at_set_up),
        })
    }

    /// The same calls, made only in the passes that yield logits.
    pub fn only_for_logits(self) -> Self {
        self.map(|it| OpCount { per_pass: 0, per_logits_pass: it.per_pass + it.per_logits_pass, ..it })
    }

    /// Either these calls or those of `other`.
    pub fn or(mut self, other: Self) -> Self {
        self.alternatives.extend(other.alternatives);
        self
    }

    /// Each whole way in which the model may run, by op name. There is at least one, and a run must match one exactly.
    pub fn alternatives(&self) -> impl Iterator<Item = &BTreeMap<&'static str, OpCount>> {
        self.alternatives.iter().map(|alternative| &alternative.counts)
    }

    /// Drops the alternatives of the other RoPE path, and ties the rest to this one.
    pub fn only_on(mut self, path: RopePath) -> Self {
        self.alternatives.retain(|alternative| alternative.path.is_none_or(|own| own == path));
        self.alternatives.iter_mut().for_each(|alternative| alternative.path = Some(path));
        self
    }

    fn map(mut self, change: impl Fn(OpCount) -> OpCount) -> Self {
        for alternative in &mut self.alternatives {
            alternative.counts.values_mut().for_each(|count| *count = change(*count));
            alternative.counts.retain(|_, count| *count != OpCount::default());
        }
        self
    }

    fn plus(mut self, op: &'static str, count: OpCount) -> Self {
        for alternative in self.alternatives.iter_mut().filter(|_| count != OpCount::default()) {
            let sum = alternative.counts.entry(op).or_default();
            sum.per_pass += count.per_pass;
            sum.per_logits_pass += count.per_logits_pass;
            sum.at_set_up += count.at_set_up;
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use opsel_ops::{RopeCosSinCache, RopeFromCache, RopeNeox};

    use super::*;

    #[test]
    fn only_the_rope_path_that_was_asked_for_is_left() {
        let cached = OpCounts::default().at_set_up::<RopeCosSinCache>(1).per_pass::<RopeFromCache>(4);
        let direct = OpCounts::default().per_pass::<RopeNeox>(4);
        let either = cached.clone().only_on(RopePath::Cache).or(direct.clone().only_on(RopePath::Direct));
        let of_two_ropes = either.clone().and(either);
        assert_eq!(of_two_ropes.alternatives().count(), 2);
        for (path, wanted) in [(RopePath::Cache, cached), (RopePath::Direct, direct)] {
            assert!(of_two_ropes.clone().only_on(path).alternatives().eq(wanted.clone().and(wanted).alternatives()));
        }
    }
}
