//! Holds the page to the evidence, and the evidence to what this machine gives.

use std::collections::BTreeSet;

use opsel_ops::{Context, ContextOptions, ErrorKind, Result, registry};

use super::evidence::Evidence;
use super::findings::{Findings, differences};
use super::plan::CONFORM;
use super::table::Column;
use super::{Matrix, MatrixReport, PAGE, markdown};
use crate::Verdict;
use crate::file::read_text;
use crate::verdict::require_own_providers;

impl Matrix {
    /// Checks that the page follows from the evidence, and that each lane that can run here has whole and current
    /// evidence, still gives the same, and fails just where its list of known failures says.
    ///
    /// `options` says how to open a device, or `None` to leave its lanes out. Each lane adds its own device options; any
    /// that are given choose the lanes that have just those. Nothing is written.
    pub fn check(&self, options: impl Fn(&str) -> Option<ContextOptions>) -> Result<MatrixReport> {
        let (table, (ran, not_run, known, problems)) = (self.table()?, Default::default());
        let mut report = MatrixReport { verdict: Verdict::NotGated, ran, not_run, known, problems };
        if read_text(&self.root.join(PAGE)).unwrap_or_default().replace("\r\n", "\n") != markdown::render(&table) {
            report.problems.push(format!("{PAGE} differs from what the evidence gives: run `matrix --render`"));
        }
        let mut all_have_evidence = true;
        for (index, column @ Column { lane, evidence, .. }) in table.columns.iter().enumerate() {
            let (name, command) = (&lane.name, lane.command());
            match (self.reopen(column, options(&lane.device))?, evidence) {
                (Err(_), None) => {}
                (Err(reason), Some(_)) => report.not_run.push((name.clone(), reason)),
                (Ok(_), None) => {
                    all_have_evidence = false;
                    report.not_run.push((name.clone(), format!("it could run, but has no evidence: run `{command}`")));
                }
                (Ok((options, blank)), Some(stored)) => {
                    let cells = table.ops.iter().chain(&table.models).map(|row| &row.cells[index]);
                    for why in BTreeSet::from_iter(cells.filter_map(|cell| cell.stale)) {
                        report
                            .problems
                            .push(format!("lane `{name}` is stale, as {why}, and can run here: run `{command}`"));
                    }
                    self.rerun(column, stored, &options, &blank, &mut report)?;
                }
            }
        }
        report.verdict = Verdict::of(if all_have_evidence { report.ran.len() } else { 0 }, report.problems.len());
        Ok(report)
    }

    fn rerun(
        &self,
        Column { lane, .. }: &Column<'_>,
        stored: &Evidence,
        options: &ContextOptions,
        blank: &Evidence,
        report: &mut MatrixReport,
    ) -> Result<()> {
        self.check_known_cases(lane)?;
        // A fresh checkout is newer than a binary that was built from the same files elsewhere.
        if let Err(error) = self.require_current_binary(lane) {
            tracing::warn!("{error}");
        }
        let is_stored =
            |part: &&str| if *part == CONFORM { !stored.ops.is_empty() } else { stored.models.contains_key(*part) };
        let (parts, missing): (Vec<_>, Vec<_>) = self.plan.parts_of(lane).into_iter().partition(is_stored);
        let mut fresh = blank.clone();
        for part in parts {
            fresh.fill_from(self.run_part(options, part, blank)?);
        }
        let (Findings { known, unexpected, .. }, mut problems) =
            (Findings::of(lane, &fresh), differences(stored, &fresh));
        if lane.known_failures.is_some() {
            problems.extend(unexpected);
        } else {
            report.known.extend(unexpected.iter().map(|failure| format!("lane `{}`: {failure}", lane.name)));
        }
        if !missing.is_empty() {
            problems.push(format!("there is no evidence of {}: run `{}`", missing.join(", "), lane.command()));
        }
        report.known.extend(known.iter().map(|line| format!("lane `{}`: {line}", lane.name)));
        report.problems.extend(problems.iter().map(|line| format!("lane `{}`: {line}", lane.name)));
        report.ran.push(lane.name.clone());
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
        if registry::devices().iter().all(|device| device.name() != lane.device) {
            return Ok(Err(format!("this program has no device `{}`", lane.device)));
        }
        let options = lane.options.iter().fold(given, |options, (key, value)| options.device_option(key, value));
        let context =
            match Context::open(&options).and_then(|context| require_own_providers(&context).map(|()| context)) {
                Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(Err(error.to_string())),
                opened => opened?,
            };
        let platform = context.info().platform;
        let is_here = lane.runs(&lane.device, &lane.options, platform)
            && evidence.as_ref().is_none_or(|stored| stored.info.platform == platform);
        let opened = match is_here {
            true => Ok((options, Evidence::new(lane, &context, self.sources_sha256(lane)?))),
            false => Err(format!("the device's platform here is: {platform}")),
        };
        context.close().map(|()| opened)
    }
}
