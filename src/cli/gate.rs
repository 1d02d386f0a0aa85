//! `opsel gate`

use std::path::{Path, PathBuf};

use clap::Args;
use opsel_models::Checkpoint;
use opsel_ops::{Context, Stats};
use opsel_proof::{GateReport, Goldens, JunitCase, bootstrap, gate};

use super::junit::JunitFlag;
use super::record::RecordFlags;
use super::{DeviceFlags, Exit, Failure, Output, embedded, output};

#[derive(Args)]
pub(super) struct GateArgs {
    /// A folder, a GGUF file, a Hugging Face id, or embedded:tiny-odd [default: the embedded tiny Mistral, with its goldens]
    model: Option<PathBuf>,
    /// The folder of the oracle's goldens; without it the oracle is the reference device
    #[arg(long, value_name = "DIR")]
    goldens: Option<PathBuf>,
    /// Check nothing: write the device's own tokens to DIR, or here, for the oracle script to make a golden pair from
    #[arg(long)]
    bootstrap: bool,
    #[command(flatten)]
    pub(super) timeout: super::TimeoutFlag,
    #[command(flatten)]
    junit: JunitFlag,
    #[command(flatten)]
    record: RecordFlags,
}

pub(super) fn run(args: &GateArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let (suite, options) = (format!("gate {}", flags.device_name()), flags.engine_options());
    if args.bootstrap {
        let folder = args.goldens.as_deref().unwrap_or(Path::new("."));
        let work = || {
            args.with_inputs(
                flags,
                |context, model, goldens| bootstrap(context, model, goldens, folder, &options),
                |it| &it.stats,
            )
        };
        let written =
            args.junit.around(&suite, work, |_| vec![JunitCase::not_run(&suite, "a bootstrap checks nothing")])?;
        if out.is_json() {
            output::to_stderr(&written.to_string());
        }
        out.result(&written, || written.to_string())?;
        return Ok(written.verdict.into());
    }
    let work =
        || args.with_inputs(flags, |context, model, goldens| gate(context, model, goldens, &options), |it| &it.stats);
    let report = args.junit.around(&suite, work, GateReport::junit)?;
    out.result(&report, || report.to_string())?;
    Ok(report.verdict.into())
}

impl GateArgs {
    fn with_inputs<T>(
        &self,
        flags: &DeviceFlags,
        work: impl FnOnce(&Context, &Checkpoint, Option<&Goldens>) -> opsel_ops::Result<T>,
        stats: fn(&T) -> &Stats,
    ) -> Result<T, Failure> {
        opsel_ops::registry::device(flags.device_name())?;
        // A bootstrap may come before the goldens do.
        let folder = self.goldens.as_deref().filter(|folder| !self.bootstrap || folder.join(Goldens::FILE).exists());
        let goldens = match folder {
            Some(folder) => Some(Goldens::open(folder)?),
            None => embedded::goldens(self.model.as_deref())?,
        };
        let checkpoint = embedded::or_open(self.model.as_deref())?;
        flags.with_context(|context| {
            self.record.around_with(
                context,
                || Ok(work(context, &checkpoint, goldens.as_ref())?),
                |report| Some(stats(report).clone()),
            )
        })
    }
}
