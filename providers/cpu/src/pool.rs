//! A persistent fork-join pool for jobs that last microseconds.
//!
//! A job is a range of task numbers, dealt out in equal runs, one to each thread. A thread takes tasks from the front
//! of its own run and then from the back of the others'. The caller waits only for tasks that were taken, never for a
//! worker to turn up, so a worker that is asleep or has lost its core costs its share of the speed and no more.

use std::any::Any;
use std::cell::Cell;
use std::marker::PhantomData;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;
use std::{fmt, io, mem};

use parking_lot::Mutex;

use crate::threads::{self, AtomicBool, AtomicU64, AtomicUsize, Instant, JoinHandle, Slot, fence, spin_until};

/// How long a worker stays awake without a job. It covers the gap between two decode steps.
const IDLE: Duration = Duration::from_micros(500);

/// How long the caller polls for the last tasks. After that their thread has probably lost its core, so the caller
/// naps: the kernel moves a waiting thread to an idle core, but not to one that only yields.
const PATIENCE: Duration = Duration::from_micros(250);
const NAP: Duration = Duration::from_micros(30);

type Job<'a> = dyn Fn(usize) + Sync + 'a;

/// The threads of a [`Cpu`](crate::Cpu) device. The calling thread is one of them; the others sleep when idle.
pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Also makes the pool `!Sync`, so that only one thread ever posts jobs.
    busy: Cell<bool>,
    /// What `finished` reads between jobs.
    settled: Cell<usize>,
}

struct Shared {
    runs: Box<[Padded<Run>]>,
    /// Tasks that workers have finished since the pool began.
    finished: Padded<AtomicUsize>,
    sleepers: Padded<AtomicUsize>,
    panicked: AtomicBool,
    /// None is dropped while a job runs: that could panic too, and unwind past threads that still hold the job.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
    stop: AtomicBool,
}

/// Keeps a value off the cache lines of its neighbours.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

/// One thread's part of a job, in one cache line: each line that crosses between cores costs a tenth of a small job.
struct Run {
    /// The first task that is left, in the low half, and the end, in the high half.
    tasks: AtomicU64,
    job: Slot<*const Job<'static>>,
}

// SAFETY: `job` points to a `Sync` closure. It is written only while no task is out, and read only by a thread that
// holds one of the run's tasks.
unsafe impl Sync for Run {}
// SAFETY: as above.
unsafe impl Send for Run {}

impl Run {
    fn has_task(bits: u64) -> bool {
        (bits as u32) < (bits >> 32) as u32
    }

    fn is_empty(&self) -> bool {
        !Self::has_task(self.tasks.load(Relaxed))
    }

    /// # Safety
    /// None of the run's tasks may be out, and `job` must outlive all of the new ones.
    unsafe fn fill(&self, tasks: Range<usize>, job: &Job<'_>) {
        // SAFETY: the caller's promise.
        unsafe { self.job.set(mem::transmute::<*const Job<'_>, *const Job<'static>>(job)) };
        self.tasks.store((tasks.end as u64) << 32 | tasks.start as u64, Release);
    }

    fn take_front(&self) -> Option<usize> {
        let before = self.tasks.fetch_update(Acquire, Relaxed, |bits| Self::has_task(bits).then(|| bits + 1));
        before.ok().map(|bits| bits as u32 as usize)
    }

    fn take_back(&self) -> Option<usize> {
        let before = self.tasks.fetch_update(Acquire, Relaxed, |bits| Self::has_task(bits).then(|| bits - (1 << 32)));
        before.ok().map(|bits| (bits >> 32) as usize - 1)
    }
}

impl Shared {
    /// Runs tasks until there are none to take, and returns how many it ran.
    fn drain(&self, me: usize) -> usize {
        let mut ran = 0;
        while let Some(task) = self.runs[me].0.take_front() {
            self.run(&self.runs[me].0, task);
            ran += 1;
        }
        for other in self.runs[me + 1..].iter().chain(&self.runs[..me]) {
            while let Some(task) = other.0.take_back() {
                self.run(&other.0, task);
                ran += 1;
            }
        }
        ran
    }

