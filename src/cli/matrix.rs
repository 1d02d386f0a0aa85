//! `opsel matrix`

use std::path::{Path, PathBuf};

use clap::Args;
use opsel_proof::{Matrix, MatrixReport, require_writable, shell_option};
use serde_json::json;

use super::device_flags::Rope;
use super::{DeviceFlags, Exit, Failure, Output, embedded, summary};

#[derive(Args)]
pub(super) struct MatrixArgs {
    /// Write no evidence; fail if matrix.md differs from the evidence, or a lane that can run here from its own
    #[arg(long, group = "mode")]
    check: bool,
    /// Run nothing; only write matrix.md from the evidence
    #[arg(long, group = "mode")]
    render: bool,
    /// Run only these parts of the lane: `conform`, or a model's name
    #[arg(long, value_name = "PART", value_delimiter = ',', group = "mode")]
    only: Vec<String>,
    /// Write a first matrix/lanes.json, with the device's lane and the embedded checkpoint
    #[arg(long, group = "mode", conflicts_with = "html")]
    init: bool,
    /// Write the matrix as one HTML page; without --device, --only or --check, nothing runs first
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The repository that holds matrix/lanes.json
    #[arg(long, value_name = "DIR", default_value = ".")]
    root: PathBuf,
    #[command(flatten)]
    pub(super) timeout: super::TimeoutFlag,
}

pub(super) fn run(args: &MatrixArgs, flags: &DeviceFlags, out: &mut Output) -> Result<Exit, Failure> {
    let device = opsel_ops::registry::device(flags.device_name())?.name();
    if flags.rope != Rope::Cache {
        return Err(Failure::input("`matrix` takes no --rope: each model in matrix/lanes.json has its own"));
    }
    if args.init {
        Matrix::init(&args.root, device, &flags.options_for(device), embedded::FIXTURES[0].name, flags.runner())?;
        let root = if args.root == Path::new(".") {
            String::new()
        } else {
            format!(" {}", shell_option("--root", &args.root))
        };
        let text = || format!("wrote matrix/lanes.json\nnext: {}{root}\n", flags.command("matrix"));
        return out.result(&json!({ "initialised": true }), text).map(|()| Exit::Done);
    }
    args.html.as_deref().map(require_writable).transpose()?;
    let matrix = args.open()?.runner(flags.runner());
    let report = args.run_lanes(&matrix, flags)?;
    let mut wrote = String::new();
    if args.render {
        matrix.write_page()?;
        wrote += "wrote matrix.md\n";
    }
    if let Some(path) = &args.html {
        matrix.write_html(path)?;
        wrote += &format!("wrote {}\n", path.display());
    }
    match &report {
        Some(report) => out.result(report, || format!("{wrote}{report}"))?,
        None => out.result(&json!({ "rendered": true }), || wrote)?,
    }
    summary::append(&matrix.page()?);
    Ok(report.map_or(Exit::Done, |report| report.verdict.into()))
}

impl MatrixArgs {
    pub(super) fn open(&self) -> opsel_ops::Result<Matrix> {
        let embed = |matrix: Matrix, it: &embedded::Fixture| matrix.embed(it.name, it.files, it.goldens);
        Ok(embedded::FIXTURES.iter().fold(Matrix::open(&self.root)?, embed))
    }

    fn run_lanes(&self, matrix: &Matrix, flags: &DeviceFlags) -> opsel_ops::Result<Option<MatrixReport>> {
        if self.check {
            let is_wanted = |device: &str| flags.device.as_deref().is_none_or(|chosen| chosen == device);
            return matrix.check(|device| is_wanted(device).then(|| flags.options_for(device))).map(Some);
        }
        let only_writes = self.render || (self.html.is_some() && flags.device.is_none() && self.only.is_empty());
        (!only_writes).then(|| matrix.record(&flags.options_for(flags.device_name()), &self.only)).transpose()
    }
}
