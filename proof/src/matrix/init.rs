//! A first `matrix/lanes.json`, for a backend in a repository of its own.

use std::fs;
use std::path::Path;

use opsel_ops::{ContextOptions, ErrorKind, Result};
use serde_json::json;

use super::plan::{self, EMBEDDED, Plan};
use super::{Matrix, digest};
use crate::file::{error_in, parse_versioned, unwritable, write_whole};
use crate::{Runner, lane_name};

impl Matrix {
    /// Writes a `matrix/lanes.json` under `root` that has one lane, the one that `options` opens, and gates the
    /// checkpoint of this name from [`Matrix::embed`] on both RoPE paths. A file that is there is never replaced.
    pub fn init(
        root: &Path,
        device: &str,
        options: &ContextOptions,
        embedded: &str,
        runner: &dyn Runner,
    ) -> Result<()> {
        let path = root.join(plan::FILE);
        if path.symlink_metadata().is_ok() {
            return Err(error_in(&path, "is there already: add a lane to it, or delete it first"));
        }
        let name = match super::open_lane(runner, options) {
            Ok(context) => {
                let name = lane_name(&context);
                runner.close(&context).map(|()| name)?
            }
            // The plan may be written on a machine that lacks the chip.
            Err(error) if error.kind() == ErrorKind::Unavailable => device.to_owned(),
            Err(error) => return Err(error),
        };
        let model = format!("{EMBEDDED}{embedded}");
        let text = format!(
            r#"{{
  "version": {version},
  "models": [
    {{ "name": {cache}, "model": {model} }},
    {{ "name": {direct}, "model": {model}, "rope": "direct" }}
  ],
  "lanes": [
    {{ "name": {name}, "device": {device}, "options": {options}, "sources": {sources}, "known_failures": [] }}
  ]
}}
"#,
            version = plan::VERSION,
            cache = json!(embedded),
            direct = json!(format!("{embedded}-rope-direct")),
            model = json!(model),
            name = json!(name),
            device = json!(device),
            options = json!(options.device_options()),
            sources = json!(source_folders(root)?),
        );
        parse_versioned::<Plan>(&text, plan::VERSION)
            .and_then(|plan| plan.check())
            .map_err(|cause| error_in(&path, cause))?;
        path.parent().map_or(Ok(()), fs::create_dir_all).map_err(|error| unwritable(&path, error))?;
        write_whole(&path, text.as_bytes())
    }
}

/// The `src` folder of each crate under `root`.
fn source_folders(root: &Path) -> Result<Vec<String>> {
    let files = digest::list(root, ".").map_err(|error| error_in(root, error))?;
    let crates = files.iter().filter_map(|file| file.strip_prefix("./")?.strip_suffix("Cargo.toml"));
    let mut folders: Vec<_> = crates.chain([""]).map(|folder| format!("{folder}src")).collect();
    folders.retain(|folder| root.join(folder).is_dir());
    folders.sort();
    folders.dedup();
    match folders.is_empty() {
        true => {
            Err(error_in(root, "has no crate with a `src` folder: run `matrix --init` in the backend's repository"))
        }
        false => Ok(folders),
    }
}
