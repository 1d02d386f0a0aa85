//! `opsel diff --goldens`

use std::path::Path;

use opsel_proof::{Activations, diff_modules};

use super::{DeviceFlags, Exit, Failure, Output, embedded};

pub(super) fn run(
    model: Option<&Path>,
    goldens: &Path,
    flags: &DeviceFlags,
    out: &mut Output,
) -> Result<Exit, Failure> {
    let (activations, checkpoint) = (Activations::open(goldens)?, embedded::or_open(model)?);
    let options = flags.engine_options();
    let report = flags.with_context(|context| Ok(diff_modules(context, &checkpoint, &activations, &options)?))?;
    out.result(&report, || report.to_string())?;
    Ok(report.verdict.into())
}