    fn run(&self, from: &Run, task: usize) {
        // SAFETY: taking the task synchronised with the posting of its job, and the poster keeps the job alive and in
        // place until the task is reported finished.
        let job = unsafe { &*from.job.get() };
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| job(task))) {
            self.panics.lock().push(payload);
            self.panicked.store(true, Relaxed);
        }
    }

    fn work(&self, me: usize) {
        while self.await_job(&self.runs[me].0) {
            let ran = self.drain(me);
            if ran > 0 {
                self.finished.0.fetch_add(ran, Release);
            }
        }
    }

    /// Waits until `run` has a task. Returns false when the pool is closing.
    fn await_job(&self, run: &Run) -> bool {
        let mut idle_since = None;
        while !spin_until(|| !run.is_empty()) {
            if self.stop.load(Relaxed) {
                return false;
            }
            if idle_since.get_or_insert_with(Instant::now).elapsed() < IDLE {
                threads::yield_now();
                continue;
            }
            self.sleepers.0.fetch_add(1, Relaxed);
            // Pairs with the fence in `post`: this thread sees the task, or the poster sees the sleeper.
            fence(SeqCst);
            if run.is_empty() {
                threads::park();
            }
            self.sleepers.0.fetch_sub(1, Relaxed);
            idle_since = None;
        }
        true
    }
}

impl ThreadPool {
    pub(crate) fn new(threads: NonZeroUsize) -> io::Result<Self> {
        let no_job: &'static Job<'static> = &|_| ();
        let run = |_| Padded(Run { tasks: AtomicU64::new(0), job: Slot::new(no_job) });
        let shared = Arc::new(Shared {
            runs: (0..threads.get()).map(run).collect(),
            finished: Padded::default(),
            sleepers: Padded::default(),
            panicked: AtomicBool::new(false),
            panics: Mutex::default(),
            stop: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new(), busy: Cell::new(false), settled: Cell::new(0) };
        for me in 1..threads.get() {
            let shared = Arc::clone(&pool.shared);
            pool.workers.push(threads::Builder::new().name(format!("opsel-cpu-{me}")).spawn(move || shared.work(me))?);
        }
        Ok(pool)
    }

    /// The number of threads, the caller included.
    pub fn threads(&self) -> usize {
        self.shared.runs.len()
    }

    /// Calls `job` once for each number in `0..tasks`, in parallel, and returns when all calls have.
    ///
    /// A thread mostly gets consecutive numbers in rising order. The first panic in a task resumes in the caller.
    pub fn for_each(&self, tasks: usize, job: impl Fn(usize) + Sync) {
        self.fork_join(tasks, &job);
    }

    /// Splits `data` into chunks of `chunk_len` items and calls `job` on each, in parallel, with the chunk's number.
    ///
    /// The last chunk may be shorter. A `chunk_len` of zero counts as one.
    pub fn for_each_chunk<T: Send>(&self, data: &mut [T], chunk_len: usize, job: impl Fn(usize, &mut [T]) + Sync) {
        let (len, chunk_len) = (data.len(), chunk_len.max(1));
        let data = Disjoint::new(data);
        self.for_each(len.div_ceil(chunk_len), move |chunk| {
            let start = chunk * chunk_len;
            // SAFETY: each number comes once, and chunks do not overlap.
            job(chunk, unsafe { data.slice(start, chunk_len.min(len - start)) });
        });
    }

    fn fork_join(&self, tasks: usize, job: &Job<'_>) {
        if tasks < 2 || self.workers.is_empty() || u32::try_from(tasks).is_err() || self.busy.replace(true) {
            return (0..tasks).for_each(job);
        }
        let shared = &*self.shared;
        self.post(tasks, job);
        let settled = self.settled.get().wrapping_add(tasks - shared.drain(0));
        let mut waiting_since = None;
        while !spin_until(|| shared.finished.0.load(Acquire) == settled) {
            if waiting_since.get_or_insert_with(Instant::now).elapsed() < PATIENCE {
                threads::yield_now();
            } else {
                threads::sleep(NAP);
            }
        }
        self.settled.set(settled);
        self.busy.set(false);
        if shared.panicked.load(Relaxed) {
            shared.panicked.store(false, Relaxed);
            let mut payloads = mem::take(&mut *shared.panics.lock());
            for later in payloads.drain(1..) {
                // What this drop panics with could panic in its turn, without end.
                let _ = catch_unwind(AssertUnwindSafe(|| drop(later))).map_err(mem::forget);
            }
            resume_unwind(payloads.remove(0));
        }
    }

    fn post(&self, tasks: usize, job: &Job<'_>) {
        let shared = &*self.shared;
        let threads = self.threads().min(tasks);
        let start = |thread: usize| (thread * tasks).div_ceil(threads);
        for (thread, run) in shared.runs[..threads].iter().enumerate().rev() {
            // SAFETY: the last job has finished, and `fork_join` neither returns nor unwinds before this one has.
            unsafe { run.0.fill(start(thread)..start(thread + 1), job) };
        }
        fence(SeqCst);
        if shared.sleepers.0.load(Relaxed) > 0 {
            self.workers[..threads - 1].iter().for_each(|worker| worker.thread().unpark());
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stop.store(true, Relaxed);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
        for worker in self.workers.drain(..) {
            // Workers catch the panics of their tasks, so there is nothing to report.
            let _ = worker.join();
        }
    }
}

impl fmt::Debug for ThreadPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPool").field("threads", &self.threads()).finish()
    }
}

