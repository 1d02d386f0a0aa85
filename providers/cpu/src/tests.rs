//! The providers, through the public interface of a context.

use opsel_ops::conformance::Outcome;
use opsel_ops::{Context, ContextOptions, registry};

#[test]
fn every_tier_passes_every_conformance_case() {
    // Three threads split most shapes unevenly.
    let context = Context::open(&ContextOptions::new("cpu").threads(3)).unwrap();
    let mut failures = Vec::new();
    for op in registry::ops() {
        let cases = op.cases();
        assert!(!cases.is_empty(), "{} has no cases", op.name());
        for case in cases {
            let outcomes = case.run(op.name(), &context);
            assert!(outcomes.iter().any(|(provider, _)| *provider == "portable"), "{} did not run", op.name());
            let failed = outcomes.into_iter().filter(|(_, outcome)| !matches!(outcome, Outcome::Passed(_)));
            failures.extend(failed.map(|(tier, outcome)| format!("{} {} {tier}: {outcome:?}", op.name(), case.id())));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
