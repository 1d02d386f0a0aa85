//! `opsel conform`

use std::path::PathBuf;

use clap::Args;
use opsel_proof::{ConformOptions, ConformWithKnown, KnownFailures, conform};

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
    /// The cases that are known to fail: they fail the check only when they no longer do
    #[arg(long, value_name = "FILE")]
    expect: Option<PathBuf>,
    #[command(flatten)]
    junit: JunitFlag,
}

pub(super) fn run(args: &ConformArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let options = ConformOptions::default().large(args.large).command(flags.command("conform"));
    let options = args.case.iter().fold(args.op.iter().fold(options, ConformOptions::op), ConformOptions::case);
    let known = args.expect.as_deref().map(KnownFailures::open).transpose()?.unwrap_or_default();
    let check = || flags.with_context(|context| Ok(known.judge(conform(context, &options)?)));
    let report = args.junit.around(&format!("conform {}", flags.device_name()), check, ConformWithKnown::junit)?;
    out.result(&report, || report.to_string())?;
    Ok(report.report.verdict.into())
}
