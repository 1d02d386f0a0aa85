//! Checkpoints, the decoder and its families, KV paging and generation.
//!
//! Open a [`Checkpoint`], load it into an [`Engine`] on any device, and run [`Request`]s:
//!
//! ```
//! use opsel_models::{Checkpoint, Engine, EngineOptions, Request};
//! use opsel_ops::{Context, ContextOptions};
//!
//! let checkpoint = Checkpoint::open("../fixtures/tiny-mistral")?;
//! let context = Context::open(&ContextOptions::new("reference"))?;
//! let requests = [Request::new(vec![1, 72, 105], 4)];
//! let mut engine = Engine::load(&context, &checkpoint, &EngineOptions::default(), &requests)?;
//! let completions = engine.generate(&requests, |token| println!("{}", token.id))?;
//! assert_eq!(completions[0].token_ids.len(), 4);
//! # Ok::<(), opsel_ops::Error>(())
//! ```
//!
//! A new kind of model is a [`decoder::Family`], or implements [`Architecture`] and [`Model`] from [`blocks`].
#![deny(unsafe_code)]

mod architecture;
pub mod blocks;
mod checkpoint;
pub mod decoder;
mod engine;
mod families;
mod files;
mod hub;
mod inspect;
mod layers;
mod loader;
mod op_counts;
mod share;
mod stored;
mod text;

pub use architecture::{Architecture, KvSpec, Model, ModelSpec, architectures};
pub use checkpoint::{Checkpoint, GenerationDefaults, GgufTensor, GgufTranslation};
pub use engine::{
    Batch, Capacity, Completion, Constraint, Duty, Engine, EngineOptions, Event, FinishReason, Follower, Load,
    Occupancy, Penalties, PromptScore, Request, Sampling, StopStrings, Token, Usage, agree,
};
pub use files::{Config, decode_text};
pub use layers::{
    Attention, Bias, CausalConvolution, LayerState, Linear, Norm, Reduction, Rope, RopeConfig, RopePath, Rotary,
    TokenEmbedding,
};
pub use loader::Loader;
pub use op_counts::{OpCount, OpCounts};
pub use share::Share;
pub use stored::Stored;
pub use text::{ChatPrompt, ChatTemplate, Conversation, Ending, Message, TextStream, Tokenizer};

#[doc(hidden)]
pub mod __private {
    pub use inventory;

    pub use crate::architecture::{Registration, Resolved};
    pub use crate::checkpoint::GgufForm;
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x0b5e1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
