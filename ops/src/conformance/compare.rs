//! Finds the element where a device is furthest from the reference.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize};

use super::{Bias, ShadowKv};
use crate::host::Access;
use crate::{Context, Host, HostTensor, KvCache, Op, Output, Precision, Result, Tensor};

/// The worst element of a call.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Deviation {
    /// Its error, as a fraction of the largest magnitude in its row. A value that is not finite counts as
    /// `f32::MAX`.
    pub error: f32,
    /// The largest error allowed.
    pub limit: f32,
    /// The name of the tolerance.
    pub tolerance: &'static str,
    /// The class that set the limit.
    pub precision: Precision,
    /// Where it is.
    pub place: String,
    /// The reference's value.
    #[serde(deserialize_with = "number_or_nan")]
    pub expected: f32,
    /// The device's value.
    #[serde(deserialize_with = "number_or_nan")]
    pub found: f32,
    #[serde(skip)]
    pub(crate) bias: Bias,
}

/// JSON has `null` for what is not finite.
fn number_or_nan<'de, D: Deserializer<'de>>(from: D) -> Result<f32, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or(f32::NAN))
}

/// The deviation of a result which equals the reference's.
pub fn no_deviation(tolerance: &'static str, limit: f32, precision: Precision) -> Deviation {
    let bias = Bias::default();
    Deviation { error: 0.0, limit, tolerance, precision, place: String::new(), expected: 0.0, found: 0.0, bias }
}

/// How the errors of the whole call lean.
pub fn bias_of(deviation: &Deviation) -> Bias {
    deviation.bias
}

impl Deviation {
    /// Whether the call is within its tolerance.
    pub fn is_within(&self) -> bool {
        self.error <= self.limit
    }

    /// Whether this uses more of its limit than `other` does of its own.
    pub fn is_worse_than(&self, other: &Self) -> bool {
        let share = |deviation: &Self| f64::from(deviation.error) / f64::from(deviation.limit.max(f32::MIN_POSITIVE));
        share(self) > share(other)
    }

    pub(super) fn take_worst_of_row(
        &mut self,
        expected: &[f32],
        found: &[f32],
        scale: f32,
        place: impl Fn(usize) -> String,
    ) {
        for (col, (&expected, &found)) in expected.iter().zip(found).enumerate() {
            if expected == found && found.is_finite() {
                continue;
            }
            // `min` also turns a NaN into the largest error.
            let error = ((expected - found).abs() / scale).min(f32::MAX);
            if error > self.error {
                (self.error, self.expected, self.found, self.place) = (error, expected, found, place(col));
            }
        }
    }
}

impl fmt::Display for Deviation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { error, limit, tolerance, precision, place, expected, found, .. } = self;
        if *error == 0.0 {
            return f.write_str("equal to the reference");
        }
        if !found.is_finite() {
            return write!(f, "{place} is {found}, which is not finite; expected {expected}");
        }
        let error = if *error == f32::MAX { "unbounded".into() } else { format!("{error:.2e}") };
        write!(
            f,
            "{place} is {found}, expected {expected}: error {error}, limit {limit:.2e} ({tolerance}, {precision})"
        )
    }
}

pub(super) fn largest_magnitude(row: &[f32]) -> f32 {
    row.iter().map(|value| value.abs()).filter(|value| value.is_finite()).fold(0.0, f32::max)
}

/// The reference's result for one call. Its cache writes are in the shadow that it ran with.
pub(crate) struct Expected {
    pub(super) outputs: Vec<HostTensor>,
    rounded_outputs: Vec<HostTensor>,
    open_rows: Vec<usize>,
    no_error: Deviation,
    no_cache_error: Deviation,
}

impl Expected {
    pub(crate) fn of<O: Op>(context: &Context, args: &O::Args<'_>, shadow: &mut ShadowKv) -> Result<Self> {
        shadow.journal.clear();
        shadow.state.journal.clear();
        let mut host = Host::new(context, Access::Check(shadow));
        let outputs = O::Output::host_tensors(O::reference(args, &mut host)?);
        let precision = host.precision;
        let rounded = if precision == Precision::Full { None } else { O::rounded_reference(args, &mut host)? };
        let rounded_outputs = rounded.map(O::Output::host_tensors).unwrap_or_default();
        let [no_error, no_cache_error] = [O::tolerance(args), O::cache_tolerance(args)]
            .map(|it| no_deviation(it.name(), it.limit(precision), precision));
        Ok(Self { outputs, rounded_outputs, open_rows: host.open_rows, no_error, no_cache_error })
    }

    /// Compares the outputs, and the whole of each cache that the reference wrote to: a stray write can land anywhere.
    pub(crate) fn compare(&self, context: &Context, outputs: &[&Tensor], shadow: &ShadowKv) -> Result<Deviation> {
        let (mut worst, mut bias) = (self.no_error.clone(), Bias::default());
        let mut take = |part: Deviation| {
            bias += part.bias;
            if part.is_worse_than(&worst) {
                worst = part;
            }
        };
        for (index, (output, expected)) in outputs.iter().zip(&self.outputs).enumerate() {
            let name = if outputs.len() > 1 { format!("output {index}, ") } else { String::new() };
            let found = context.download_uncounted(output)?;
            let exact = self.deviation(&name, expected, &found);
            let rounded = self.rounded_outputs.get(index).map(|rounded| self.deviation(&name, rounded, &found));
            take(rounded.filter(|rounded| rounded.error < exact.error).unwrap_or(exact));
        }
        for cache in shadow.written() {
            let mut stored = self.no_cache_error.clone();
            compare_cache(context, cache, shadow, &mut stored)?;
            take(stored);
        }
        for cache in shadow.state.written() {
            let mut stored = self.no_cache_error.clone();
            shadow.state.compare(context, cache, &mut stored)?;
            take(stored);
        }
        Ok(Deviation { bias, ..worst })
    }

    fn deviation(&self, name: &str, expected: &HostTensor, found: &HostTensor) -> Deviation {
        let (mut worst, cols) = (self.no_error.clone(), expected.shape().cols());
        for (row, (wanted, found)) in expected.floats().chunks(cols).zip(found.floats().chunks(cols)).enumerate() {
            if self.open_rows.contains(&row) {
                continue;
            }
            let scale = if expected.dtype().is_float() { largest_magnitude(wanted) } else { 1.0 };
            worst.take_worst_of_row(wanted, found, scale, |col| format!("{name}element [{row}, {col}]"));
            worst.bias.add_row(wanted, found, scale);
        }
        worst
    }
}

fn compare_cache(context: &Context, cache: &KvCache, shadow: &ShadowKv, worst: &mut Deviation) -> Result<()> {
    let width = cache.layout().width();
    for block in 0..cache.layout().blocks {
        let Some(expected) = shadow.get(cache, block) else { continue };
        let (found, before) = (context.read_kv_uncounted(cache, block)?, shadow.before_the_call(cache, block));
        let is_new = |row: usize| before.keys[row * width] != expected.keys[row * width];
        for (part, expected, found) in [("key", &expected.keys, found.keys), ("value", &expected.values, found.values)]
        {
            let rows = expected.chunks(width).zip(found.chunks(width)).enumerate();
            for (row, (expected, found)) in rows.filter(|(_, (expected, _))| !expected[0].is_nan()) {
                let place = |col| format!("{part} element {col} in row {row} of block {block}");
                worst.take_worst_of_row(expected, found, largest_magnitude(expected), place);
                if is_new(row) {
                    worst.bias.add_row(expected, found, largest_magnitude(expected));
                }
            }
        }
    }
    Ok(())
}
