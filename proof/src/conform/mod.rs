//! Every available provider of a device, against the reference, on each op's seeded cases.

mod attempt;
mod report;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use opsel_ops::conformance::Case;
use opsel_ops::extended::is_collective;
use opsel_ops::registry::{self, OpEntry};
use opsel_ops::unstable::{LACKS_FEATURE, Settings, exported_case, run_case};
use opsel_ops::{Context, ContextOptions, Error, HostTensor, Platform, Result, Shape};

pub(crate) use self::attempt::outlive;
pub use self::attempt::{Attempt, Extent, InProcess, Runner};
pub use self::report::{CaseResult, CaseStatus, ConformReport};
use crate::bias::Biases;
use crate::export::WrongCall;
use crate::file::error_in;
use crate::ranks::{Errand, problems_of_others};
use crate::verdict::require_own_providers;
use crate::{Verdict, export, shell_option, shell_word};

/// A run says where it is this often.
const QUIET_FOR: Duration = Duration::from_secs(10);

/// Which cases to run.
#[derive(Clone, Debug, Default)]
pub struct ConformOptions {
    op: Option<String>,
    case: Option<String>,
    large: bool,
    seed: Option<u64>,
    export: Option<PathBuf>,
    from: Option<PathBuf>,
    command: Option<String>,
    runner: Option<&'static dyn Runner>,
}

impl ConformOptions {
    /// Only the cases of this op.
    pub fn op(self, op: impl Into<String>) -> Self {
        Self { op: Some(op.into()), ..self }
    }

    /// Only the cases with this id.
    pub fn case(self, case: impl Into<String>) -> Self {
        Self { case: Some(case.into()), ..self }
    }

    /// Has a simulator run the large cases too. Any other platform always does.
    pub fn large(self, large: bool) -> Self {
        Self { large, ..self }
    }

    /// Draws other data. Without a seed, a case's data depend on its id and the provider alone.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Writes the first failing call to this folder.
    pub fn export(self, folder: impl Into<PathBuf>) -> Self {
        Self { export: Some(folder.into()), ..self }
    }

    /// Runs the call that was exported to this folder, and no other case.
    pub fn from(self, folder: impl Into<PathBuf>) -> Self {
        Self { from: Some(folder.into()), ..self }
    }

    /// The start of the command that a failure gives for running its case alone.
    pub fn command(self, command: impl Into<String>) -> Self {
        Self { command: Some(command.into()), ..self }
    }

    #[doc(hidden)]
    pub fn runner(self, runner: &'static dyn Runner) -> Self {
        Self { runner: Some(runner), ..self }
    }

    fn cases(&self) -> Result<Vec<(&'static OpEntry, Vec<Case>)>> {
        if let Some(folder) = &self.from {
            let (op, call) = export::read(folder)?;
            return Ok(vec![(op, vec![exported_case(op, "exported", call)])]);
        }
        let ops = self.op.as_deref().map_or(Ok(registry::ops()), |name| registry::op(name).map(|op| vec![op]))?;
        let is_wanted = |case: &Case| self.case.as_deref().is_none_or(|id| id == case.id());
        Ok(ops.into_iter().map(|op| (op, op.cases().into_iter().filter(is_wanted).collect())).collect())
    }

    fn is_one_case(&self) -> bool {
        self.case.is_some() || self.from.is_some()
    }

    fn rerun(&self, device: &str, op: &str, case: &str) -> String {
        let command = self.command.clone().unwrap_or_else(|| format!("opsel conform --device {}", shell_word(device)));
        let seed = self.seed.map(|seed| format!(" --seed {seed}")).unwrap_or_default();
        match &self.from {
            Some(folder) => format!("{command} {}", shell_option("--from", folder)),
            None => format!("{command} {} {}{seed}", shell_option("--op", op), shell_option("--case", case)),
        }
    }
}

/// Runs the cases on every available provider of the device, not only on the one that the selector would pick.
///
/// On a context with ranks, it runs the cases of the collectives, on every rank at once.
pub fn conform(context: &Context, options: &ConformOptions) -> Result<ConformReport> {
    let Some(ranks) = context.ranks() else { return on_this_rank(context, options) };
    options.cases()?;
    let ConformOptions { op, case, seed, large, .. } = options.clone();
    Errand::Conform { op, case, seed, large }.send(context)?;
    let report = on_this_rank(context, options).inspect_err(|_| ranks.fall_out_of_step())?;
    if report.failed > 0 {
        ranks.fall_out_of_step();
        return Ok(report);
    }
    problems_of_others(context).pop().map_or(Ok(report), |problem| Err(Error::device(problem)))
}

