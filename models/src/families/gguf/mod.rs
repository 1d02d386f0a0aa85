//! The families as llama.cpp's converter writes them. Each form uses only what another crate could.

mod gemma;
mod llama;
mod phi3;
mod qwen;
