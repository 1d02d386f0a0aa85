//! What one client may ask for. `docs/serving.md` states each.

use std::time::Duration;

pub(crate) const BODY_BYTES: usize = 4 << 20;
/// Parsed JSON takes many times its size, so only a few bodies larger than this are parsed at once.
pub(crate) const SMALL_BODY_BYTES: usize = 64 << 10;
pub(crate) const LARGE_BODIES: usize = 8;
/// For all such bodies that are still arriving, and as much again for all events that clients have not yet taken.
pub(crate) const BUFFERED_BYTES: usize = 256 << 20;
/// A stream may fall this much further behind when those bytes are used up.
pub(crate) const FEW_EVENTS: usize = 64;
pub(crate) const HEAD_BYTES: usize = 64 << 10;
pub(crate) const CONNECTIONS: usize = 4096;
/// For a request's head to arrive, for its body, for a large body's turn, and for a client to take any byte.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// Prompts times `n`.
pub(crate) const CHOICES: usize = 128;
pub(crate) const TOP_LOGPROBS: usize = 20;
/// The log-probs that a request's echoed prompts may have in all.
pub(crate) const PROMPT_LOGPROBS: usize = 1 << 20;
/// Those of the generated tokens of an answer that is not streamed. Each takes up to 900 bytes until it is sent.
pub(crate) const ANSWER_LOGPROBS: usize = 1 << 18;
pub(crate) const STOP_STRINGS: usize = 64;
/// Of one stop string, or a salt.
pub(crate) const WORD_BYTES: usize = 1 << 10;
/// Stop tokens, and biased ones.
pub(crate) const LISTED_TOKENS: usize = 1 << 10;
pub(crate) const SCHEMA_BYTES: usize = 256 << 10;
pub(crate) const SCHEMA_PARTS: usize = 3000;
pub(crate) const EXPANDED_SCHEMA_BYTES: usize = 256 << 20;
/// A schema that expands to more may take seconds to compile, so only one such is compiled at a time.
pub(crate) const SMALL_SCHEMA_BYTES: usize = 512 << 10;
/// Encoding takes some 200 bytes of memory for each byte, and `/tokenize` is not held to the model's positions.
pub(crate) const TOKENIZE_BYTES: usize = 1 << 20;
