//! A support table made from runs. Each lane writes its own evidence file, so lanes can run on different machines.

mod evidence;
mod plan;
mod render;

use std::fs;
use std::path::{Path, PathBuf};

use opsel_models::{Checkpoint, EngineOptions, RopePath};
use opsel_ops::{Context, ContextOptions, Error, ErrorKind, REFERENCE_DEVICE, Result, registry};
use serde::Serialize;

use self::evidence::{Evidence, ModelResult, OpResult, Status};
use self::plan::{CONFORM, Lane, Model, Plan, Rope};
use self::render::Column;
use crate::file::{error_in, write_whole};
use crate::verdict::require_own_providers;
use crate::{ConformOptions, Goldens, Verdict, conform, gate, lane_name};

const PAGE: &str = "matrix.md";

/// A repository's support matrix: `matrix/lanes.json`, the files in `matrix/evidence`, and `matrix.md`.
pub struct Matrix {
    root: PathBuf,
    plan: Plan,
}

/// The result of recording a lane or of checking the matrix.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MatrixReport {
    /// A pass needs a lane that ran here, and no problems.
    pub verdict: Verdict,
    /// The lanes that ran here.
    pub ran: Vec<String>,
    /// The lanes with evidence that did not run here, each with the reason.
    pub not_run: Vec<(String, String)>,
    /// For a recording, what failed or was declined. For a check, what differs.
    pub problems: Vec<String>,
}

