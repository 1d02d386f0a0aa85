//! Connections, from the first one to the server's end.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{self, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::socket::Socket;
use crate::worker::Command;
use crate::{Shared, limits};

/// For last words to reach a client: an error in its stream, a refusal of the body that it is still sending, or a
/// failed `/health`.
const LINGER: Duration = Duration::from_secs(1);
/// A schema is compiled by recursion, at worst through all of its subschemas.
const STACK_BYTES: usize = 64 << 20;

pub(crate) struct Listener {
    listener: TcpListener,
    signals: Signals,
    shared: StopOnDrop,
    runtime: Runtime,
}

/// The engine's loop ends with this thread, however that ends.
struct StopOnDrop(Arc<Shared>);

impl Drop for StopOnDrop {
    fn drop(&mut self) {
        let _ = self.0.commands.send(Command::Stop);
    }
}

impl Listener {
    /// From here on a signal stops the server and not the process.
    pub(crate) fn new(listener: std::net::TcpListener, shared: Arc<Shared>) -> io::Result<Self> {
        let mut builder = runtime::Builder::new_current_thread();
        builder.enable_all().max_blocking_threads(shared.options.max_queue.max(1)).thread_stack_size(STACK_BYTES);
        let runtime = builder.thread_name("request").build()?;
        let entered = runtime.enter();
        listener.set_nonblocking(true)?;
        let (listener, signals) = (TcpListener::from_std(listener)?, Signals::new()?);
        drop(entered);
        Ok(Self { listener, signals, shared: StopOnDrop(shared), runtime })
    }

    pub(crate) fn run(self) {
        let Self { listener, mut signals, shared: engine, runtime } = self;
        let shared = engine.0.clone();
        runtime.block_on(async {
            // Each connection holds a receiver until its last response is written.
            let closing = watch::Sender::new(());
            let mut failure = shared.failure.subscribe();
            let device_failed = async {
                let _ = failure.wait_for(Option::is_some).await;
                sleep(LINGER).await;
            };
            let grace = tokio::select! {
                () = accept(listener, super::router(shared.clone()), &closing) => Duration::ZERO,
                () = device_failed => Duration::ZERO,
                () = signals.next() => shared.options.shutdown_timeout,
            };
            closing.send_replace(());
            tokio::select! {
                _ = timeout(grace, closing.closed()) => {}
                () = signals.next() => {}
            }
            drop(engine);
            let _ = timeout(LINGER, closing.closed()).await;
        });
        runtime.shutdown_background();
    }
}

async fn accept(listener: TcpListener, router: Router, closing: &watch::Sender<()>) {
    let slots = Arc::new(Semaphore::new(limits::CONNECTIONS));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                let connection = converse(stream, router.clone(), closing.subscribe());
                tokio::spawn(async move { (connection.await, slot) });
            }
            // The process is out of descriptors, until a connection closes.
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

/// An error here is the client's, and ends only its connection.
async fn converse(mut stream: TcpStream, router: Router, mut closing: watch::Receiver<()>) {
    let _ = stream.set_nodelay(true);
    {
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(limits::PATIENCE).max_buf_size(limits::HEAD_BYTES);
        let mut connection =
            pin!(http.serve_connection(TokioIo::new(Socket::new(&stream)), TowerToHyperService::new(router)));
        tokio::select! {
            _ = &mut connection => {}
            () = left(&stream) => {}
            _ = closing.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
            }
        }
    }
    drop(closing);
    // To close with bytes unread would reset the connection, and the client could lose the refusal of those bytes.
    let discard = async {
        let _ = stream.shutdown().await;
        let mut unread = vec![0; limits::HEAD_BYTES];
        while stream.readable().await.is_ok() {
            match stream.try_read(&mut unread) {
                Ok(1..) => tokio::task::yield_now().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                _ => break,
            }
        }
    };
    let _ = timeout(LINGER, discard).await;
}

/// Ends once the client has closed its side. hyper stops looking for that while it holds bytes that follow a request.
async fn left(stream: &TcpStream) {
    loop {
        let is_closed = stream.ready(Interest::READABLE).await.map_or(true, |ready| ready.is_read_closed());
        // hyper has its turn, to read what has come or to send a quick answer.
        sleep(Duration::from_millis(20)).await;
        if is_closed {
            return;
        }
    }
}

/// SIGTERM and SIGINT.
#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
