//! Finds the element where a device is furthest from the reference.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::ShadowKv;
use crate::host::Access;
use crate::{Context, Host, HostTensor, KvCache, Op, Output, Precision, Result, Tensor};

/// The worst element of a call.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Deviation {
    /// Its error, as a fraction of the largest magnitude in its row. A NaN counts as `f32::MAX`.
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
    pub expected: f32,
    /// The device's value.
    pub found: f32,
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

    fn take_worst_of_row(&mut self, expected: &[f32], found: &[f32], scale: f32, place: impl Fn(usize) -> String) {
        for (col, (&expected, &found)) in expected.iter().zip(found).enumerate() {
            if expected == found {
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
        let Self { error, limit, tolerance, precision, place, expected, found } = self;
        if *error == 0.0 {
            return f.write_str("equal to the reference");
        }
        let error = if *error == f32::MAX { "unbounded".into() } else { format!("{error:.2e}") };
        write!(
            f,
            "{place} is {found}, expected {expected}: error {error}, limit {limit:.2e} ({tolerance}, {precision})"
        )
    }
}

fn largest_magnitude(row: &[f32]) -> f32 {
    row.iter().map(|value| value.abs()).filter(|value| value.is_finite()).fold(0.0, f32::max)
}

/// The reference's result for one call. Its cache writes are in the shadow that it ran with.
pub(crate) struct Expected {
    inputs: Vec<(Tensor, HostTensor)>,
    outputs: Vec<HostTensor>,
    rounded_outputs: Vec<HostTensor>,
    no_error: Deviation,
    no_cache_error: Deviation,
}

impl Expected {
    pub(crate) fn of<O: Op>(context: &Context, args: &O::Args<'_>, shadow: &mut ShadowKv) -> Result<Self> {
        shadow.journal.clear();
        let mut host = Host::new(context, Access::Check(shadow));
        let outputs = O::Output::host_tensors(O::reference(args, &mut host)?);
        let (precision, inputs) = (host.precision, std::mem::take(&mut host.inputs));
        let rounded_outputs =
            if precision == Precision::Full { Vec::new() } else { O::rounded_outputs(args, &mut host)? };
        let [no_error, no_cache_error] = [O::tolerance(args), O::cache_tolerance(args)].map(|tolerance| {
            let (limit, tolerance) = (tolerance.limit(precision), tolerance.name());
            Deviation { error: 0.0, limit, tolerance, precision, place: String::new(), expected: 0.0, found: 0.0 }
        });
        Ok(Self { inputs, outputs, rounded_outputs, no_error, no_cache_error })
    }

    /// Compares the outputs, and the whole of each cache that the reference wrote to: a stray write can land anywhere.
    pub(crate) fn compare(&self, context: &Context, outputs: &[&Tensor], shadow: &ShadowKv) -> Result<Deviation> {
        let mut all = vec![self.no_error.clone()];
        for (index, (output, expected)) in outputs.iter().zip(&self.outputs).enumerate() {
            let name = if outputs.len() > 1 { format!("output {index}, ") } else { String::new() };
            let found = context.download_uncounted(output)?;
            let allowed = [expected].into_iter().chain(self.rounded_outputs.get(index));
            all.extend(allowed.map(|it| self.deviation(&name, it, &found)).min_by(|a, b| a.error.total_cmp(&b.error)));
        }
        let written: BTreeMap<_, _> = shadow.journal.iter().map(|write| (write.cache.0.id, &write.cache)).collect();
        for cache in written.values() {
            let mut worst = self.no_cache_error.clone();
            compare_cache(context, cache, shadow, &mut worst)?;
            all.push(worst);
        }
        Ok(all
            .into_iter()
            .reduce(|worst, it| if it.is_worse_than(&worst) { it } else { worst })
            .unwrap_or_else(|| self.no_error.clone()))
    }

    /// Whether the input tensors still hold what the reference read.
    pub(super) fn inputs_are_intact(&self, context: &Context) -> Result<bool> {
        let is_intact = |(tensor, before): &(Tensor, HostTensor)| {
            Ok(**context.download_uncounted(tensor)?.bytes() == **before.bytes())
        };
        self.inputs.iter().map(is_intact).find(|intact| !matches!(intact, Ok(true))).unwrap_or(Ok(true))
    }

    fn deviation(&self, name: &str, expected: &HostTensor, found: &HostTensor) -> Deviation {
        let (mut worst, cols) = (self.no_error.clone(), expected.shape().cols());
        for (row, (wanted, found)) in expected.floats().chunks(cols).zip(found.floats().chunks(cols)).enumerate() {
            let scale = if expected.dtype().is_float() { largest_magnitude(wanted) } else { 1.0 };
            worst.take_worst_of_row(wanted, found, scale, |col| format!("{name}element [{row}, {col}]"));
        }
        worst
    }
}

fn compare_cache(context: &Context, cache: &KvCache, shadow: &ShadowKv, worst: &mut Deviation) -> Result<()> {
    let width = cache.layout().width();
    for block in 0..cache.layout().blocks {
        let Some(expected) = shadow.get(cache, block) else { continue };
        let found = context.read_kv_uncounted(cache, block)?;
        for (part, expected, found) in [("key", &expected.keys, found.keys), ("value", &expected.values, found.values)]
        {
            let rows = expected.chunks(width).zip(found.chunks(width)).enumerate();
            for (row, (expected, found)) in rows.filter(|(_, (expected, _))| !expected[0].is_nan()) {
                let place = |col| format!("{part} element {col} in row {row} of block {block}");
                worst.take_worst_of_row(expected, found, largest_magnitude(expected), place);
            }
        }
    }
    Ok(())
}
