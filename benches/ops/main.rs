//! Benchmarks of the selector and the CPU providers: `cargo bench --bench ops -- [FILTER]`.
//!
//! `OPSEL_BENCH_THREADS` sets the threads, and `OPSEL_BENCH_DISABLE` takes a list of providers as `--disable` does,
//! to measure a lower tier.

mod attention;
mod ceilings;
mod dispatch;
mod inputs;
mod matmul;
mod rope;

use std::time::Duration;

use criterion::Criterion;
use opsel_cpu as _;
use opsel_ops::{Context, ContextOptions, Error, Result};

fn threads() -> Result<usize> {
    match std::env::var("OPSEL_BENCH_THREADS") {
        Ok(threads) => threads.parse().map_err(|error| Error::input(format!("OPSEL_BENCH_THREADS: {error}"))),
        Err(_) => Ok(std::thread::available_parallelism().map_or(1, usize::from)),
    }
}

fn open_cpu() -> Result<Context> {
    let options = ContextOptions::new("cpu").threads(threads()?).strict(true);
    let disabled = std::env::var("OPSEL_BENCH_DISABLE").unwrap_or_default();
    Context::open(&disabled.split_terminator(',').fold(options, ContextOptions::disable))
}

fn main() -> Result<()> {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    let cpu = open_cpu()?;
    ceilings::bench(&mut criterion, threads()?);
    dispatch::bench(&mut criterion)?;
    matmul::bench(&mut criterion, &cpu)?;
    attention::bench(&mut criterion, &cpu)?;
    rope::bench(&mut criterion, &cpu)?;
    criterion.final_summary();
    cpu.close()
}
