//! `opsel matrix`

use std::path::PathBuf;

use clap::Args;
use opsel_proof::Matrix;
use serde_json::json;

use super::device_flags::Rope;
use super::{DeviceFlags, Exit, Failure, Output};

#[derive(Args)]
pub(super) struct MatrixArgs {
    /// Write nothing; fail if matrix.md differs from the evidence, or a lane that can run here from its own
    #[arg(long, group = "mode")]
    check: bool,
    /// Run nothing; only write matrix.md from the evidence
    #[arg(long, group = "mode")]
    render: bool,
    /// Run only these parts of the lane: `conform`, or a model's name
    #[arg(long, value_name = "PART", value_delimiter = ',', group = "mode")]
    only: Vec<String>,
    /// The repository that holds matrix/lanes.json
    #[arg(long, value_name = "DIR", default_value = ".")]
    root: PathBuf,
}

pub(super) fn run(args: &MatrixArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    opsel_ops::registry::device(flags.device_name())?;
    if flags.rope != Rope::Cache {
        return Err(Failure::input("`matrix` takes no --rope: each model in matrix/lanes.json has its own"));
    }
    let matrix = Matrix::open(&args.root)?;
    if args.render {
        matrix.write_page()?;
        out.result(&json!({ "rendered": true }), || "wrote matrix.md\n".to_owned())?;
        return Ok(Exit::Done);
    }
    let report = if args.check {
        let is_wanted = |device: &str| flags.device.as_deref().is_none_or(|chosen| chosen == device);
        matrix.check(|device| is_wanted(device).then(|| flags.options_for(device)))?
    } else {
        matrix.record(&flags.options_for(flags.device_name()), &args.only)?
    };
    out.result(&report, || report.to_string())?;
    Ok(report.verdict.into())
}
