//! `opsel serve`, through its socket. The real `openai` client and lm-eval are in `scripts/check_server.py`.
#![cfg(all(unix, feature = "serve"))]

mod chat;
mod completions;
mod connections;
mod guards;
mod life;
mod server;
mod soak;
