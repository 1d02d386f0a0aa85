//! Sends and receives that give up.

use std::thread;
use std::time::{Duration, Instant};

use mpi::Tag;
use mpi::datatype::Equivalence;
use mpi::point_to_point::{Destination, Message, Source};
use mpi::request::{Request, Scope, StaticScope, scope};
use mpi::topology::{Communicator, SimpleCommunicator};
use opsel_ops::{Error, Result, Topic};

const HEARTBEAT: Tag = 0;
/// A wait that has lasted this long sleeps between its polls, so that the ranks of an idle server use no CPU.
const EAGER_FOR: Duration = Duration::from_millis(20);
const NAP: Duration = Duration::from_micros(500);

fn tag(topic: Topic) -> Tag {
    topic as Tag + 1
}

/// A wait for another rank.
struct Wait {
    began: Instant,
    last_heard: Instant,
    patience: Duration,
}

impl Wait {
    /// Lets other threads run, or fails if `rank` has been silent for too long.
    fn pause(&self, rank: usize) -> Result<()> {
        if self.last_heard.elapsed() > self.patience {
            let seconds = self.patience.as_secs();
            return Err(Error::device(format!(
                "rank {rank} has stalled or left: it gave no answer for {seconds} s (--rank-timeout)"
            )));
        }
        if self.began.elapsed() > EAGER_FOR {
            thread::sleep(NAP)
        } else {
            thread::yield_now()
        }
        Ok(())
    }

    /// After an error the request is abandoned, and its buffer must never be freed.
    fn complete<'a, S: Scope<'a>>(&self, mut request: Request<'a, [u8], S>, rank: usize) -> Result<()> {
        loop {
            request = match request.test() {
                Ok(_) => return Ok(()),
                Err(pending) => pending,
            };
            if let Err(error) = self.pause(rank) {
                abandon(request);
                return Err(error);
            }
        }
    }

    fn next_message(&mut self, topic: Topic, rank: usize) -> Result<(Message, usize)> {
        loop {
            match SimpleCommunicator::world().process_at_rank(rank as i32).immediate_matched_probe() {
                Some((message, status)) if status.tag() == HEARTBEAT => {
                    message.matched_receive_into(&mut [0u8; 0][..]);
                    // Rank 0 may take any time over its next order, but not in the middle of a pass.
                    if topic == Topic::Order {
                        self.last_heard = Instant::now();
                    }
                }
                Some((message, status)) if status.tag() == tag(topic) => {
                    return Ok((message, status.count(u8::equivalent_datatype()) as usize));
                }
                Some((message, _)) => {
                    // It would panic for not having been received.
                    std::mem::forget(message);
                    return Err(Error::device(format!("rank {rank} is at another call: its message is no {topic:?}")));
                }
                None => self.pause(rank)?,
            }
        }
    }
}

fn abandon<'a, S: Scope<'a>>(request: Request<'a, [u8], S>) {
    // SAFETY: MPI may go on using the buffer, and each caller's is static or is leaked.
    let _ = unsafe { request.into_raw() };
}

pub(crate) fn exchange(
    topic: Topic,
    outgoing: &[(usize, &[u8])],
    from: &[usize],
    patience: Duration,
) -> Result<Vec<Vec<u8>>> {
    if let Some((_, bytes)) = outgoing.iter().find(|(_, bytes)| i32::try_from(bytes.len()).is_err()) {
        return Err(Error::input(format!(
            "a message of {} bytes is past MPI's limit; use a smaller --prefill-chunk",
            bytes.len()
        )));
    }
    // MPI keeps the buffers of a transfer that never ends, so they cannot be the caller's.
    let (copies, mut received): (Vec<_>, _) = (outgoing.iter().map(|(_, bytes)| bytes.to_vec()).collect(), Vec::new());
    // Rank 0 sends no heartbeat while it waits for a third rank, which it should be the first to report.
    let patience = if topic == Topic::Order { patience.saturating_mul(2) } else { patience };
    let (world, mut wait) =
        (SimpleCommunicator::world(), Wait { began: Instant::now(), last_heard: Instant::now(), patience });
    let outcome = scope(|sending| {
        let send = |(&(rank, _), bytes): (&(usize, _), _)| {
            (
                world.process_at_rank(rank as i32).immediate_send_with_tag(sending, Vec::as_slice(bytes), tag(topic)),
                rank,
            )
        };
        let sends: Vec<_> = outgoing.iter().zip(&copies).map(send).collect();
        let all_received = from.iter().try_for_each(|&rank| {
            let (message, len) = wait.next_message(topic, rank)?;
            let mut bytes = vec![0; len];
            let outcome = scope(|receiving| {
                wait.complete(message.immediate_matched_receive_into(receiving, &mut bytes[..]), rank)
            });
            received.push(bytes);
            outcome
        });
        sends.into_iter().fold(all_received, |outcome, (request, rank)| match outcome {
            Ok(()) => wait.complete(request, rank),
            Err(error) => {
                abandon(request);
                Err(error)
            }
        })
    });
    match outcome {
        Ok(()) => Ok(received),
        Err(error) => {
            std::mem::forget((copies, received));
            Err(error)
        }
    }
}

/// Rank 0's signs of life. A rank that has not taken its last one gets no other.
pub(crate) struct Heartbeats(Vec<Option<Request<'static, [u8]>>>);

impl Heartbeats {
    pub(crate) fn new(ranks: usize) -> Self {
        Self((1..ranks).map(|_| None).collect())
    }

    pub(crate) fn send(&mut self) {
        let world = SimpleCommunicator::world();
        for (beat, rank) in self.0.iter_mut().zip(1..) {
            let send = || world.process_at_rank(rank).immediate_send_with_tag(StaticScope, &[][..], HEARTBEAT);
            *beat = Some(beat.take().and_then(|last| last.test().err()).unwrap_or_else(send));
        }
    }

    pub(crate) fn forget(self) {
        self.0.into_iter().flatten().filter_map(|beat| beat.test().err()).for_each(abandon);
    }
}
