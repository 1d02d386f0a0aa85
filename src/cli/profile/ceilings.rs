//! The rates that a device reaches on calls made to be easy for it.

use std::str::FromStr;

use opsel_ops::{Add, AddArgs, Context, HostTensor, HostWeight, Matmul, MatmulArgs, Op, Result, Shape, WeightRole};
use serde::Serialize;

use super::clock::{self, Issue};

const WIDTH: usize = 2048;
/// A stream is made larger until it is this far beyond any cache, or a call is slow.
const STREAM_BYTES: u64 = 256 << 20;
const MOST_TOKENS: usize = 1024;
const SLOW_CALL: f64 = 0.05;

/// A ceiling is absent where the device has no provider to measure it with.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Ceilings {
    pub(super) gb_per_second: Option<f64>,
    pub(super) gflop_per_second: Option<f64>,
    /// False when the user gave them.
    pub(super) measured: bool,
}

impl FromStr for Ceilings {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = |text: &str| text.trim().parse().ok().filter(|rate: &f64| rate.is_normal() && *rate > 0.0);
        match text.split_once(',').map(|(bytes, flops)| (rate(bytes), rate(flops))) {
            Some((gb_per_second @ Some(_), gflop_per_second @ Some(_))) => {
                Ok(Self { gb_per_second, gflop_per_second, measured: false })
            }
            _ => Err("expected two numbers above 0, such as 50,400"),
        }
    }
}

impl Ceilings {
    /// Arithmetic is measured with `weight`, since a device's rate depends on the format.
    pub(super) fn measure(context: &Context, weight: Option<&HostWeight>) -> Result<Self> {
        let (add, matmul) = (context.site::<Add>("ceiling")?, context.site::<Matmul>("ceiling")?);
        let (can_add, can_multiply) = (provides::<Add>(context), provides::<Matmul>(context));
        let sum = |rows: usize| {
            let host = filled(context, rows / 2, WIDTH)?;
            let (a, b) = (context.upload(&host)?, context.upload(&host)?);
            Ok((3 * a.size_in_bytes(), seconds(context, &|| Ok(vec![add.call(AddArgs::new(&a, &b))?]))?))
        };
        let product = |tokens: usize, weight: HostWeight| {
            let x = context.upload(&filled(context, tokens, weight.shape().cols())?)?;
            let weight = context.weight(weight, WeightRole::Matmul)?;
            seconds(context, &|| Ok(vec![matmul.call(MatmulArgs::new(&x, &weight))?]))
        };
        let read = |rows: usize| {
            let weight = HostWeight::Dense(filled(context, rows, WIDTH)?);
            Ok((weight.size_in_bytes(), product(1, weight)?))
        };
        let streams = [can_add.then(|| stream(sum)).transpose()?, can_multiply.then(|| stream(read)).transpose()?];

        let mut gflop_per_second = None::<f64>;
        let mut tokens = 4;
        while let Some(weight) = weight.filter(|_| can_multiply && tokens <= MOST_TOKENS) {
            let seconds = product(tokens, weight.clone())?;
            let rate = 2e-9 * tokens as f64 * weight.shape().elements() as f64 / seconds;
            gflop_per_second = Some(gflop_per_second.map_or(rate, |best| best.max(rate)));
            tokens = if seconds > SLOW_CALL { usize::MAX } else { 4 * tokens };
        }
        Ok(Self { gb_per_second: streams.into_iter().flatten().reduce(f64::max), gflop_per_second, measured: true })
    }
}

/// The GB/s of the largest `call`, which takes a number of rows and gives its bytes and its seconds.
fn stream(call: impl Fn(usize) -> Result<(u64, f64)>) -> Result<f64> {
    let mut rows = 8;
    loop {
        let (bytes, seconds) = call(rows)?;
        if bytes >= STREAM_BYTES || seconds > SLOW_CALL {
            return Ok(bytes as f64 / 1e9 / seconds);
        }
        rows *= if 8 * bytes <= STREAM_BYTES { 8 } else { 2 };
    }
}

fn seconds(context: &Context, issue: Issue<'_>) -> Result<f64> {
    // A device may take more than one call to settle on a weight's layout.
    clock::batch(context, 2, issue)?;
    Ok(clock::repeat(context, &[issue])?[0].least)
}

fn filled(context: &Context, rows: usize, cols: usize) -> Result<HostTensor> {
    let values = (0..rows * cols).map(|index| (index % 251) as f32 / 128.0 - 1.0);
    HostTensor::from_floats(Shape::new(rows, cols), context.activation_dtype(), values)
}

fn provides<O: Op>(context: &Context) -> bool {
    context.providers().iter().any(|status| status.available && status.op == O::NAME)
}
