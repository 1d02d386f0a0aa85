//! Bounds the events that clients have not yet taken.

use std::sync::Arc;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::error::{ApiError, ApiResult};
use crate::limits;

/// The events of one stream that wait for its client.
pub(super) struct Backlog {
    own_places: Arc<Semaphore>,
    shared_bytes: Arc<Semaphore>,
}

impl Backlog {
    pub(super) fn new(shared_bytes: Arc<Semaphore>) -> Self {
        Self { own_places: Arc::new(Semaphore::new(limits::FEW_EVENTS)), shared_bytes }
    }

    /// Room for an event of this size, until the permit is dropped. When other streams have used up the bytes that all
    /// share, it is one of this stream's own places, so a client that keeps up never pays for those that do not.
    pub(super) fn admit(&self, bytes: usize) -> ApiResult<OwnedSemaphorePermit> {
        let shared = self.shared_bytes.clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        shared
            .or_else(|_| self.own_places.clone().try_acquire_owned())
            .map_err(|_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "the client reads its stream too slowly"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_that_is_never_read_ends_and_one_that_is_read_goes_on() {
        let shared = Arc::new(Semaphore::new(1000));
        let [unread, read] = [(); 2].map(|()| Backlog::new(shared.clone()));
        let waiting = Vec::from_iter((0..1000).map_while(|_| unread.admit(100).ok()));
        assert_eq!(waiting.len(), 10 + limits::FEW_EVENTS);
        assert!((0..1000).all(|_| read.admit(100).is_ok()));
        drop(waiting);
        assert_eq!(shared.available_permits(), 1000);
    }
}
