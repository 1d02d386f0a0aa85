//! The families as llama.cpp's converter writes them. Each form uses only what another crate could.

mod deepseek;
mod gemma;
mod gpt_oss;
mod lfm2;
mod llama;
mod olmo;
mod phi3;
mod qwen;
mod qwen3_5;
