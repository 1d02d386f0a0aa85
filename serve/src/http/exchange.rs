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

use super::backlog::Backlog;
use crate::api::Fields;
use crate::error::{ApiError, ApiResult};
use crate::{Shared, limits};

/// Returns the whole answer, or none if it has sent a stream.
pub(super) type Endpoint = fn(&mut Exchange, Fields) -> ApiResult<Option<Value>>;

enum Part {
    Whole(String),
    /// With the room that it holds until its client takes it.
    Event {
        data: String,
        _room: Option<OwnedSemaphorePermit>,
    },
    Failed(ApiError),
}

/// Admits requests.
#[derive(Clone)]
pub(super) struct Gate {
    shared: Arc<Shared>,
    queue: Arc<Semaphore>,
    large_bodies: Arc<Semaphore>,
    arriving_bytes: Arc<Semaphore>,
    unsent_bytes: Arc<Semaphore>,
}

/// A request as its thread sees it.
pub(crate) struct Exchange {
    pub shared: Arc<Shared>,
    pub arrived: Instant,
    /// Dead once the client has left.
    pub client: Weak<()>,
    /// Unbounded, so that a slow reader holds no thread and no place in the queue. `backlog` bounds it.
    parts: mpsc::UnboundedSender<Part>,
    backlog: Backlog,
    places: OwnedSemaphorePermit,
    large_body: Option<OwnedSemaphorePermit>,
}

impl Gate {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        let sizes = [shared.options.max_queue, limits::LARGE_BODIES, limits::BUFFERED_BYTES, limits::BUFFERED_BYTES];
        let [queue, large_bodies, arriving_bytes, unsent_bytes] = sizes.map(|size| Arc::new(Semaphore::new(size)));
        Self { shared, queue, large_bodies, arriving_bytes, unsent_bytes }
    }

    pub(super) async fn answer(self, request: Request, endpoint: Endpoint) -> ApiResult<Response> {
        let arrived = Instant::now();
        let late = |_| ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        let (body, room) =
            tokio::time::timeout(limits::PATIENCE, self.read(request.into_body())).await.map_err(late)??;
        let large_body = if room.is_some() { Some(self.turn_to_parse().await?) } else { None };
        drop(room);
        let places = self.queue.clone().try_acquire_owned().map_err(|_| queue_is_full(&self.shared))?;
        let (client, (parts, mut answer)) = (Arc::new(()), mpsc::unbounded_channel());
        let (shared, backlog) = (self.shared, Backlog::new(self.unsent_bytes));
        let exchange =
            Exchange { shared, arrived, client: Arc::downgrade(&client), parts, backlog, places, large_body };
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
                Part::Whole(data) | Part::Event { data, .. } => format!("data: {data}\n\n"),
                Part::Failed(error) => format!("data: {}\n\n", error.to_json()),
            })
        });
        let headers = [(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")];
        Ok((headers, Body::from_stream(events)).into_response())
    }

    async fn turn_to_parse(&self) -> ApiResult<OwnedSemaphorePermit> {
        let turn = tokio::time::timeout(limits::PATIENCE, self.large_bodies.clone().acquire_owned()).await;
        turn.ok().and_then(Result::ok).ok_or_else(too_many_large_bodies)
    }

    /// The body, and for a large one its share of the bytes that may be arriving.
    async fn read(&self, body: Body) -> ApiResult<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
        let check = |bytes: u64| match bytes > limits::BODY_BYTES as u64 {
            true => Err(ApiError::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                format_args!("a body has at most {} bytes", limits::BODY_BYTES),
            )),
            false => Ok(()),
        };
        check(body.size_hint().lower())?;
        let (mut bytes, mut room, mut chunks) = (Vec::new(), None::<OwnedSemaphorePermit>, body.into_data_stream());
        while let Some(chunk) = chunks.next().await {
            bytes.extend_from_slice(&chunk.map_err(|_| ApiError::new(StatusCode::BAD_REQUEST, "the body is cut off"))?);
            check(bytes.len() as u64)?;
            if bytes.len() > limits::SMALL_BODY_BYTES {
                let more = bytes.len() - room.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
                let all = self.arriving_bytes.clone().try_acquire_many_owned(more as u32);
                let mut all = all.map_err(|_| too_many_large_bodies())?;
                room.into_iter().for_each(|earlier| all.merge(earlier));
                room = Some(all);
            }
        }
        Ok((bytes, room))
    }
}

impl Exchange {
    fn run(mut self, body: Vec<u8>, endpoint: Endpoint) {
        let work = AssertUnwindSafe(|| Fields::parse(body).and_then(|fields| endpoint(&mut self, fields)));
        let last = match catch_unwind(work).unwrap_or_else(|_| Err(ApiError::internal("the request ended in a panic")))
        {
            Ok(Some(whole)) => Part::Whole(whole.to_string()),
            Ok(None) => Part::Event { data: "[DONE]".to_owned(), _room: None },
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

    /// Gives up the place of a sequence that has ended. The last place is the thread's.
    pub(crate) fn dequeue(&mut self) {
        if self.places.num_permits() > 1 {
            drop(self.places.split(1));
        }
    }

    /// Sends one event of a stream. A client that has left is noticed by [`Self::client`].
    pub(crate) fn send(&self, event: &Value) -> ApiResult<()> {
        let data = event.to_string();
        let _room = Some(self.backlog.admit(data.len())?);
        let _ = self.parts.send(Part::Event { data, _room });
        Ok(())
    }
}

fn too_many_large_bodies() -> ApiError {
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many large bodies are arriving or waiting; try again later")
}

fn queue_is_full(shared: &Shared) -> ApiError {
    let limit = shared.options.max_queue;
    ApiError::new(
        StatusCode::TOO_MANY_REQUESTS,
        format_args!("the queue is full at {limit} sequences; try again later"),
    )
}
