//! The built-in families. Each uses only what another crate could, with the defaults of `transformers`.

// Another crate cannot write a `Family` as a struct literal, and these files are its examples.
#![allow(clippy::field_reassign_with_default)]

mod deepseek_v3;
mod gemma2;
mod gemma3;
mod gemma4;
mod gguf;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral;
mod mistral3;
mod olmo;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;
