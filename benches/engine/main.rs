//! Benchmarks of the engine: `cargo bench --bench engine -- [MODEL]`.
//!
//! Without a model it measures the engine's own time and memory. With one, what reuse and speculation gain on it.

mod gains;
mod overhead;

use opsel_cpu as _;
use opsel_ops::Result;

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> Result<()> {
    std::env::args().skip(1).find(|word| !word.starts_with('-')).map_or_else(overhead::run, |model| gains::run(&model))
}
