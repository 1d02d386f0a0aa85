//! Times a call apart from the wait for the device.

use std::time::{Duration, Instant};

use opsel_ops::{Context, Result, Tensor};
use opsel_proof::Runner;

const ROUNDS: usize = 5;
/// A shorter batch always grows, and a longer one only while that makes each call faster.
const LONG_BATCH: f64 = 2e-3;
/// A batch this long does not grow.
const LONGEST_BATCH: f64 = 50e-3;
const MOST_CALLS: usize = 1024;
/// Bounds the outputs of a batch, which are kept to its end: a lazy device would not compute the ones that are dropped.
const MOST_BYTES: u64 = 256 << 20;
/// A slow call gets fewer rounds.
const PATIENCE: Duration = Duration::from_millis(200);

/// Issues one call.
pub(super) type Issue<'a> = &'a dyn Fn() -> Result<Vec<Tensor>>;

/// The seconds that a call takes when it is repeated.
#[derive(Clone, Copy)]
pub(super) struct Repeated {
    /// With a wait after each.
    pub(super) alone: f64,
    /// In the size of batch where it is fastest.
    pub(super) batched: f64,
    /// In the fastest batch of any round.
    pub(super) least: f64,
}

/// Runs `work`, in which a crash is put down to `what`. To note each call would take longer than a small one does.
pub(super) fn unnoted<T>(runner: &dyn Runner, what: &str, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    let mut value = None;
    runner.as_one(what, &mut || work().map(|it| value = Some(it)))?;
    Ok(value.expect("the work has run"))
}

/// Issues `calls` calls and waits once. Gives the seconds for each, by the device's own clock if it has one, and the
/// last one's outputs.
pub(super) fn batch(context: &Context, calls: usize, issue: Issue<'_>) -> Result<(f64, Vec<Tensor>)> {
    let mut outputs = Vec::with_capacity(calls);
    context.sync()?;
    let start = Instant::now();
    let on_device = context.timed(|| {
        for _ in 0..calls {
            outputs.push(issue()?);
        }
        context.finish_step(&outputs.iter().flatten().collect::<Vec<_>>())
    })?;
    context.sync()?;
    Ok((on_device.unwrap_or(start.elapsed().as_secs_f64()) / calls as f64, outputs.pop().unwrap_or_default()))
}

/// Times calls that have each run before. They take turns, so that a drift in the machine's speed meets them alike.
pub(super) fn repeat(context: &Context, issues: &[Issue<'_>]) -> Result<Vec<Repeated>> {
    // For each call and each size of batch, the seconds in each round.
    let mut seconds = vec![Vec::<Vec<f64>>::new(); issues.len()];
    let mut spent = vec![Duration::ZERO; issues.len()];
    for _ in 0..ROUNDS {
        for ((issue, sizes), spent) in issues.iter().zip(&mut seconds).zip(&mut spent) {
            if *spent < PATIENCE {
                let start = Instant::now();
                round(context, *issue, sizes)?;
                *spent += start.elapsed();
            }
        }
    }
    let summary = |sizes: Vec<Vec<f64>>| Repeated {
        alone: median(&sizes[0]),
        batched: least(sizes.iter().map(|rounds| median(rounds))),
        least: least(sizes.iter().flatten().copied()),
    };
    Ok(seconds.into_iter().map(summary).collect())
}

/// Batches of 1, 4, 16 and so on, until one is long enough.
fn round(context: &Context, issue: Issue<'_>, sizes: &mut Vec<Vec<f64>>) -> Result<()> {
    let mut before = f64::INFINITY;
    for index in 0.. {
        let calls = 1 << (2 * index);
        let (seconds, outputs) = batch(context, calls, issue)?;
        sizes.resize(sizes.len().max(index + 1), Vec::new());
        sizes[index].push(seconds);
        let next_bytes = 4 * calls as u64 * outputs.iter().map(Tensor::size_in_bytes).sum::<u64>();
        if hides_the_wait(calls, seconds, before) || calls == MOST_CALLS || next_bytes > MOST_BYTES {
            // The single call is taken again: it met the caches and the clock rate as the provider before left them.
            if calls > 1 {
                drop(outputs);
                sizes[0].pop();
                sizes[0].push(batch(context, 1, issue)?.0);
            }
            break;
        }
        before = seconds;
    }
    Ok(())
}

/// Whether `calls` of `seconds` each are enough, where a quarter as many took `before` each.
fn hides_the_wait(calls: usize, seconds: f64, before: f64) -> bool {
    // A gain of under a fifth leaves the wait under a tenth of the time.
    seconds * calls as f64 > if seconds > 0.8 * before { LONG_BATCH } else { LONGEST_BATCH }
}

pub(super) fn least(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::INFINITY, f64::min)
}

pub(super) fn median(values: &[f64]) -> f64 {
    let mut values = values.to_vec();
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_grows_until_the_wait_is_a_small_part_of_it() {
        for (wait, call, enough) in [(0.0, 1e-3, 4), (5e-3, 1e-3, 64), (3e-3, 1e-4, 1024), (1e-3, 0.1, 1)] {
            let (mut calls, mut before) = (1, f64::INFINITY);
            while !hides_the_wait(calls, call + wait / calls as f64, before) {
                (before, calls) = (call + wait / calls as f64, 4 * calls);
            }
            assert_eq!(calls, enough);
            assert!(wait / (calls as f64) < call / 10.0);
        }
    }
}
