//! Runs the pool's own source under loom, which tries each order of threads and each stale read that the memory model
//! allows. A data race, a lost task or a deadlock is a panic.

#[expect(dead_code, reason = "only kernels prefetch")]
#[path = "../../src/pool.rs"]
mod pool;
mod threads;

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use loom::cell::Cell;
use pool::ThreadPool;
use threads::AtomicUsize;

fn check(name: &str, threads: usize, preemptions: usize, scenario: fn(&ThreadPool)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(move || scenario(&ThreadPool::new(NonZeroUsize::new(threads).unwrap()).unwrap()));
    println!("{name}, on {threads} threads: ok");
}

/// Each job reads what the caller and the last job wrote, perhaps on another thread.
fn count(pool: &ThreadPool, jobs: usize) {
    let mut counts = [(); 3].map(|()| Cell::new(0));
    for job in 1..=jobs {
        pool.for_each_chunk(&mut counts, 1, |_, count| count[0].set(count[0].get() + 1));
        assert!(counts.iter().all(|count| count.get() == job));
    }
}

/// Ends only if the worker, which may be about to sleep, takes its task.
fn meet(pool: &ThreadPool) {
    use std::sync::atomic::Ordering::Relaxed;
    let arrived = AtomicUsize::new(0);
    pool.for_each(2, |_| {
        arrived.fetch_add(1, Relaxed);
        while arrived.load(Relaxed) < 2 {
            threads::yield_now();
        }
    });
}

fn unwind(pool: &ThreadPool) {
    let mut ran = [(); 2].map(|()| Cell::new(false));
    let job = |_, ran: &mut [Cell<bool>]| {
        ran[0].set(true);
        resume_unwind(Box::new(()))
    };
    assert!(catch_unwind(AssertUnwindSafe(|| pool.for_each_chunk(&mut ran, 1, job))).is_err());
    assert!(ran.iter().all(Cell::get));
}

fn main() {
    check("each task runs once, between the job's start and its end", 2, 3, |pool| count(pool, 2));
    check("each task runs once, between the job's start and its end", 3, 1, |pool| count(pool, 1));
    check("a sleeping worker wakes", 2, 3, meet);
    check("a panic waits for every task", 2, 3, unwind);
}
