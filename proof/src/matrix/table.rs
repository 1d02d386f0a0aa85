//! The matrix as both pages show it: each lane's evidence, held to the sources and the plan as they are now.

use std::collections::BTreeSet;

use opsel_ops::{Platform, Result};
use serde::Serialize;

use super::Matrix;
use super::evidence::{ENDINGS, Evidence, GateFigures, ModelResult, OpResult, Status};
use super::findings::check_names;
use super::inputs::{OPS_SHA256, case_ids_sha256};
use super::plan::{self, Lane, Model};
use crate::file::error_in;
use crate::lane::{lane_name_on, with_ranks};

pub(super) const OPS_TITLE: &str = "Ops: conformance of every available provider";
pub(super) const MODELS_TITLE: &str = "Models: the parity gate on an outside oracle's goldens, with the backend proof";
pub(super) const LANE_HEADER: [&str; 8] = ["Lane", "Device", "Ran on", "SDK", "Date", "Options", "Class", "Providers"];
pub(super) const LEGEND: [[&str; 2]; 11] = [
    ["✅ hardware", "Passed on the chip that the providers are written for."],
    ["🧪 simulator, 🧪 stand-in", "Passed with real numbers, but not on that chip."],
    ["↩️ declined", "Nothing was wrong, but the device declined a real model's shape, or left work to the host."],
    ["❌ failed", "A wrong result, an error, a crash or a hang."],
    ["(biased)", "A provider's errors lean one way. That fails nothing, but such errors add up over layers."],
    [
        "(16/16, served)",
        "The prompts that passed. All passed again as a server's traffic, which shares, preempts, cancels and rolls back.",
    ],
    ["⚠️ known", "It fails, and the lane lists each failure with a reason."],
    ["⌛ stale", "The lane's sources, the ops' cases and tolerances, or the model's files have changed since it ran."],
    ["decomposed", "A fused op with no provider, which runs as its parts."],
    ["no provider", "The op falls back to the host."],
    ["not run", "There is no evidence."],
];

pub(super) struct Table<'a> {
    pub(super) columns: Vec<Column<'a>>,
    pub(super) ops: Vec<Row>,
    pub(super) models: Vec<Row>,
}

pub(super) struct Column<'a> {
    pub(super) lane: &'a Lane,
    pub(super) evidence: Option<Evidence>,
    /// Why none of the evidence is current.
    stale: Option<&'static str>,
}

pub(super) struct Row {
    pub(super) name: String,
    /// One for each column.
    pub(super) cells: Vec<Cell>,
}

#[derive(Clone, Serialize)]
pub(super) struct Cell {
    /// What the evidence says, whether or not it is current.
    pub(super) status: Status,
    pub(super) is_known: bool,
    /// Why the result is not current.
    pub(super) stale: Option<&'static str>,
    pub(super) text: String,
}

impl Cell {
    fn new(
        status: Status,
        platform: Platform,
        is_known: bool,
        stale: Option<&'static str>,
        remarks: &[String],
    ) -> Self {
        let word = match status {
            Status::NotRun => return Self::not_run(),
            Status::Failed if stale.is_some() => "⌛ stale (had failed)".to_owned(),
            _ if stale.is_some() => "⌛ stale".to_owned(),
            Status::Failed | Status::Declined if is_known => "⚠️ known".to_owned(),
            Status::Failed => "❌ failed".to_owned(),
            Status::Declined => "↩️ declined".to_owned(),
            Status::Decomposed => "decomposed".to_owned(),
            Status::NoProvider => "no provider".to_owned(),
            Status::Passed if platform == Platform::Hardware => "✅ hardware".to_owned(),
            Status::Passed => format!("🧪 {platform}"),
        };
        let text =
            if stale.is_some() || remarks.is_empty() { word } else { format!("{word} ({})", remarks.join(", ")) };
        Self { status, is_known: is_known && status != Status::Passed, stale, text }
    }

    fn not_run() -> Self {
        Self { status: Status::NotRun, is_known: false, stale: None, text: "not run".to_owned() }
    }
}

