//! The processes that `mpirun` has started, as the ranks of a split model.
//!
//! MPI's own collectives wait for ever and cannot say for whom, and the order of their sums depends on a message's size. So
//! this crate sends from rank to rank, and polls.
#![cfg(feature = "mpi")]

mod transfer;

use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::{Communicator as _, SimpleCommunicator};
use opsel_ops::{Communicator, Error, Ranks, Result, Topic};
use parking_lot::Mutex;

/// Rank 0 tells the others this often that it is alive.
const HEARTBEAT: Duration = Duration::from_millis(250);

/// Whether this process may exit. Some launchers report success when a rank exits with 0 in the middle of a job.
static IS_IN_A_JOB: AtomicBool = AtomicBool::new(false);

extern "C" fn fail_an_early_exit() {
    if IS_IN_A_JOB.load(Ordering::Relaxed) {
        let message = format!("error: rank {} has left the job early\n", SimpleCommunicator::world().rank());
        // SAFETY: the pointer and the length are those of `message`, and `_exit` takes any code.
        unsafe {
            libc::write(libc::STDERR_FILENO, message.as_ptr().cast(), message.len());
            libc::_exit(1);
        }
    }
}

/// This process's part in a job. It must end by [`Job::finish`] or [`Job::abort`]: any other exit fails the job.
pub struct Job {
    /// Dropping it finalises MPI, which waits for all ranks.
    universe: std::mem::ManuallyDrop<Universe>,
    world: Arc<World>,
    ranks: Ranks,
    local: [usize; 2],
    heart: Option<JoinHandle<()>>,
}

struct World {
    rank: usize,
    size: usize,
    patience: Duration,
    /// MPI is called by one thread at a time. It holds false once the heartbeat is to stop.
    turn: Mutex<bool>,
}

impl RefUnwindSafe for World {}

impl Job {
    /// Starts MPI, which waits for all ranks and can be done once in a process. From then on, a rank that keeps another
    /// waiting for `patience` has stalled.
    pub fn join(patience: Duration) -> Result<Self> {
        let started = mpi::initialize_with_threading(Threading::Serialized);
        let (universe, threading) =
            started.ok_or_else(|| Error::input("MPI has been started before in this process"))?;
        let universe = std::mem::ManuallyDrop::new(universe);
        if threading < Threading::Serialized {
            return Err(Error::unavailable("this MPI cannot be called from two threads in turn"));
        }
        IS_IN_A_JOB.store(true, Ordering::Relaxed);
        // SAFETY: the handler is a plain function that lives as long as the process.
        unsafe { libc::atexit(fail_an_early_exit) };
        let all = universe.world();
        let (rank, size, machine) = (all.rank() as usize, all.size() as usize, all.split_shared(all.rank()));
        let local = [machine.rank() as usize, machine.size() as usize];
        drop(machine);
        let world = Arc::new(World { rank, size, patience, turn: Mutex::new(true) });
        let beating = world.clone();
        let heart = (rank == 0).then(|| thread::spawn(move || beating.beat()));
        Ok(Self { universe, ranks: Ranks::new(world.clone()), world, local, heart })
    }

    /// All ranks of the job.
    pub fn ranks(&self) -> &Ranks {
        &self.ranks
    }

    /// This rank's number among those on its machine.
    pub fn local_rank(&self) -> usize {
        self.local[0]
    }

    /// The number of ranks on its machine.
    pub fn local_size(&self) -> usize {
        self.local[1]
    }

    /// Ends MPI, which waits for all ranks to do the same.
    pub fn finish(self) {
        *self.world.turn.lock() = false;
        if let Some(heart) = self.heart {
            heart.thread().unpark();
            // It cannot have panicked in a way that still matters.
            let _ = heart.join();
        }
        drop(std::mem::ManuallyDrop::into_inner(self.universe));
        IS_IN_A_JOB.store(false, Ordering::Relaxed);
    }

    /// Ends every rank of the job, with this exit code.
    pub fn abort(self, code: u8) -> ! {
        IS_IN_A_JOB.store(false, Ordering::Relaxed);
        let _turn = self.world.turn.lock();
        self.universe.world().abort(code.into())
    }
}

impl World {
    fn beat(&self) {
        let mut beats = transfer::Heartbeats::new(self.size);
        loop {
            thread::park_timeout(HEARTBEAT);
            // While the other thread has the turn it is talking to the ranks itself.
            match self.turn.try_lock() {
                Some(goes_on) if *goes_on => beats.send(),
                Some(_) => return beats.forget(),
                None => {}
            }
        }
    }
}

impl Communicator for World {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn exchange(&self, topic: Topic, outgoing: &[(usize, &[u8])], from: &[usize]) -> Result<Vec<Vec<u8>>> {
        let _turn = self.turn.lock();
        transfer::exchange(topic, outgoing, from, self.patience)
    }
}
