//! The built-in families. Each uses only what another crate could, with the defaults of `transformers`.

// Another crate cannot write a `Family` as a struct literal, and these files are its examples.
#![allow(clippy::field_reassign_with_default)]

mod gemma3;
mod gguf;
mod gpt2;
mod gpt_neox;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
