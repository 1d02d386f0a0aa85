//! Repacks weights in the background, so that a model's first token does not wait for all of them.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak, mpsc};
use std::thread::{self, JoinHandle};

use crate::ThreadPool;
use crate::panels::Panels;

pub(crate) struct Repacker {
    worker: Option<(mpsc::Sender<Weak<Panels>>, JoinHandle<()>)>,
    stop: Arc<AtomicBool>,
    queued: RefCell<Vec<Weak<Panels>>>,
}

impl Repacker {
    /// Without a thread of its own, it repacks each weight as it is given.
    pub(crate) fn new(own_thread: bool) -> io::Result<Self> {
        let mut repacker = Self { worker: None, stop: Arc::default(), queued: RefCell::default() };
        if own_thread {
            let ((sender, receiver), stop) = (mpsc::channel(), Arc::clone(&repacker.stop));
            let work = move || work(&receiver, &stop);
            repacker.worker = Some((sender, thread::Builder::new().name("opsel-repack".into()).spawn(work)?));
        }
        Ok(repacker)
    }

    pub(crate) fn push(&self, panels: &Arc<Panels>, pool: &ThreadPool) {
        self.stop.store(false, Relaxed);
        match &self.worker {
            Some((sender, _)) if sender.send(Arc::downgrade(panels)).is_ok() => {
                self.queued.borrow_mut().push(Arc::downgrade(panels));
            }
            _ => panels.repack(pool),
        }
    }

    /// Gives the pool its cores back, once a model runs. What is left is repacked by the calls that need it.
    pub(crate) fn stand_down(&self) {
        self.stop.store(true, Relaxed);
    }

    /// Repacks all that is left, from the other end of the queue.
    pub(crate) fn finish(&self, pool: &ThreadPool) {
        self.queued.take().iter().rev().filter_map(Weak::upgrade).for_each(|panels| panels.repack(pool));
    }
}

fn work(arrivals: &mpsc::Receiver<Weak<Panels>>, stop: &AtomicBool) {
    let mut mapped = VecDeque::new();
    loop {
        // Mapping a weight's pages saves the first pass more, for the time spent, than repacking it, so it goes first.
        let arrival = if mapped.is_empty() { arrivals.recv().ok() } else { arrivals.try_recv().ok() };
        let wanted = |panels: &Weak<Panels>| panels.upgrade().filter(|_| !stop.load(Relaxed));
        if let Some(arrival) = arrival {
            wanted(&arrival).inspect(|panels| panels.map_host());
            mapped.push_back(arrival);
        } else if let Some(next) = mapped.pop_front() {
            wanted(&next).inspect(|panels| panels.repack_while(|| !stop.load(Relaxed)));
        } else {
            return;
        }
    }
}

impl Drop for Repacker {
    fn drop(&mut self) {
        self.stand_down();
        if let Some((sender, thread)) = self.worker.take() {
            drop(sender);
            // A weight that the thread did not finish is still read from the checkpoint, so nothing is lost.
            let _ = thread.join();
        }
    }
}