impl Matrix {
    /// Reads `matrix/lanes.json` under `root`.
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self { root: root.to_owned(), plan: Plan::read(&root.join("matrix/lanes.json"))? })
    }

    /// Runs the lane that `options` opens here, and writes its evidence and the page.
    ///
    /// `only` names some of its parts, `conform` or models, to run; with none it runs all. The evidence is saved after
    /// each part, and keeps earlier results from the same sources on the same platform.
    pub fn record(&self, options: &ContextOptions, only: &[String]) -> Result<MatrixReport> {
        let (lane, mut evidence) = self.identify(options)?;
        if options.disables_any() {
            return Err(Error::input("evidence is about every provider, so none can be disabled while it is recorded"));
        }
        let all = self.parts(lane);
        if let Some(unknown) = only.iter().find(|part| !all.contains(&part.as_str())) {
            return Err(Error::input(format!(
                "lane `{}` has no part `{unknown}`; it has: {}",
                lane.name,
                all.join(", ")
            )));
        }
        let (path, folder) = (self.evidence_path(lane), self.root.join("matrix/evidence"));
        fs::create_dir_all(&folder).map_err(|error| error_in(&folder, error))?;
        for part in all.into_iter().filter(|part| only.is_empty() || only.iter().any(|name| name == part)) {
            self.run_part(options, part, &mut evidence)?;
            let mut merged = evidence.clone();
            Evidence::read(&path)?.into_iter().for_each(|earlier| merged.fill_from(earlier));
            merged.write(&path)?;
            self.write_page()?;
        }
        let statuses = evidence.statuses();
        let short = statuses.iter().filter(|(_, status)| matches!(status, Status::Failed | Status::Declined));
        let problems: Vec<_> = short.map(|(what, status)| format!("{what} is {status:?}")).collect();
        let passed = statuses.values().filter(|status| **status == Status::Passed).count();
        let verdict = Verdict::of(passed, problems.len());
        Ok(MatrixReport { verdict, ran: vec![lane.name.clone()], not_run: Vec::new(), problems })
    }

    /// Writes the page from the evidence as it stands.
    pub fn write_page(&self) -> Result<()> {
        write_whole(&self.root.join(PAGE), render::render(&self.plan.models, &self.columns()?).as_bytes())
    }

    /// Checks that the page follows from the evidence, and that each lane that can run here still gives its own.
    ///
    /// `options` says how to open a device, or `None` to leave its lanes out. Nothing is written.
    pub fn check(&self, options: impl Fn(&str) -> Option<ContextOptions>) -> Result<MatrixReport> {
        let (columns, mut ran, mut not_run, mut problems) = (self.columns()?, Vec::new(), Vec::new(), Vec::new());
        let page = fs::read_to_string(self.root.join(PAGE)).unwrap_or_default().replace("\r\n", "\n");
        if page != render::render(&self.plan.models, &columns) {
            problems.push(format!("{PAGE} differs from what the evidence gives: run `matrix --render`"));
        }
        for Column { lane, evidence, is_stale, stale_models } in &columns {
            let (Some(stored), name) = (evidence, &lane.name) else { continue };
            let (options, mut fresh) = match self.reopen(lane, stored, options(&lane.device))? {
                Ok(opened) => opened,
                Err(reason) => {
                    not_run.push((name.clone(), reason));
                    continue;
                }
            };
            let stored_part =
                |part: &&str| if *part == CONFORM { !stored.ops.is_empty() } else { stored.models.contains_key(*part) };
            for part in self.parts(lane).into_iter().filter(stored_part) {
                self.run_part(&options, part, &mut fresh)?;
            }
            let (before, now) = (stored.statuses(), fresh.statuses());
            for what in before.keys().chain(now.keys().filter(|what| !before.contains_key(*what))) {
                let [before, now] = [&before, &now].map(|statuses| *statuses.get(what).unwrap_or(&Status::NotRun));
                if before != now {
                    problems.push(format!("lane `{name}`: {what} is {before:?} in the evidence, and {now:?} here"));
                }
            }
            if *is_stale || !stale_models.is_empty() {
                problems
                    .push(format!("lane `{name}` is stale and can run here: run `matrix --device {}`", lane.device));
            }
            ran.push(name.clone());
        }
        Ok(MatrixReport { verdict: Verdict::of(ran.len(), problems.len()), ran, not_run, problems })
    }

    /// The options and empty evidence for running `lane` here, or why it cannot run.
    fn reopen(
        &self,
        lane: &Lane,
        stored: &Evidence,
        options: Option<ContextOptions>,
    ) -> Result<Result<(ContextOptions, Evidence), String>> {
        let Some(options) = options else { return Ok(Err("not asked for".to_owned())) };
        if registry::devices().iter().all(|device| device.name() != lane.device) {
            return Ok(Err(format!("this program has no device `{}`", lane.device)));
        }
        match self.identify(&options) {
            Ok((_, evidence)) if evidence.info.platform == stored.info.platform => Ok(Ok((options, evidence))),
            Ok((_, evidence)) => Ok(Err(format!("the device's platform here is: {}", evidence.info.platform))),
            Err(error) if error.kind() == ErrorKind::Unavailable => Ok(Err(error.to_string())),
            Err(error) => Err(error),
        }
    }

    /// The lane that `options` opens here, and evidence for it that has no results yet.
    fn identify(&self, options: &ContextOptions) -> Result<(&Lane, Evidence)> {
        let context = Context::open(options)?;
        require_own_providers(&context)?;
        let (name, device, info) = (lane_name(&context), context.device_name(), context.info());
        context.close()?;
        let lane = self.plan.lanes.iter().find(|lane| lane.name == name && lane.device == device);
        let lane =
            lane.ok_or_else(|| Error::input(format!("matrix/lanes.json has no lane `{name}` of `{device}`: add it")))?;
        Ok((lane, Evidence::new(&name, device, info, lane.sources_sha256(&self.root)?)))
    }

    fn parts(&self, lane: &Lane) -> Vec<&str> {
        let models = self.plan.models.iter().filter(|model| lane.gates(model)).map(|model| model.name.as_str());
        [CONFORM].into_iter().chain(models).collect()
    }

    /// Each part gets a context of its own, since a proof reads all of a context's stats.
    fn run_part(&self, options: &ContextOptions, part: &str, evidence: &mut Evidence) -> Result<()> {
        tracing::info!("lane {}: {part}", evidence.lane);
        let context = Context::open(options)?;
        if let Some(model) = self.plan.models.iter().find(|model| model.name == part) {
            let mut result = self.gate_model(&context, model)?;
            result.inputs_sha256 = Some(model.inputs_sha256(&self.root)?);
            evidence.models.insert(part.to_owned(), result);
        } else {
            let report = conform(&context, &ConformOptions::default())?;
            tracing::info!("{report}");
            evidence.ops = OpResult::by_op(&report);
        }
        context.close()
    }

    fn gate_model(&self, context: &Context, model: &Model) -> Result<ModelResult> {
        let folder = self.root.join(&model.model);
        let checkpoint = Checkpoint::open(if folder.exists() { &folder } else { Path::new(&model.model) })?;
        let goldens = Goldens::open(&self.root.join(&model.goldens))?;
        let options = EngineOptions::default().rope(match model.rope {
            Rope::Cache => RopePath::Cache,
            Rope::Direct => RopePath::Direct,
        });
        if let Err(refusal) = options.check(context, checkpoint.architecture()) {
            return Ok(ModelResult::without_gate(Status::Declined, refusal.to_string()));
        }
        match gate(context, &checkpoint, Some(&goldens), &options) {
            Ok(report) if report.oracle == REFERENCE_DEVICE => {
                Err(error_in(&model.goldens, "goldens from the reference device are no evidence about a model"))
            }
            Ok(report) => {
                tracing::info!("{report}");
                Ok(ModelResult::of(&report))
            }
            Err(error) if error.kind() == ErrorKind::Failed => {
                Ok(ModelResult::without_gate(Status::Failed, error.to_string()))
            }
            Err(error) => Err(error),
        }
    }

    fn evidence_path(&self, lane: &Lane) -> PathBuf {
        self.root.join(format!("matrix/evidence/{}.json", lane.name))
    }

    fn columns(&self) -> Result<Vec<Column<'_>>> {
        self.plan.lanes.iter().map(|lane| self.column(lane)).collect()
    }

    fn column<'a>(&self, lane: &'a Lane) -> Result<Column<'a>> {
        let path = self.evidence_path(lane);
        let Some(evidence) = Evidence::read(&path)? else {
            return Ok(Column { lane, evidence: None, is_stale: false, stale_models: Vec::new() });
        };
        if (&evidence.lane, &evidence.device) != (&lane.name, &lane.device) {
            return Err(error_in(
                &path,
                format!("is the evidence of lane `{}` of `{}`", evidence.lane, evidence.device),
            ));
        }
        let is_stale = evidence.sources_sha256 != lane.sources_sha256(&self.root)?;
        let mut stale_models = Vec::new();
        for model in &self.plan.models {
            if let Some(gated) = evidence.models.get(&model.name).and_then(|result| result.inputs_sha256.as_ref())
                && *gated != model.inputs_sha256(&self.root)?
            {
                stale_models.push(model.name.clone());
            }
        }
        Ok(Column { lane, evidence: Some(evidence), is_stale, stale_models })
    }
}

impl std::fmt::Display for MatrixReport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.ran.iter().try_for_each(|lane| writeln!(f, "ran here: {lane}"))?;
        self.not_run.iter().try_for_each(|(lane, reason)| writeln!(f, "not run here: {lane}: {reason}"))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "problem: {problem}"))?;
        writeln!(f, "{}: {} lanes ran here, {} problems", self.verdict.banner(), self.ran.len(), self.problems.len())
    }
}
