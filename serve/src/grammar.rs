//! Holds a sequence to a JSON schema. Its request's thread computes each mask, and the engine only applies it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use opsel_models::Constraint;
use opsel_ops::Error;
use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::error::{ApiError, ApiResult};
use crate::limits;
use crate::model::Model;
use crate::schema::Schema;

/// Without a limit a weak model can write blanks until it runs out of tokens.
const WHITESPACE: &str = r"[\x20\x09\x0A\x0D]{1,24}";

/// The vocabulary, as the grammars read it.
pub(crate) struct Grammars {
    factory: ParserFactory,
    large_schema: Mutex<()>,
}

impl Grammars {
    pub(crate) fn new(model: &Model) -> ApiResult<Self> {
        // One id past the model's own ends a text even if the model has no stop token.
        let spare = model.checkpoint.vocab_size() as u32;
        let ends: Vec<_> =
            model.checkpoint.stop_tokens().iter().copied().filter(|&id| id < spare).chain([spare]).collect();
        let word = |id| model.tokenizer().token_bytes(id).filter(|_| !ends.contains(&id)).unwrap_or_default();
        let words: Vec<_> = (0..=spare).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(spare + 1, spare), &words).with_eos_tokens(&ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&vocabulary).map_err(ApiError::internal)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, large_schema: Mutex::new(()) })
    }

    pub(crate) fn compile(&self, given: &Schema, client: &Weak<()>) -> ApiResult<Grammar> {
        let Schema { field, value } = given;
        let is_large = given.check()? > limits::SMALL_SCHEMA_BYTES as f64;
        let has_left = || ApiError::field(field, "the client has left");
        let _turn = is_large.then(|| take_turn(&self.large_schema, client).ok_or_else(has_left)).transpose()?;
        let Value::Object(mut schema) = value.clone() else {
            return Err(ApiError::field(field, "a schema must be a JSON object"));
        };
        // This replaces a client's own options, with which the library would skip keywords that it lacks.
        schema.insert("x-guidance".to_owned(), json!({"whitespace_pattern": WHITESPACE}));
        let matcher = Matcher::new(self.factory.create_parser(TopLevelGrammar::from_json_schema(schema.into())));
        let mut grammar = Grammar { field, matcher, mask: Mask::default() };
        grammar.update_mask().map(|()| grammar)
    }
}

/// Waits for `lock`, unless the client leaves.
fn take_turn<'a>(lock: &'a Mutex<()>, client: &Weak<()>) -> Option<MutexGuard<'a, ()>> {
    let tries = std::iter::repeat_with(|| lock.try_lock_for(Duration::from_millis(20)));
    tries.take_while(|_| client.strong_count() > 0).flatten().next()
}

/// One sequence's place in a schema.
pub(crate) struct Grammar {
    field: &'static str,
    matcher: Matcher,
    mask: Mask,
}

impl Grammar {
    /// A copy for another sequence.
    pub(crate) fn fork(&self) -> Self {
        let mask = Mask(Arc::new(Mutex::new(self.mask.0.lock().clone())));
        Self { field: self.field, matcher: self.matcher.deep_clone(), mask }
    }

    pub(crate) fn mask(&self) -> Mask {
        self.mask.clone()
    }

    /// Takes the sequence's next token, and says whether the JSON is then complete.
    pub(crate) fn advance(&mut self, id: u32) -> ApiResult<bool> {
        self.matcher.consume_token(id).map_err(|error| self.error(error))?;
        if self.matcher.is_stopped() {
            return Ok(true);
        }
        self.update_mask().map(|()| false)
    }

    fn update_mask(&mut self) -> ApiResult<()> {
        let allowed = self.matcher.compute_mask_or_eos().map_err(|error| self.error(error))?;
        *self.mask.0.lock() = Some(allowed);
        Ok(())
    }

    fn error(&self, error: impl ToString) -> ApiError {
        // What follows the first line is the parser's state. Its word for a dead end means nothing to a client.
        let error = error.to_string().replace("NoExtensionBias", "no token can come next");
        ApiError::field(
            self.field,
            format_args!("cannot follow the schema: {}", error.lines().next().unwrap_or_default()),
        )
    }
}

/// The tokens that may come next, or none while they are being computed.
#[derive(Clone, Default)]
pub(crate) struct Mask(Arc<Mutex<Option<SimpleVob>>>);

impl Constraint for Mask {
    fn is_ready(&self) -> bool {
        self.0.lock().is_some()
    }

    fn apply(&self, logits: &mut [f32]) -> opsel_ops::Result<()> {
        let allowed = self.0.lock();
        let allowed = allowed.as_ref().ok_or_else(|| Error::input("the schema's mask is not ready"))?;
        for (logits, &bits) in logits.chunks_mut(32).zip(allowed.as_slice()) {
            match bits {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    (0..logits.len()).filter(|bit| bits >> bit & 1 == 0).for_each(|bit| logits[bit] = f32::NEG_INFINITY)
                }
            }
        }
        Ok(())
    }

    fn accept(&self, _: u32) -> opsel_ops::Result<()> {
        *self.0.lock() = None;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_schema_whose_client_has_left_neither_waits_nor_takes_a_turn() {
        let (lock, client) = (Mutex::new(()), Arc::new(()));
        let (watched, turn) = (Arc::downgrade(&client), take_turn(&lock, &Arc::downgrade(&client)));
        assert!(turn.is_some());
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| take_turn(&lock, &watched).is_some());
            drop(client);
            assert!(!waiting.join().unwrap());
        });
        drop(turn);
        assert!(take_turn(&lock, &watched).is_none());
    }
}
