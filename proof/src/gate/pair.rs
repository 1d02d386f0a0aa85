//! A lane's golden pair: its own free-running tokens, and how far the oracle puts each below its best.

use std::path::{Path, PathBuf};

use opsel_ops::Result;
use serde::Serialize;

use super::score::NEAR_TIE_NATS;
use crate::file::{error_in, read_within_limit, write_whole};
use crate::prompts::{PROMPTS, STEPS};

pub(super) struct Pair {
    ids: Vec<i32>,
    gaps_mnats: Vec<i32>,
}

/// How a free run compares with the lane's golden pair.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PairResult {
    /// Whether there are no problems.
    pub holds: bool,
    /// The largest gap in the pair, in thousandths of a nat.
    pub max_gap_mnats: i32,
    /// Each prompt whose tokens differ from the pair's, or whose gap is too large.
    pub problems: Vec<String>,
}

impl Pair {
    /// The pair of `lane` in `folder`, if there is one. Half a pair is an error.
    pub(super) fn open(folder: &Path, lane: &str) -> Result<Option<Self>> {
        let [ids, gaps] = file_names(lane).map(|name| folder.join(name));
        if !ids.exists() && !gaps.exists() {
            return Ok(None);
        }
        Ok(Some(Self { ids: read_table(&ids)?, gaps_mnats: read_table(&gaps)? }))
    }

    pub(super) fn compare(&self, free_run: &[Vec<u32>]) -> PairResult {
        let limit = (NEAR_TIE_NATS * 1000.0) as i32;
        let mut problems = Vec::new();
        for (index, (ids, gaps)) in self.ids.chunks(STEPS).zip(self.gaps_mnats.chunks(STEPS)).enumerate() {
            let mut note =
                |step: usize, what: String| problems.push(format!("prompt {}, step {}: {what}", index + 1, step + 1));
            let ours = |step: usize| free_run[index].get(step).map_or(-1, |&id| i64::from(id));
            if let Some(step) = (0..STEPS).find(|&step| ours(step) != i64::from(ids[step])) {
                note(step, format!("the free run gave token {}, and the pair has {}", ours(step), ids[step]));
            }
            if let Some(step) = gaps.iter().position(|&gap| gap > limit) {
                note(step, format!("the gap is {} millinats, limit {limit}", gaps[step]));
            }
        }
        PairResult {
            holds: problems.is_empty(),
            max_gap_mnats: self.gaps_mnats.iter().copied().fold(0, i32::max),
            problems,
        }
    }
}

pub(super) fn file_names(lane: &str) -> [String; 2] {
    ["our_ids", "neartie_gap_mnats"].map(|name| format!("{name}_{lane}.npy"))
}

fn read_table(path: &Path) -> Result<Vec<i32>> {
    if !path.exists() {
        return Err(error_in(path, "is missing, and a golden pair needs both files"));
    }
    let bytes = read_within_limit(path)?;
    let file = npyz::NpyFile::new(&bytes[..]).map_err(|error| error_in(path, format!("not an .npy file: {error}")))?;
    if file.shape() != [PROMPTS as u64, STEPS as u64] || file.order() != npyz::Order::C {
        return Err(error_in(
            path,
            format!("has the shape {:?}, expected [{PROMPTS}, {STEPS}] in C order", file.shape()),
        ));
    }
    let values: Vec<i32> = file.into_vec().map_err(|error| error_in(path, format!("expected i32 values: {error}")))?;
    if values.iter().any(|&value| value < 0) { Err(error_in(path, "has a negative value")) } else { Ok(values) }
}

/// Writes a free run as raw little-endian `i32`, prompt after prompt, for the oracle script to make a pair from.
pub(super) fn write_free_run(folder: &Path, lane: &str, free_run: &[Vec<u32>]) -> Result<PathBuf> {
    let path = folder.join(format!("our_ids_{lane}.i32"));
    write_whole(&path, &free_run.iter().flatten().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>()[..])?;
    Ok(path)
}
