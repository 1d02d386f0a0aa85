//! All of the served model that is not on the device.

use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};

use opsel_models::{ChatTemplate, Checkpoint, GenerationDefaults, Tokenizer};
use opsel_ops::{Error, Result};

use crate::error::{ApiError, ApiResult};
use crate::grammar::Grammars;

pub(crate) struct Model {
    pub name: String,
    pub loaded_at: u64,
    pub checkpoint: Arc<Checkpoint>,
    pub defaults: GenerationDefaults,
    /// The bias that keeps the model from the tokens that its config suppresses.
    pub suppression: Vec<(u32, f32)>,
    pub positions: usize,
    /// A base model has none, and still serves completions.
    template: Result<ChatTemplate>,
    /// Made for the first request that has a schema.
    grammars: OnceLock<ApiResult<Grammars>>,
}

impl Model {
    pub(crate) fn new(name: &str, checkpoint: Arc<Checkpoint>, positions: usize) -> Result<Self> {
        if checkpoint.tokenizer()?.is_none() {
            return Err(Error::input(format!("{name} has no tokenizer.json or GGUF vocabulary, which a server needs")));
        }
        let (template, defaults) = (checkpoint.chat_template(), checkpoint.generation_defaults()?);
        let (suppression, grammars) = (checkpoint.suppression()?, OnceLock::new());
        Ok(Self {
            name: name.to_owned(),
            loaded_at: now(),
            checkpoint,
            defaults,
            suppression,
            positions,
            template,
            grammars,
        })
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        self.checkpoint.tokenizer().ok().flatten().expect("`new` found it")
    }

    pub(crate) fn template(&self) -> ApiResult<&ChatTemplate> {
        self.template.as_ref().map_err(|error| ApiError::field("messages", error))
    }

    pub(crate) fn grammars(&self) -> ApiResult<&Grammars> {
        self.grammars.get_or_init(|| Grammars::new(self)).as_ref().map_err(Clone::clone)
    }

    pub(crate) fn check_ids(&self, field: &str, ids: impl IntoIterator<Item = u32>) -> ApiResult<()> {
        let size = self.checkpoint.vocab_size();
        match ids.into_iter().find(|&id| id as usize >= size) {
            Some(id) => Err(ApiError::field(field, format_args!("the token id {id} is past the vocabulary of {size}"))),
            None => Ok(()),
        }
    }

    pub(crate) fn check_prompt(&self, field: &str, ids: &[u32]) -> ApiResult<()> {
        match (ids.len(), self.positions) {
            (0, _) => Err(ApiError::field(field, "is empty; it needs at least one token")),
            (len, limit) if len > limit => {
                Err(too_long(field, format_args!("has {len} tokens, past the server's limit of {limit} positions")))
            }
            _ => self.check_ids(field, ids.iter().copied()),
        }
    }
}

/// Clients shorten a conversation when they see this code.
pub(crate) fn too_long(field: &str, problem: impl std::fmt::Display) -> ApiError {
    ApiError::field(field, problem).with_code("context_length_exceeded")
}

/// Seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs()
}
