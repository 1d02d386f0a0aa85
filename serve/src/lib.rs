//! An OpenAI-compatible server for any device, with the proof that the device did the work.
//!
//! Three kinds of thread keep one client from stalling another. The caller's own runs the engine and nothing else. One
//! more moves the bytes of all connections. Each request has a thread for the rest: its JSON, its template, its grammar
//! and its text.
#![forbid(unsafe_code)]

mod api;
mod error;
mod generation;
mod grammar;
mod http;
mod limits;
mod metrics;
mod model;
mod schema;
mod worker;

use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use opsel_models::{Checkpoint, Engine};
use opsel_ops::{Context, Error, Result};
use tokio::sync::watch;

use crate::error::ApiError;
use crate::metrics::Metrics;
use crate::model::Model;
use crate::worker::{Command, Worker};

/// Where a [`Server`] listens, and whom it answers.
#[derive(Clone)]
pub struct ServerOptions {
    host: String,
    port: u16,
    api_key: Option<String>,
    max_queue: usize,
    shutdown_timeout: Duration,
}

impl ServerOptions {
    /// The most sequences that run or wait, unless another number is set.
    pub const DEFAULT_MAX_QUEUE: usize = 512;
    /// How long running requests may take after a signal, unless another time is set.
    pub const DEFAULT_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);

    /// Port 0 takes a free port. A host other than loopback needs an [API key](Self::api_key).
    pub fn new(host: impl Into<String>, port: u16) -> Self {
        let (max_queue, shutdown_timeout) = (Self::DEFAULT_MAX_QUEUE, Self::DEFAULT_SHUTDOWN_TIMEOUT);
        Self { host: host.into(), port, api_key: None, max_queue, shutdown_timeout }
    }

    /// Sets the bearer token that every request but `/health` must carry.
    pub fn api_key(self, api_key: Option<String>) -> Self {
        Self { api_key, ..self }
    }

    /// Sets the most sequences that run or wait. A request past that gets a 429.
    pub fn max_queue(self, max_queue: usize) -> Self {
        Self { max_queue, ..self }
    }

    /// Sets how long running requests may take after SIGTERM or SIGINT.
    pub fn shutdown_timeout(self, shutdown_timeout: Duration) -> Self {
        Self { shutdown_timeout, ..self }
    }
}

/// A port that is ready for a model. Binding comes first, so that a wrong address fails before any weights load.
pub struct Server {
    listener: TcpListener,
    address: SocketAddr,
    options: ServerOptions,
}

/// What the threads share.
struct Shared {
    model: Model,
    options: ServerOptions,
    metrics: Metrics,
    commands: mpsc::Sender<Command>,
    /// Set when the device fails.
    failure: watch::Sender<Option<ApiError>>,
}

impl Shared {
    /// The error for work that the engine did not finish.
    fn unavailable(&self) -> ApiError {
        self.failure.borrow().clone().unwrap_or_else(ApiError::stopping)
    }
}

impl Server {
    /// Takes the port.
    pub fn bind(options: ServerOptions) -> Result<Self> {
        let ServerOptions { host, port, api_key, .. } = &options;
        let failed = |error| Error::input(format!("cannot listen on port {port} of {host}: {error}"));
        let addresses: Vec<_> = (host.as_str(), *port).to_socket_addrs().map_err(failed)?.collect();
        match api_key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                return Err(Error::input("OPSEL_API_KEY must be one or more ASCII characters, with no space"));
            }
            None if !addresses.iter().all(|address| address.ip().is_loopback()) => {
                return Err(Error::input(format!(
                    "other machines could reach {host}: set OPSEL_API_KEY to a secret that clients must send"
                )));
            }
            _ => {}
        }
        let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
        Ok(Self { address: listener.local_addr().map_err(failed)?, listener, options })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves `engine`, which was loaded from `checkpoint` on `context`, under the model id `name`. It calls `ready` once
    /// it answers, and steps the engine on this thread until SIGTERM or SIGINT. An error means that the device failed.
    pub fn run(
        self,
        name: &str,
        checkpoint: Arc<Checkpoint>,
        context: &Context,
        engine: &mut Engine,
        ready: impl FnOnce(),
    ) -> Result<()> {
        let (commands, inbox) = mpsc::channel();
        let model = Model::new(name, checkpoint, engine.positions())?;
        let failure = watch::Sender::new(None);
        let shared = Arc::new(Shared { model, options: self.options, metrics: Metrics::new(), commands, failure });
        let cannot_start = |error: std::io::Error| Error::system(format!("cannot start the server: {error}"), error);
        let http = http::Listener::new(self.listener, shared.clone()).map_err(cannot_start)?;
        let http = thread::Builder::new().name("http".to_owned()).spawn(|| http.run()).map_err(cannot_start)?;
        ready();
        let result = Worker::new(&shared, context, engine).run(inbox);
        // Its panic has been printed, and has stopped the worker.
        http.join().map_err(|_| Error::device("the server's connections ended in a panic")).and(result)
    }
}
