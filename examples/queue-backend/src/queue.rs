//! Runs jobs in order, on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::Duration;

use opsel::ops::{Error, Result};

/// An idle chip takes this long to start.
const LATENCY: Duration = Duration::from_micros(100);

/// Work with its addresses baked in, which can run any number of times.
pub type Job = Arc<dyn Fn() + Send + Sync>;

#[derive(Clone)]
pub struct Stream(Sender<Job>);

impl Stream {
    pub fn start() -> Self {
        let (sender, jobs) = channel::<Job>();
        thread::spawn(move || {
            while let Ok(first) = jobs.recv() {
                thread::sleep(LATENCY);
                [first].into_iter().chain(jobs.try_iter()).for_each(|job| job());
            }
        });
        Self(sender)
    }

    pub fn push(&self, job: Job) -> Result<()> {
        self.0.send(job).map_err(|_| stopped())
    }

    pub fn wait(&self) -> Result<()> {
        let (done, is_done) = channel();
        self.push(Arc::new(move || done.send(()).unwrap_or(())))?;
        is_done.recv().map_err(|_| stopped())
    }
}

fn stopped() -> Error {
    Error::device("a kernel has stopped the queue")
}
