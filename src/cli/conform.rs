//! `opsel conform`

use clap::Args;
use opsel_proof::{ConformOptions, ConformReport, conform};

use super::junit::JunitFlag;
use super::{DeviceFlags, Exit, Failure, Output};

#[derive(Args)]
pub(super) struct ConformArgs {
    /// Only this op's cases
    #[arg(long)]
    op: Option<String>,
    /// Only the case with this id
    #[arg(long, value_name = "ID")]
    case: Option<String>,
    /// On a simulator, run the largest cases too
    #[arg(long)]
    large: bool,
    #[command(flatten)]
    junit: JunitFlag,
}

pub(super) fn run(args: &ConformArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let options = ConformOptions::default().large(args.large).command(flags.command("conform"));
    let options = args.case.iter().fold(args.op.iter().fold(options, ConformOptions::op), ConformOptions::case);
    let check = || flags.with_context(|context| Ok(conform(context, &options)?));
    let report = args.junit.around(&format!("conform {}", flags.device_name()), check, ConformReport::junit)?;
    out.result(&report, || report.to_string())?;
    Ok(report.verdict.into())
}