/// A mutable slice of which several tasks write separate parts.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only hands parts of a `&mut [T]` to other threads.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(data: &'a mut [T]) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), borrow: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn address(&self, at: usize) -> *const T {
        self.start.wrapping_add(at)
    }

    /// # Safety
    /// No other live slice may overlap this one.
    #[inline(always)]
    pub(crate) unsafe fn slice(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    fn pool(threads: usize) -> ThreadPool {
        ThreadPool::new(NonZeroUsize::new(threads).unwrap()).unwrap()
    }

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 3, 9] {
            let pool = pool(threads);
            for tasks in (0..40).cycle().take(2000) {
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.for_each(tasks, |task| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1), "{tasks} tasks on {threads} threads");
            }
        }
    }

    #[test]
    fn chunks_cover_the_slice_and_the_last_is_short() {
        let mut data = [0; 10];
        pool(3).for_each_chunk(&mut data, 4, |number, chunk| chunk.fill(10 * number + chunk.len()));
        assert_eq!(data, [4, 4, 4, 4, 14, 14, 14, 14, 22, 22]);
    }

    #[test]
    fn idle_workers_sleep_and_wake_for_the_next_job() {
        let pool = pool(3);
        while pool.shared.sleepers.0.load(Relaxed) < 2 {
            threads::sleep(IDLE);
        }
        let (all_awake, leaders) = (Barrier::new(3), AtomicUsize::new(0));
        pool.for_each(3, |_| _ = leaders.fetch_add(usize::from(all_awake.wait().is_leader()), Relaxed));
        assert_eq!(leaders.into_inner(), 1);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = pool(2);
        let payload = catch_unwind(AssertUnwindSafe(|| pool.for_each(8, |task| assert!(task != 5, "task five"))));
        assert_eq!(payload.unwrap_err().downcast_ref::<&str>(), Some(&"task five"));
        let sum = AtomicUsize::new(0);
        pool.for_each(8, |task| _ = sum.fetch_add(task, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }

    #[test]
    fn a_payload_that_panics_in_its_drop_neither_ends_the_job_early_nor_a_worker() {
        struct Bomb;
        impl Drop for Bomb {
            fn drop(&mut self) {
                resume_unwind(Box::new(Bomb));
            }
        }
        let (pool, both_awake, ran) = (pool(2), Barrier::new(2), AtomicUsize::new(0));
        let job = |_| {
            both_awake.wait();
            ran.fetch_add(1, Relaxed);
            resume_unwind(Box::new(Bomb))
        };
        for jobs in 1..=2 {
            mem::forget(catch_unwind(AssertUnwindSafe(|| pool.for_each(6, job))).unwrap_err());
            assert_eq!(ran.load(Relaxed), 6 * jobs);
        }
    }
}
