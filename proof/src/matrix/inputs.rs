//! What a result rests on: hashes of all that makes it stale when it changes, and a model's files.

use std::io;
use std::path::Path;

use opsel_models::Checkpoint;
use opsel_ops::{Error, Result, registry};
use sha2::{Digest, Sha256};

use super::plan::{EMBEDDED, Lane, Model};
use super::{Matrix, digest};
use crate::{Goldens, shell_word};

/// A hash of the sources of `opsel-ops` in this build.
pub(super) const OPS_SHA256: &str = env!("OPSEL_OPS_SHA256");

/// A checkpoint and its goldens, built into the program.
pub(super) struct Embedded {
    pub(super) name: &'static str,
    pub(super) files: Vec<(&'static str, &'static [u8])>,
    pub(super) goldens: &'static str,
}

fn input(error: io::Error) -> Error {
    Error::input(error.to_string())
}

fn sha256_of_lines<'a>(lines: impl IntoIterator<Item = &'a str>) -> String {
    format!(
        "{:x}",
        lines.into_iter().fold(Sha256::new(), |hash, line| hash.chain_update(line).chain_update("\n")).finalize()
    )
}

/// A hash of the ids of an op's cases, if this program has the op. It covers the ops of other crates too.
pub(super) fn case_ids_sha256(op: &str) -> Option<String> {
    Some(sha256_of_lines(registry::op(op).ok()?.cases().iter().map(|case| case.id())))
}

impl Matrix {
    fn source_files(&self, lane: &Lane) -> Result<Vec<String>> {
        let lists: io::Result<Vec<_>> = lane.sources.iter().map(|source| digest::list(&self.root, source)).collect();
        let mut files = lists.map_err(input)?.concat();
        if files.is_empty() {
            return Err(Error::input(format!("the sources of lane `{}` hold no file", lane.name)));
        }
        files.sort();
        Ok(files)
    }

    pub(super) fn sources_sha256(&self, lane: &Lane) -> Result<String> {
        digest::sha256(&self.root, &self.source_files(lane)?).map_err(input)
    }

    /// Refuses a program that cannot have been built from the lane's sources as they are now.
    pub(super) fn require_current_binary(&self, lane: &Lane) -> Result<()> {
        let program = std::env::current_exe().map_err(input)?;
        let modified = |path: &Path| path.metadata().and_then(|found| found.modified()).map_err(input);
        let built = modified(&program)?;
        for name in self.source_files(lane)? {
            if modified(&self.root.join(&name))? > built {
                return Err(Error::input(format!(
                    "{name} is newer than this binary, so the results would not be those of the sources: build it \
                     again, or, if cargo finds nothing to do, run `touch {}`",
                    shell_word(&program)
                )));
            }
        }
        Ok(())
    }

    fn embedded_for(&self, model: &Model) -> Result<&Embedded> {
        let found = self.embedded.iter().find(|it| model.model.strip_prefix(EMBEDDED) == Some(it.name));
        found.ok_or_else(|| {
            let names: Vec<_> = self.embedded.iter().map(|it| format!("{EMBEDDED}{}", it.name)).collect();
            Error::input(format!("this program has no `{}`; it has: {}", model.model, names.join(", ")))
        })
    }

    /// The checkpoint of the plan's model of this name, for a rank that [follows](crate::follow) a lane.
    pub fn checkpoint(&self, name: &str) -> Result<Checkpoint> {
        let model = self.plan.models.iter().find(|model| model.name == name);
        Ok(self.open_model(model.ok_or_else(|| Error::input(format!("the plan has no model `{name}`")))?)?.0)
    }

    pub(super) fn open_model(&self, model: &Model) -> Result<(Checkpoint, Goldens)> {
        let Some(goldens) = &model.goldens else {
            let Embedded { files, goldens, .. } = self.embedded_for(model)?;
            return Ok((Checkpoint::from_files(files.iter().copied())?, Goldens::from_json(goldens)?));
        };
        let local = self.root.join(&model.model);
        let checkpoint = Checkpoint::open(if local.exists() { &local } else { Path::new(&model.model) })?;
        Ok((checkpoint, Goldens::open(&self.root.join(goldens))?))
    }

    /// A hash of what a gate is given: its row of the plan, the goldens, the golden pair of this name and the gate's limits.
    pub(super) fn inputs_sha256(&self, model: &Model, pair: &str) -> Result<String> {
        let goldens = match &model.goldens {
            None => self.embedded_for(model)?.goldens.replace('\r', ""),
            Some(folder) => {
                let folder = self.root.join(folder);
                digest::sha256(&folder, &Goldens::files_in(&folder, pair)).map_err(input)?
            }
        };
        Ok(sha256_of_lines([model.model.as_str(), &format!("{:?}", model.rope), &goldens, &Goldens::limits()]))
    }

    /// A hash of the checkpoint's files, where they are under the root on this machine.
    pub(super) fn checkpoint_sha256(&self, model: &Model) -> Result<Option<String>> {
        let hash = || digest::sha256(&self.root, &digest::list(&self.root, &model.model)?);
        self.root.join(&model.model).exists().then(hash).transpose().map_err(input)
    }
}
