//! A support table made from runs. Each lane writes its own evidence file, so lanes can run on different machines.

mod check;
mod digest;
mod evidence;
mod findings;
mod html;
mod init;
mod inputs;
mod markdown;
mod plan;
mod record;
mod table;

use std::fmt;
use std::path::{Path, PathBuf};

use opsel_ops::{Context, ContextOptions, Result};
use serde::Serialize;

use self::evidence::Evidence;
use self::inputs::Embedded;
use self::plan::{Lane, Plan};
use crate::file::write_whole;
use crate::quote::one_line;
use crate::verdict::require_own_providers;
use crate::{InProcess, Runner, Verdict};

const PAGE: &str = "matrix.md";
const EVIDENCE: &str = "matrix/evidence";

/// A repository's support matrix: `matrix/lanes.json`, the files in `matrix/evidence`, and `matrix.md`.
pub struct Matrix {
    root: PathBuf,
    plan: Plan,
    embedded: Vec<Embedded>,
    runner: &'static dyn Runner,
}

/// The result of recording a lane or of checking the matrix.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MatrixReport {
    /// A pass needs a lane that ran here, and no problems. A check also needs evidence of each lane that can run here.
    pub verdict: Verdict,
    /// The lanes that ran here.
    pub ran: Vec<String>,
    /// For a check, the lanes that did not run here, each with the reason.
    pub not_run: Vec<(String, String)>,
    /// For a check, all that it took on trust or left out: lanes, models, and evidence from other hardware.
    pub not_checked: Vec<String>,
    /// The failures that were expected, which are neither passes nor problems.
    pub known: Vec<String>,
    /// For a recording, what failed or was declined. For a check, what differs.
    pub problems: Vec<String>,
}

impl Matrix {
    /// Reads `matrix/lanes.json` under `root`.
    pub fn open(root: &Path) -> Result<Self> {
        Ok(Self {
            root: root.to_owned(),
            plan: Plan::read(&root.join(plan::FILE))?,
            embedded: Vec::new(),
            runner: &InProcess,
        })
    }

    /// Lets the plan name a checkpoint in memory as `embedded:NAME`, given its files and the text of its goldens.
    pub fn embed(mut self, name: &'static str, files: &[(&'static str, &'static [u8])], goldens: &'static str) -> Self {
        self.embedded.push(Embedded { name, files: files.to_vec(), goldens });
        self
    }

    #[doc(hidden)]
    pub fn runner(self, runner: &'static dyn Runner) -> Self {
        Self { runner, ..self }
    }

    /// The text of `matrix.md`, from the evidence as it stands.
    pub fn page(&self) -> Result<String> {
        Ok(markdown::render(&self.table()?))
    }

    /// Writes the page from the evidence as it stands.
    pub fn write_page(&self) -> Result<()> {
        write_whole(&self.root.join(PAGE), self.page()?.as_bytes())
    }

    /// Writes the matrix as one HTML file, in which a cell opens to its evidence.
    pub fn write_html(&self, path: &Path) -> Result<()> {
        write_whole(path, html::render(&self.table()?)?.as_bytes())
    }

    fn evidence_path(&self, lane: &Lane) -> PathBuf {
        self.root.join(format!("{EVIDENCE}/{}.json", lane.name))
    }

    /// Nothing could run a model again once it has been renamed or has left the lane.
    fn drop_other_models(&self, lane: &Lane, evidence: &mut Evidence) {
        evidence.models.retain(|name, _| self.plan.models_of(lane).any(|model| model.name == *name));
    }
}

impl MatrixReport {
    fn empty() -> Self {
        let (ran, not_run, not_checked, known, problems) = Default::default();
        Self { verdict: Verdict::NotGated, ran, not_run, not_checked, known, problems }
    }
}

/// Opens a device that can have a lane. Any other is unavailable.
fn open_lane(runner: &dyn Runner, options: &ContextOptions) -> Result<Context> {
    let context = runner.open(options)?;
    require_own_providers(&context).map(|()| context)
}

impl fmt::Display for MatrixReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ran.iter().try_for_each(|lane| writeln!(f, "ran here: {lane}"))?;
        self.not_run.iter().try_for_each(|(lane, why)| writeln!(f, "not run here: {lane}: {}", one_line(why)))?;
        self.known.iter().try_for_each(|failure| writeln!(f, "known: {}", one_line(failure)))?;
        self.problems.iter().try_for_each(|problem| writeln!(f, "problem: {}", one_line(problem)))?;
        write!(f, "{}: {} lanes ran here, {} problems", self.verdict.banner(), self.ran.len(), self.problems.len())?;
        if !self.known.is_empty() {
            write!(f, ", {} known failures", self.known.len())?;
        }
        if !self.not_checked.is_empty() {
            write!(f, "; not checked: {}", one_line(&self.not_checked.join("; ")))?;
        }
        writeln!(f)
    }
}
