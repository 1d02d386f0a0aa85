//! Times a call apart from the wait for the device.

use std::time::{Duration, Instant};

use opsel_ops::{Context, Result, Tensor};

const ROUNDS: usize = 5;
/// A batch this long hides any wait.
const LONG_BATCH: f64 = 2e-3;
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

/// Issues `calls` calls and waits once. Gives the seconds for each, and the last one's outputs.
pub(super) fn batch(context: &Context, calls: usize, issue: Issue<'_>) -> Result<(f64, Vec<Tensor>)> {
    let mut outputs = Vec::with_capacity(calls);
    context.sync()?;
    let start = Instant::now();
    for _ in 0..calls {
        outputs.push(issue()?);
    }
    context.finish_step(&outputs.iter().flatten().collect::<Vec<_>>())?;
    context.sync()?;
    Ok((start.elapsed().as_secs_f64() / calls as f64, outputs.pop().unwrap_or_default()))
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
    for index in 0.. {
        let calls = 1 << (2 * index);
        let (seconds, outputs) = batch(context, calls, issue)?;
        sizes.resize(sizes.len().max(index + 1), Vec::new());
        sizes[index].push(seconds);
        let next_bytes = 4 * calls as u64 * outputs.iter().map(Tensor::size_in_bytes).sum::<u64>();
        if seconds * calls as f64 > LONG_BATCH || calls == MOST_CALLS || next_bytes > MOST_BYTES {
            // The single call is taken again: it met the caches and the clock rate as the provider before left them.
            if calls > 1 {
                drop(outputs);
                sizes[0].pop();
                sizes[0].push(batch(context, 1, issue)?.0);
            }
            break;
        }
    }
    Ok(())
}

pub(super) fn least(values: impl Iterator<Item = f64>) -> f64 {
    values.fold(f64::INFINITY, f64::min)
}

pub(super) fn median(values: &[f64]) -> f64 {
    let mut values = values.to_vec();
    values.sort_unstable_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