impl Column<'_> {
    /// Its row under [`LANE_HEADER`].
    pub(super) fn facts(&self) -> [String; 8] {
        let Lane { name, device, options, .. } = self.lane;
        let options = self.evidence.as_ref().map_or(options, |evidence| &evidence.options);
        let options = options.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ");
        let [ran_on, sdk, date, class, providers] = match &self.evidence {
            None => ["not run", "", "", "", ""].map(str::to_owned),
            Some(evidence @ Evidence { info, date, precision, .. }) => [
                format!("{} ({})", info.runs_on, info.platform),
                info.sdk.clone().unwrap_or_default(),
                format!("{date}{}", if self.stale.is_some() { ", stale" } else { "" }),
                precision.map(|class| class.to_string()).unwrap_or_default(),
                Vec::from_iter(evidence.providers()).join(", "),
            ],
        };
        [name.clone(), device.clone(), ran_on, sdk, date, options, class, providers]
    }

    pub(super) fn op(&self, name: &str) -> Option<(&Evidence, &OpResult)> {
        self.evidence.as_ref().and_then(|evidence| Some((evidence, evidence.ops.get(name)?)))
    }

    pub(super) fn model(&self, name: &str) -> Option<(&Evidence, &ModelResult)> {
        self.evidence.as_ref().and_then(|evidence| Some((evidence, evidence.models.get(name)?)))
    }

    fn op_cell(&self, name: &str) -> Cell {
        let Some((evidence, result)) = self.op(name) else { return Cell::not_run() };
        let is_current = evidence.ops_sha256.as_deref() == Some(OPS_SHA256)
            && case_ids_sha256(name).is_none_or(|now| result.case_ids_sha256 == Some(now));
        let stale = self.stale.or((!is_current).then_some("the ops, their cases or their tolerances have changed"));
        let listed = result.failing().filter(|it| self.lane.known_case(name, &it.case, &it.provider).is_some()).count();
        let [crashed, hung] =
            ENDINGS.map(|word| (result.failing().filter(|case| case.ending() == Some(word)).count(), word));
        let counts = [
            (result.failed.saturating_sub(crashed.0 + hung.0), "failing"),
            crashed,
            hung,
            (result.declined, "declined"),
            (result.cases_not_run.len(), "large not run"),
            (result.unreached.len(), "provider not reached"),
        ];
        let counts = counts.iter().filter(|(count, _)| *count > 0).map(|(n, what)| format!("{n} {what}"));
        let remarks: Vec<_> = counts.chain((!result.biased.is_empty()).then(|| "biased".to_owned())).collect();
        Cell::new(result.status(), evidence.info.platform, listed > 0 && listed == result.failed, stale, &remarks)
    }
}

impl Matrix {
    pub(super) fn table(&self) -> Result<Table<'_>> {
        let columns = self.plan.lanes.iter().map(|lane| self.column(lane)).collect::<Result<Vec<_>>>()?;
        let names: BTreeSet<_> = columns.iter().flat_map(|it| &it.evidence).flat_map(|it| it.ops.keys()).collect();
        let op_row =
            |name: &String| Row { name: name.clone(), cells: columns.iter().map(|it| it.op_cell(name)).collect() };
        let model_row = |model: &Model| {
            let cells = columns.iter().map(|column| self.model_cell(column, model)).collect::<Result<_>>()?;
            Ok(Row { name: model.name.clone(), cells })
        };
        let models = self.plan.models.iter().map(model_row).collect::<Result<_>>()?;
        Ok(Table { ops: names.into_iter().map(op_row).collect(), models, columns })
    }

    fn column<'a>(&self, lane: &'a Lane) -> Result<Column<'a>> {
        let path = self.evidence_path(lane);
        let evidence = Evidence::read(&path)?;
        let misspelt = |cause| error_in(&self.root.join(plan::FILE), format!("lane `{}`: {cause}", lane.name));
        check_names(lane, evidence.as_ref()).map_err(misspelt)?;
        let Some(mut evidence) = evidence else { return Ok(Column { lane, evidence: None, stale: None }) };
        if (&evidence.lane, &evidence.device) != (&lane.name, &lane.device) {
            return Err(error_in(
                &path,
                format!("is the evidence of lane `{}` of `{}`", evidence.lane, evidence.device),
            ));
        }
        self.drop_other_models(lane, &mut evidence);
        let stale = match &evidence {
            Evidence { precision: None, .. } => {
                Some("evidence of version 1 does not say what options and cases it ran")
            }
            Evidence { options, .. } if *options != lane.options => Some("the lane's options have changed"),
            _ if evidence.sources_sha256 != self.sources_sha256(lane)? => Some("the lane's sources have changed"),
            _ => None,
        };
        Ok(Column { lane, evidence: Some(evidence), stale })
    }

    fn model_cell(&self, column: &Column<'_>, model: &Model) -> Result<Cell> {
        let Some((Evidence { device, info, .. }, result)) = column.model(&model.name) else {
            return Ok(Cell::not_run());
        };
        let pair = with_ranks(lane_name_on(device, info.platform), column.lane.ranks());
        let stale = if column.stale.is_some() {
            column.stale
        } else if result.inputs_sha256 != Some(self.inputs_sha256(model, &pair)?) {
            Some("the model's row, its goldens, the lane's golden pair or the gate's limits have changed")
        } else {
            let hashes = result.checkpoint_sha256.clone().zip(self.checkpoint_sha256(model)?);
            hashes.is_some_and(|(then, now)| then != now).then_some("the checkpoint's files have changed")
        };
        let mut remarks = Vec::from_iter(result.ending().map(str::to_owned));
        if let Some(GateFigures { passed, passed_batched, passed_served, prompts, .. }) = &result.gate {
            remarks.push(format!("{passed}/{prompts}"));
            remarks.extend(passed_batched.filter(|n| n != passed).map(|n| format!("{n}/{prompts} batched")));
            remarks.push(match passed_served {
                Some(served) if served == prompts => "served".to_owned(),
                Some(served) => format!("{served}/{prompts} served"),
                None => "not served".to_owned(),
            });
        }
        Ok(Cell::new(result.status, info.platform, column.lane.known_model(&model.name).is_some(), stale, &remarks))
    }
}
