//! The tokens of a first run, to feed again, and how far two such runs are apart.

use opsel_models::{Engine, Request, Token};
use opsel_ops::conformance::Deviation;
use opsel_ops::unstable::no_deviation;
use opsel_ops::{Precision, Result};

use crate::gate::{COMPARED, logprob_limit, plain};

/// Each request's tokens, with their log-probs.
pub(super) type Tokens = Vec<Vec<Token>>;

/// How requests run. The last two give them other blocks and other shapes of steps.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    AsGiven,
    Reversed,
    /// The last comes first.
    OneAtATime,
}

/// Each request's prompt and continuation.
pub(super) struct Work(Vec<[Vec<u32>; 2]>);

impl Work {
    pub(super) fn first_run(engine: &mut Engine, requests: &[Request]) -> Result<(Self, Tokens)> {
        let tokens = generate(engine, requests.iter().cloned())?;
        let ids = |(request, tokens): (&Request, &Vec<Token>)| {
            [request.prompt().to_vec(), tokens.iter().map(|token| token.id).collect()]
        };
        Ok((Self(requests.iter().zip(&tokens).map(ids).collect()), tokens))
    }

    pub(super) fn run(&self, engine: &mut Engine, order: Order) -> Result<Tokens> {
        let requests = self.0.iter().cloned().map(|[prompt, tokens]| Request::forced(prompt, tokens));
        let backwards = match order {
            Order::AsGiven => return generate(engine, requests),
            Order::Reversed => generate(engine, requests.rev())?,
            Order::OneAtATime => requests
                .rev()
                .map(|request| generate(engine, [request].into_iter()))
                .collect::<Result<Vec<_>>>()?
                .concat(),
        };
        Ok(backwards.into_iter().rev().collect())
    }

    /// The same steps with other tokens. After them, no buffer or cache holds a right answer for a call to find.
    pub(super) fn scrambled(&self, vocabulary: usize) -> Self {
        let other = |ids: &Vec<u32>| ids.iter().map(|&id| (id + 1) % vocabulary as u32).collect();
        Self(self.0.iter().map(|both| both.each_ref().map(other)).collect())
    }
}

fn generate(engine: &mut Engine, requests: impl Iterator<Item = Request>) -> Result<Tokens> {
    let requests: Vec<_> = requests.map(|request| request.with_logprobs(true)).collect();
    let mut tokens = vec![Vec::new(); requests.len()];
    engine.reschedule(plain, None)?;
    engine.generate(&requests, |token| tokens[token.request].push(token.clone()))?;
    Ok(tokens)
}

/// The worst prompt's log-prob error as the gate measures it, against the gate's limit, with its worst value.
pub(super) fn distance(expected: &Tokens, found: &Tokens, precision: Precision) -> Deviation {
    let mut worst = no_deviation("log-probs", logprob_limit(precision).0, precision);
    for (prompt, (expected, found)) in expected.iter().zip(found).enumerate() {
        let (mut own, mut errors) = (no_deviation(worst.tolerance, worst.limit, precision), Vec::new());
        for (step, (expected, found)) in expected.iter().zip(found).enumerate() {
            let row = found.logprobs.as_deref().unwrap_or_default();
            let logprob = |id: u32| row.get(id as usize).copied().unwrap_or(f32::NAN);
            let best = expected.top_logprobs(COMPARED).into_iter().map(|(id, wanted)| (id, wanted, "token"));
            // A choice that is not the best of the device's own logits is wrong at any distance.
            let is_misread = logprob(found.argmax) != row.iter().copied().fold(f32::MIN, f32::max);
            for (id, wanted, what) in best.chain(is_misread.then_some((found.argmax, f32::INFINITY, "the choice"))) {
                // `min` also turns a NaN into the largest error.
                let error = (wanted - logprob(id)).abs().min(f32::MAX);
                errors.push(f64::from(error));
                if error > own.error {
                    own.place = format!("the log-prob of {what} {id} for token {} of prompt {}", step + 1, prompt + 1);
                    (own.error, own.expected, own.found) = (error, wanted.min(0.0), logprob(id));
                }
            }
        }
        if precision != Precision::Full {
            own.error = (errors.iter().sum::<f64>() / errors.len() as f64) as f32;
        }
        if own.error > worst.error {
            worst = own;
        }
    }
    worst
}