pub(crate) fn on_this_rank(context: &Context, options: &ConformOptions) -> Result<ConformReport> {
    let (mut all, runner) = (options.cases()?, options.runner.unwrap_or(&InProcess));
    all.retain(|(op, _)| context.ranks().is_none() || is_collective(op.name()));
    require_own_providers(context)?;
    let (mut report, statuses) = (ConformReport::empty(context), context.providers());
    let is_slow = report.info.platform == Platform::Simulator;
    let mut settings = Settings {
        seed: options.seed,
        thorough: options.is_one_case(),
        keep_call: options.export.is_some(),
        distrusted: runner.distrusted(),
    };
    let (mut biases, mut said, ops) = (Biases::default(), Instant::now(), all.len());
    for ((op, mut cases), number) in all.into_iter().zip(1..) {
        let available = statuses.iter().filter(|status| status.op == op.name() && status.available);
        let (is_fused, op, providers) = (op.is_fused(), op.name(), Vec::from_iter(available.map(|it| it.provider)));
        if providers.is_empty() {
            report.without_provider.extend((!is_fused).then_some(op));
            continue;
        }
        let too_large = |case: &mut Case| is_slow && case.is_large() && !options.large && !options.is_one_case();
        report.not_run.extend(cases.extract_if(.., too_large).map(|case| (op, case.id().to_owned())));
        for case in &cases {
            // An error inside a simulator can end the process, and then this line says where.
            if is_slow || said.elapsed() > QUIET_FOR {
                tracing::info!("{op} {} (op {number} of {ops})", case.id());
                said = Instant::now();
            }
            let (mut weights, extent) = (Vec::new(), if case.is_large() { Extent::LargeCase } else { Extent::Case });
            for &provider in &providers {
                let attempt = runner.run(extent, &mut || {
                    let finding = run_case(case, op, provider, context, &settings, &mut weights);
                    if let Some((folder, cause)) = options.from.as_ref().zip(finding.bad_input.as_ref()) {
                        return Err(error_in(folder, cause));
                    }
                    let mut attempt = Attempt::of(finding.outcome, finding.bias);
                    attempt.has_broken_the_device =
                        attempt.status == Some(CaseStatus::Failed) && !still_answers(context);
                    if let Some((folder, call)) = options.export.as_ref().zip(finding.call) {
                        let (place, reason) = (case.id().to_owned(), attempt.reason.clone().unwrap_or_default());
                        WrongCall { op, device: report.device, provider, place, reason, call }.write(folder)?;
                        attempt.is_exported = true;
                    }
                    Ok(attempt)
                })?;
                let Attempt { status: Some(status), worst, reason, bias, is_exported, .. } = attempt else { continue };
                if is_exported {
                    (report.exported, settings.keep_call) = (options.export.clone(), false);
                }
                biases.add(op, provider, bias);
                let rerun = (status == CaseStatus::Failed).then(|| options.rerun(report.device, op, case.id()));
                // A provider may leave out a feature, and with it the models that use that feature.
                let lacks_feature = reason.as_ref().is_some_and(|reason| reason.starts_with(LACKS_FEATURE));
                let (case, real_shape) = (case.id().to_owned(), case.is_real_shape() && !lacks_feature);
                report.add(CaseResult { op, provider, case, real_shape, status, worst, reason, rerun });
            }
        }
        let asked = providers.into_iter().filter(|_| !cases.is_empty()).map(|provider| (op, provider));
        report.unreached.extend(asked.filter(|pair| report.results.iter().all(|it| (it.op, it.provider) != *pair)));
    }
    Ok(ConformReport { biased: biases.leaning(), ..report })
}

fn still_answers(context: &Context) -> bool {
    let round_trip = || context.download(&context.upload(&HostTensor::from_f32(Shape::new(1, 1), vec![1.0])?)?);
    catch_unwind(AssertUnwindSafe(round_trip)).is_ok_and(|answer| answer.is_ok())
}

/// The whole suite as one call in a backend's own `#[test]`.
///
/// # Panics
/// With the report, unless the device opens, some case passes, none fails, and none at a real model's shape is declined.
#[track_caller]
pub fn assert_conforms(device: &str) -> ConformReport {
    let report = Context::open(&ContextOptions::new(device)).and_then(|context| {
        let report = conform(&context, &ConformOptions::default())?;
        context.close().map(|()| report)
    });
    match report {
        Ok(report) if report.verdict == Verdict::Pass && report.declined_at_real_shapes == 0 => report,
        Ok(report) => panic!("{report}"),
        Err(error) => panic!("{error}"),
    }
}
