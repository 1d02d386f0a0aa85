//! `opsel conform`

use std::path::{Path, PathBuf};

use clap::Args;
use opsel_proof::{ConformOptions, ConformReport, KnownFailures, Verdict, conform, shell_option};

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
    /// Draw other data [default: data that depend on the case and the provider alone]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Write the first failing call to DIR, as safetensors and JSON
    #[arg(long, value_name = "DIR")]
    export: Option<PathBuf>,
    /// Run the call that was exported to DIR, and no other case
    #[arg(long, value_name = "DIR", conflicts_with_all = ["op", "case", "seed"])]
    from: Option<PathBuf>,
    #[command(flatten)]
    pub(super) timeout: super::TimeoutFlag,
    #[command(flatten)]
    junit: JunitFlag,
}

pub(super) fn run(args: &ConformArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    args.export.as_deref().map(check_export).transpose()?;
    let mut command = flags.command("conform");
    command.extend(args.timeout.seconds.map(|seconds| format!(" --timeout {seconds}")));
    let options = ConformOptions::default().large(args.large).command(command).runner(flags.runner());
    let options = args.case.iter().fold(args.op.iter().fold(options, ConformOptions::op), ConformOptions::case);
    let options = args.from.iter().fold(args.export.iter().fold(options, ConformOptions::export), ConformOptions::from);
    let options = args.seed.into_iter().fold(options, ConformOptions::seed);
    let known = args.expect.as_deref().map(KnownFailures::open).transpose()?.unwrap_or_default();
    let check = || flags.with_context(|context| Ok(known.judge(conform(context, &options)?)));
    let report = args.junit.around(&format!("conform {}", flags.device_name()), check, ConformReport::junit)?;
    out.result(&report, || report.to_string())?;
    if args.export.is_some() && report.verdict == Verdict::Fail {
        tell_of_export(report.exported.as_deref(), flags);
    }
    Ok(report.verdict.into())
}

/// The folder is made only if a call goes wrong.
pub(super) fn check_export(folder: &Path) -> opsel_ops::Result<()> {
    let missing = folder.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists()).last();
    opsel_proof::require_writable(&missing.map_or_else(|| folder.join("call.json"), Path::to_owned))
}

pub(super) fn tell_of_export(folder: Option<&Path>, flags: &DeviceFlags) {
    match folder {
        Some(folder) => tracing::info!(
            "exported the call; this runs it alone, where a fault that needs an earlier call cannot show:\n  {} {}",
            flags.command("conform"),
            shell_option("--from", folder)
        ),
        None => tracing::warn!("nothing was exported: no call came back with a wrong result of its own"),
    }
}
