//! Holds the page to the evidence, and the evidence to what this machine gives.

use std::collections::BTreeSet;

use opsel_ops::{ContextOptions, DeviceInfo, ErrorKind, Result, registry};

use super::evidence::Evidence;
use super::findings::{Findings, differences};
use super::plan::{CONFORM, Lane};
use super::record::require_everything_on;
use super::table::Column;
use super::{Matrix, MatrixReport, PAGE, markdown};
use crate::Verdict;
use crate::file::read_text;

impl Matrix {
    /// Checks that the page follows from the evidence, that all evidence fails just where its lane's list of known
    /// failures says, and that each lane that can run here has whole and current evidence and still gives the same.
    ///
    /// `options` says how to open a device, or `None` to leave its lanes out. Each lane adds its own device options; any
    /// that are given choose the lanes that have just those. Nothing is written.
    pub fn check(&self, options: impl Fn(&str) -> Option<ContextOptions>) -> Result<MatrixReport> {
        self.plan
            .lanes
            .iter()
            .filter_map(|lane| options(&lane.device))
            .try_for_each(|it| require_everything_on(&it))?;
        let (table, mut report) = (self.table()?, MatrixReport::empty());
        if read_text(&self.root.join(PAGE)).unwrap_or_default().replace("\r\n", "\n") != markdown::render(&table) {
            report.problems.push(format!("{PAGE} differs from what the evidence gives: run `matrix --render`"));
        }
        let mut all_have_evidence = true;
        for (index, column @ Column { lane, evidence, .. }) in table.columns.iter().enumerate() {
            let (name, command) = (&lane.name, lane.command());
            evidence.iter().for_each(|stored| report.add(lane, Findings::of(lane, stored)));
            let reason = match (self.reopen(column, options(&lane.device))?, evidence) {
                (Err(reason), _) => reason,
                (Ok(_), None) => {
                    all_have_evidence = false;
                    format!("it could run, but has no evidence: run `{command}`")
                }
                (Ok((options, blank)), Some(stored)) => {
                    let cells = table.ops.iter().chain(&table.models).map(|row| &row.cells[index]);
                    let stale = BTreeSet::from_iter(cells.filter_map(|cell| cell.stale)).into_iter();
                    let told = |why| format!("lane `{name}` is stale, as {why}, and can run here: run `{command}`");
                    report.problems.extend(stale.map(told));
                    self.rerun(lane, stored, &options, &blank, &mut report)?;
                    continue;
                }
            };
            let remark = if evidence.is_none() { ", which has no evidence" } else { "" };
            report.not_checked.push(format!("lane `{name}`{remark}"));
            report.not_run.push((name.clone(), reason));
        }
        report.verdict = Verdict::of(if all_have_evidence { report.ran.len() } else { 0 }, report.problems.len());
        Ok(report)
    }

    fn rerun(
        &self,
        lane: &Lane,
        stored: &Evidence,
        options: &ContextOptions,
        blank: &Evidence,
        report: &mut MatrixReport,
    ) -> Result<()> {
        // A fresh checkout is newer than a binary that was built from the same files elsewhere.
        if let Err(error) = self.require_current_binary(lane) {
            tracing::warn!("{error}");
        }
        let is_stored =
            |part: &&str| if *part == CONFORM { !stored.ops.is_empty() } else { stored.models.contains_key(*part) };
        let (parts, missing): (Vec<_>, Vec<_>) = self.plan.parts_of(lane).into_iter().partition(is_stored);
        self.require_goldens(&parts)?;
        let (mut fresh, mut compared) = (blank.clone(), stored.clone());
        compared.models.retain(|model, _| !lane.record_only.contains(model));
        for part in parts.into_iter().filter(|part| lane.record_only.iter().all(|model| model != part)) {
            fresh.fill_from(self.run_part(options, part, blank)?);
        }
        let mut findings = Findings::of(lane, &fresh);
        findings.unexpected.splice(..0, differences(&compared, &fresh));
        if !missing.is_empty() {
            let (missing, command) = (missing.join(", "), lane.command());
            findings.unexpected.push(format!("there is no evidence of {missing}: run `{command}`"));
        }
        report.add(lane, findings);
        let name = &lane.name;
        if stored.info != blank.info {
            let [there, here] = [stored, blank].map(|it| described(&it.info));
            report.not_checked.push(format!("lane `{name}` on {there}, as it ran on {here} here"));
        }
        if !lane.record_only.is_empty() {
            report.not_checked.push(format!("{} in lane `{name}`", lane.record_only.join(", ")));
        }
        report.ran.push(name.clone());
        Ok(())
    }

    /// The options and empty evidence for running a lane here, or why it cannot run.
    fn reopen(
        &self,
        Column { lane, evidence, .. }: &Column<'_>,
        given: Option<ContextOptions>,
    ) -> Result<Result<(ContextOptions, Evidence), String>> {
        let given = given.filter(|given| given.device_options().is_empty() || *given.device_options() == lane.options);
        let Some(given) = given else { return Ok(Err("not asked for".to_owned())) };
        if given.rank_count() != lane.ranks() {
            return Ok(Err(format!(
                "its number of ranks is {}, and this run has {}",
                lane.ranks(),
                given.rank_count()
            )));
        }
        if registry::devices().iter().all(|device| device.name() != lane.device) {
            return Ok(Err(format!("this program has no device `{}`", lane.device)));
        }
        let options = lane.options.iter().fold(given, |options, (key, value)| options.device_option(key, value));
        let context = match super::open_lane(self.runner, &options) {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(Err(error.to_string())),
            opened => opened?,
        };
        let platform = context.info().platform;
        let is_here = lane.runs(&lane.device, &lane.options, lane.ranks(), platform)
            && evidence.as_ref().is_none_or(|stored| stored.info.platform == platform);
        let opened = match is_here {
            true => Ok((options, Evidence::new(lane, &context, self.sources_sha256(lane)?))),
            false => Err(format!("the device's platform here is: {platform}")),
        };
        self.runner.close(&context).map(|()| opened)
    }
}

impl MatrixReport {
    /// Stored evidence and a new run mostly find the same, which is said once.
    fn add(&mut self, lane: &Lane, Findings { known, unexpected, declined, .. }: Findings) {
        let declined =
            (!declined.is_empty()).then(|| format!("the real shapes that are declined in {}", declined.join(", ")));
        let lists = [&mut self.known, &mut self.problems, &mut self.not_checked];
        for (said, found) in lists.into_iter().zip([known, unexpected, Vec::from_iter(declined)]) {
            let lines = found.iter().map(|line| format!("lane `{}`: {line}", lane.name));
            let new: Vec<_> = lines.filter(|line| !said.contains(line)).collect();
            said.extend(new);
        }
    }
}

fn described(info: &DeviceInfo) -> String {
    info.sdk.iter().fold(info.runs_on.clone(), |hardware, sdk| format!("{hardware} with {sdk}"))
}
