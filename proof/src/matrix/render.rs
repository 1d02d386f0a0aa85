//! `matrix.md`, from evidence alone.

use std::collections::BTreeSet;

use opsel_ops::Platform;

use super::evidence::{Evidence, Status};
use super::plan::{Lane, Model};

const STALE: &str = "⌛ stale";
const INTRO: &str = "\
# Support matrix

`opsel matrix` renders this page from the evidence files in `matrix/evidence`. Do not edit it.

| Cell | Means |
|---|---|
| ✅ hardware | Passed on the chip that the providers are written for. |
| 🧪 simulator, 🧪 stand-in | Passed with real numbers, but not on that chip. |
| ↩️ declined | Nothing was wrong, but the device declined a real model's shape, or left work to the host. |
| ❌ failed | A wrong result, or an error. |
| ⌛ stale | The lane's provider or sys crates, or the model's goldens, have changed since it ran. |
| no provider | The op falls back to the host. |
| not run | There is no evidence. |
";

pub(super) struct Column<'a> {
    pub(super) lane: &'a Lane,
    pub(super) evidence: Option<Evidence>,
    pub(super) is_stale: bool,
    /// The models whose goldens or settings have changed since it gated them.
    pub(super) stale_models: Vec<String>,
}

impl Column<'_> {
    /// `result` gives the status and a remark, if the evidence has them.
    fn cell(&self, result: impl Fn(&Evidence) -> Option<(Status, Option<String>)>) -> String {
        let found = self.evidence.as_ref().and_then(|evidence| Some((evidence.info.platform, result(evidence)?)));
        let (word, remark) = match found {
            None | Some((_, (Status::NotRun, _))) => return "not run".to_owned(),
            Some(_) if self.is_stale => return STALE.to_owned(),
            Some((_, (Status::NoProvider, _))) => return "no provider".to_owned(),
            Some((Platform::Hardware, (Status::Passed, remark))) => ("✅ hardware".to_owned(), remark),
            Some((platform, (Status::Passed, remark))) => (format!("🧪 {platform}"), remark),
            Some((_, (Status::Declined, remark))) => ("↩️ declined".to_owned(), remark),
            Some((_, (Status::Failed, remark))) => ("❌ failed".to_owned(), remark),
        };
        remark.map_or(word.clone(), |remark| format!("{word} ({remark})"))
    }

    fn lane_row(&self) -> Vec<String> {
        let facts = match &self.evidence {
            None => ["not run".to_owned(), String::new(), String::new()],
            Some(Evidence { info, date, .. }) => [
                format!("{} ({})", info.runs_on, info.platform),
                info.sdk.clone().unwrap_or_default(),
                format!("{date}{}", if self.is_stale { ", stale" } else { "" }),
            ],
        };
        [self.lane.name.clone(), format!("`{}`", self.lane.device)].into_iter().chain(facts).collect()
    }
}

pub(super) fn render(models: &[Model], columns: &[Column<'_>]) -> String {
    let header =
        |first: &'static str| [first].into_iter().chain(columns.iter().map(|column| column.lane.name.as_str()));
    let row = |name: &str, cell: &dyn Fn(&Column<'_>) -> String| {
        [name.to_owned()].into_iter().chain(columns.iter().map(cell)).collect()
    };
    let ops: BTreeSet<_> =
        columns.iter().filter_map(|column| column.evidence.as_ref()).flat_map(|e| e.ops.keys()).collect();
    let op_rows = ops.into_iter().map(|op| {
        row(op, &|column| {
            column.cell(|evidence| {
                let result = evidence.ops.get(op)?;
                let counts = [(result.declined, "declined"), (result.cases_not_run.len(), "large not run")];
                let remarks =
                    counts.into_iter().filter(|&(count, _)| count > 0).map(|(count, what)| format!("{count} {what}"));
                Some((result.status(), remarks.reduce(|first, second| format!("{first}, {second}"))))
            })
        })
    });
    let model_rows = models.iter().map(|model| {
        row(&model.name, &|column| {
            if column.stale_models.contains(&model.name) {
                return STALE.to_owned();
            }
            column.cell(|evidence| {
                let result = evidence.models.get(&model.name)?;
                Some((result.status, result.gate.as_ref().map(|gate| format!("{}/{}", gate.passed, gate.prompts))))
            })
        })
    });
    [
        INTRO.to_owned(),
        section("Lanes", ["Lane", "Device", "Ran on", "SDK", "Date"], columns.iter().map(Column::lane_row)),
        section("Ops: conformance of every available provider", header("Op"), op_rows),
        section(
            "Models: the parity gate on an outside oracle's goldens, with the backend proof",
            header("Model"),
            model_rows,
        ),
    ]
    .join("\n")
}

fn section<'a>(
    title: &str,
    header: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Vec<String>>,
) -> String {
    let line = |cells: Vec<String>| {
        format!("| {} |\n", cells.iter().map(|cell| cell.replace('|', "\\|")).collect::<Vec<_>>().join(" | "))
    };
    let header: Vec<_> = header.into_iter().map(str::to_owned).collect();
    let rule = format!("|{}\n", "---|".repeat(header.len()));
    format!("## {title}\n\n{}{rule}{}", line(header), rows.map(line).collect::<String>())
}
