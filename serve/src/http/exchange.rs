//! One request that takes work: its body, its place in the queue, its thread, and the way back to its connection.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::Instant;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::api::Fields;
use crate::error::{ApiError, ApiResult};
use crate::{Shared, limits};

/// Returns the whole answer, or none if it has sent a stream.
pub(super) type Endpoint = fn(&mut Exchange, Fields) -> ApiResult<Option<Value>>;

enum Part {
    Whole(String),
    Event(String),
    Failed(ApiError),
}

/// Admits requests.
#[derive(Clone)]
pub(super) struct Gate {
    shared: Arc<Shared>,
    queue: Arc<Semaphore>,
    large_bodies: Arc<Semaphore>,
}

/// A request as its thread sees it.
pub(crate) struct Exchange {
    pub shared: Arc<Shared>,
    pub arrived: Instant,
    /// Dead once the client has left.
    pub client: Weak<()>,
    /// Unbounded, so that a slow reader holds no thread and no place in the queue. An answer's own limits bound it.
    parts: mpsc::UnboundedSender<Part>,
    places: OwnedSemaphorePermit,
    large_body: Option<OwnedSemaphorePermit>,
}

impl Gate {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let queue = Arc::new(Semaphore::new(shared.options.max_queue));
        Self { shared, queue, large_bodies: Arc::new(Semaphore::new(limits::LARGE_BODIES)) }
    }

    pub(super) async fn answer(self, request: Request, endpoint: Endpoint) -> ApiResult<Response> {
        let arrived = Instant::now();
        let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        let (body, large_body) =
            tokio::time::timeout(limits::PATIENCE, self.read(request.into_body())).await.map_err(late)??;
        let places = self.queue.try_acquire_owned().map_err(|_| queue_is_full(&self.shared))?;
        let (client, (parts, mut answer)) = (Arc::new(()), mpsc::unbounded_channel());
        let exchange =
            Exchange { shared: self.shared, arrived, client: Arc::downgrade(&client), parts, places, large_body };
        tokio::task::spawn_blocking(move || exchange.run(body, endpoint));

        // Nothing is sent before the first token, so that a failure until then has its own status.
        let first = match answer.recv().await.ok_or_else(ApiError::stopping)? {
            Part::Whole(body) => return Ok(super::json_text(body)),
            Part::Failed(error) => return Err(error),
            event => event,
        };
        let rest = stream::poll_fn(move |context| {
            let _held_by_the_stream = &client;
            answer.poll_recv(context)
        });
        let events = stream::iter([first]).chain(rest).map(|part| {
            Ok::<_, Infallible>(match part {
                Part::Whole(data) | Part::Event(data) => format!("data: {data}\n\n"),
                Part::Failed(error) => format!("data: {}\n\n", error.to_json()),
            })
        });
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    async fn read(&self, body: Body) -> ApiResult<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
        let check = |bytes: u64| match bytes > limits::BODY_BYTES as u64 {
            true => Err(ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format_args!("a body has at most {} bytes", limits::BODY_BYTES),
            )),
            false => Ok(()),
        };
        check(body.size_hint().lower())?;
        let (mut bytes, mut turn, mut chunks) = (Vec::new(), None, body.into_data_stream());
        while let Some(chunk) = chunks.next().await {
            bytes.extend_from_slice(&chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body is cut off"))?);
            check(bytes.len() as u64)?;
            if bytes.len() > limits::SMALL_BODY_BYTES && turn.is_none() {
                turn = self.large_bodies.clone().acquire_owned().await.ok();
            }
        }
        Ok((bytes, turn))
    }
}

impl Exchange {
    fn run(mut self, body: Vec<u8>, endpoint: Endpoint) {
        let work = AssertUnwindSafe(|| Fields::parse(body).and_then(|fields| endpoint(&mut self, fields)));
        let last = match catch_unwind(work).unwrap_or_else(|_| Err(ApiError::internal("the request ended in a panic")))
        {
            Ok(Some(whole)) => Part::Whole(whole.to_string()),
            Ok(None) => Part::Event("[DONE]".to_owned()),
            Err(error) => Part::Failed(error),
        };
        // A client that has its answer must find its place free.
        drop(self.places);
        let _ = self.parts.send(last);
    }

    /// Ends the preparation, and takes a place in the queue for each of `sequences`.
    pub(crate) fn enqueue(&mut self, sequences: usize) -> ApiResult<()> {
        self.large_body = None;
        let limit = self.shared.options.max_queue;
        if sequences > limit {
            return Err(ApiError::field("n", format_args!("{sequences} choices never fit the queue of {limit}")));
        }
        let more = self.places.semaphore().clone().try_acquire_many_owned(sequences.saturating_sub(1) as u32);
        self.places.merge(more.map_err(|_| queue_is_full(&self.shared))?);
        Ok(())
    }

    /// Sends one event of a stream. A client that has left is noticed by [`Self::client`].
    pub(crate) fn send(&self, event: &Value) {
        let _ = self.parts.send(Part::Event(event.to_string()));
    }
}

fn queue_is_full(shared: &Shared) -> ApiError {
    let limit = shared.options.max_queue;
    ApiError::new(
        StatusCode::TOO_MANY_REQUESTS,
        format_args!("the queue is full at {limit} sequences; try again later"),
    )
}
