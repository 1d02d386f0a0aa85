//! Repacks weights while a model loads, on a core that would be idle. What is left is repacked by the calls that read it.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use opsel_ops::Result;

use crate::matrix::Matrix;
use crate::pages::Arena;
use crate::panels::Panels;

pub(crate) struct Repacker {
    worker: Option<(mpsc::Sender<Weak<Matrix>>, JoinHandle<()>)>,
    /// Whether a matrix has been read since the last one was added.
    running: Arc<AtomicBool>,
    arena: Arena,
    compact: bool,
}

impl Repacker {
    /// Without a thread of its own, it leaves all to the calls.
    pub(crate) fn new(own_thread: bool, compact: bool) -> io::Result<Self> {
        let mut repacker = Self { worker: None, running: Arc::default(), arena: Arena::new(64 << 20), compact };
        if own_thread {
            let ((sender, receiver), running) = (mpsc::channel(), Arc::clone(&repacker.running));
            let work = move || work(&receiver, &running);
            repacker.worker = Some((sender, thread::Builder::new().name("opsel-repack".into()).spawn(work)?));
        }
        Ok(repacker)
    }

    pub(crate) fn add(&self, panels: Panels) -> Result<Arc<Matrix>> {
        let matrix = Arc::new(Matrix::new(panels, self.compact, &self.arena, Arc::clone(&self.running))?);
        self.running.store(false, Relaxed);
        if let Some((sender, _)) = &self.worker {
            let _ = sender.send(Arc::downgrade(&matrix));
        }
        Ok(matrix)
    }
}

fn work(arrivals: &mpsc::Receiver<Weak<Matrix>>, running: &AtomicBool) {
    let mut mapped = VecDeque::new();
    loop {
        // Mapping a weight's pages saves the first pass more, for the time spent, than repacking it, so it goes first.
        let arrival = if mapped.is_empty() { arrivals.recv().ok() } else { arrivals.try_recv().ok() };
        let wanted = |matrix: &Weak<Matrix>| matrix.upgrade().filter(|_| !running.load(Relaxed));
        if let Some(arrival) = arrival {
            wanted(&arrival).inspect(|matrix| matrix.map_host());
            mapped.push_back(arrival);
        } else if let Some(next) = mapped.pop_front() {
            wanted(&next).inspect(|matrix| matrix.repack_while_idle());
        } else {
            return;
        }
    }
}

impl Drop for Repacker {
    fn drop(&mut self) {
        self.running.store(true, Relaxed);
        if let Some((sender, thread)) = self.worker.take() {
            drop(sender);
            // A weight that the thread did not finish is still read from the checkpoint, so nothing is lost.
            let _ = thread.join();
        }
    }
}
