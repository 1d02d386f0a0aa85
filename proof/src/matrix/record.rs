//! Runs a lane, and adds the results to its evidence.

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};

use opsel_models::{EngineOptions, RopePath};
use opsel_ops::{Context, ContextOptions, Error, ErrorKind, REFERENCE_DEVICE, Result};

use super::evidence::{Evidence, ModelResult, OpResult, Status};
use super::findings::Findings;
use super::inputs::OPS_SHA256;
use super::plan::{self, Lane, Model, Rope};
use super::{EVIDENCE, Matrix, MatrixReport};
use crate::conform::outlive;
use crate::file::error_in;
use crate::quote::one_line;
use crate::ranks::Errand;
use crate::{ConformOptions, Goldens, Verdict, conform, gate, lane_name};

pub(super) fn require_everything_on(options: &ContextOptions) -> Result<()> {
    let refusal = "evidence is about every provider, so none can be disabled while it is recorded or checked, and nor \
                   can fusion or replay";
    if options.disables_any() { Err(Error::input(refusal)) } else { Ok(()) }
}

impl Matrix {
    /// Runs the lane that `options` opens here, and writes its evidence and the page.
    ///
    /// `only` names some of its parts, `conform` or models, to run; with none it runs all. The evidence is saved after
    /// each part, and keeps other results from the same sources on the same platform, those of a run beside this one
    /// included. It is an error for a file of the lane's sources to be newer than this program.
    pub fn record(&self, options: &ContextOptions, only: &[String]) -> Result<MatrixReport> {
        require_everything_on(options)?;
        let (lane, blank) = self.identify(options)?;
        let all = self.plan.parts_of(lane);
        if let Some(unknown) = only.iter().find(|part| !all.contains(&part.as_str())) {
            return Err(Error::input(format!(
                "lane `{}` has no part `{unknown}`; it has: {}",
                lane.name,
                all.join(", ")
            )));
        }
        self.require_current_binary(lane)?;
        // The page needs every lane's evidence, so a file that is damaged must show before the run and not after it.
        self.table()?;
        let mut evidence = blank.clone();
        let parts =
            Vec::from_iter(all.into_iter().filter(|part| only.is_empty() || only.iter().any(|name| name == part)));
        self.require_goldens(&parts)?;
        for part in parts {
            let result = self.run_part(options, part, &blank)?;
            self.save(lane, result.clone())?;
            evidence.fill_from(result);
        }
        let Findings { passed, known, unexpected, declined } = Findings::of(lane, &evidence);
        let problems = [unexpected, declined.iter().map(|op| format!("op {op} is Declined")).collect()].concat();
        let verdict = Verdict::of(passed, problems.len());
        Ok(MatrixReport { verdict, ran: vec![lane.name.clone()], known, problems, ..MatrixReport::empty() })
    }

    /// Damaged goldens show now, and not after the parts before theirs.
    pub(super) fn require_goldens(&self, parts: &[&str]) -> Result<()> {
        let models = self.plan.models.iter().filter(|model| parts.contains(&model.name.as_str()));
        models.flat_map(|model| &model.goldens).try_for_each(|folder| Goldens::open(&self.root.join(folder)).map(drop))
    }

    /// The lane that `options` opens here, and evidence for it that has no results yet.
    fn identify(&self, options: &ContextOptions) -> Result<(&Lane, Evidence)> {
        let context = super::open_lane(self.runner, options)?;
        let (device, given) = (context.device_name(), options.device_options());
        let Some(lane) =
            self.plan.lanes.iter().find(|lane| lane.runs(device, given, options.rank_count(), context.info().platform))
        else {
            let with = if given.is_empty() { String::new() } else { format!(" with the `options` {given:?}") };
            let name = lane_name(&context) + if given.is_empty() { "" } else { "-…" };
            return Err(Error::input(format!("{} has no lane `{name}` of `{device}`{with}: add it", plan::FILE)));
        };
        let blank = Evidence::new(lane, &context, self.sources_sha256(lane)?);
        self.runner.close(&context).map(|()| (lane, blank))
    }

    fn save(&self, lane: &Lane, mut evidence: Evidence) -> Result<()> {
        let (folder, path) = (self.root.join(EVIDENCE), self.evidence_path(lane));
        // Another run's results would be lost if it saved between this read and this write.
        let locked = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let _locked = locked.and_then(|it| it.lock().map(|()| it)).map_err(|error| error_in(&folder, error))?;
        Evidence::read(&path)?.into_iter().for_each(|earlier| evidence.fill_from(earlier));
        self.drop_other_models(lane, &mut evidence);
        evidence.write(&path)?;
        self.write_page()
    }

    /// `blank` with the results of one part. Each gets a context of its own, since a proof reads all of its stats.
    pub(super) fn run_part(&self, options: &ContextOptions, part: &str, blank: &Evidence) -> Result<Evidence> {
        tracing::info!("lane {}: {}", blank.lane, one_line(part));
        let (context, mut evidence) = (self.runner.open(options)?, blank.clone());
        Errand::Lane { options: options.device_options().clone(), model: part.to_owned() }.send(&context)?;
        if let Some(model) = self.plan.models.iter().find(|model| model.name == part) {
            // Hashed first, a file that changes during the run makes its result stale.
            let inputs_sha256 = Some(self.inputs_sha256(model, &lane_name(&context))?);
            let checkpoint_sha256 = self.checkpoint_sha256(model)?;
            let result = ModelResult { inputs_sha256, checkpoint_sha256, ..self.gate_model(&context, model)? };
            evidence.models.insert(part.to_owned(), result);
        } else {
            let report = conform(&context, &ConformOptions::default().runner(self.runner))?;
            tracing::info!("{report}");
            (evidence.ops, evidence.ops_sha256) = (OpResult::by_op(&report), Some(OPS_SHA256.to_owned()));
        }
        self.runner.close(&context).map(|()| evidence)
    }

    fn gate_model(&self, context: &Context, model: &Model) -> Result<ModelResult> {
        let (checkpoint, goldens) = self.open_model(model)?;
        let options = EngineOptions::default().rope(match model.rope {
            Rope::Cache => RopePath::Cache,
            Rope::Direct => RopePath::Direct,
        });
        if let Err(refusal) = options.check(context, checkpoint.architecture()) {
            return Ok(ModelResult::without_gate(Status::Declined, refusal.to_string()));
        }
        if checkpoint.spec().kv_layers.iter().any(|layer| layer.f32)
            && let Err(refusal) = context.require_f32(checkpoint.architecture())
        {
            return Ok(ModelResult::without_gate(Status::Declined, refusal.to_string()));
        }
        let run = || match gate(context, &checkpoint, Some(&goldens), &options) {
            Ok(report) if report.oracle == REFERENCE_DEVICE => Err(Error::input(format!(
                "the goldens of `{}` are from the reference device, and so no evidence about a model",
                model.name
            ))),
            Ok(report) => {
                tracing::info!("{report}");
                Ok(ModelResult::of(&report))
            }
            Err(error) if error.kind() == ErrorKind::Failed => {
                Ok(ModelResult::without_gate(Status::Failed, error.to_string()))
            }
            Err(error) => Err(error),
        };
        // A gate that never returns must not leave an earlier pass in the evidence.
        let failed = |reason: String| ModelResult::without_gate(Status::Failed, reason);
        let panicked = |_| Ok(failed("the gate ended in a panic".to_owned()));
        Ok(outlive(self.runner, || catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked))?
            .unwrap_or_else(failed))
    }
}
